"""Columns whose rows differ in length."""

from __future__ import annotations

import dataclasses
import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any, Generic, TypeVar, cast, overload

import numpy as np
import numpy.typing as npt

from towerfeed.inputs.base.buffers import Allocate
from towerfeed.inputs.base.threads import check_cancelled
from towerfeed.inputs.columns import text
from towerfeed.inputs.columns.gather import copy_runs, gather_runs
from towerfeed.inputs.columns.kind import DENSE, Dense, Kind
from towerfeed.inputs.columns.schema import Column, Placed, Take

Array = TypeVar("Array", bound=Any)


def offsets_of(lengths: Any) -> np.ndarray:
    """0, then the running total of `lengths`."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def valid_offsets(offsets: np.ndarray, count: int) -> bool:
    """Whether `offsets` cut `count` values into rows."""
    if offsets.ndim != 1 or not len(offsets) or offsets.dtype.kind not in "iu":
        return False
    return offsets[0] == 0 and offsets[-1] == count and bool((offsets[1:] >= offsets[:-1]).all())


@dataclasses.dataclass(frozen=True, eq=False)
class Ragged(Generic[Array]):
    """Rows of varying length: row r is `values[offsets[r] : offsets[r + 1]]`.

    `offsets` is int64, from 0 to `len(values)`. `[r]` gives one row's array; a slice or an array
    of rows gives a Ragged. Both fields are arrays or tensors of the view that gave it, which
    annotations can state: `Ragged[torch.Tensor]`.
    """

    values: Array
    offsets: Array

    @classmethod
    def from_lengths(cls, lengths: npt.ArrayLike, values: np.ndarray) -> Ragged[np.ndarray]:
        return cast(Any, cls)(values, offsets_of(lengths))

    @classmethod
    def from_rows(cls, rows: Sequence[npt.ArrayLike]) -> Ragged[np.ndarray]:
        """From lists or arrays. Raises ValueError unless they differ only in their length."""
        arrays = [np.asarray(row) if (own := text.encoded(row)) is None else own for row in rows]
        if not arrays or not all(array.ndim for array in arrays):
            raise ValueError("not every row is a list")
        filled = [array for array in arrays if len(array)] or arrays[:1]  # [] would be floats.
        if len({array.dtype.kind in "SUO" for array in filled}) > 1:
            raise ValueError("some rows are text and some are numbers")
        return cls.from_lengths([len(array) for array in arrays], np.concatenate(filled))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __iter__(self) -> Iterator[Array]:
        return (self.values[a:b] for a, b in itertools.pairwise(self.offsets.tolist()))

    @overload
    def __getitem__(self, rows: int | np.integer) -> Array: ...
    @overload
    def __getitem__(self, rows: slice | npt.ArrayLike) -> Ragged[Array]: ...
    def __getitem__(self, rows: slice | npt.ArrayLike) -> object:
        if isinstance(rows, slice):
            start, stop, step = rows.indices(len(self))
            if step == 1:
                offsets = self.offsets[start : max(start, stop) + 1]
                return Ragged(self.values[offsets[0] : offsets[-1]], offsets - offsets[0])
        elif not np.ndim(rows):
            row = range(len(self))[operator.index(cast(int, rows))]
            return self.values[self.offsets[row] : self.offsets[row + 1]]
        firsts, lengths = spans(Take(self, rows))
        return Ragged.from_lengths(lengths, gather_runs(self.values, firsts, lengths))

    @property
    def lengths(self) -> Array:
        return self.offsets[1:] - self.offsets[:-1]


def spans(take: Take) -> tuple[np.ndarray, np.ndarray]:
    """Where each row of a ragged Take starts in its table's values, and its length."""
    offsets, rows = take.table.offsets, slice(None) if take.rows is None else take.rows
    firsts = offsets[:-1][rows]
    return firsts, offsets[1:][rows] - firsts


def _items(column: Column) -> tuple[Dense, Column]:
    """A ragged column's values are the rows of a column of another kind."""
    dtype = object if column.is_text else column.dtype
    return text.TEXT if column.is_text else DENSE, Column(column.shape[1:], dtype)


class RaggedKind(Kind):
    def blank(self, column: Column, count: int) -> Ragged:
        kind, item = _items(column)
        return Ragged(kind.blank(item, 0), np.zeros(count + 1, np.int64))

    def join(self, parts: Sequence[Any], allocate: Allocate = np.empty) -> Ragged:
        lengths = np.concatenate([part.lengths for part in parts])
        return Ragged.from_lengths(lengths, DENSE.join([part.values for part in parts], allocate))

    def size(self, values: Any) -> int:
        return text.TEXT.size(values.values)

    def conform(self, values: Any, column: Column) -> Any:
        try:
            rows = values if isinstance(values, Ragged) else Ragged.from_rows(values)
        except (ValueError, TypeError):
            return None
        kind, item = _items(column)
        items = kind.conform(rows.values, item) if len(rows.values) else kind.blank(item, 0)
        if items is None or not valid_offsets(np.asarray(rows.offsets), len(items)):
            return None
        return Ragged(items, np.array(rows.offsets, np.int64))

    def hashed(self, values: Any, column: Column) -> tuple[np.ndarray, ...]:
        kind, item = _items(column)
        return values.offsets, *kind.hashed(values.values, item)

    def declared(self, values: Any, column: Column) -> Ragged:
        kind, item = _items(column)
        return Ragged(kind.declared(values.values, item), values.offsets)

    def assemble(self, column: Column, parts: Sequence[Placed], allocate: Allocate) -> Any:
        if column.is_text or any(take.rows is None for take, _ in parts):
            return super().assemble(column, parts, allocate)
        found = [spans(take) for take, _ in parts]
        lengths = np.empty(sum(len(slots) for _, slots in parts), np.int64)
        for (_, slots), (_, own) in zip(parts, found, strict=True):
            lengths[slots] = own
        offsets = offsets_of(lengths)
        out = allocate((int(offsets[-1]), *column.shape[1:]), column.dtype)
        for (take, slots), (firsts, own) in zip(parts, found, strict=True):
            check_cancelled()
            copy_runs(out, offsets[slots], take.table.values, firsts, own)
        return Ragged(out, offsets)


RAGGED = RaggedKind()
