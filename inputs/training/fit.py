"""`model.fit` on a feed, with exact resumption."""

from collections.abc import Sequence
from typing import Any

import keras

from towerfeed.inputs.base import storage
from towerfeed.inputs.base.checks import integer
from towerfeed.inputs.feed import Feed
from towerfeed.inputs.training.checkpoint import Checkpoint


class _Saver(keras.callbacks.Callback):
    def __init__(self, checkpoint: Checkpoint, every: int) -> None:
        super().__init__()
        self._checkpoint, self._every = checkpoint, every
        self._before_epoch = self._done = self._saved = 0

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._done = self._before_epoch + batch + 1
        if self._done - self._saved >= self._every:
            self._save()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._before_epoch = self._done
        self._save()

    def _save(self) -> None:
        if self._done > self._saved:
            self._checkpoint.save(self._done)
            self._saved = self._done


def fit(
    model: keras.Model,
    feed: Feed,
    *,
    epochs: int = 1,
    steps_per_epoch: int | None = None,
    x: Any = "images",
    y: Any = "labels",
    checkpoint_dir: storage.PathLike | None = None,
    save_every: int = 500,
    callbacks: Sequence[Any] = (),
    **fit_arguments: Any,
) -> dict[str, list[float]]:
    """Trains a built, compiled model up to `epochs`, and returns this run's history.

    With `checkpoint_dir`, the model, the optimizer and the feed are saved together every
    `save_every` steps and after each epoch, and a later call carries on from that very step.
    Other arguments go to `model.fit`.
    """
    if feed.evaluate:
        raise ValueError(
            "fit needs a training feed. Pass this one as validation_data=feed.keras()."
        )
    steps = integer("steps_per_epoch", steps_per_epoch or feed.steps_per_epoch, 1)
    done, callbacks = 0, list(callbacks)
    if checkpoint_dir is not None:
        if not model.built or not model.compiled:
            raise ValueError(
                "To resume, the model needs its variables. Build and compile it first."
            )
        if not model.optimizer.built:
            with model.distribute_strategy.scope():
                model.optimizer.build(model.trainable_variables)
        weights = [v for layer in model.layers for v in layer.variables]  # with dropout's seeds
        variables = {id(v): v for v in [*model.weights, *weights, *model.optimizer.variables]}
        checkpoint = Checkpoint(checkpoint_dir, feed, list(variables.values()))
        feed, done = checkpoint.feed, checkpoint.step
        callbacks.append(_Saver(checkpoint, integer("save_every", save_every, 1)))
    if steps % model.steps_per_execution or done % model.steps_per_execution:
        raise ValueError(
            f"steps_per_execution={model.steps_per_execution} must divide the {steps} steps of an "
            f"epoch and the {done} already taken, or Keras reads past the epoch's end."
        )
    history: dict[str, list[float]] = {}
    while done < epochs * steps:
        # Keras cannot start within an epoch, so a broken one is finished by a call of its own.
        epoch, taken = divmod(done, steps)
        last = epoch + 1 if taken else epochs
        result = model.fit(
            feed.keras(x, y),
            initial_epoch=epoch,
            epochs=last,
            steps_per_epoch=steps - taken,
            callbacks=callbacks,
            shuffle=False,
            **fit_arguments,
        )
        for name, values in result.history.items():
            history.setdefault(name, []).extend(values)
        if model.stop_training or last == epochs:
            break
        feed, done = feed.restore(feed.state(steps - taken)), last * steps
    return history
