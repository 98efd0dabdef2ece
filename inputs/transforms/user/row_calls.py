"""Calls the function of MapRows on a run of rows, on a thread or in a process."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from towerfeed.inputs.columns.schema import Batch, Column, Schema
from towerfeed.inputs.columns.sparse import SparseRows
from towerfeed.inputs.rows import generators
from towerfeed.inputs.rows.collecting import collect, converted, rows_of
from towerfeed.inputs.rows.failures import CallError, Misfit, Undecodable, call
from towerfeed.inputs.rows.items import array_of, flattened
from towerfeed.inputs.rows.pickling import HoldsFunction
from towerfeed.inputs.rows.processes import result_array, sendable
from towerfeed.inputs.transforms.sizes import GIVE_ONE_SIZE, can_be_resized, own_size_advice

_OBJECT = np.dtype(object)

Row = dict[str, Any]
Task = tuple[Row, int, np.random.Generator]  # with the row's seed, and a generator of that
Function = Callable[[Row, np.random.Generator], Mapping[str, object] | None]


class Run(NamedTuple):
    """What became of some rows. It ends at the first that fails, whose error may be final.

    Attributes:
        kept: The places of the rows of `batch`.
        failure, cause: Of the row at which it ended. Pickling would lose a `__cause__`.
    """

    batch: Batch
    kept: list[int]
    failure: CallError | Undecodable | None = None
    cause: BaseException | None = None


def tasks(batch: Batch, seeds: np.ndarray) -> list[Task]:
    """All at once: between calls, with the CPU's caches cold, a generator costs far more."""
    pairs = zip(rows_of(batch, len(seeds)), seeds.tolist(), strict=True)
    return [(row, seed, np.random.default_rng(seed)) for row, seed in pairs]


def _array(name: str, value: Any, column: Column | None) -> Any:
    if isinstance(value, SparseRows):
        return value
    return array_of(name, value, None if value is None else column)


@dataclasses.dataclass(frozen=True)
class RowCalls(HoldsFunction):
    """It is what a process is sent.

    Attributes:
        seeds_globals: Whether to seed the global generators for each row, which threads share.
        declared: Whether the user gave a `schema`.
    """

    fn: Function
    seeds_globals: bool
    declared: bool

    def result(self, at: int, task: Task, schema: Schema) -> Row | None:
        """The arrays that the function makes of a row. Raises CallError or Misfit."""
        row, seed, rng = task
        if self.seeds_globals:
            again = functools.partial(self._on_a_copy, row, seed, [rng])
            result = call(at, generators.seeded, seed, again)
        else:
            result = call(at, self.fn, row, rng)
        if result is None:
            return None
        if not isinstance(result, Mapping):
            raise Misfit(
                at, f"returned a {type(result).__name__}. Return the row, as a dict, or None."
            )
        made = {}
        for name, value in result.items():
            if name == "index":
                continue
            column = schema.get(name)
            if type(value) is np.ndarray and column and value.dtype is column.dtype is not _OBJECT:
                made[name] = value  # Most values need none of what follows.
                continue
            for key, item in flattened({name: value}).items():
                made[key] = converted(at, _array, key, item, schema.get(key))
        return made

    def _on_a_copy(self, row: Row, seed: int, unused: list[np.random.Generator]) -> object:
        own = {
            name: value.copy() if isinstance(value, np.ndarray) else value
            for name, value in row.items()
        }
        own |= {n: copy.deepcopy(v) for n, v in row.items() if isinstance(v, SparseRows)}
        return self.fn(own, unused.pop() if unused else np.random.default_rng(seed))

    def __call__(self, schema: Schema, seeds: np.ndarray, batch: Batch) -> Run:
        """Raises Misfit."""
        kept, failures = list[int](), list[CallError | Undecodable]()

        def results() -> Iterator[Row | None]:
            for at, task in enumerate(tasks(batch, seeds)):
                try:
                    result = self.result(at, task, schema)
                except (CallError, Undecodable) as error:
                    failures.append(error)
                    return
                if result is not None:
                    kept.append(at)
                yield result

        try:
            made = collect(results(), len(seeds), schema, None, _other_size, result_array)
        except Misfit as error:
            if self.declared and "schema={" in error.cause:
                raise Misfit(error.row, f"{error.cause} Keep the schema's other keys.") from None
            raise
        if not failures:
            return Run(made, kept)
        return Run(made, kept, failures[0], sendable(failures.pop().__cause__))


def _other_size(name: str, column: Column, shape: tuple[int, ...]) -> str:
    """What to do about a row whose shape differs from its column's past the first axis."""
    known = tuple(side or found for side, found in zip(column.shape, shape, strict=True))
    if len(shape) in (2, 3):
        sides = [(None, None, *known[2:]), (known[0], None, None)][: len(shape) - 1]
        for wanted in sorted(sides, key=lambda each: each[0] or each[-1] or 0):
            fits = all(side in (None, found) for side, found in zip(wanted, shape, strict=True))
            if fits and can_be_resized(Column(wanted, column.dtype)):
                return (
                    f"To take both, pass schema={{{name!r}: {wanted, 'uint8'}}}. Then, in a later "
                    f"step, {GIVE_ONE_SIZE[0].lower()}{GIVE_ONE_SIZE[1:]}"
                )
    return own_size_advice(name, known, shape, column.dtype)
