"""The user's own Python on each row."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import pickle
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from towerfeed.inputs.base.checks import integer
from towerfeed.inputs.base.errors import DataError, GeneratorError
from towerfeed.inputs.base.seeds import hash64
from towerfeed.inputs.base.threads import Threads, check_cancelled
from towerfeed.inputs.columns.schema import Lengths, Schema
from towerfeed.inputs.rows.processes import Crew
from towerfeed.inputs.transforms.rows import Rows
from towerfeed.inputs.transforms.transform import Needs, Setting, Step, Transform
from towerfeed.inputs.transforms.user import returned

MAX_PROCESSES = 1024
_RUNS_EACH = 2  # of a step, for each thread or process
_SENDABLE = "Define it with `def` at the top level of a file, or pass processes=0."

Row = dict[str, Any]
Task = tuple[int, int, Row]  # a row's place, its seed and its values


@dataclasses.dataclass(frozen=True)
class MapRows(Step):
    """Replaces each row with `fn(row, rng)`. It never sees padding.

    `row` is a dict of the row's values, with `index`, and `fn` may change and return it. `rng` is
    a NumPy generator that depends only on the feed's seed and the row's position.

    Attributes:
        processes: How many processes call `fn`. With 0, threads call it, several at once.
        training_only: Evaluation skips it.
        schema: {name: a dtype, or (shape, dtype)} for results of which the source's first rows
            would give a wrong idea. None in a shape lets that axis vary.
    """

    fn: Callable[[Row, np.random.Generator], Mapping[str, Any]]
    processes: int = dataclasses.field(default=0, compare=False)
    training_only: bool = False
    schema: Mapping[str, Any] | None = dataclasses.field(default=None, compare=False)

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise ValueError(f"MapRows takes a function of (row, rng), not {self.fn!r}.")
        integer("processes", self.processes, 0, MAX_PROCESSES)

    @property
    def takes_any_size(self) -> bool:
        return True

    def bind(self, setting: Setting) -> Transform | None:
        setting.seen["MapRows"] += 1
        if self.training_only and setting.evaluate:
            return None
        if any(column.padded for column in setting.schema.values()):
            raise ValueError("Put MapRows before PadSequences, or give PadSequences a `length`.")
        if self.processes:
            _pickled(self.fn)
        return _Mapping(self, setting)


class _Failure(Exception):
    """Its arguments are a row's place, and words that follow the row's name."""


def _call(fn: Callable[..., Any], tasks: list[Task]) -> list[Row]:
    results = []
    for place, seed, row in tasks:
        check_cancelled()
        try:
            result = fn(row, np.random.default_rng(seed))
        except Exception as error:
            raise _Failure(place, f"raised {error!r}") from error
        try:
            results.append(returned.copied(result))
        except ValueError as error:
            raise _Failure(place, str(error)) from None
    return results


def _pickled(fn: Callable[..., Any]) -> bytes:
    try:
        return pickle.dumps(fn)
    except Exception as error:  # `__reduce__` may raise anything.
        raise ValueError(
            f"MapRows cannot send its function to processes ({error}). {_SENDABLE}"
        ) from error


@dataclasses.dataclass
class _Sent:
    """Opens the function only in a worker, where a failure can be explained."""

    pickled: bytes

    @functools.cached_property
    def _fn(self) -> Callable[..., Any]:
        try:
            return pickle.loads(self.pickled)
        except (AttributeError, ImportError) as error:
            raise ValueError(
                f"The processes of MapRows cannot find its function ({error}), as happens to one "
                f"in a notebook or under `if __name__ == '__main__':`. {_SENDABLE}"
            ) from None

    def __call__(self, tasks: list[Task]) -> list[Row]:
        return _call(self._fn, tasks)


class _Mapping(Transform):
    needs = Needs(all_cores=True)

    def __init__(self, step: MapRows, setting: Setting) -> None:
        self._fn, self._processes, self._number = step.fn, 0, setting.seen["MapRows"] - 1
        self._given = setting.schema
        if not len(rows := setting.sample()):
            raise DataError(
                "MapRows learns its columns from the source's first rows, and none of them can be "
                "read. Repair or remove them."
            )
        before = [{n: getattr(v, "shape", ()) for n, v in row.items()} for row in self._rows(rows)]
        self._made: Schema = returned.schema_of(
            self._results(rows, spread=False), before, setting.schema, step.schema or {}
        )
        self.schema = {
            name: dataclasses.replace(column, lengths=Lengths.COMPUTED)
            for name, column in self._made.items()
        } | {"index": setting.schema["index"]}
        self._processes = step.processes

    def for_sample(self) -> Transform:
        local = copy.copy(self)
        local._processes = 0
        return local

    def _rows(self, rows: Rows) -> list[Row]:
        columns = [returned.split(rows[name], column) for name, column in self._given.items()]
        return [dict(zip(self._given, row, strict=True)) for row in zip(*columns, strict=True)]

    @contextlib.contextmanager
    def _workers(self) -> Iterator[Callable[[list[Task]], Any]]:
        """A Crew's processes end when the threads that use them do."""
        crew = Crew(_Sent(_pickled(self._fn)), self._processes)
        with Threads(self._processes, "map") as threads:
            yield functools.partial(threads.submit, crew)

    def _results(self, rows: Rows, spread: bool = True) -> list[Row]:
        work, count = rows.work, len(rows)
        seeds = hash64(work.key("MapRows", self._number), rows.positions.astype(np.uint64))
        tasks = list(zip(range(count), seeds.tolist(), self._rows(rows), strict=True))
        grain = -(-count // (_RUNS_EACH * (self._processes or work.threads)))
        results: list[Any] = [None] * count

        def run(start: int, stop: int) -> None:
            results[start:stop] = _call(self._fn, tasks[start:stop])

        try:
            if not spread:
                return _call(self._fn, tasks)
            if not self._processes:
                work.spread(run, count, grain)
                return results
            submit = work.keep(self, self._workers)
            runs = [submit(tasks[start : start + grain]) for start in range(0, count, grain)]
            return [row for answer in runs for row in answer.result()]
        except _Failure as failure:
            place, words = failure.args
            named = work.describe(rows.stored[place])
            kind = GeneratorError if failure.__cause__ else DataError
            raise kind(f"On {named}, the function of MapRows {words}") from failure.__cause__

    def __call__(self, rows: Rows) -> Rows:
        columns = returned.Columns(self._made, len(rows), rows.work.empty)
        for place, result in enumerate(self._results(rows)):
            if problem := columns.put(place, result):
                raise DataError(
                    f"What MapRows made of {rows.work.describe(rows.stored[place])} {problem}. Its "
                    "columns come from the source's first rows, unless schema= gives them: "
                    "{name: ((None,), dtype)} lets a length vary."
                )
        return rows.replace(columns.batch(), [name for name in self._given if name != "index"])
