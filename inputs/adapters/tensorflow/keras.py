"""A feed as the tuples that Keras takes.

They have no padding rows. Keras divides a loss by the rows in its batch and does not weight plain
metrics, so a padding row would distort both, whatever its weight.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import tensorflow as tf

from towerfeed.inputs.adapters.resolved import ResolvedFeed
from towerfeed.inputs.adapters.tensorflow.dataset import Pipeline
from towerfeed.inputs.adapters.tensorflow.keras_datasets import (
    TracedBySize,
    Weighted,
    is_none,
    sample_weights,
)
from towerfeed.inputs.adapters.tensorflow.tensors import Tensors, as_written
from towerfeed.inputs.base.messages import warn
from towerfeed.inputs.columns.roles import column_with, stored_layout
from towerfeed.inputs.columns.schema import Role
from towerfeed.inputs.runtime.schedule import Schedule

Keys: TypeAlias = "str | Sequence[Keys] | Mapping[str, Keys] | None"

CANNOT_TAKE = "Keras cannot take"


def keras_batches(
    feed: ResolvedFeed, x: Any, y: Any, weight: Any, transpose: bool | None, num_gpus: int
) -> tf.data.Dataset:
    """(x, y, sample_weight) with images channels last, and without padding rows."""
    if transpose not in (None, True, False):
        raise ValueError(f"transpose must be True, False or None, not {transpose!r}.")
    pipeline = Pipeline(feed)
    schedule, steps = pipeline.feed.schedule, pipeline.dataset()
    specs = steps.element_spec

    def default(role: Role, *released: str) -> str:
        names = *released, column_with(schedule.schema, role)  # Releases chose by these names.
        return next((name for name in names if name and name in specs), released[0])

    x = _keys("x", default(Role.IMAGE, "images", "image") if x is None else x, specs)
    y = default(Role.LABEL, "labels", "label", "segmentation") if y is None else y
    y, weight = _keys("y", y, specs), None if weight is None else _keys("weight", weight, specs)
    if tf.nest.is_nested(weight) and _outline(weight) != _outline(y):
        raise ValueError(f"weight must be one key, or keys arranged as y={y!r}, not {weight!r}.")
    shown = {name: specs[name] for name in tf.nest.flatten((x, y))}
    planar = set() if transpose is False else _planar(schedule, shown, transpose is None)
    _check_kinds(shown)
    replicas = max(num_gpus, tf.distribute.get_strategy().num_replicas_in_sync)
    ones = weight is None and not feed.maps and (schedule.evaluate or not schedule.mask_errors)

    def convert(batch: Tensors) -> tuple[Any, ...]:
        def value(name: str | None) -> Any:
            if name is None:
                return None
            return tf.transpose(batch[name], [0, 2, 3, 1]) if name in planar else batch[name]

        inputs, targets, weights = tf.nest.map_structure(value, (x, y, weight))
        weights = sample_weights(inputs, targets, weights, batch["mask"])
        # Keras matches a dict of targets to a list of outputs, but not a dict of weights.
        return inputs, targets, None if ones and isinstance(weights, Mapping) else weights

    if schedule.evaluate or schedule.mask_errors:
        needed = {*tf.nest.flatten((x, y, weight)), "index", "mask"}
        steps = steps.map(as_written(lambda batch: {k: batch[k] for k in batch if k in needed}))
    if schedule.evaluate:
        steps = _evaluation_rows(steps, schedule, replicas)
    else:
        steps = _training_rows(steps, schedule, replicas)
    batches = steps.map(as_written(convert)).prefetch(2)
    if not tf.executing_eagerly():
        return batches
    several = len(tf.nest.flatten(y)) > 1 and tf.keras.backend.backend() == "tensorflow"
    if several and (schedule.evaluate or is_none(batches.element_spec[2])):
        return TracedBySize(batches)
    return Weighted(batches)


def _keys(role: str, keys: Any, specs: Mapping[str, Any]) -> Any:
    """Checked keys, with tuples for lists, whose tensors tf.data would stack."""
    if isinstance(keys, Mapping):
        return {name: _keys(role, part, specs) for name, part in keys.items()}
    if isinstance(keys, (list, tuple)):
        parts = [_keys(role, part, specs) for part in keys]
        return type(keys)(*parts) if hasattr(keys, "_fields") else tuple(parts)
    if not isinstance(keys, str) or keys not in specs:
        raise ValueError(
            f"This feed has no key {keys!r}. Choose {role} from {sorted(specs)}"
            + (", or pass y=() for no target." if role == "y" else ".")
        )
    return keys


def _outline(keys: Any) -> Any:
    return tf.nest.map_structure(lambda _: None, keys)


def _planar(schedule: Schedule, specs: Mapping[str, Any], says_guesses: bool) -> set[str]:
    """The keys whose channels come first."""
    found = set()
    for name, spec in specs.items():
        column = schedule.schema.get(schedule.chain.aliases.get(name, name))
        if column is None or len(column.shape) != 3:
            continue
        if (column.layout if None in column.shape else stored_layout(column)) != "CHW":
            continue
        if spec.shape.rank != 4 or spec.shape[1] != column.shape[0]:
            continue  # A map has already changed the layout.
        found.add(name)
        if says_guesses and column.layout is None:
            warn(
                f"Rows of {name!r} have shape {list(column.shape)}, like images with channels "
                "first, so Keras gets that axis last. Pass transpose=False to keep them as they "
                "are, or transpose=True if that is right."
            )
    return found


def _check_kinds(specs: Mapping[str, Any]) -> None:
    """Says how to avoid errors of Keras that name neither the key nor the cause."""
    strategy = tf.distribute.get_strategy().num_replicas_in_sync > 1
    for name, spec in specs.items():
        if strategy and (remedy := remedy_for_replicas(spec)):
            warn(f"{CANNOT_TAKE} {name!r} under a strategy. {remedy}")
        elif isinstance(spec, tf.SparseTensorSpec) and tf.config.get_visible_devices("GPU"):
            warn(
                f"{CANNOT_TAKE} the sparse {name!r} under XLA, which a GPU turns on, or under a "
                "strategy. Use towerfeed.fit, or on one GPU compile with jit_compile=False."
            )


def remedy_for_replicas(spec: Any) -> str | None:
    """What to do if Keras cannot average such a value over replicas, as it does a first batch."""
    if is_none(spec):
        return None
    if spec.dtype == tf.string:
        return "Turn the text into numbers in feed.map, or write a loop over feed.distribute."
    if isinstance(spec, tf.RaggedTensorSpec):
        return "Pad its rows with transforms.PadSequences, or write a loop over feed.distribute."
    if isinstance(spec, tf.SparseTensorSpec):
        return "Use towerfeed.fit, or apply tf.sparse.to_dense in feed.map."
    return "Use towerfeed.fit, or cast it in feed.map." if spec.dtype == tf.bool else None


def _training_rows(steps: tf.data.Dataset, schedule: Schedule, replicas: int) -> tf.data.Dataset:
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


def _evaluation_rows(steps: tf.data.Dataset, schedule: Schedule, replicas: int) -> tf.data.Dataset:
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
    items = [spec.shape[2:] for spec in specs if isinstance(spec, tf.RaggedTensorSpec)]
    if not all(shape.is_fully_defined() for shape in [*items, *(spec.shape[1:] for spec in dense)]):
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
