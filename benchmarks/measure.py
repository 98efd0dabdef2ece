"""Interleaved rounds, and the table that reports them."""

import contextlib
import dataclasses
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

BATCH = 1024
PEER_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "peers")


@dataclasses.dataclass(frozen=True)
class Settings:
    """`scale` shrinks every data set, for checking that the benchmark runs.

    Without real `photos`, a `corpus`, `coco`'s files, `sounds` or `videos`, they are made up.
    """

    rounds: int
    seconds: float
    scale: float
    peers: Mapping[str, Sequence[str]]
    photos: str | None = None
    peer_folder: str = PEER_FOLDER
    peer_pythons: Sequence[str] = ()
    corpus: str | None = None
    coco: str | None = None
    sounds: Sequence[str] = ()
    videos: Sequence[str] = ()

    def rows(self, full: float) -> int:
        return max(2 * BATCH, round(full * self.scale))


class Rate:
    """Each call measures rows a second. `cpu` collects the process's CPU microseconds a row."""

    def __init__(
        self, steps: Iterable[Any], rows: int, settings: Settings, longer: int = 1
    ) -> None:
        self._steps, self._rows, self._seconds = iter(steps), rows, settings.seconds * longer
        self.cpu: list[float] = []
        next(self._steps)
        self._run(self._seconds)  # Caches and buffers fill.

    def _run(self, seconds: float) -> tuple[int, float]:
        rows, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < seconds or not rows:
            next(self._steps)
            rows += self._rows
        return rows, elapsed

    def __call__(self) -> float:
        self._run(self._seconds / 4)  # Uses up what was prefetched while others ran.
        cpu = time.process_time()
        rows, elapsed = self._run(self._seconds)
        self.cpu.append(1e6 * (time.process_time() - cpu) / rows)
        time.sleep(self._seconds / 10)  # Lets its prefetching stop before the next one starts.
        return rows / elapsed


@contextlib.contextmanager
def place(work: str) -> Iterator[str]:
    """A folder for one section's shards, with the indexes and Hugging Face's cache in it too."""
    with tempfile.TemporaryDirectory(dir=work) as folder:
        caches = {"TOWERFEED_CACHE": f"{folder}/.index", "HF_HOME": f"{folder}/.hf"}
        with mock.patch.dict(os.environ, caches, HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1"):
            yield folder


def seconds_of(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def interleave(contenders: Mapping[str, Callable[[], Any]], rounds: int) -> dict[str, np.ndarray]:
    """Each contender's result in each round. A round runs them all, so drift hits them alike."""
    results = [[measure() for measure in contenders.values()] for _ in range(rounds)]
    return {name: np.array([row[i] for row in results]) for i, name in enumerate(contenders)}


class Figure(NamedTuple):
    """A line of the report, with a value for each round and perhaps a target for their median."""

    name: str
    values: Any
    at_least: float | None = None
    at_most: float | None = None

    @property
    def median(self) -> float:
        return statistics.median(np.ravel(self.values))

    def __str__(self) -> str:
        low, high, target = np.min(self.values), np.max(self.values), ""
        if self.at_least is not None:
            target = f"≥ {_number(self.at_least)}: " + _verdict(self.median >= self.at_least)
        if self.at_most is not None:
            target = f"≤ {_number(self.at_most)}: " + _verdict(self.median <= self.at_most)
        spread = f"{_number(low)} to {_number(high)}" if np.size(self.values) > 1 else ""
        return f"| {self.name} | {_number(self.median)} | {spread} | {target} |"


def _verdict(met: bool) -> str:
    return "met" if met else "**missed**"


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 99.5 else f"{value:.3g}"
