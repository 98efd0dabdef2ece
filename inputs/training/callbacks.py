"""The Keras callbacks that save a run, and take it up again within an epoch.

They hold the model themselves: on JAX, each use of `Callback.model` copies the training state
back into the variables, which only a save needs.
"""

from collections.abc import Sequence
from typing import Any

import keras

from towerfeed.inputs.training.checkpoint import Checkpoint


def with_checkpoints(
    callbacks: Sequence[Any], model: keras.Model, checkpoint: Checkpoint, steps: int, every: int
) -> list[Any]:
    """`callbacks` with ours around them, for epochs of `steps` steps."""
    # A save follows what callbacks do at an epoch's end, such as lowering the learning rate,
    # except for swapping in the averaged weights, which a new run would not swap back.
    swaps = [i for i, callback in enumerate(callbacks) if getattr(callback, "swap_on_epoch", False)]
    at = min(swaps, default=len(callbacks))
    found = [*callbacks[:at], _Saver(checkpoint, steps, every), *callbacks[at:]]
    if not checkpoint.step % steps:
        return found
    rest = _RestOfEpoch(model, checkpoint, steps - checkpoint.step % steps)
    carry_on = keras.callbacks.LambdaCallback(on_epoch_end=rest.carry_on)
    return [carry_on, *found, rest]


class _Saver(keras.callbacks.Callback):
    def __init__(self, checkpoint: Checkpoint, steps: int, every: int) -> None:
        super().__init__()
        self._checkpoint, self._steps, self._every = checkpoint, steps, every
        self._before_epoch = self._done = self._saved = checkpoint.step

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._done = self._before_epoch + batch + 1
        # An epoch's last step waits for validation and logging, or a kill would skip those.
        if self._done - self._saved >= self._every and self._done % self._steps:
            self._save()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._before_epoch = self._done
        self._save()

    def _save(self) -> None:
        _ = self.model
        self._checkpoint.save(step=self._done)
        self._saved = self._done


class _RestOfEpoch(keras.callbacks.Callback):
    """Ends the first epoch after `left` steps, since Keras cannot start within one.

    `stop_training` ends an epoch. It ends the run too, unless `carry_on` takes it back before
    any other callback can set it at the epoch's end.
    """

    def __init__(self, model: keras.Model, checkpoint: Checkpoint, left: int) -> None:
        super().__init__()
        self._trained, self._checkpoint, self._left = model, checkpoint, left
        self._first, self._stopped = True, False

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if self._first:  # The file already holds what callbacks do at this epoch's beginning.
            self._checkpoint.reload()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if self._first and batch + 1 >= self._left and not self._trained.stop_training:
            self._trained.stop_training = self._stopped = True

    def on_test_begin(self, logs: Any = None) -> None:
        if self._stopped:
            self.carry_on()

    def carry_on(self, *_: Any, **__: Any) -> None:
        if self._stopped:
            self._trained.stop_training = False
        self._first = self._stopped = False


class TorchRandomState(keras.callbacks.Callback):
    """PyTorch's global generators, from which Keras' unseeded dropout draws on that backend.

    A loaded state takes effect at the next step, since starting a DataLoader also draws.
    """

    def __init__(self) -> None:
        super().__init__()
        self._loaded: dict[str, Any] = {}

    def state_dict(self) -> dict[str, Any]:
        import torch

        gpu = {"cuda": torch.cuda.get_rng_state()} if torch.cuda.is_initialized() else {}
        return {"cpu": torch.get_rng_state()} | gpu

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._loaded = state

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        import torch

        state, self._loaded = self._loaded, {}
        if "cpu" in state:
            torch.set_rng_state(state["cpu"])
        if "cuda" in state and torch.cuda.is_initialized():
            torch.cuda.set_rng_state(state["cuda"])
