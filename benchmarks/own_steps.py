"""Users' own code after the order: MapRows beside a DataLoader, and the cost of MapBatch."""

import functools
import importlib.util
import io
import itertools
import math
import sys
import time
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import psutil
from PIL import Image

import towerfeed
from benchmarks import photos
from benchmarks.measure import BATCH, Figure, Rate, Settings, interleave
from towerfeed import transforms as T
from towerfeed.inputs.base.cores import cores

_PHOTO_BATCH = 64
_TURNS_AHEAD = 3  # more steps for each worker than either loader reads ahead
_IDLE_SECONDS = 0.4
_EPOCH_ROWS = 200_000  # No epoch of the DataLoader ends, which would make it wait.


@functools.cache
def _recipe() -> Any:
    transforms = importlib.import_module("torchvision.transforms")
    return transforms.Compose(
        [
            transforms.RandomResizedCrop(photos.SIDE),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            transforms.Normalize(photos.MEAN, photos.STD),
        ]
    )


def _load(row: dict[str, Any], _: object = None) -> dict[str, Any]:
    """Of a path, or of a file's bytes."""
    file = row["path"] if "path" in row else io.BytesIO(row["image"])
    with Image.open(file) as image:
        return {"image": _recipe()(image.convert("RGB")), "label": row["label"]}


class _Photos:
    def __init__(self, paths: list[str]) -> None:
        self._paths = paths

    def __len__(self) -> int:
        return _EPOCH_ROWS

    def __getitem__(self, row: int) -> dict[str, Any]:
        return _load({"path": self._paths[row % len(self._paths)], "label": row % 1000})


def _cpu_seconds() -> float:
    """Of this process and its workers."""
    family = [own := psutil.Process(), *own.children(recursive=True)]
    return sum(sum(process.cpu_times()[:2]) for process in family)


def _cpu_seconds_once_idle() -> float:
    before, after = -math.inf, _cpu_seconds()
    while after - before > _IDLE_SECONDS / 8:
        time.sleep(_IDLE_SECONDS)
        before, after = after, _cpu_seconds()
    return after


class _SlowRate:
    """As Rate, for steps so slow that those read ahead would last for much of a round.

    It counts whole turns of the workers, and `cpu` includes their time.
    """

    def __init__(self, steps: Iterable[Any], workers: int, seconds: float) -> None:
        self._steps, self._workers, self._seconds = iter(steps), workers, seconds
        self.cpu: list[float] = []
        self()
        self.cpu.clear()

    def _turn(self) -> int:
        return sum(len(step["image"]) for step in itertools.islice(self._steps, self._workers))

    def __call__(self) -> float:
        cpu, ahead = _cpu_seconds(), sum(self._turn() for _ in range(_TURNS_AHEAD))
        rows, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < self._seconds or not rows:
            rows += self._turn()
        # It has then read as far ahead as before, and leaves the cores to the next contender.
        self.cpu.append(1e6 * (_cpu_seconds_once_idle() - cpu) / (ahead + rows))
        return rows / elapsed


def _beside_a_dataloader(work: str, settings: Settings) -> Iterator[Figure]:
    import torch

    paths, workers = photos.paths_in(photos.folder_of(work, settings)), cores()
    size, seconds = max(4, round(_PHOTO_BATCH * settings.scale)), 2 * settings.seconds
    numbers = np.arange(_EPOCH_ROWS)
    listed = [paths[row % len(paths)] for row in numbers]
    sources = {
        "MapRows on paths": towerfeed.from_arrays({"path": listed, "label": numbers % 1000}),
        "MapRows on from_images": towerfeed.from_images(listed, labels=numbers % 1000),
    }
    data: Any = _Photos(paths)
    loaders: dict[str, Any] = {
        "DataLoader": torch.utils.data.DataLoader(data, size, shuffle=True, num_workers=workers)
    }
    for name, source in sources.items():
        recipe = T.MapRows(_load, processes=workers)
        loaders[name] = towerfeed.Feed(source, size, seed=1, recipe=recipe).torch("cpu")
    # The DataLoader comes first, so that it forks before there are threads.
    contenders = {name: _SlowRate(each, workers, seconds) for name, each in loaders.items()}
    rates = interleave(contenders, settings.rounds)
    for name, contender in contenders.items():
        yield Figure(f"torchvision's recipe, {workers} workers, {name}: images/s", rates[name])
        yield Figure(f"{name}: CPU microseconds an image", contender.cpu)
    for name in sources:
        loaders[name].close()
        yield Figure(f"{name}, over the DataLoader", rates[name] / rates["DataLoader"], at_least=1)


def _idle_map_batch(settings: Settings) -> Iterator[Figure]:
    rng, rows = np.random.default_rng(0), settings.rows(60_000)
    images = rng.integers(0, 256, (rows, 28, 28, 1), np.uint8)
    source = towerfeed.from_arrays({"image": images, "label": rng.integers(10, size=rows)})
    nothing = T.MapBatch(lambda batch, seeds: batch)
    cases: dict[str, list[towerfeed.Step]] = {
        "mnist's rows": [],
        "after Recipe()": [towerfeed.Recipe()],
    }
    for name, steps in cases.items():
        feeds = {
            key: towerfeed.Feed(source, BATCH, seed=1, recipe=recipe or None)
            for key, recipe in {"without": steps, "with": [*steps, nothing]}.items()
        }
        contenders = {key: Rate(feed.numpy(), BATCH, settings) for key, feed in feeds.items()}
        rates = interleave(contenders, settings.rounds)
        yield Figure(f"{name}, without MapBatch: rows/s", rates["without"])
        share = 100 * rates["with"] / rates["without"]
        yield Figure(f"{name}, with a MapBatch that does nothing: % of that", share, at_least=85)


def own_steps(work: str, settings: Settings) -> Iterator[Figure]:
    """Your own code as steps"""
    if importlib.util.find_spec("torchvision"):
        yield from _beside_a_dataloader(work, settings)
    else:
        print("Not installed, so left out: torchvision", file=sys.stderr)
    yield from _idle_map_batch(settings)
