"""`model.fit` on a feed, with exact resumption."""

import os
from collections.abc import Sequence
from typing import Any

import keras

from towerfeed.inputs.base.checks import integer
from towerfeed.inputs.feed import Feed
from towerfeed.inputs.files import storage
from towerfeed.inputs.training.batches import batches_for, scope_of
from towerfeed.inputs.training.callbacks import TorchRandomState, with_checkpoints
from towerfeed.inputs.training.checkpoint import Checkpoint


def fit(
    model: keras.Model,
    feed: Feed,
    *,
    epochs: int = 1,
    steps_per_epoch: int | None = None,
    x: Any = None,
    y: Any = None,
    weight: Any = None,
    transpose: bool | None = None,
    validation_data: Any = None,
    checkpoint_dir: storage.PathLike | None = None,
    save_every: int = 500,
    callbacks: Sequence[Any] | None = (),
    **fit_arguments: Any,
) -> dict[str, list[float]]:
    """Trains a compiled model up to `epochs`, on any Keras backend, and returns this run's history.

    `x`, `y`, `weight` and `transpose` are those of `feed.keras`. They also apply to an evaluation
    feed that is given as `validation_data`, which is unweighted if it lacks the `weight` column.
    With `checkpoint_dir`, the model, the optimizer and the feed are saved together every
    `save_every` steps and after each epoch, and a later call carries on from that very step.
    Other arguments go to `model.fit`.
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
        checkpoint = _checkpoint_of(model, feed, checkpoint_dir, random)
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
    batches = batches_for(model, feed, **keys)
    if isinstance(validation_data, Feed):
        if isinstance(weight, str) and weight not in validation_data.dataset().element_spec:
            keys["weight"] = None
        validation_data = batches_for(model, validation_data, **keys)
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
    model: keras.Model, feed: Feed, folder: storage.PathLike, more: list[Any]
) -> Checkpoint:
    if not model.built or not model.compiled:
        raise ValueError("To resume, the model needs its variables. Build and compile it first.")
    if not model.optimizer.built:
        with scope_of(model):
            model.optimizer.build(model.trainable_variables)
    # Saved files depend on this order. The rest came later: the model's own SeedGenerators, and
    # the buffers of PyTorch modules in it, which Keras does not track.
    of_layers = [variable for layer in model.layers for variable in layer.variables]
    first = {id(v): v for v in [*model.weights, *of_layers, *model.optimizer.variables]}
    buffers = model.buffers() if keras.backend.backend() == "torch" else ()
    rest = {id(v): v for v in [*model.variables, *buffers] if id(v) not in first}
    return Checkpoint(folder, feed, [*first.values(), *more], _optional=rest.values())
