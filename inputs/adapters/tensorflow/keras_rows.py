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


def evaluation_rows(steps: tf.data.Dataset, schedule: Schedule, replicas: int) -> tf.data.Dataset:
    """Each real row once, or all equally often."""

    def cut(batch: Tensors) -> Tensors:
        real = batch["index"] >= 0  # `feed.map` may have put weights of its own in `mask`.
        return _kept(batch, real & _is_unmasked(batch) if schedule.mask_errors else real)

    assert schedule.order.span is not None
    rows, size = max(0, schedule.order.span.rows - schedule.position), schedule.batch_size
    batches = steps.take(-(-rows // size)).map(as_written(cut))
    if schedule.mask_errors:
        batches = _refilled(batches, size)
        batches = batches.filter(as_written(lambda batch: tf.size(batch["index"]) > 0))
    else:
        batches = batches.apply(tf.data.experimental.assert_cardinality(-(-rows // size)))
    if rows < size and (copies := replicas // math.gcd(rows, replicas)) > 1:
        warn(
            f"Keras needs a first batch that {replicas} replicas divide, so it gets these {rows} "
            f"rows {copies} times. Means, such as loss and accuracy, are exact; sums are not."
        )
        batches = batches.map(as_written(lambda batch: _repeated(batch, copies)))
    return batches


def _refilled(batches: tf.data.Dataset, size: int) -> tf.data.Dataset:
    specs = batches.element_spec.values()
    dense = [spec for spec in specs if isinstance(spec, tf.TensorSpec)]
    if not all(spec.shape[1:].is_fully_defined() for spec in dense):
        return batches  # Steps that were each padded to their own longest row cannot be joined.
    return batches.rebatch(size) if len(dense) == len(specs) else batches.unbatch().batch(size)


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
