"""Runs `feed.map`'s functions on whole steps."""

import re
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from towerfeed.inputs.adapters.resolved import MapFunction
from towerfeed.inputs.adapters.tensorflow.tensors import Tensors, as_written
from towerfeed.inputs.base.cores import cores
from towerfeed.inputs.base.messages import warn
from towerfeed.inputs.runtime.producer import SEEDS

_STATEFUL_RANDOM = re.compile(
    r"Random(?!Index|Dataset)\w+|(Parameterized)?TruncatedNormal|Multinomial|Stateful[^P]\w+"
    r"|Rng\w*Skip|SampleDistortedBoundingBox(V2)?|Assign(Add|Sub)?VariableOp"
)


class Maps:
    """The functions, each traced once."""

    def __init__(self, functions: Sequence[MapFunction]) -> None:
        self._functions = [tf.function(_on_a_copy(function)) for function in functions]
        self._checked = False

    def applied(self, steps: tf.data.Dataset) -> tf.data.Dataset:
        """`steps`, which hold SEEDS, after the functions. No step follows one that failed."""

        def numbered(number: tf.Tensor, batch: Tensors) -> tuple[tf.Tensor, Tensors]:
            return number, self._apply(dict(batch))

        def in_turn(due: tf.Tensor, step: tuple[tf.Tensor, Tensors]) -> tuple[tf.Tensor, Tensors]:
            message = "This feed failed at an earlier step, and skips none. Start it again."
            with tf.control_dependencies([tf.debugging.Assert(due == step[0], [message])]):
                return due + 1, step[1]

        mapped = steps.enumerate().map(as_written(numbered), cores(), deterministic=True)
        self._checked = True
        return mapped.scan(tf.constant(0, tf.int64), as_written(in_turn))

    def _apply(self, batch: Tensors) -> Tensors:
        seeds, real = batch.pop(SEEDS), batch["mask"] > 0
        lent = [name for name, value in batch.items() if _is_text(value)]
        for function in self._functions:
            if not self._checked:
                _check_stateless(function.get_concrete_function(batch, seeds).graph)
            result = function(batch, seeds)
            if not isinstance(result, dict):
                raise ValueError("feed.map's function must return a dict of tensors.")
            batch = {name: batch[name] for name in ("index", "mask")} | result
            batch = {name: _with_rows(name, v, real.shape[0]) for name, v in batch.items()}
            seeds = seeds * 6364136223846793005 + 1442695040888963407  # Each function gets its own.
        for name in lent:  # Padding borrowed a real row's bytes for the functions alone.
            if name in batch and _is_text(value := batch[name]):
                where = tf.reshape(real, [-1] + [1] * (value.shape.rank - 1))
                batch[name] = tf.where(where, value, "")
        return batch


def _is_text(value: Any) -> bool:
    return isinstance(value, tf.Tensor) and value.dtype == tf.string and bool(value.shape.rank)


def _on_a_copy(function: MapFunction) -> MapFunction:
    def mapped(batch: Tensors, seeds: Any) -> Tensors:
        return function(dict(batch), seeds)  # tf.function refuses changes to its own arguments.

    return mapped


def _with_rows(name: str, value: Any, rows: int) -> Any:
    shape = getattr(value, "shape", tf.TensorShape([]))
    if shape.rank == 0 or not shape[:1].is_compatible_with([rows]):
        raise ValueError(
            f"feed.map's function gave {name!r} no first axis of {rows} rows, so towers cannot "
            "share it. Give every value one entry a row."
        )
    known = isinstance(value, tf.Tensor) and shape.rank
    return tf.ensure_shape(value, [rows, *shape[1:]]) if known else value


def _check_stateless(graph: tf.Graph) -> None:
    definition = graph.as_graph_def()
    nodes = [*definition.node, *(n for f in definition.library.function for n in f.node_def)]
    if found := next((node.op for node in nodes if _STATEFUL_RANDOM.fullmatch(node.op)), None):
        warn(
            f"feed.map's function uses the stateful op {found}, so its batches depend on threads "
            "and restarts, not only on the seed and the step. Use tf.random.stateless_* with the "
            "`seeds` that it is given."
        )
