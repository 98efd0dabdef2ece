"""`model.fit` on a feed, with exact resumption."""

import contextlib
import math
import os
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

from towerfeed.inputs.adapters.tensorflow.keras import CANNOT_TAKE, Keys, remedy_for_replicas
from towerfeed.inputs.adapters.tensorflow.keras_datasets import TracedBySize, Weighted
from towerfeed.inputs.adapters.tensorflow.tensors import as_written
from towerfeed.inputs.base.checks import integer
from towerfeed.inputs.base.extras import needs
from towerfeed.inputs.base.limits import MAX_BATCH_BYTES
from towerfeed.inputs.base.messages import warn
from towerfeed.inputs.feed import Feed
from towerfeed.inputs.files import storage
from towerfeed.inputs.state import Allow
from towerfeed.inputs.training.checkpoint import Checkpoint

with needs("tensorflow"):
    import keras
    import tensorflow as tf

    from towerfeed.inputs.training.callbacks import TorchRandomState, with_checkpoints


def fit(
    model: keras.Model,
    feed: Feed,
    *,
    epochs: int = 1,
    steps_per_epoch: int | None = None,
    x: Keys = None,
    y: Keys = None,
    weight: Keys = None,
    transpose: bool | None = None,
    validation_data: Feed | Iterable[object] | keras.utils.PyDataset | None = None,
    checkpoint_dir: storage.PathLike | None = None,
    save_every: int = 500,
    allow: Allow = (),
    callbacks: Sequence[keras.callbacks.Callback] | None = (),
    **fit_arguments: Any,
) -> dict[str, list[float]]:
    """Trains a compiled model up to `epochs`, on any Keras backend, and returns this run's history.

    `x`, `y`, `weight` and `transpose` are those of `feed.keras`. They also apply to an evaluation
    feed that is given as `validation_data`, which is unweighted if it lacks the `weight` column.
    With `checkpoint_dir`, the model, the optimizer and the feed are saved together every
    `save_every` steps and after each epoch, and a later call carries on from that very step.
    `allow` is what may differ from the saved run, as in `feed.restore`. Other arguments go to
    `model.fit`.
    """
    if feed.evaluate:
        raise ValueError("fit needs a training feed. Pass this one as validation_data.")
    if isinstance(validation_data, Feed) and not validation_data.evaluate:
        raise ValueError(
            "validation_data is a training feed, which never ends. Make it with "
            "feed.for_evaluation(source), or with evaluate=True."
        )
    if keras.backend.backend() != "tensorflow":  # Else tf.data would take the backend's GPUs.
        os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    steps = integer("steps_per_epoch", steps_per_epoch or feed.steps_per_epoch, 1)
    done, callbacks = 0, list(callbacks or ())
    if checkpoint_dir is not None:
        save_every = integer("save_every", save_every, 1)
        random = [TorchRandomState()] if keras.backend.backend() == "torch" else []
        checkpoint = _checkpoint_of(model, feed, checkpoint_dir, random, allow)
        feed, done = checkpoint.feed, checkpoint.step
        callbacks = with_checkpoints(random + callbacks, model, checkpoint, steps, save_every)
    if steps % model.steps_per_execution or done % model.steps_per_execution:
        raise ValueError(
            f"steps_per_execution={model.steps_per_execution} must divide the {steps} steps of an "
            f"epoch and the {done} already taken, or Keras reads past the epoch's end."
        )
    if done >= epochs * steps:
        if done and epochs:  # Keras ends a run so, after its last save. It applies `use_ema`.
            model.optimizer.finalize_variable_values(model.trainable_weights)
        return {}
    keys = {"x": x, "y": y, "weight": weight, "transpose": transpose}
    batches = _batches_for(model, feed, **keys)
    if isinstance(validation_data, Feed):
        if isinstance(weight, str) and weight not in validation_data.dataset().element_spec:
            keys["weight"] = None
        validation_data = _batches_for(model, validation_data, **keys)
    return model.fit(
        batches,
        initial_epoch=done // steps,
        epochs=epochs,
        steps_per_epoch=steps,
        validation_data=validation_data,
        callbacks=callbacks,
        **fit_arguments | {"shuffle": False},
    ).history


def _checkpoint_of(
    model: keras.Model, feed: Feed, folder: storage.PathLike, more: list[Any], allow: Allow
) -> Checkpoint:
    if not model.built or not model.compiled:
        raise ValueError("To resume, the model needs its variables. Build and compile it first.")
    if not model.optimizer.built:
        with _scope_of(model):
            model.optimizer.build(model.trainable_variables)
    # Saved files depend on this order. The rest came later: the model's own SeedGenerators, and
    # the buffers of PyTorch modules in it, which Keras does not track.
    of_layers = [variable for layer in model.layers for variable in layer.variables]
    first = {id(v): v for v in [*model.weights, *of_layers, *model.optimizer.variables]}
    buffers = model.buffers() if keras.backend.backend() == "torch" else ()
    rest = {id(v): v for v in [*model.variables, *buffers] if id(v) not in first}
    return Checkpoint(folder, feed, [*first.values(), *more], allow=allow, _optional=rest.values())


def _scope_of(model: keras.Model) -> Any:
    strategy = getattr(model, "distribute_strategy", None)  # Only TensorFlow's backend has one.
    # To enter the default strategy's scope within another's is an error.
    own = strategy is not None and strategy is not tf.distribute.get_strategy()
    return strategy.scope() if own else contextlib.nullcontext()  # type: ignore[union-attr]


def _batches_for(model: keras.Model, feed: Feed, **keys: Any) -> tf.data.Dataset:
    """`feed.keras()` in a form that the model's backend, compiler and strategy can take.

    Sparse rows turn XLA off, or are made dense where Keras cannot take them at all.
    """
    for role in ("y", "weight"):
        keys[role] = _in_output_order(model, keys[role])
    with _scope_of(model), warnings.catch_warnings():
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
