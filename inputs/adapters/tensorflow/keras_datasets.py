"""Datasets that correct how Keras weights losses: by sample, by class, and by batch size."""

import collections
import functools
import inspect
from typing import Any

import tensorflow as tf

from towerfeed.inputs.adapters.tensorflow import private
from towerfeed.inputs.adapters.tensorflow.tensors import as_written

_FIELDS = ("x", "y", "sample_weight")


def is_none(spec: Any) -> bool:
    return isinstance(spec, type(tf.type_spec_from_value(None)))


def _rows(y: Any) -> tuple[int | None, ...]:
    """The rows of each replica."""
    target = tf.nest.flatten(y)[0]
    parts = target.values if isinstance(target, tf.distribute.DistributedValues) else [target]
    return tuple(part.shape[0] if getattr(part, "shape", None) else None for part in parts)


@functools.cache
def _batch_type(length: int) -> Any:
    """The tuple that Keras is given."""

    def tracing_type(batch: Any, context: Any) -> tf.types.experimental.TraceType:
        return private.trace_type_of(_traced_type(length, _rows(batch.y))(*batch), context)

    base = collections.namedtuple("Batch", _FIELDS[:length])  # type: ignore[misc]
    return type("Batch", (base,), {"__tf_tracing_type__": tracing_type})


@functools.cache
def _traced_type(length: int, rows: tuple[int | None, ...]) -> Any:
    """The tuple that stands for it in a trace, and from which a strategy makes each replica's."""

    def new(cls: Any, *parts: Any) -> tuple[Any, ...]:
        if len(rows) > 1 and _rows(parts[1]) == (0,):
            # Keras takes a loss of shape [0] for NaN, but one of shape [0, 1] for nothing.
            return parts[0], parts[1], tf.ones((1, 1))
        return tuple.__new__(cls, parts)

    name = "_".join(["Rows", *map(str, rows)])
    return type(name, (collections.namedtuple(name, _FIELDS[:length]),), {"__new__": new})


class _Named(private.WrappedDataset):
    @property
    def element_spec(self) -> Any:
        specs = self._wrapped.element_spec
        return _batch_type(len(specs))(*specs)


class TracedBySize(_Named):
    """(x, y, weight) or (x, y), for which Keras traces its step once for each number of rows.

    Keras weights each output's loss by the batch size that it knows while tracing. On meeting a
    second size, such as a short last batch, `tf.function` traces for any size, and Keras then
    counts a whole batch as one row. But traces of differently named tuples are never merged.

    tf.data spreads only a plain tuple over a function's arguments, so each method works on the
    plain dataset, and its result is wrapped again if it still holds such tuples.
    """

    @property
    def element_spec(self) -> Any:
        """A strategy builds its batches from this. Under one, Keras fails on a weight of None."""
        specs = super().element_spec
        return _batch_type(2)(*specs[:2]) if is_none(specs[-1]) else specs

    def __iter__(self) -> Any:
        return iter(_Named(self._wrapped))

    def map(self, map_func: Any, *arguments: Any, **options: Any) -> tf.data.Dataset:
        try:
            inspect.signature(map_func).bind(*self._wrapped.element_spec)
        except TypeError:  # It was written for `element_spec`, as a strategy's own function is.
            return super().map(map_func, *arguments, **options)
        return _on_plain_tuples(tf.data.Dataset.map)(self, map_func, *arguments, **options)


def _on_plain_tuples(method: Any) -> Any:
    def plain(value: Any) -> Any:
        return value._wrapped if isinstance(value, TracedBySize) else value

    @functools.wraps(method)
    def call(*arguments: Any, **options: Any) -> Any:
        result = method(*map(plain, arguments), **{k: plain(v) for k, v in options.items()})
        specs = result.element_spec if isinstance(result, tf.data.Dataset) else ()
        several = type(specs) is tuple and len(specs) in (2, 3) and tf.nest.flatten(specs[1])[1:]
        return TracedBySize(result) if several else result

    return call


for _name in dir(tf.data.Dataset):
    _method = inspect.getattr_static(tf.data.Dataset, _name)
    if inspect.isfunction(_method) and not _name.startswith("_") and _name != "map":
        setattr(TracedBySize, _name, _on_plain_tuples(_method))


def sample_weights(x: Any, y: Any, weight: Any, mask: tf.Tensor) -> Any:
    """`weight` times `mask`: one tensor if that suits every target, else one for each.

    `weight` is None, a tensor, or tensors arranged as `y` is.
    """

    def masked(values: Any) -> Any:
        return _product(tf.cast(values, tf.float32), mask)

    if tf.nest.is_nested(weight):
        return tf.nest.map_structure(lambda t, w: _for_target(masked(w), t, x), y, weight)
    weight = mask if weight is None else masked(weight)
    each = [_for_target(weight, target, x) for target in tf.nest.flatten(y)] or [weight]
    ranks = [values.shape.rank or 1 for values in each]
    if min(ranks) == max(ranks) or max(ranks) == 2:  # [rows, 1] also suits a loss of [rows].
        return each[ranks.index(max(ranks))]
    return tf.nest.pack_sequence_as(y, each)


def _for_target(weight: Any, target: Any, x: Any) -> Any:
    """A loss has the target's axes, or all but the last. Keras drops a weight's spare last axis,
    but it lines up the others from the right, so a row's weight needs them all."""
    rank, own = target.shape.rank or 1, weight.shape.rank or 1
    if rank == 2 and not (target.dtype.is_integer or _follows_an_input(target, x)):
        return weight  # Scores for classes, which give one loss a row.
    return _with_rank(weight, rank) if own == 1 or own < rank - 1 else weight


def _follows_an_input(target: Any, x: Any) -> bool:
    """Whether `target` has one value for each token or pixel of an input."""
    sides = target.shape[1:]
    return bool(sides.rank) and any(
        (each.shape.rank or 0) > sides.rank + (not each.dtype.is_integer)
        and each.shape[1 : 1 + sides.rank].is_compatible_with(sides)
        for each in tf.nest.flatten(x)
    )


def _with_rank(values: Any, rank: int) -> Any:
    for _ in range(rank - (values.shape.rank or rank)):
        values = tf.expand_dims(values, -1)
    return values


def _product(one: Any, two: Any) -> Any:
    rank = max(one.shape.rank or 1, two.shape.rank or 1)
    return _with_rank(one, rank) * tf.cast(_with_rank(two, rank), one.dtype)


class Weighted(private.WrappedDataset):
    """(x, y, weight) tuples that also take Keras' `class_weight`, which refuses any weight."""

    def map(self, map_func: Any, *arguments: Any, **options: Any) -> tf.data.Dataset:
        if not private.is_class_weighting(map_func):
            return super().map(map_func, *arguments, **options)

        def both(x: Any, y: Any, weight: Any) -> tuple[Any, ...]:
            # Keras would take the last axis of class numbers for scores.
            numbers = not tf.nest.is_nested(y) and y.dtype.is_integer and _follows_an_input(y, x)
            by_class = map_func(x, tf.expand_dims(y, -1) if numbers else y)[2]
            return x, y, _product(by_class, weight)

        return super().map(as_written(both), *arguments, **options)
