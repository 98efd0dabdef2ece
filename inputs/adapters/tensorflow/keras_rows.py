"""Batches without padding, in sizes for which Keras' means are exact.

Keras divides a loss by the rows in its batch and does not weight plain metrics, so a padding row
would distort both, whatever its weight.
"""

import math
from typing import Any

import tensorflow as tf

from towerfeed.inputs.adapters.tensorflow.tensors import Tensors, as_written
from towerfeed.inputs.base.messages import warn
from towerfeed.inputs.runtime.schedule import Schedule


def training_rows(steps: tf.data.Dataset, schedule: Schedule, replicas: int) -> tf.data.Dataset:
    """One batch a step, without masked rows, but for those that give all replicas equal shares."""

    def cut(batch: Tensors) -> Tensors:
        real = _is_unmasked(batch)
        count = tf.math.count_nonzero(real)
        wanted = tf.minimum(tf.maximum(-(-count // replicas), 1) * replicas, schedule.batch_size)
        spare = tf.cumsum(tf.cast(~real, tf.int64)) <= wanted - count
        scale = tf.cast(wanted / tf.maximum(count, 1), batch["mask"].dtype)
        batch = batch | {"mask": batch["mask"] * scale}
        for name, value in batch.items():  # Keras refuses padding's label, -1, even at weight 0.
            if isinstance(value, tf.Tensor) and value.dtype.is_integer and value.shape.rank == 1:
                batch[name] = tf.where(real, value, tf.zeros_like(value))
        return _kept(batch, real | spare)

    return steps.map(as_written(cut)) if schedule.mask_errors else steps


def evaluation_rows(
    steps: tf.data.Dataset, schedule: Schedule, replicas: int, equal: bool
) -> tf.data.Dataset:
    """Each real row once, or all equally often. With `equal`, all batches have one size."""

    def cut(batch: Tensors) -> Tensors:
        real = batch["index"] >= 0  # `feed.map` may have put weights of its own in `mask`.
        return _kept(batch, real & _is_unmasked(batch) if schedule.mask_errors else real)

    assert schedule.order.span is not None
    rows, size = max(0, schedule.order.span.rows - schedule.position), schedule.batch_size
    batches = steps.take(-(-rows // size)).map(as_written(cut))
    # Steps that were each padded to their own longest row can be cut, but not joined.
    specs = steps.element_spec.values()
    joins = all(s.shape[1:].is_fully_defined() for s in specs if isinstance(s, tf.TensorSpec))
    if equal and rows % size and (rows > size):
        size = _equal_size(rows if joins else math.gcd(rows, size), size, replicas)
        if 4 * size < schedule.batch_size:
            warn(
                "With several targets, Keras reports each one's loss exactly only if all batches "
                f"are equal, so these {rows} rows come {size} at a time, which is slow. Evaluate "
                "a number of rows that a larger batch size divides."
            )
    if size < schedule.batch_size or (schedule.mask_errors and joins):
        batches = _rebatched(batches, size, joins)
    if schedule.mask_errors:
        batches = batches.filter(as_written(lambda batch: tf.size(batch["index"]) > 0))
    else:
        batches = batches.apply(tf.data.experimental.assert_cardinality(-(-rows // size)))
    first = min(rows, size)
    if first < schedule.batch_size and (copies := replicas // math.gcd(first, replicas)) > 1:
        warn(
            f"Keras needs a first batch that {replicas} replicas divide, so it gets these {rows} "
            f"rows {copies} times. Means, such as loss and accuracy, are exact; sums are not."
        )
        batches = batches.map(as_written(lambda batch: _repeated(batch, copies)))
    return batches


def _equal_size(rows: int, most: int, replicas: int) -> int:
    """The largest divisor of `rows` that stays within `most` when repeated for the replicas."""
    sizes = (n for n in range(min(rows, most), 1, -1) if not rows % n)
    return next((n for n in sizes if math.lcm(n, replicas) <= most), 1)


def _rebatched(batches: tf.data.Dataset, size: int, joins: bool) -> tf.data.Dataset:
    def cut(steps: tf.data.Dataset) -> tf.data.Dataset:
        dense = all(isinstance(spec, tf.TensorSpec) for spec in steps.element_spec.values())
        return steps.rebatch(size) if dense else steps.unbatch().batch(size)

    if joins:
        return cut(batches)
    return batches.flat_map(as_written(lambda batch: cut(tf.data.Dataset.from_tensors(batch))))


def _is_unmasked(batch: Tensors) -> tf.Tensor:
    mask = tf.cast(batch["mask"], tf.bool)
    return tf.reduce_any(mask, list(range(1, mask.shape.rank)))


def _kept(batch: Tensors, keep: tf.Tensor) -> Tensors:
    rows, whole = tf.where(keep)[:, 0], tf.reduce_all(keep)

    def pick(value: Any) -> Any:
        if isinstance(value, tf.RaggedTensor):
            return tf.gather(value, rows)
        if not isinstance(value, tf.SparseTensor):
            return tf.cond(whole, lambda: value, lambda: tf.gather(value, rows))
        entries = tf.gather(keep, value.indices[:, 0])
        indices, values = (tf.boolean_mask(p, entries) for p in (value.indices, value.values))
        places = tf.gather(tf.cumsum(tf.cast(keep, tf.int64)) - 1, indices[:, :1])
        sides = [value.shape[i] or value.dense_shape[i] for i in range(1, value.shape.rank)]
        shape = tf.stack([tf.size(rows, tf.int64), *sides])
        return tf.SparseTensor(tf.concat([places, indices[:, 1:]], 1), values, shape)

    return {name: pick(value) for name, value in batch.items()}


def _repeated(batch: Tensors, copies: int) -> Tensors:
    def repeat(value: Any) -> Any:
        if isinstance(value, tf.SparseTensor):
            return tf.sparse.concat(0, [value] * copies)
        return tf.concat([value] * copies, 0)

    return {name: repeat(value) for name, value in batch.items()}
