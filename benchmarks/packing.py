"""Packing from caches and records: speed beside token files, bytes read, and many documents."""

import functools
import itertools
import os
import pathlib
import re
import shutil
import time
from collections.abc import Callable, Iterator
from unittest import mock

import numpy as np

import towerfeed
from benchmarks import probe
from benchmarks.measure import Figure, Rate, Settings, interleave, seconds_of
from benchmarks.sequences import LENGTH, ROWS, write_corpus

Open = Callable[[], towerfeed.Source]


def _widened(batch: dict[str, towerfeed.Ragged]) -> dict[str, towerfeed.Ragged]:
    tokens = batch["tokens"]
    return {"input_ids": towerfeed.Ragged(tokens.values.astype(np.int32), tokens.offsets)}


def _cached(path: str) -> towerfeed.Source:
    """The documents of token files as `tokenize` stores them."""
    return towerfeed.from_token_file(path).map(_widened, batched=True).cache()


def _in_folder(work: str, part: Callable[[str], Iterator[Figure]]) -> Iterator[Figure]:
    """Runs `part` with a folder, which is also the user's cache, and then removes that."""
    os.makedirs(folder := os.path.join(work, "packing"))
    try:
        with mock.patch.dict(os.environ, TOWERFEED_CACHE=folder):
            yield from part(folder)
    finally:
        shutil.rmtree(folder)


def _feed(documents: towerfeed.Source, lanes: int | None = None) -> towerfeed.Feed:
    return towerfeed.Feed(towerfeed.pack(documents, LENGTH), ROWS, seed=1, lanes=lanes)


def _epoch(feed: towerfeed.Feed) -> None:
    for _ in itertools.islice(feed, feed.steps_per_epoch):
        pass


def _first_epoch(documents: Open, lanes: int | None) -> float:
    """Rows a second from a source that has just been opened, so has checked nothing yet."""
    feed = _feed(documents(), lanes)
    return feed.steps_per_epoch * ROWS / seconds_of(lambda: _epoch(feed))


def _rates(settings: Settings, folder: str) -> Iterator[Figure]:
    write_corpus(path := f"{folder}/web", settings.rows(200_000))
    opens = {"files": lambda: towerfeed.from_token_file(path), "cache": lambda: _cached(path)}
    for lanes in (None, 8, 64):
        first = {n: functools.partial(_first_epoch, each, lanes) for n, each in opens.items()}
        feeds = {name: _feed(each(), lanes) for name, each in opens.items()}
        for feed in feeds.values():
            _epoch(feed)
        later = {name: Rate(feed, ROWS, settings) for name, feed in feeds.items()}
        for epochs, contenders in (("first epoch", first), ("later epochs", later)):
            rates, case = interleave(contenders, settings.rounds), f"lanes={lanes}, {epochs}"
            yield Figure(f"{case}: from a cache", rates["cache"] * LENGTH / 1e6)
            yield Figure(f"{case}: cache / token files", rates["cache"] / rates["files"], 0.5)


def _bytes_read() -> np.ndarray:
    """Through system calls, and from the disk. Only the second sees what is mapped."""
    with open("/proc/self/io") as file:
        return np.array(re.findall(r"^(?:rchar|read_bytes): (\d+)", file.read(), re.M), np.int64)


def _evict(folder: str) -> None:
    """Takes a folder's files out of the system's cache."""
    for path in filter(pathlib.Path.is_file, pathlib.Path(folder).rglob("*")):
        with open(path, "rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _reading(settings: Settings, folder: str) -> Iterator[Figure]:
    write_corpus(path := f"{folder}/books", max(400, round(2000 * settings.scale)), median=35_000)
    towerfeed.write_records(towerfeed.from_token_file(path), f"{folder}/records")
    size = os.path.getsize(path + ".bin")
    for name, documents, stored, most in (
        ("a cache", _cached(path), 2 * size, 1.5),
        ("records", towerfeed.from_records(f"{folder}/records"), size, 2.5),
    ):
        _epoch(_feed(towerfeed.from_token_file(path)))  # What has to be imported is read now.
        feed = _feed(documents)
        _evict(folder)
        before = _bytes_read()
        _epoch(feed)
        times = (_bytes_read() - before).max() / stored
        yield Figure(f"An epoch of long documents in {name}: read / stored", times, at_most=most)


def packing(work: str, settings: Settings) -> Iterator[Figure]:
    """Packed rows of 2,048 tokens, 64 a batch: millions of tokens a second, and ratios"""
    for part in (_rates, _reading):
        yield from _in_folder(work, functools.partial(part, settings))


def _first_batch(documents: Open) -> tuple[float, float]:
    """Seconds, and the MB of private memory that the process then has in all."""
    start = time.perf_counter()
    steps = _feed(documents()).numpy()
    next(steps)
    return time.perf_counter() - start, probe.megabytes("RssAnon")


def _opening(settings: Settings, folder: str) -> Iterator[Figure]:
    count, path = settings.rows(10**8), f"{folder}/short"
    probe.in_a_new_process(_write_short, path, count, idle=None)
    for name, each in (("Megatron's files", towerfeed.from_token_file), ("a cache", _cached)):
        documents, case = functools.partial(each, path), f"{count:,} documents in {name}"
        first, *later = (
            probe.in_a_new_process(_first_batch, documents, idle=None)
            for _ in range(1 + settings.rounds)
        )
        seconds, private = np.transpose(later)
        yield Figure(f"{case}: the first process, seconds", first[0])
        yield Figure(f"{case}: a second process, seconds", seconds, at_most=3)
        yield Figure(f"{case}: a second process, MB of private memory", private, at_most=200)


def _write_short(path: str, count: int) -> None:
    write_corpus(path, count, median=6)


def many_documents(work: str, settings: Settings) -> Iterator[Figure]:
    """Short documents: opening and packing them, up to the first batch"""
    yield from _in_folder(work, functools.partial(_opening, settings))
