"""From the row dicts that users' Python makes, to columns."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from towerfeed.inputs.base.buffers import Allocate
from towerfeed.inputs.columns import text
from towerfeed.inputs.columns.batches import kind_of
from towerfeed.inputs.columns.ragged import Ragged
from towerfeed.inputs.columns.schema import Batch, Column, Schema, check_schema
from towerfeed.inputs.columns.values import as_array


def copied(row: Mapping[str, Any]) -> Batch:
    """A row as arrays of its own, in native byte order."""
    arrays = {name: as_array(name, value) for name, value in row.items()}
    return {name: np.array(a, a.dtype.newbyteorder("=")) for name, a in arrays.items()}


def infer_schema(sample: Sequence[Batch]) -> Schema:
    """The first row's columns, which vary in length where the other rows of `sample` show it."""
    schema = {}
    for name, first in sample[0].items():
        values = [row[name] for row in sample if name in row]
        filled = next((value for value in values if value.size), first)
        shape, dtype = filled.shape, text.narrowest(filled)
        shapes = {value.shape for value in values if value.shape != (0,)}
        if shape and len({s[1:] for s in shapes}) < 2 and any(v.shape != shape for v in values):
            shape = (None, *shape[1:])
        wide = dtype.kind == "S" and any(
            text.TEXT.holds(v) and not np.can_cast(text.narrowest(v), dtype) for v in values
        )
        schema[name] = Column(
            shape, object if wide or (dtype.kind == "S" and None in shape) else dtype
        )
    return check_schema(schema)


def sampled_row_bytes(sample: Sequence[Batch], schema: Schema) -> int:
    """The decoded size of a row, with the mean of `sample` for columns in which it varies."""
    varying = [row[n] for n, c in schema.items() if not c.nbytes for row in sample if n in row]
    total = sum(kind_of(Column((), value.dtype)).size(value) for value in varying)
    return max(1, sum(column.nbytes for column in schema.values()) + total // len(sample))


class Collector:
    """Copies `count` rows into columns. Threads may `put` different rows at once."""

    def __init__(self, schema: Schema, count: int, allocate: Allocate = np.empty) -> None:
        self._schema = schema
        self._types = {n: np.dtype(object) if c.is_text else c.dtype for n, c in schema.items()}
        self._columns: dict[str, Any] = {
            n: [None] * count if c.ragged else allocate((count, *c.shape), self._types[n])
            for n, c in schema.items()
        }

    def put(self, at: int, row: Mapping[str, Any]) -> str:
        """Stores a row, or says why it does not fit, in words that follow "the row"."""
        if row.keys() != self._schema.keys():
            return f"has the keys {list(row)}, not {list(self._schema)}"
        for name, column in self._schema.items():
            value, shape = as_array(name, row[name]), column.shape
            if column.ragged and value.ndim:
                shape = (len(value), *shape[1:])
                value = value if len(value) else np.empty(shape, self._types[name])
            if value.shape != shape:
                return f"has a {name!r} of shape {value.shape}, not {column.shape}"
            if column.ragged:
                target = self._columns[name][at] = np.empty(shape, self._types[name])
            else:
                target = self._columns[name][at, ...]
            fits = (value.dtype.kind in "SO") == column.is_text
            if fits:
                target[...] = value
                # Floats may round. Nothing else may change.
                exact = value.dtype == column.dtype or column.dtype.kind in "fcSO"
                fits = exact or np.array_equal(target, value)
            if not fits:
                found = text.narrowest(value)
                return f"has a {name!r} of {found} that {column.dtype} cannot hold"
        return ""

    def batch(self) -> Batch:
        return {
            name: Ragged.from_lengths(list(map(len, rows)), np.concatenate(rows))
            if isinstance(rows, list)
            else rows
            for name, rows in self._columns.items()
        }
