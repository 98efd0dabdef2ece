"""Start-up, memory, conversion and data larger than memory."""

import functools
import os
import shutil
from collections.abc import Iterator

import numpy as np

import towerfeed
from benchmarks import baselines, data, probe
from benchmarks.measure import BATCH, Figure, Rate, Settings, interleave, seconds_of
from towerfeed.datasets import mnist
from towerfeed.inputs.sources.blocks import SHUFFLE_BYTES

AFFNIST_ROW_BYTES = 40 * 40 + 4


def start(work: str, settings: Settings) -> Iterator[Figure]:
    """A new process, after importing TensorFlow, at batch 1024"""
    rows = settings.rows(data.ROWS["mnist"])
    stored, budget = data.records(work, "mnist", rows), 2 * rows * 785 / 1e6 + 400
    for name, folder, options, first in (
        ("mnist from records", stored, {}, 0),
        ("mnist from gzipped IDX", data.raw_mnist(work, rows), {}, 0),
        ("mnist at start_step=10**9", stored, {}, 10**9),
        ("MultiMNIST", stored, {"num_targets": 2}, 0),
    ):
        open_feed = functools.partial(data.feed, folder, "mnist", **options)
        runs = probe.fresh_runs(settings.rounds, open_feed, 0.02 if options else 30, first)
        yield Figure(f"{name}: seconds to the first batch", runs.first_batch, at_most=3)
        yield Figure(f"{name}: peak MB", runs.peak, at_most=budget)
        if name == "mnist from records":
            yield Figure(f"{name}: MB gained from epoch 2 to 30", runs.growth)


def _convert(raw: str, folder: str) -> None:
    towerfeed.write_records(mnist.open_split(raw, "train"), folder)


def conversion(work: str, settings: Settings) -> Iterator[Figure]:
    """Converting mnist"""
    rows, out = settings.rows(data.ROWS["mnist"]), os.path.join(work, "converted")
    raw = data.raw_mnist(work, rows)
    decoded = mnist.open_split(raw, "train").read(np.arange(rows))
    jobs = {
        "towerfeed, from gzipped IDX": lambda: _convert(raw, out),
        "towerfeed, from arrays": lambda: towerfeed.write_records(
            towerfeed.from_arrays(decoded), out
        ),
        "TFRecordWriter loop, from arrays": lambda: baselines.write_examples(decoded, out + ".tfr"),
    }
    timed = {name: functools.partial(seconds_of, job) for name, job in jobs.items()}
    times = interleave(timed, settings.rounds)
    yield from (Figure(f"{name}: seconds", seconds) for name, seconds in times.items())
    _, ours, loop = times.values()
    yield Figure("speed from arrays, towerfeed / the loop", loop / ours, 1)
    for count in (rows, 10 * rows):
        job = functools.partial(_convert, data.raw_mnist(work, count), out)
        yield Figure(f"peak MB for {count:,} rows", probe.in_a_new_process(probe.peak_of, job))


def _nnef_feed(paths: list[str]) -> towerfeed.Feed:
    return towerfeed.Feed(towerfeed.from_nnef({"x": paths}), BATCH, seed=1)


def windows(work: str, settings: Settings) -> Iterator[Figure]:
    """Windows of 512 MiB over affNIST-shaped records in the page cache"""
    window = round(SHUFFLE_BYTES * settings.scale)
    budget = 3 * window / 1e6 + 500
    folders = {
        f"{size} GB": data.records(work, "affnist", settings.rows(size * 1e9 / AFFNIST_ROW_BYTES))
        for size in (1, 10)
    }
    feeds = {
        name: functools.partial(data.feed, folder, "affnist", shuffle_bytes=window)
        for name, folder in folders.items()
    }
    for (name, open_feed), epochs in zip(feeds.items(), (4, 1), strict=True):
        runs = probe.fresh_runs(settings.rounds, open_feed, epochs)
        yield Figure(f"{name}: seconds to the first batch", runs.first_batch, at_most=10)
        yield Figure(f"{name}: peak MB", runs.peak, at_most=budget)
    # Long rounds, since a short one could run on windows that were read before it began.
    feeds["in memory"] = functools.partial(data.feed, folders["1 GB"], "affnist")
    timed = {name: Rate(make().dataset(), BATCH, settings, 3) for name, make in feeds.items()}
    rates = interleave(timed, settings.rounds)
    yield from (
        Figure(f"{name}: thousands of images a second", r / 1e3) for name, r in rates.items()
    )
    for name in folders:
        yield Figure(f"{name} / in memory", rates[name] / rates["in memory"], 0.5)
    del timed
    for folder in folders.values():
        shutil.rmtree(folder)
    paths = [os.path.join(work, f"{number}.dat") for number in range(2)]
    for path in paths:
        row = np.arange(1000, dtype=np.float32)
        towerfeed.write_nnef(np.tile(row, (settings.rows(625_000), 1)), path)
    runs = probe.fresh_runs(1, functools.partial(_nnef_feed, paths), 1)
    yield Figure("5 GB in two NNEF files: peak MB over an epoch", runs.peak, at_most=budget)
    for path in paths:
        os.remove(path)
