"""`towerfeed check`: whether each installed framework gets the right batches on every device."""

import importlib.util
import logging
import multiprocessing
import time
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from absl.flags import FlagValues

from towerfeed import Feed, Recipe, from_arrays
from towerfeed.flags import program

_ROWS_A_DEVICE = 256
_ROUND = 12  # steps taken before any is looked at, so that the devices may fall behind
_PACE = 0.01  # seconds
_JUNK = 7

Parts = list[dict[str, Any]]  # runs of a step's rows, in order


class View:
    """What the check does with NumPy's arrays. A framework's view imports it when it is made.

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


class Report(NamedTuple):
    """`fault` is empty if all is well."""

    devices: str
    fault: str = ""
    steps: int = 0
    rate: float = 0
    waiting_share: float = 0

    def __str__(self) -> str:
        if self.fault:
            return f"FAILED on {self.devices}: {self.fault}"
        return (
            f"ok on {self.devices}: {self.steps} steps match; {self.rate:,.0f} images/s; "
            f"waiting {self.waiting_share:.0%} at {1000 * _PACE:.0f} ms a step"
        )


def _feed(devices: int, towers: int) -> Feed:
    rng, rows = np.random.default_rng(0), 10_000
    images = rng.integers(0, 256, (rows, 32, 32, 3), np.uint8)
    source = from_arrays({"image": images, "label": rng.integers(0, 10, rows, np.int32)})
    return Feed(source, _ROWS_A_DEVICE * devices, towers, 0, recipe=Recipe(shift=4, flip=True))


def _each(function: Any, parts: Parts, *arguments: Any) -> Parts:
    return [{name: function(value, *arguments) for name, value in part.items()} for part in parts]


def _difference(view: View, parts: Parts, right: dict[str, np.ndarray]) -> str:
    if any(part.keys() != right.keys() for part in parts):
        return f"has the columns {sorted(parts[0])}"
    for name, values in right.items():
        if not np.array_equal(np.concatenate([view.fetch(part[name]) for part in parts]), values):
            return f"differs in {name!r}"
    return ""


def _fault(view: View, steps: Iterator[Parts], answers: Iterator[Any], first: int) -> str:
    """What went wrong in a round. Of each three steps, one is held, overwritten, and dropped."""
    kept: list[list[tuple[str, Parts, bool]]] = []
    for number in range(_ROUND):
        view.keep_busy()
        parts = next(steps)
        kept.append([("as it arrived", _each(view.copy, parts), False)])
        if number % 3 == 0:
            kept[-1].append(("after it was held", parts, False))
        elif number % 3 == 1:
            kept[-1].append(("after it was overwritten", _each(view.fill, parts, _JUNK), True))
    for number, versions in enumerate(kept, first):
        answer = next(answers)
        for when, parts, junk in versions:
            right = {n: np.full_like(v, _JUNK) for n, v in answer.items()} if junk else answer
            if found := _difference(view, parts, right):
                return f"step {number}, {when}, {found}"
    return ""


def _timed(view: View, steps: Iterator[Parts], seconds: float, pause: float) -> tuple[float, float]:
    """Steps a second, and the share of the time spent waiting for them."""
    count, waited, start = 0, 0.0, time.perf_counter()
    while not count or time.perf_counter() - start < seconds:
        before = time.perf_counter()
        for part in next(steps):
            view.wait_for(part)
        count, waited = count + 1, waited + time.perf_counter() - before
        if pause:
            time.sleep(pause)
    elapsed = time.perf_counter() - start
    return count / elapsed, waited / elapsed


def examine(view: View, seconds: float) -> Report:
    """Comparing with NumPy, the rate and the waiting each get a third of the time."""
    feed, devices = _feed(len(view.devices), view.towers), ", ".join(map(str, view.devices))
    steps, answers = view.steps(feed), feed.numpy()
    compared, deadline = 0, time.perf_counter() + seconds / 3
    while not compared or time.perf_counter() < deadline:
        if fault := _fault(view, steps, answers, compared):
            return Report(devices, fault)
        compared += _ROUND
    del answers
    _timed(view, steps, seconds / 10, 0)  # Uses up what was read ahead.
    rate = _timed(view, steps, seconds / 3, 0)[0] * feed.batch_size
    return Report(devices, "", compared, rate, _timed(view, steps, seconds / 3, _PACE)[1])


def _examine_named(name: str, seconds: float) -> Report:
    logging.getLogger("towerfeed").setLevel(logging.ERROR)  # This consumer is meant to wait.
    return examine(VIEWS[name](), seconds)


def _examine_in_subprocess(name: str, seconds: float) -> Report:
    """In a process of its own, since each framework keeps the GPUs' memory, and may crash."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        try:
            return pool.submit(_examine_named, name, seconds).result()
        except Exception as error:
            return Report("its devices", f"{type(error).__name__}: {error}")


def _installed(name: str) -> bool:
    return importlib.util.find_spec(name) is not None


def run(flags: FlagValues) -> int:
    failed = False
    for name in VIEWS:
        report = _examine_in_subprocess(name, flags.seconds) if _installed(name) else None
        print(f"{name:<11} {report or 'not installed'}", flush=True)
        failed |= bool(report and report.fault)
    return int(failed)
