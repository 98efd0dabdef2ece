"""Each kind of column as TensorFlow holds it."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from towerfeed.inputs.columns.ragged import Ragged
from towerfeed.inputs.columns.schema import Column
from towerfeed.inputs.columns.sparse import SparseRows

Tensors = dict[str, Any]

as_written = tf.autograph.experimental.do_not_convert


def flat_types(column: Column) -> list[tf.DType]:
    dtype = tf.string if column.is_text else tf.as_dtype(column.dtype)
    return [tf.int64, dtype] if column.sparse or column.ragged else [dtype]


def flat_arrays(values: Any) -> list[np.ndarray]:
    """A column's values as arrays of `flat_types`."""
    if isinstance(values, SparseRows):
        return [np.stack([values.rows, values.columns], 1), values.values]
    return [values.offsets, values.values] if isinstance(values, Ragged) else [values]


def from_flat(flat: Iterator[tf.Tensor], column: Column, rows: int | None) -> Any:
    """The next tensors of `flat`, which were `flat_arrays`, as one value."""
    first = next(flat)
    if column.sparse:
        values = next(flat)
        first.set_shape([None, 2])
        values.set_shape([None])
        return tf.SparseTensor(first, values, [rows, *column.shape])
    if column.ragged:
        values = next(flat)
        first.set_shape([rows and rows + 1])
        values.set_shape(column.shape)
        return tf.RaggedTensor.from_row_splits(values, first, validate=False)
    first.set_shape([rows, *column.shape])
    return first


def to_numpy(name: str, value: Any) -> Any:
    """A tensor as a column's values, which may be changed."""
    if isinstance(value, tf.RaggedTensor) and value.ragged_rank == 1:
        return Ragged(value.values.numpy(), value.row_splits.numpy().astype(np.int64))
    if isinstance(value, tf.SparseTensor) and value.shape.rank == 2:
        ordered = tf.sparse.reorder(value)
        rows, columns = ordered.indices.numpy().T
        lengths = np.bincount(rows, minlength=value.shape[0])
        return SparseRows.from_lengths(lengths, columns.copy(), ordered.values.numpy())
    if not isinstance(value, tf.Tensor):
        raise ValueError(
            f"feed.map gave {name!r} as {value.shape}, ragged or sparse along several axes, which "
            "only TensorFlow's views can hold. Make the later axes dense."
        )
    return value.numpy()


def split_rows(batch: Tensors, count: int) -> tuple[Tensors, ...]:
    """A batch cut in `count` equal runs of rows."""
    rows = batch["mask"].shape[0] // count

    def split(value: Any) -> list[Any]:
        if isinstance(value, tf.RaggedTensor):
            return [_ragged_rows(value, part * rows, rows) for part in range(count)]
        if not isinstance(value, tf.SparseTensor):
            return tf.split(value, count)
        # tf.sparse.split logs a deprecation warning about its own code.
        indices, values, shapes = tf.raw_ops.SparseSplit(
            split_dim=0,
            indices=value.indices,
            values=value.values,
            shape=value.dense_shape,
            num_split=count,
        )
        if value.shape[1:].is_fully_defined():
            shapes = [[rows, *value.shape[1:]]] * count
        return list(map(tf.SparseTensor, indices, values, shapes))

    towers = zip(*map(split, batch.values()), strict=True)
    return tuple(dict(zip(batch, parts, strict=True)) for parts in towers)


def _ragged_rows(value: tf.RaggedTensor, first: int, rows: int) -> tf.RaggedTensor:
    splits = tf.ensure_shape(value.row_splits[first : first + rows + 1], [rows + 1])
    values = value.values[splits[0] : splits[-1]]
    return tf.RaggedTensor.from_row_splits(values, splits - splits[0], validate=False)
