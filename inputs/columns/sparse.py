"""Columns of wide rows that are mostly zeros."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from towerfeed.inputs.base.buffers import Allocate
from towerfeed.inputs.columns.kind import Kind
from towerfeed.inputs.columns.ragged import Ragged, offsets_of, valid_offsets
from towerfeed.inputs.columns.schema import Column


@dataclasses.dataclass(frozen=True, eq=False)
class SparseRows:
    """Compressed rows: row r is `columns` and `values` from `starts[r]` to `starts[r + 1]`."""

    starts: np.ndarray
    columns: np.ndarray
    values: np.ndarray

    @classmethod
    def from_lengths(
        cls, lengths: npt.ArrayLike, columns: np.ndarray, values: np.ndarray
    ) -> SparseRows:
        return cls(offsets_of(lengths), columns, values)

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __getitem__(self, rows: np.ndarray | slice) -> SparseRows:
        columns, values = (Ragged(part, self.starts)[rows] for part in (self.columns, self.values))
        return SparseRows(columns.offsets, columns.values, values.values)

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.starts)

    @property
    def rows(self) -> np.ndarray:
        """The row of each entry."""
        return np.repeat(np.arange(len(self)), self.lengths)


class Sparse(Kind):
    def blank(self, column: Column, count: int) -> SparseRows:
        starts = np.zeros(count + 1, np.int64)
        return SparseRows(starts, np.zeros(0, np.int64), np.zeros(0, column.dtype))

    def join(self, parts: Sequence[Any], allocate: Allocate = np.empty) -> SparseRows:
        fields = zip(*[(part.lengths, part.columns, part.values) for part in parts], strict=True)
        return SparseRows.from_lengths(*map(np.concatenate, fields))

    def size(self, values: Any) -> int:
        return values.columns.nbytes + values.values.nbytes

    def conform(self, values: Any, column: Column) -> Any:
        if not isinstance(values, SparseRows) or len(values.columns) != len(values.values):
            return None
        first, last = values.starts[0], values.starts[-1]
        rows = values[:] if 0 <= first <= last <= len(values.values) else None
        if rows is None or not valid_offsets(rows.starts, len(rows.values)):
            return None
        return SparseRows(rows.starts, rows.columns.copy(), rows.values.copy())

    def hashed(self, values: Any, column: Column) -> tuple[np.ndarray, ...]:
        return values.starts, values.columns, values.values

    def declared(self, values: Any, column: Column) -> SparseRows:
        return dataclasses.replace(values, values=values.values.astype(column.dtype, copy=False))


SPARSE = Sparse()
