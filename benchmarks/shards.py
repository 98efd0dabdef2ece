"""Rates, memory and start-up of other tools' shards, read in place."""

import functools
import importlib.util
import itertools
import multiprocessing
import os
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np
import psutil

import towerfeed
from benchmarks import probe, shard_data, shard_peers
from benchmarks.measure import BATCH, Figure, Rate, Settings, interleave, place, seconds_of
from benchmarks.server import Running
from towerfeed.inputs.base.cores import cores
from towerfeed.inputs.sources import blocks

LATENCY = 0.02
SHUFFLE_BYTES = 2**26  # Far less than the data, so that every row is read and parsed each time.


def shard_photos(work: str, settings: Settings) -> Iterator[Figure]:
    """Photos in shards: images a second with a random crop to 224 and a flip, and ratios"""
    from towerfeed import transforms

    batch, copies = max(2, round(128 * settings.scale)), 16
    photos = shard_data.jpegs(settings.photos, max(4, round(250 * settings.scale)))
    recipe = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip()]
    with place(work) as folder, Running(folder, LATENCY) as server:
        records = shard_data.linked(shard_data.photo_records(f"{folder}/records", photos), copies)
        tars = shard_data.linked(shard_data.photo_tar(f"{folder}/tar", photos), copies)
        timed: dict[str, Any] = {}
        if importlib.util.find_spec("webdataset") and importlib.util.find_spec("torch"):
            for workers in (cores(), cores() + 1):
                loader = shard_peers.web_loader(tars, batch, workers)
                timed[f"webdataset, {workers} workers"] = Rate(loader, batch, settings)
        peers = list(timed)
        # The peers' workers go on filling their queues, which would slow whoever comes next.
        timed["rest"] = functools.partial(time.sleep, 3 * settings.seconds)
        sources = {
            "folder": towerfeed.from_images(shard_data.photo_folder(f"{folder}/f", photos, copies)),
            "TFRecords": towerfeed.from_tfrecords(records),
            "tars": towerfeed.from_webdataset(tars, {"image": "jpg", "label": "cls"}),
            "remote": towerfeed.from_tfrecords(
                [server.url + path[len(folder) :] for path in records]
            ),
        }
        for name, source in sources.items():
            timed[name] = Rate(
                towerfeed.Feed(source, batch, seed=1, recipe=recipe), batch, settings
            )
        timed["remote"] = functools.partial(server.beside, timed["remote"])
        rates = interleave(timed, settings.rounds)
        del timed, rates["rest"]
    far, share = rates.pop("remote").T
    yield from (Figure(name, rate) for name, rate in rates.items())
    yield Figure(f"TFRecords over HTTP, {1000 * LATENCY:.0f} ms a request", far)
    yield Figure("the server's share of the machine", share)
    yield Figure("TFRecords / folder", rates["TFRecords"] / rates["folder"], 0.9)
    if peers:
        best = max((rates[name] for name in peers), key=np.median)
        yield Figure("tars / the best webdataset", rates["tars"] / best, 2)
    allowed = far / (1 - share) / rates["TFRecords"]
    yield Figure("HTTP / local, allowing for the server's share", allowed, 0.8)


def shard_rows(work: str, settings: Settings) -> Iterator[Figure]:
    """Small TFRecord rows: thousands a second. Ours are shuffled, and tf.data's are not"""
    for kind in shard_data.SMALL_ROWS:
        with place(work) as folder:
            size = max(2e6, 64e6 * settings.scale)
            paths = shard_data.linked(shard_data.small_rows(f"{folder}/a", kind, size), 16)
            source = towerfeed.from_tfrecords(paths)
            window = min(SHUFFLE_BYTES, len(source) * source.row_bytes // 8)
            feed = towerfeed.Feed(source, BATCH, seed=1, shuffle_bytes=window)
            steps = {"numpy()": feed.numpy(), "dataset()": feed.dataset()}
            for first in (False, True):
                name = f"tf.data, batched {'before' if first else 'after'} the interleave"
                steps[name] = shard_peers.tf_data(paths, source.schema, BATCH, first)
            timed = {name: Rate(each, BATCH, settings) for name, each in steps.items()}
            rates = interleave(timed, settings.rounds)
            del steps, timed
        yield from (Figure(f"{kind}: {name}", rate / 1000) for name, rate in rates.items())
        best = max(list(rates.values())[2:], key=np.median)
        for ours in ("numpy()", "dataset()"):
            yield Figure(f"{kind}: {ours} / the best tf.data", rates[ours] / best, 1)


def _peak(paths: list[str], batch: int, steps: int, window: int | None) -> float:
    """MB above the start, once `steps` steps have been taken."""
    idle = probe.megabytes("VmRSS")
    feed = towerfeed.Feed(towerfeed.from_tfrecords(paths), batch, seed=1, shuffle_bytes=window)
    for _ in itertools.islice(feed.numpy(), steps):
        pass
    return probe.megabytes("VmHWM") - idle


def _fresh_peak(*arguments: Any) -> float:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_peak, *arguments).result()


def _memory(name: str, path: str, scale: float, *feed: Any) -> Iterator[Figure]:
    count = max(1, round(4e9 * scale / os.path.getsize(path)))
    paths, peaks = shard_data.linked(path, 3 * count), []
    for some in (paths[:count], paths):
        source = towerfeed.from_tfrecords(some)
        peaks.append(_fresh_peak(some, *feed))
        size = len(some) * os.path.getsize(path) / 1e9
        yield Figure(f"{name}, {size:.0f} GB, {len(source):,} rows: peak MB", peaks[-1])
    yield Figure(f"{name}: the ratio, index included", peaks[1] / peaks[0], at_most=1.1)


def _bytes_read() -> int:
    return psutil.Process().io_counters().read_chars


def shard_scale(work: str, settings: Settings) -> Iterator[Figure]:
    """Many TFRecord shards: memory, opening and resuming. Needs Linux"""
    scale, rng = settings.scale, np.random.default_rng(0)
    window = max(2**20, round(SHUFFLE_BYTES * scale))
    with place(work) as folder:
        small = shard_data.small_rows(f"{folder}/small", "784-byte images", 1e8 * scale)
        yield from _memory("small rows", small, scale, BATCH, 5 * window // (800 * BATCH), window)
        blobs = [rng.bytes(110_000) for _ in range(max(4, round(900 * scale)))]
        large = shard_data.photo_records(f"{folder}/large", blobs)
        yield from _memory("large rows", large, scale, 128, max(2, round(100 * scale)), None)

        count = max(10, round(1000 * scale))
        shard = shard_data.small_rows(f"{folder}/many", "20 numbers", 1e6)
        shard_data.linked(shard, count)

        def opening() -> float:
            return seconds_of(lambda: towerfeed.from_tfrecords(f"{shard}-*"))

        yield Figure(f"seconds to index {count:,} shards of 1 MB", opening())
        times = [opening() for _ in range(settings.rounds)]
        yield Figure("seconds to open them again", times, at_most=2)

        source = towerfeed.from_tfrecords(f"{small}-*")
        window = max(window, round(blocks.SHUFFLE_BYTES * scale))  # The default.
        feed = towerfeed.Feed(source, BATCH, seed=1, lanes=8, shuffle_bytes=window)
        before = _bytes_read()
        seconds = seconds_of(lambda: next(feed.numpy(10**6)))
        stored = sum(file.size for file in source.files) / len(source)  # type: ignore[attr-defined]
        windows = (_bytes_read() - before) / (window / source.row_bytes * stored)
        yield Figure("seconds to the batch at step 1,000,000, with 8 lanes", seconds)
        yield Figure("windows read by then, for each lane", windows, at_most=1)
