"""Packed tokens beside Grain and a memory map, and the cost of weights and balance."""

import contextlib
import functools
import math
import os
import struct
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

import towerfeed
from benchmarks import data, probe
from benchmarks.measure import BATCH, Figure, Rate, Settings, interleave, seconds_of

LENGTH, ROWS = 2048, 64


def write_corpus(path: str, documents: int, filled: bool = True, median: int = 898) -> np.ndarray:
    """Writes Megatron's two files, with lengths like those of web text, and gives the offsets."""
    rng = np.random.default_rng(0)
    lengths = rng.lognormal(math.log(median), 0.9, documents).astype("<i4") + 1
    offsets = np.append(0, np.cumsum(lengths, dtype="<i8"))
    with open(path + ".idx", "wb") as file:
        file.write(b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, documents, documents + 1))
        for array in (lengths, 2 * offsets[:-1], np.arange(documents + 1, dtype="<i8")):
            file.write(array.data)
    with open(path + ".bin", "wb") as file:
        if filled:
            file.write(rng.integers(0, 50257, offsets[-1], np.uint16).data)
        file.truncate(2 * offsets[-1])
    return offsets


class _Documents:
    """What Grain reads: the same documents, from a memory map."""

    def __init__(self, path: str, offsets: np.ndarray) -> None:
        self._path, self._offsets = path, offsets

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __reduce__(self) -> tuple[Any, ...]:
        return _Documents, (self._path, self._offsets)

    @functools.cached_property
    def _tokens(self) -> np.ndarray:
        return np.asarray(np.memmap(self._path, np.uint16, "r"))

    def __getitem__(self, row: int) -> dict[str, np.ndarray]:
        return {"tokens": self._tokens[self._offsets[row] : self._offsets[row + 1]]}


def _grain(documents: _Documents, processes: int) -> Any:
    import grain

    shuffled = grain.MapDataset.source(documents).seed(0).shuffle().repeat()
    rows = shuffled.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
    packed = grain.experimental.ConcatThenSplitIterDataset(rows, length_struct={"tokens": LENGTH})
    batches = packed.batch(ROWS)
    if processes:
        batches = batches.mp_prefetch(grain.MultiprocessingOptions(processes, 2))
    return iter(batches)


def _slices(path: str) -> Iterator[np.ndarray]:
    """A plain array over the map, since slicing np.memmap itself is slower."""
    tokens, rng = np.asarray(np.memmap(path, np.uint16, "r")), np.random.default_rng(0)
    while True:
        starts = rng.integers(0, len(tokens) - LENGTH, ROWS).tolist()
        yield np.stack([tokens[start : start + LENGTH] for start in starts])


def _opening(path: str) -> tuple[float, float, float, float]:
    """Seconds and peak MB to open and pack, then seconds to a first batch at two steps."""
    towerfeed.pack(towerfeed.from_arrays({"t": [[1], []]}), 2).read([0])  # Compiles the kernels.
    idle, start = probe.megabytes("VmRSS"), time.perf_counter()
    packed = towerfeed.pack(towerfeed.from_token_file(path), LENGTH)
    seconds, peak = time.perf_counter() - start, probe.megabytes("VmHWM") - idle
    feed = towerfeed.Feed(packed, ROWS, seed=1)
    first, far = (
        min(seconds_of(functools.partial(next, feed.numpy(step))) for _ in range(5))
        for step in (0, 10**6)
    )
    return seconds, peak, first, far


def sequences(work: str, settings: Settings) -> Iterator[Figure]:
    """Packed rows of 2,048 tokens, 64 a batch: millions of tokens a second, and ratios"""
    path = os.path.join(work, "corpus")
    documents = _Documents(path + ".bin", write_corpus(path, settings.rows(200_000)))
    packed = towerfeed.pack(towerfeed.from_token_file(path), LENGTH)
    grains = {f"Grain, {n} processes": _grain(documents, n) for n in (0, os.cpu_count() or 1)}
    steps: dict[str, Any] = {
        "towerfeed": towerfeed.Feed(packed, ROWS, seed=1),
        "memory map": _slices(path + ".bin"),
    }
    with contextlib.ExitStack() as stack:
        for iterator in grains.values():
            stack.callback(iterator.close)
        timed = {
            name: Rate(each, ROWS * LENGTH, settings) for name, each in (steps | grains).items()
        }
        rates = interleave(timed, settings.rounds)
    yield from (Figure(name, rate / 1e6) for name, rate in rates.items())
    best = np.max([rates[name] for name in grains], 0)
    yield Figure("towerfeed / Grain's best", rates["towerfeed"] / best, 10)
    yield Figure("towerfeed / memory map", rates["towerfeed"] / rates["memory map"], 0.5)
    count = settings.rows(10**7)
    write_corpus(path + "-large", count, filled=False)
    runs = [
        probe.in_a_new_process(_opening, path + "-large", idle=None) for _ in range(settings.rounds)
    ]
    seconds, peak, first, far = np.transpose(runs)
    yield Figure(f"{count:,} documents: seconds to open and pack", seconds, at_most=5)
    yield Figure(f"{count:,} documents: peak bytes a document", 1e6 * peak / count, at_most=24)
    yield Figure("time to a first batch, at step 1,000,000 / at step 0", far / first)


def sampling(work: str, settings: Settings) -> Iterator[Figure]:
    """mnist-shaped rows of 1,000 classes: thousands a second at batch 1024, and ratios"""
    rng, count = np.random.default_rng(0), settings.rows(200_000)
    labels = np.append(np.arange(1000), rng.zipf(1.3, count - 1000) % 1000)
    images = data.Images("mnist", count).read(np.arange(count))["image"]
    source, recipe = (
        towerfeed.from_arrays({"image": images, "label": labels}),
        towerfeed.Recipe(shift=2),
    )
    options: dict[str, dict[str, Any]] = {
        "unweighted": {},
        "weights": {"weights": 1 / np.bincount(labels)[labels]},
        "balance": {"balance": "label"},
    }
    feeds = {
        n: towerfeed.Feed(source, BATCH, seed=1, recipe=recipe, **o) for n, o in options.items()
    }
    rates = interleave({n: Rate(f, BATCH, settings) for n, f in feeds.items()}, settings.rounds)
    yield from (Figure(name, rate / 1000) for name, rate in rates.items())
    for name in ("weights", "balance"):
        yield Figure(f"{name} / unweighted", rates[name] / rates["unweighted"], 0.5)
