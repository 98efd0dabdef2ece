"""What `towerfeed check` does with each framework's arrays. Making a view imports its framework."""

import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from towerfeed import Feed
from towerfeed.flags import program

Parts = list[dict[str, Any]]  # runs of a step's rows, in order


class View:
    """NumPy's. The other frameworks' views replace what differs.

    Attributes:
        towers: The `num_gpus` that its feed needs.
    """

    devices: Sequence[Any] = ("cpu",)
    towers = 0

    def steps(self, feed: Feed) -> Iterator[Parts]:
        return ([step] for step in feed.numpy())

    def keep_busy(self) -> None:
        """Queues work on the devices, so that what follows runs well after Python asks for it."""

    def copy(self, value: Any) -> Any:
        """A copy on the same device, made without waiting for it."""
        return value.copy()

    def fill(self, value: Any, number: int) -> Any:
        """`value` set to `number`, in its own memory if the framework allows that."""
        value[...] = number
        return value

    def wait_for(self, part: dict[str, Any]) -> None:
        """Returns once the rows are on their device."""

    def fetch(self, value: Any) -> np.ndarray:
        return np.asarray(value)


class TorchView(View):
    def __init__(self) -> None:
        import torch

        self._torch, self._gpus = torch, [f"cuda:{n}" for n in range(torch.cuda.device_count())]
        self.devices = self._gpus or ["cpu"]

    def steps(self, feed: Feed) -> Iterator[Parts]:
        world = len(self.devices)
        loaders = [feed.torch(device, (rank, world)) for rank, device in enumerate(self.devices)]
        while True:
            yield from map(list, zip(*loaders, strict=True))

    def keep_busy(self) -> None:
        for device in self._gpus:
            square = self._torch.ones(4096, 4096, device=device)
            square.mm(square)

    def copy(self, value: Any) -> Any:
        return value.clone()

    def wait_for(self, part: dict[str, Any]) -> None:
        if self._gpus:
            self._torch.cuda.current_stream(part["mask"].device).synchronize()

    def fetch(self, value: Any) -> np.ndarray:
        return value.cpu().numpy()


class JaxView(View):
    def __init__(self) -> None:
        import jax

        self.devices, self._wait = jax.devices(), jax.block_until_ready
        self._fill = jax.jit(lambda value, number: value * 0 + number, donate_argnums=0)

    def steps(self, feed: Feed) -> Iterator[Parts]:
        return ([step] for step in feed.jax())

    def fill(self, value: Any, number: int) -> Any:
        with warnings.catch_warnings(action="ignore"):  # A CPU cannot use every donated array.
            return self._fill(value, number)

    def wait_for(self, part: dict[str, Any]) -> None:
        self._wait(part)


class TensorFlowView(View):
    def __init__(self) -> None:
        program.start_tensorflow()
        import tensorflow as tf

        gpus = tf.config.list_logical_devices("GPU")
        self._tf, self.towers = tf, len(gpus)
        self.devices = [gpu.name.removeprefix("/device:") for gpu in gpus] or ["CPU:0"]

    def steps(self, feed: Feed) -> Iterator[Parts]:
        return feed.towers()

    def copy(self, value: Any) -> Any:
        with self._tf.device(value.device):
            return self._tf.raw_ops.DeepCopy(x=value)

    def fill(self, value: Any, number: int) -> Any:
        with self._tf.device(value.device):
            return value * 0 + number

    def wait_for(self, part: dict[str, Any]) -> None:
        part["mask"].numpy()


VIEWS = {"numpy": View, "torch": TorchView, "jax": JaxView, "tensorflow": TensorFlowView}
