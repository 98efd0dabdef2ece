"""A feed as the tuples that Keras takes."""

import math
from typing import Any

import tensorflow as tf

from towerfeed.inputs.adapters.outlet import Outlet
from towerfeed.inputs.adapters.tensorflow.dataset import Pipeline
from towerfeed.inputs.adapters.tensorflow.tensors import Tensors, as_written
from towerfeed.inputs.base.messages import warn
from towerfeed.inputs.columns.layouts import stored_layout


def _first_rows(tensor: Any, count: tf.Tensor) -> Any:
    if not isinstance(tensor, tf.SparseTensor):
        return tensor[:count]
    size = tf.concat([[count], tensor.dense_shape[1:]], 0)
    cut = tf.sparse.slice(tensor, tf.zeros_like(size), size)
    return tf.SparseTensor(cut.indices, cut.values, tf.stack([count, *tensor.shape[1:]]))


def _repeated(batch: Any, copies: int) -> Any:
    def repeat(tensor: Any) -> Any:
        if isinstance(tensor, tf.SparseTensor):
            return tf.sparse.concat(0, [tensor] * copies)
        return tf.concat([tensor] * copies, 0)

    return tf.nest.map_structure(repeat, batch)


def keras_batches(
    outlet: Outlet, x: Any, y: Any, weight: Any, transpose: bool | None, num_gpus: int
) -> tf.data.Dataset:
    """(x, y, sample_weight) with images channels last, and without padding rows."""
    schedule, dataset = outlet.schedule, Pipeline(outlet).dataset()
    x, y = "images" if x is None else x, "labels" if y is None else y
    for name in tf.nest.flatten((x, y)):
        if name not in dataset.element_spec:
            raise ValueError(
                f"This feed has no key {name!r}. Choose x and y from "
                f"{sorted(dataset.element_spec)}."
            )
    shard, schema = schedule.order.span, schedule.schema
    columns = schema | {alias: schema[name] for alias, name in schedule.chain.aliases.items()}

    def convert(count: Any, batch: Tensors) -> tuple[Any, ...]:
        def value(name: str) -> Any:
            tensor, column = batch[name], columns.get(name)
            planar = column is not None and stored_layout(column) == "CHW"
            # A map may already have changed the layout.
            if column and planar and tensor.shape.rank == 4 and tensor.shape[1] == column.shape[0]:
                tensor = tf.transpose(tensor, [0, 2, 3, 1])
            if shard is None:
                return tensor
            # Keras divides its loss by the rows in a batch and does not weight plain metrics,
            # so padding would distort both, whatever its weight.
            return _first_rows(tensor, tf.minimum(count, size))

        return tf.nest.map_structure(value, (x, y, "mask"))

    if shard is None:
        return dataset.map(as_written(lambda batch: convert(None, batch))).prefetch(2)
    real, size = max(0, shard.stop - shard.start - schedule.position), schedule.batch_size
    counts = tf.data.Dataset.range(real, 0, -size)
    dataset = tf.data.Dataset.zip(counts, dataset).map(as_written(convert))
    replicas = max(num_gpus, tf.distribute.get_strategy().num_replicas_in_sync)
    if real < size and (copies := replicas // math.gcd(real, replicas)) > 1:
        warn(
            f"Keras needs a first batch that {replicas} replicas divide, so it gets these {real} "
            f"rows {copies} times. Means, such as loss and accuracy, are exact; sums are not."
        )
        dataset = dataset.map(as_written(lambda *batch: _repeated(batch, copies)))
    return dataset.prefetch(2)
