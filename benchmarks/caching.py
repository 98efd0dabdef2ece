"""`cache`: how it scales with cores, how soon a finished one opens, and its memory."""

import functools
import gzip
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy as np

import towerfeed
from benchmarks.measure import Figure, Settings, interleave, seconds_of

_TURNS = 100_000  # of a Python loop, for each row: a few milliseconds

_PEAK = """
import re, sys, towerfeed
towerfeed.from_json(sys.argv[1]).map(lambda row: {"text": row["text"].upper()}).cache(sys.argv[2])
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def _holds_the_gil(row: dict[str, Any]) -> dict[str, int]:
    total = int(row["x"])
    for turn in range(_TURNS):
        total = (total + turn) & 0xFFFF
    return {"y": total}


def _numbers(rows: int) -> towerfeed.Source:
    return towerfeed.from_arrays({"x": np.arange(rows)})


def _cores(folder: str, settings: Settings) -> Iterator[Figure]:
    rows = max(8, round(2000 * settings.seconds * settings.scale))
    source = _numbers(rows).map(_holds_the_gil)

    def rate(cores: int) -> float:
        shutil.rmtree(folder, ignore_errors=True)
        with mock.patch.dict(os.environ, TOWERFEED_THREADS=str(cores)):
            return rows / seconds_of(lambda: source.cache(folder))

    def loop() -> float:
        return rows / 4 / seconds_of(lambda: [_holds_the_gil({"x": x}) for x in range(rows // 4)])

    contenders = {"loop": loop, "one": lambda: rate(1), "two": lambda: rate(2)}
    rates = interleave(contenders, settings.rounds)
    yield Figure("A function that holds the GIL, on one core, rows a second", rates["one"])
    yield Figure("The same, over a plain loop that stores nothing", rates["one"] / rates["loop"])
    yield Figure("Two cores over one", rates["two"] / rates["one"], at_least=1.7)


def _opening(folder: str, settings: Settings) -> Iterator[Figure]:
    def call(rows: int) -> None:
        _numbers(rows).map(lambda batch: {"y": batch["x"] * 2}, batched=True).cache(folder)

    rows = settings.rows(10**6)  # 1,000 pieces
    yield Figure("Caching 10^6 numbers, in 1,000 pieces, seconds", seconds_of(lambda: call(rows)))
    times = [seconds_of(lambda: call(rows)) for _ in range(settings.rounds)]
    yield Figure("The same call on the finished cache, seconds", times, at_most=1)
    times = [seconds_of(functools.partial(call, 100 + n)) for n in range(settings.rounds)]
    yield Figure("Caching 100 numbers, seconds", times)


def _memory(folder: str, settings: Settings) -> Iterator[Figure]:
    """One core works, so that one process holds it all."""
    os.makedirs(folder)
    rng, peaks = np.random.default_rng(0), []
    lines = "".join(json.dumps({"text": rng.bytes(2000).hex()}) + "\n" for _ in range(250))
    megabyte = gzip.compress(lines.encode(), 1)
    for times in (1, 10):
        with open(path := f"{folder}/{times}.jsonl.gz", "wb") as file:
            file.write(megabyte * max(1, round(50 * settings.scale)) * times)
        towerfeed.from_json(path)  # Indexing is not what is measured.
        command = [sys.executable, "-c", _PEAK, path, folder]
        environment = os.environ | {"TOWERFEED_THREADS": "1"}
        done = subprocess.run(command, env=environment, capture_output=True, check=True)
        peaks.append(int(done.stdout) / 1024)
    yield Figure("Peak memory for 50 MB of JSON in one gzip file, MiB", peaks[0])
    yield Figure("Peak memory for ten times the data, over that", peaks[1] / peaks[0], at_most=1.1)


def caching(work: str, settings: Settings) -> Iterator[Figure]:
    """Caching a map"""
    for part in (_cores, _opening, _memory):
        yield from part(folder := f"{work}/caching", settings)
        shutil.rmtree(folder)
