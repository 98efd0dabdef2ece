"""`feed.keras()` in a form that a given model's backend, compiler and strategy can take."""

import contextlib
import math
import warnings
from typing import Any

import keras
import tensorflow as tf

from towerfeed.inputs.adapters.tensorflow.keras import CANNOT_TAKE, remedy_for_replicas
from towerfeed.inputs.adapters.tensorflow.keras_traces import TracedBySize
from towerfeed.inputs.adapters.tensorflow.keras_weights import Weighted
from towerfeed.inputs.adapters.tensorflow.tensors import as_written
from towerfeed.inputs.base.limits import MAX_BATCH_BYTES
from towerfeed.inputs.base.messages import warn
from towerfeed.inputs.feed import Feed


def scope_of(model: keras.Model) -> Any:
    strategy = getattr(model, "distribute_strategy", None)  # Only TensorFlow's backend has one.
    # To enter the default strategy's scope within another's is an error.
    own = strategy is not None and strategy is not tf.distribute.get_strategy()
    return strategy.scope() if own else contextlib.nullcontext()  # type: ignore[union-attr]


def batches_for(model: keras.Model, feed: Feed, **keys: Any) -> tf.data.Dataset:
    """Sparse rows turn XLA off, or are made dense where Keras cannot take them at all."""
    for role in ("y", "weight"):
        keys[role] = _in_output_order(model, keys[role])
    with scope_of(model), warnings.catch_warnings():
        warnings.filterwarnings("ignore", CANNOT_TAKE)
        batches, replicated = feed.keras(**keys), tf.distribute.has_strategy()
    specs, backend = tf.nest.flatten(batches.element_spec), keras.backend.backend()
    sparse = [spec for spec in specs if isinstance(spec, tf.SparseTensorSpec)]
    if (replicated and any(map(remedy_for_replicas, specs))) or (sparse and backend == "torch"):
        _check_dense(sparse, feed.batch_size)
        batches = batches.map(as_written(lambda *batch: tf.nest.map_structure(_dense, batch)))
        for spec in tf.nest.flatten(batches.element_spec):
            if remedy := remedy_for_replicas(spec):
                raise ValueError(f"{CANNOT_TAKE} {spec} on this model's devices. {remedy}")
        return batches if isinstance(batches, TracedBySize) else Weighted(batches)
    if sparse and backend == "tensorflow" and model.jit_compile:
        warn("XLA cannot take sparse rows, so this model now has jit_compile=False.")
        model.jit_compile = False
        model.train_function = model.test_function = model.predict_function = None
    return batches


def _in_output_order(model: keras.Model, keys: Any) -> Any:
    """Keras finds no weights by name for a list of outputs, so names become places."""
    names = getattr(model, "output_names", None) or ()
    if (
        isinstance(keys, dict)
        and set(keys) == set(names)
        and isinstance(model.output, list | tuple)
    ):
        return tuple(keys[name] for name in names)
    return keys


def _check_dense(sparse: list[tf.SparseTensorSpec], rows: int) -> None:
    size = rows * sum(math.prod(n or 1 for n in s.shape[1:]) * s.dtype.size for s in sparse)
    if size > MAX_BATCH_BYTES:
        raise ValueError(
            f"Keras needs these sparse rows dense, and a step would take {size >> 30} GiB, past "
            f"the limit of {MAX_BATCH_BYTES >> 30}. Lower batch_size, or write a loop over "
            "feed.distribute or feed.torch."
        )


def _dense(value: Any) -> Any:
    if isinstance(value, tf.SparseTensor):
        value = tf.ensure_shape(tf.sparse.to_dense(tf.sparse.reorder(value)), value.shape)
    return tf.cast(value, tf.uint8) if value is not None and value.dtype == tf.bool else value
