"""What a source's columns look like, and the containers that hold their rows."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

MAX_ROWS = 2**48
MAX_ROW_BYTES = 2**28
RESERVED = ("index", "mask")


@dataclasses.dataclass(frozen=True)
class Column:
    """The shape and type of one row of a column.

    `layout` is "HWC" or "CHW" for images. A `sparse` column has shape (width,) and is read as
    SparseRows. Text is fixed-width bytes (dtype "S8", say), and reaches TensorFlow as tf.string.
    """

    shape: tuple[int, ...]
    dtype: Any
    layout: str | None = None
    sparse: bool = False

    def __post_init__(self) -> None:
        dtype = np.dtype(getattr(self.dtype, "as_numpy_dtype", self.dtype))
        object.__setattr__(self, "shape", tuple(int(size) for size in self.shape))
        object.__setattr__(self, "dtype", dtype.newbyteorder("="))

    @property
    def nbytes(self) -> int:
        """Bytes a row, if dense."""
        return 0 if self.sparse else math.prod(self.shape) * self.dtype.itemsize

    def __str__(self) -> str:
        notes = [self.layout, "sparse" if self.sparse else None]
        return " ".join([str(self.dtype), str(list(self.shape)), *filter(None, notes)])


@dataclasses.dataclass(frozen=True, eq=False)
class SparseRows:
    """Compressed rows: row r is `columns` and `values` from `starts[r]` to `starts[r + 1]`."""

    starts: np.ndarray
    columns: np.ndarray
    values: np.ndarray

    @classmethod
    def from_lengths(cls, lengths: Any, columns: np.ndarray, values: np.ndarray) -> SparseRows:
        starts = np.zeros(len(lengths) + 1, np.int64)
        np.cumsum(lengths, out=starts[1:])
        return cls(starts, columns, values)

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __getitem__(self, rows: np.ndarray) -> SparseRows:
        first = self.starts[rows]
        lengths = self.starts[rows + 1] - first
        entries = ranges(first, lengths)
        return SparseRows.from_lengths(lengths, self.columns[entries], self.values[entries])

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.starts)

    @property
    def rows(self) -> np.ndarray:
        """The row of each entry."""
        return np.repeat(np.arange(len(self)), self.lengths)


Schema = dict[str, Column]
Batch = dict[str, Any]  # name -> np.ndarray or SparseRows, with rows along the first axis


class Take(NamedTuple):
    """`table[rows]`, not copied yet. With two-dimensional `rows`, each line is laid end to end."""

    table: Any
    rows: np.ndarray


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The concatenation of `arange(start, start + length)`."""
    ends = np.cumsum(lengths)
    return np.repeat(starts - ends + lengths, lengths) + np.arange(ends[-1] if len(ends) else 0)


def join(batches: Sequence[Batch]) -> Batch:
    """The rows of `batches`, one after another."""
    if len(batches) == 1:
        return batches[0]
    joined: Batch = {}
    for name, first in batches[0].items():
        parts = [batch[name] for batch in batches]
        if isinstance(first, SparseRows):
            fields = zip(
                *[(part.lengths, part.columns, part.values) for part in parts], strict=True
            )
            joined[name] = SparseRows.from_lengths(*map(np.concatenate, fields))
        else:
            joined[name] = np.concatenate(parts)
    return joined


def blank(schema: Schema, count: int) -> Batch:
    """`count` rows of zeros."""
    return {
        name: SparseRows.from_lengths(
            np.zeros(count, np.int64), np.zeros(0, np.int64), np.zeros(0, column.dtype)
        )
        if column.sparse
        else np.zeros((count, *column.shape), column.dtype)
        for name, column in schema.items()
    }


def check_schema(columns: Mapping[str, Any]) -> Schema:
    """Takes Columns, (shape, dtype) pairs or tf.TensorSpecs, and refuses what cannot be fed."""
    if not isinstance(columns, Mapping) or not columns:
        raise ValueError("A source needs a dict with at least one column, such as {'x': ...}.")
    schema = {}
    for name, column in columns.items():
        if not isinstance(name, str) or not name:
            raise ValueError(f"Column names must be strings, not {name!r}.")
        if name in RESERVED:
            raise ValueError(f"Every batch has its own {name!r} key. Rename the column {name!r}.")
        if not isinstance(column, Column):
            pair = (column.shape, column.dtype) if hasattr(column, "shape") else column
            column = Column(*pair)
        wide = column.dtype.type in (np.longdouble, np.clongdouble)
        if column.dtype.kind not in "biufcS" or wide or not column.dtype.itemsize:
            raise ValueError(
                f"Column {name!r} holds {column.dtype}, which TensorFlow cannot. "
                "Convert it to numbers or to fixed-width bytes."
            )
        if min(column.shape, default=1) < 1 or column.nbytes > MAX_ROW_BYTES:
            raise ValueError(
                f"Column {name!r} has rows of {column}; a row must hold between 1 item and "
                f"{MAX_ROW_BYTES >> 20} MiB. Check that rows lie along the first axis."
            )
        if column.layout not in (None, "HWC", "CHW"):
            raise ValueError(f"layout must be 'HWC' or 'CHW', not {column.layout!r}.")
        schema[name] = column
    return schema


def describe(schema: Schema) -> str:
    return ", ".join(f"{name}: {column}" for name, column in schema.items())
