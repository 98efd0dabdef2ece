"""The standard ImageNet input, end to end through `feed.numpy()`, beside other loaders.

Batches are 128 uint8 images, cropped at random to 224 x 224 and flipped. towerfeed keeps neither
pixels nor an index of them, so every epoch costs what the first does. For all loaders the files
lie in the system's page cache.
"""

import concurrent.futures
import functools
import glob
import json
import logging
import multiprocessing
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np
from PIL import Image

import towerfeed
from benchmarks import gil, probe
from benchmarks.measure import Figure, Rate, Settings, interleave
from towerfeed import transforms

BATCH, SIDE = 128, 224
COPIES = 8  # The peers list each file so many times.
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
# Each peer's name in photos_peer.py: what it imports, and how many times its rate we must reach.
IN_PLACE = {
    "dali": ("nvidia.dali", 1.5),
    "pytorch": ("torch", 2),
    "tfdata-aliased": ("tensorflow", 1),
}
CONVERTED = {"ffcv": ("ffcv", 2)}
_MANY_CORES = 32
_GIL_BATCHES = BATCH, 1024
_MOST_ROUNDS = 3  # A peer takes up to 20 seconds to start, in each round.


def folder_of(work: str, settings: Settings) -> str:
    """`settings.photos`, or a folder of made-up ones of ImageNet's size and bits a pixel."""
    folder = settings.photos or os.path.join(work, "made-up-photos")
    if not os.path.exists(folder) and not settings.photos:
        rng = np.random.default_rng(0)
        os.makedirs(os.path.join(folder, "class"))
        for number in range(max(4, round(250 * settings.scale))):
            shapes = Image.fromarray(rng.integers(0, 256, (12, 16, 3), np.uint8))
            smooth = np.asarray(shapes.resize((500, 375) if number % 4 else (375, 500)))
            grainy = np.clip(smooth + rng.normal(0, 6, (*smooth.shape[:2], 1)), 0, 255)
            path = os.path.join(folder, "class", f"{number}.jpg")
            Image.fromarray(grainy.astype(np.uint8)).save(path, quality=96, subsampling="4:4:4")
    return folder


def paths_in(folder: str) -> list[str]:
    return sorted(glob.glob(os.path.join(glob.escape(os.path.abspath(folder)), "*", "*")))


def _listed(paths: list[str]) -> Any:
    rows = paths * max(COPIES, -(-BATCH // len(paths)))
    return towerfeed.from_images(rows, labels=np.arange(len(rows)) % 1000)


def _steps(source: Any, *more: Any, batch: int = BATCH) -> Iterator[Any]:
    recipe = [transforms.RandomResizedCrop(SIDE), transforms.RandomHorizontalFlip(), *more]
    return towerfeed.Feed(source, batch, seed=1, recipe=recipe).numpy()


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    """Runs in a new process, without TensorFlow."""
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context, logging.disable) as pool:
        return pool.submit(function, *arguments).result()


def _rate(open_source: Callable[[], Any], settings: Settings, cores: int, *more: Any) -> float:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    return Rate(_steps(open_source(), *more), BATCH, settings)()


def _peer_rate(command: list[str]) -> float:
    on_cpu = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    output = subprocess.run(command, capture_output=True, text=True, check=True, env=on_cpu).stdout
    return json.loads(output.splitlines()[-1])["images_per_s"]


def python_with(module: str, settings: Settings) -> str | None:
    check = f"import importlib.util as u; assert u.find_spec({module!r})"
    for python in [*settings.peer_pythons, sys.executable]:
        if not subprocess.run([python, "-c", check], capture_output=True).returncode:
            return python
    return None


def _peers(
    folder: str, settings: Settings, wanted: dict[str, Any]
) -> dict[str, Callable[[], float]]:
    """Those that an interpreter has. They read the photos in `folder`, as we do."""
    script = os.path.join(settings.peer_folder, "photos_peer.py")
    if not os.path.exists(script):
        return {}
    found = {}
    for peer, (module, _) in wanted.items():
        if python := python_with(module, settings):
            command = [python, script, peer, str(2 * settings.seconds), folder]
            found[peer] = functools.partial(_peer_rate, command)
        else:
            print(f"Not installed, so left out: {peer}", file=sys.stderr)
    return dict(found)


def _gil_shares(open_source: Callable[[], Any], settings: Settings) -> list[float]:
    """At each of _GIL_BATCHES. Part of Python's time is spent once a step, whatever its size."""
    sizes = [max(8, round(batch * settings.scale)) for batch in _GIL_BATCHES]
    rates = (Rate(_steps(open_source(), batch=n), n, settings, longer=3) for n in sizes)
    return [100 * gil.share(rate) for rate in rates]


def _gil_share_on(cores: int, open_source: Callable[[], Any], settings: Settings) -> float:
    """With the threads and calls that a feed chooses on so many cores, though there are fewer."""
    with mock.patch("os.sched_getaffinity", lambda _: range(cores)):
        size = max(8, round(BATCH * settings.scale))
        return 100 * gil.share(Rate(_steps(open_source(), batch=size), size, settings, longer=4))


def _contest(
    open_source: Callable[[], Any], folder: str, wanted: dict[str, Any], settings: Settings
) -> Iterator[Figure]:
    ours = Rate(_steps(open_source()), BATCH, settings)
    floats = _steps(open_source(), transforms.Normalize(MEAN, STD))
    peers, rounds = _peers(folder, settings, wanted), min(settings.rounds, _MOST_ROUNDS)
    normalised = "towerfeed with Normalize to float32"
    rates = interleave(
        {"towerfeed": ours, normalised: Rate(floats, BATCH, settings)} | peers, rounds
    )
    yield from (Figure(name, rate) for name, rate in rates.items())
    for peer in peers:
        yield Figure(f"towerfeed / {peer}", rates["towerfeed"] / rates[peer], wanted[peer][1])
    yield Figure("with Normalize / without", rates[normalised] / rates["towerfeed"], 0.85)
    yield Figure("CPU µs an image, towerfeed", ours.cpu)
    if len(os.sched_getaffinity(0)) > 1:
        runs = {str(n): functools.partial(apart, _rate, open_source, settings, n) for n in (1, 2)}
        by_cores = interleave(runs, rounds)
        yield Figure("two cores / one", by_cores["2"] / by_cores["1"], 1.7)
    for batch, share in zip(_GIL_BATCHES, apart(_gil_shares, open_source, settings), strict=True):
        yield Figure(f"% of CPU time that holds the GIL, batch {batch}", share, at_most=100 / 32)
    name = f"the same at batch {BATCH}, with the threads and calls of {_MANY_CORES} cores"
    yield Figure(name, apart(_gil_share_on, _MANY_CORES, open_source, settings), at_most=100 / 32)


def photos(work: str, settings: Settings) -> Iterator[Figure]:
    """Photos in place: images a second at batch 128, and ratios"""
    folder = folder_of(work, settings)
    open_source = functools.partial(_listed, paths_in(folder))
    yield from _contest(open_source, folder, IN_PLACE, settings)
    yield _with_timms_augment(open_source(), settings)


def _with_timms_augment(source: Any, settings: Settings) -> Figure:
    recipes = {"with": [transforms.RandAugment.timm("rand-m9-mstd0.5-inc1")], "without": []}
    runs = {name: Rate(_steps(source, *more), BATCH, settings) for name, more in recipes.items()}
    rates = interleave(runs, min(settings.rounds, _MOST_ROUNDS))
    return Figure("with timm's RandAugment / without", rates["with"] / rates["without"])


def photo_records(work: str, settings: Settings) -> Iterator[Figure]:
    """Photos converted at max_side=500, quality=90: images a second at batch 128, and ratios"""
    originals = folder_of(work, settings)
    source, folder = _listed(paths_in(originals)), os.path.join(work, "photo-records")
    start = time.perf_counter()
    towerfeed.write_records(source, folder, max_side=500, quality=90)
    yield Figure("converting", len(source) / (time.perf_counter() - start))
    stored = sum(entry.stat().st_size for entry in os.scandir(folder))
    yield Figure("size / the files' size", stored / sum(map(os.path.getsize, source.paths)))
    open_source = functools.partial(towerfeed.from_records, folder)
    yield from _contest(open_source, originals, CONVERTED, settings)


def _link(originals: list[str], folder: str, numbers: range) -> None:
    """Adds files as ImageNet names them, in 1,000 classes."""
    for number in numbers:
        label = f"n{number % 1000:08}"
        if number < 1000:
            os.makedirs(os.path.join(folder, label))
        path = os.path.join(folder, label, f"{label}_{number}.JPEG")
        os.link(originals[number % len(originals)], path)


def _run_folder(folder: str, seconds: float) -> tuple[float, float, float]:
    """Seconds to the first batch, the longest wait for a later one, and MB above the imports."""
    idle, start = probe.megabytes("VmRSS"), time.perf_counter()
    times = []
    for _ in _steps(towerfeed.from_images(folder)):
        times.append(time.perf_counter())
        if len(times) > 1 and times[-1] > times[0] + seconds:
            break
    return times[0] - start, np.diff(times).max(), probe.megabytes("VmHWM") - idle


def photo_folder(work: str, settings: Settings) -> Iterator[Figure]:
    """A large folder of photos (hard links), each time in a new process"""
    folder, copies = os.path.join(work, "linked-photos"), os.path.join(work, "copied-photos")
    os.makedirs(copies)
    paths = enumerate(paths_in(folder_of(work, settings))[:1000])
    originals = [shutil.copy(path, os.path.join(copies, str(number))) for number, path in paths]
    count = max(BATCH, round(100_000 * settings.scale))
    _link(originals, folder, range(count))
    rounds = min(settings.rounds, _MOST_ROUNDS)
    runs = [apart(_run_folder, folder, 5 * settings.seconds) for _ in range(rounds)]
    first, longest, peak = np.transpose(runs)
    yield Figure(f"{count:,} files: seconds to the first batch", first, at_most=3)
    yield Figure(f"{count:,} files: longest wait for a later batch, seconds", longest, at_most=0.5)
    yield Figure(f"{count:,} files: MB above the imports", peak, at_most=500)
    _link(originals, folder, range(count, 10 * count))
    first, _, larger = apart(_run_folder, folder, 5 * settings.seconds)
    yield Figure(f"{10 * count:,} files: seconds to the first batch", first)
    yield Figure("bytes for each further file", 1e6 * (larger - np.median(peak)) / (9 * count))
    shutil.rmtree(folder)
