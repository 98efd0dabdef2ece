"""Work on whole batches, whatever kinds of column they hold."""

from collections.abc import Sequence

import numpy as np

from towerfeed.inputs.base.buffers import Allocate
from towerfeed.inputs.columns.kind import DENSE, Kind
from towerfeed.inputs.columns.packed_text import PackedText
from towerfeed.inputs.columns.ragged import RAGGED, Ragged
from towerfeed.inputs.columns.schema import Batch, Column, Schema
from towerfeed.inputs.columns.sparse import SPARSE, SparseRows
from towerfeed.inputs.columns.text import TEXT

# Other values are arrays.
_JOINED_BY: dict[type, Kind] = {SparseRows: SPARSE, Ragged: RAGGED, PackedText: TEXT}


def kind_of(column: Column) -> Kind:
    return (
        SPARSE if column.sparse else RAGGED if column.ragged else TEXT if column.is_text else DENSE
    )


def count_rows(batch: Batch) -> int:
    return len(next(iter(batch.values())))


def blank(schema: Schema, count: int) -> Batch:
    """`count` rows of zeros, or empty ones."""
    return {name: kind_of(column).blank(column, count) for name, column in schema.items()}


def join(batches: Sequence[Batch], allocate: Allocate = np.empty) -> Batch:
    """The rows of `batches`, one after another."""
    if len(batches) == 1:
        return batches[0]
    return {
        name: _JOINED_BY.get(type(first), DENSE).join([batch[name] for batch in batches], allocate)
        for name, first in batches[0].items()
    }


def cut(batch: Batch, start: int, stop: int) -> Batch:
    """A run of rows, without a copy."""
    return {name: values[start:stop] for name, values in batch.items()}


def pick(batch: Batch, rows: np.ndarray) -> Batch:
    """The given rows of a batch, with no copy when they are all of it."""
    if len(rows) == count_rows(batch) and np.array_equal(rows, np.arange(len(rows))):
        return batch
    return {name: values[rows] for name, values in batch.items()}


def declared(batch: Batch, schema: Schema) -> Batch:
    """The columns with exactly the dtypes in `schema`, wherever that changes no value."""
    return {n: kind_of(schema[n]).declared(values, schema[n]) for n, values in batch.items()}


def mean_row_bytes(batch: Batch, schema: Schema) -> int:
    """The decoded size of a row, with the mean of `batch` for columns in which it varies."""
    fixed = sum(column.nbytes for column in schema.values())
    varying = [kind_of(c).size(batch[name]) for name, c in schema.items() if not c.nbytes]
    return max(1, fixed) + sum(varying) // max(1, count_rows(batch))
