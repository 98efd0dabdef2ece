"""The user's own Python on each row."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from towerfeed.inputs.base.checks import integer
from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.base.seeds import hash64
from towerfeed.inputs.base.threads import Threads
from towerfeed.inputs.columns.batches import join
from towerfeed.inputs.columns.schema import Batch, Column, Lengths, Schema, check_schema
from towerfeed.inputs.columns.sparse import SparseRows
from towerfeed.inputs.rows.collecting import collect, converted
from towerfeed.inputs.rows.failures import Misfit, call, naming
from towerfeed.inputs.rows.items import array_of
from towerfeed.inputs.rows.pickling import pickled
from towerfeed.inputs.rows.processes import MAX_WORKERS, Hold, ProcessPool
from towerfeed.inputs.rows.schemas import Declared, guess_column, guess_schema
from towerfeed.inputs.transforms.rows import Rows
from towerfeed.inputs.transforms.transform import BindContext, Needs, Step, Transform

_RUNS_EACH = 2  # of a step, for each thread or process
_NAME = "The function of MapRows"
_PICTURES = (
    "schema={name: ((None, None, channels), dtype)} takes images of any size, for a later step to "
    "resize."
)

Row = dict[str, Any]
Task = tuple[int, Row]  # a row's seed and its values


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

    fn: Callable[[Row, np.random.Generator], Mapping[str, object]]
    processes: int = dataclasses.field(default=0, compare=False)
    training_only: bool = False
    schema: Declared | None = dataclasses.field(default=None, compare=False)

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise ValueError(f"MapRows takes a function of (row, rng), not {self.fn!r}.")
        integer("processes", self.processes, 0, MAX_WORKERS)

    @property
    def takes_any_size(self) -> bool:
        return True

    def bind(self, context: BindContext) -> Transform | None:
        context.seen["MapRows"] += 1
        if self.training_only and context.evaluate:
            return None
        if any(column.padded for column in context.schema.values()):
            raise ValueError("In a recipe with MapRows, give PadSequences a `length`.")
        if self.processes:
            pickled(self.fn, _NAME)
        return _Mapping(self, context)


def _results(fn: Callable[..., Any], tasks: list[Task]) -> Iterator[Row]:
    for at, (seed, row) in enumerate(tasks):
        result = call(at, fn, row, np.random.default_rng(seed))
        if not isinstance(result, Mapping):
            raise Misfit(at, f"returned a {type(result).__name__}. Return the row, as a dict.")
        yield {name: value for name, value in result.items() if name != "index"}


def _array(name: str, value: Any, _: Column | None = None) -> Any:
    return value if isinstance(value, SparseRows) else array_of(name, value)


def _mapped(fn: Callable[..., Any], schema: Schema, tasks: list[Task]) -> Batch:
    return collect(_results(fn, tasks), len(tasks), schema, _array, _PICTURES)


def _naming(rows: Rows, start: int) -> contextlib.AbstractContextManager[None]:
    return naming(lambda at: f"On {rows.describe(start + at)}, the function of MapRows")


class _Mapping(Transform):
    needs = Needs(all_cores=True)

    def __init__(self, step: MapRows, context: BindContext) -> None:
        self._given, self._number = context.schema, context.seen["MapRows"] - 1
        if not len(rows := context.sample()):
            raise DataError(
                "MapRows learns its columns from the source's first rows, and none of them can be "
                "read. Repair or remove them."
            )
        made = self._columns(step, rows)
        self.schema = made | {"index": context.schema["index"]}
        self._map, self._processes = functools.partial(_mapped, step.fn, made), step.processes

    def _columns(self, step: MapRows, rows: Rows) -> Schema:
        tasks = self._tasks(rows)
        shapes = {n: [getattr(row[n], "shape", ()) for _, row in tasks] for n in self._given}
        with _naming(rows, 0):
            sample = [
                {name: converted(at, _array, name, value) for name, value in row.items()}
                for at, row in enumerate(_results(step.fn, tasks))
            ]

        def guess(name: str, values: list[Any]) -> Column:
            if (step.schema or {}).get(name) is not None:
                return guess_column(name, values)
            return _column(name, values, self._given.get(name), shapes.get(name))

        made = guess_schema(sample, step.schema, "MapRows", guess)
        # Steps pass these on, though no source may hold them.
        exempt = [n for n, c in made.items() if c.any_size or c.dtype.name == "bfloat16"]
        check_schema(made | dict.fromkeys(exempt, Column((), np.uint8)))
        return {n: dataclasses.replace(c, lengths=Lengths.COMPUTED) for n, c in made.items()}

    def for_sample(self) -> Transform:
        local = copy.copy(self)
        local._processes = 0
        return local

    def _tasks(self, rows: Rows) -> list[Task]:
        seeds = hash64(rows.work.key("MapRows", self._number), rows.positions.astype(np.uint64))
        columns = [
            [rows[name][at : at + 1] for at in range(len(rows))] if column.sparse else rows[name]
            for name, column in self._given.items()
        ]
        split = [dict(zip(self._given, row, strict=True)) for row in zip(*columns, strict=True)]
        return list(zip(seeds.tolist(), split, strict=True))

    @contextlib.contextmanager
    def _workers(self) -> Iterator[tuple[Any, Any]]:
        """A thread waits on each process, and the processes end when these threads do."""
        pool = ProcessPool(self._map, self._processes, _NAME)
        with Hold([pool]), Threads(self._processes, "map") as threads:
            yield threads.spread, pool

    def __call__(self, rows: Rows) -> Rows:
        work, tasks, parts = rows.work, self._tasks(rows), dict[int, Batch]()
        spread, function = work.spread, self._map
        if self._processes:
            spread, function = work.keep(self, self._workers)

        def run(start: int, stop: int) -> None:
            with _naming(rows, start):
                parts[start] = function(tasks[start:stop])

        spread(run, len(rows), -(-len(rows) // (_RUNS_EACH * (self._processes or work.threads))))
        batch = join([parts[start] for start in sorted(parts)], work.empty)
        return rows.replace(batch, [name for name in self._given if name != "index"])


def _column(name: str, values: list[Any], old: Column | None, shapes: list[Any] | None) -> Column:
    """The column of some results. The rows that they were made of had `old`, with `shapes`."""
    first = values[0]
    if isinstance(first, SparseRows):
        if old is None or not old.sparse:
            raise ValueError(
                f"the width of the sparse {name!r} cannot be known. Pass "
                "schema={name: towerfeed.Column((width,), dtype, sparse=True)}."
            )
        return dataclasses.replace(old, dtype=first.values.dtype)
    if images := _images(name, values, old):
        return images
    if first.dtype.name == "bfloat16":
        same = old and old.shape == first.shape
        return Column(first.shape, first.dtype, old.layout if old and same else None)
    if old and not old.sparse and [value.shape for value in values] == shapes:
        # Rows that keep their shapes keep their column: its layout, and a length that varies.
        dtype = np.result_type(*(value for value in values if value.size), first)
        return dataclasses.replace(old, dtype=object if dtype.kind in "SO" else dtype)
    return guess_column(name, values)


def _images(name: str, values: list[np.ndarray], old: Column | None) -> Column | None:
    """The column of images that may differ in size, if these are such."""
    first, were = values[0], old is not None and old.any_size
    axes = {value.ndim for value in values}
    if axes == {2, 3} and all(value.size for value in values):
        flat, deep = (next(v.shape for v in values if v.ndim == ndim) for ndim in (2, 3))
        raise ValueError(
            f"it returned a {name!r} of shape {deep}, and one of {flat}. Give every row the "
            "same axes: for a PIL image, call convert('RGB')."
        )
    if axes not in ({2}, {3}) or first.dtype.kind in "SO":
        return None
    if not were and len({value.shape[1:] for value in values}) == 1:
        return None
    if first.ndim == 2:
        return Column((None, None), first.dtype)
    lasts = sorted({value.shape[2] for value in values})
    if len(lasts) > 1 and (lasts[-1] <= 4 or len({value.shape[0] for value in values}) > 1):
        raise ValueError(
            f"it returned a {name!r} whose last axis has {lasts[0]} values, and one with "
            f"{lasts[-1]}. Give every row the same channels: for a PIL image, call convert('RGB')."
        )
    widths_differ = len(lasts) > 1
    if widths_differ or first.shape[0] <= 4 < first.shape[2]:
        return Column((first.shape[0], None, None), first.dtype, "CHW")
    return Column((None, None, first.shape[2]), first.dtype, "HWC")
