"""The user's own Python on each row."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from towerfeed.inputs.base.checks import integer
from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.base.messages import warn
from towerfeed.inputs.base.seeds import hash64
from towerfeed.inputs.base.threads import Lock, Threads, check_cancelled
from towerfeed.inputs.columns.batches import cut, join
from towerfeed.inputs.columns.schema import Batch, Column, Schema
from towerfeed.inputs.rows import generators
from towerfeed.inputs.rows.comparing import differing
from towerfeed.inputs.rows.failures import CallError, Undecodable, function_name, named, naming
from towerfeed.inputs.rows.pickling import HoldsFunction, copied
from towerfeed.inputs.rows.processes import CALLS_EACH, MAX_WORKERS, ProcessPool
from towerfeed.inputs.rows.schemas import Declared, guess_column, guess_schema, parse_schema
from towerfeed.inputs.transforms.rows import Rows
from towerfeed.inputs.transforms.transform import BindContext, Needs, Step, Transform
from towerfeed.inputs.transforms.user import columns
from towerfeed.inputs.transforms.user.guessing import result_column
from towerfeed.inputs.transforms.user.row_calls import Function, Row, RowCalls, Run, tasks

_RUNS_EACH = 2  # of a step, for each thread or process
_RUN_BYTES = 2**23  # A process keeps as much shared memory as its largest run took.
_RUN_ROWS = 1024

Answer = Callable[[Schema, np.ndarray, Batch], contextlib.AbstractContextManager[Run]]


@dataclasses.dataclass(frozen=True)
class MapRows(Step, HoldsFunction):
    """Replaces each row with `fn(row, rng)`, or masks it if that is None. It never sees padding.

    `row` is a dict of the row's values, with `index`, and `fn` may change and return it. `rng` is
    a NumPy generator that depends only on the feed's seed and the row's position.

    Attributes:
        processes: How many processes call `fn`. They also seed `random`, `numpy.random` and
            `torch` for each row, so other libraries' augmentations repeat exactly.
        training_only: Evaluation skips it.
        schema: {name: a dtype, or (shape, dtype)} for results of which the source's first rows
            would give a wrong idea. None in a shape lets that axis vary.
        threads: Without `processes`, how many threads call `fn` at once. By default, one a core.
    """

    fn: Function
    processes: int = dataclasses.field(default=0, compare=False)
    training_only: bool = False
    schema: Declared | None = dataclasses.field(default=None, compare=False)
    threads: int | None = dataclasses.field(default=None, compare=False)
    # For threads=1. Feeds that share the step, as training and evaluation do, take turns too.
    _turn: Lock = dataclasses.field(default_factory=Lock, init=False, repr=False, compare=False)

    takes_any_size = True
    takes_whole_rows = True

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise ValueError(f"MapRows takes a function of (row, rng), not {self.fn!r}.")
        integer("processes", self.processes, 0, MAX_WORKERS)
        if self.threads is not None:
            integer("threads", self.threads, 1, MAX_WORKERS)
            if self.processes:
                raise ValueError("Pass either processes or threads, not both.")

    def bind(self, context: BindContext) -> Transform | None:
        context.seen["MapRows"] += 1
        return None if self.training_only and context.evaluate else _Mapping(self, context)


class _Mapping(Transform):
    def __init__(self, step: MapRows, context: BindContext) -> None:
        self._step, self._given, self._number = step, context.schema, context.seen["MapRows"] - 1
        self._name = f"the function {function_name(step.fn)} of MapRows"
        self._calls = RowCalls(step.fn, bool(step.processes), bool(step.schema))
        self._pool, self._sampling = ProcessPool(self._calls, step.processes, self._title), False
        self.needs = Needs(all_cores=True, pools=frozenset([self._pool] if step.processes else []))
        sample = context.sample()
        with self._here() as calls:
            guess = functools.partial(self._guess, calls, sample)
            made = columns.learn(self._given, sample, "MapRows", guess)
        # Its first rows may all have one size by chance.
        free = {n: c for n, c in context.resized(made).items() if n not in self._declared}
        self.schema = made | free

    @property
    def _title(self) -> str:
        return "T" + self._name[1:]

    @property
    def _declared(self) -> Schema:
        return {n: c for n, c in parse_schema(self._step.schema).items() if isinstance(c, Column)}

    @contextlib.contextmanager
    def _here(self) -> Iterator[RowCalls]:
        """For a few rows on the caller's thread, which leave no trace in its generators.

        Nor may they open a file in a function that processes are yet to be sent.
        """
        calls, step = self._calls, self._step
        with generators.preserved(), step._turn if step.threads == 1 else contextlib.nullcontext():
            yield copied(calls, self._title) if step.processes else calls

    def _seeds(self, rows: Rows) -> np.ndarray:
        return hash64(rows.work.key("MapRows", self._number), rows.positions.astype(np.uint64))

    def _on(self, rows: Rows, start: int = 0) -> Callable[[int], str]:
        return lambda at: f"On {rows.describe(start + at)}, {self._name}"

    def _results(self, calls: RowCalls, rows: Rows) -> list[Row | Exception | None]:
        """For each sampled row, a copy of what the function makes of a copy of it."""
        results: list[Row | Exception | None] = []
        given = tasks(copy.deepcopy(rows.batch()), self._seeds(rows)) if len(rows) else []
        with naming(self._on(rows)):
            for at, task in enumerate(given):
                try:
                    results.append(copy.deepcopy(calls.result(at, task, {})))
                except (CallError, Undecodable) as error:
                    results.append(named(error, self._on(rows), error.__cause__))
        return results

    def _guess(self, calls: RowCalls, sample: Rows, given: Schema, rows: Rows) -> Schema:
        results = self._results(calls, rows)
        errors = [result for result in results if isinstance(result, Exception)]
        made = {at: result for at, result in enumerate(results) if isinstance(result, dict)}
        if errors and not made and (len(errors) == len(rows) or not self._declared):
            raise errors[0]
        for error in errors:
            rows.work.reject(error)
        if not made:
            return self._unsampled(len(rows))
        if rows is sample:
            self._check_repeats(calls, rows, results)

        def guess(name: str, values: list[Any]) -> Column:
            if (self._step.schema or {}).get(name) is not None:
                return guess_column(name, values)
            old = given.get(name)
            dense = old and not old.sparse
            shapes = [getattr(rows[name][at], "shape", ()) for at in made] if dense else None
            return result_column(name, values, old, shapes)

        return guess_schema(list(made.values()), self._step.schema, "MapRows", guess)

    def _unsampled(self, count: int) -> Schema:
        """The columns, though no sampled row shows them."""
        if self._declared and len(self._declared) == len(self._step.schema or ()):
            return self._declared
        found = "it returned None for all" if count else "earlier steps masked all of them"
        raise DataError(
            f"MapRows learns the columns of its function {function_name(self._step.fn)} from the "
            f"source's first rows, and {found}. "
            "If that is right, give every column that it returns, as in "
            "schema={'image': ((224, 224, 3), 'uint8'), 'label': ((), 'int64')}, or drop such rows "
            "beforehand with source.filter."
        )

    def _check_repeats(self, calls: RowCalls, rows: Rows, results: list[Any]) -> None:
        """Warns if the function's results depend on more than the row and its seed."""
        again, drawn = generators.used_by(lambda: self._results(calls, rows))
        pairs: Iterator[tuple[Any, Any]] = zip(results, again, strict=True)
        odd = [
            at
            for at, (one, other) in enumerate(pairs)
            if type(one) is not type(other) or (isinstance(one, dict) and differing(one, other))
        ]
        if not odd and (calls.seeds_globals or not drawn):
            return
        found = f"gave two results for {rows.describe(odd[0])}" if odd else f"draws from {drawn[0]}"
        remedy = (
            "Draw from `rng`, or from random, numpy.random or torch, and keep no generator or "
            "other state of your own."
            if calls.seeds_globals
            else "Draw only from `rng`, or pass MapRows(fn, processes=2): processes seed random, "
            "numpy.random and torch for each row, as torchvision's and timm's steps need."
        )
        warn(f"{self._title} {found}, so the stream will not repeat or resume exactly. {remedy}")

    def for_sample(self) -> Transform:
        local = copy.copy(self)
        local._sampling = True
        return local

    def __call__(self, rows: Rows) -> Rows:
        step, work = self._step, rows.work
        if self._sampling or (step.processes and not self._pool.held):
            check_cancelled()  # An iterator that was closed has let go of the processes.
            with self._here() as calls:
                return self._mapped(rows, _in_place(calls), _in_turn, 1)
        answer = self._pool.answer if step.processes else _in_place(self._calls)
        if step.threads == 1:
            answer = _in_place(self._calls, step._turn)
        if count := CALLS_EACH * step.processes or step.threads:
            threads = work.keep(self, functools.partial(Threads, count, "map"))
            return self._mapped(rows, answer, threads.spread, step.processes or count)
        return self._mapped(rows, answer, work.spread, work.threads)

    def _mapped(
        self, rows: Rows, answer: Answer, spread: Callable[..., None], workers: int
    ) -> Rows:
        schema = columns.at_width(self.schema, self._given, rows)
        schema = {name: column for name, column in schema.items() if name != "index"}
        given, seeds = {name: rows[name] for name in self._given}, self._seeds(rows)
        even = {n: c for n, c in schema.items() if c.even and not c.is_text}
        dense = {n: rows.work.empty((len(rows), *c.shape), c.dtype) for n, c in even.items()}
        others, kept = dict[int, Batch](), np.zeros(len(rows), bool)

        def run(start: int, stop: int) -> None:
            while start < stop:
                on, some = self._on(rows, start), cut(given, start, stop)
                with naming(on), answer(schema, seeds[start:stop], some) as done:
                    if done.kept:
                        kept[places := np.add(done.kept, start)] = True
                        gaps = places[-1] - start >= len(places)
                        slots = places if gaps else slice(start, start + len(places))
                        for name, out in dense.items():
                            out[slots] = done.batch[name]
                        rest = {n: values for n, values in done.batch.items() if n not in dense}
                        others[start] = copy.deepcopy(rest) if self._step.processes else rest
                if done.failure is None:
                    return
                rows.work.reject(named(done.failure, on, done.cause))
                start += done.failure.row + 1

        row_bytes = sum(column.nbytes for column in even.values()) + _mean_bytes(given)
        most = max(1, min(_RUN_ROWS, _RUN_BYTES // max(1, row_bytes)))
        spread(run, len(rows), min(most, -(-len(rows) // (_RUNS_EACH * workers))))
        rows = rows.replace(dense, [name for name in self._given if name != "index"])
        rows = rows if kept.all() else rows.select(np.flatnonzero(kept))
        parts = [others[start] for start in sorted(others)]
        return rows.replace(join(parts, rows.work.empty)) if parts else rows


def _in_place(calls: RowCalls, turn: Lock | None = None) -> Answer:
    def answer(*arguments: Any) -> contextlib.AbstractContextManager[Run]:
        with turn or contextlib.nullcontext():
            return contextlib.nullcontext(calls(*arguments))

    return answer


def _in_turn(run: Callable[[int, int], None], count: int, _: int) -> None:
    run(0, count)


def _mean_bytes(batch: Batch) -> int:
    """Of a row, roughly."""
    arrays = [values[:8] for values in batch.values() if isinstance(values, np.ndarray)]
    items = [
        item for values in arrays for item in (values.flat if values.dtype.hasobject else [values])
    ]
    total = sum(len(item) if isinstance(item, bytes) else item.nbytes for item in items)
    return total // len(batch["index"][:8])
