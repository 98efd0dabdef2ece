"""Sample weights in the shapes that Keras can multiply with its losses."""

from typing import Any

import tensorflow as tf

from towerfeed.inputs.adapters.tensorflow import private
from towerfeed.inputs.adapters.tensorflow.tensors import as_written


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
