"""Indexing and reading JSON, against a loop over the standard library's parser."""

import functools
import json
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa

import towerfeed
from benchmarks import probe
from benchmarks.measure import Figure, Settings, interleave

SHARDS = 16


def _shard(count: int) -> bytes:
    """Lines of about 5 KB, with some escapes."""
    rng = np.random.default_rng(0)
    words = np.array([f"word{n}" for n in range(200)] + ["\n", '"a"', "é"] * 8)
    texts = (" ".join(rng.choice(words, rng.integers(100, 1200))) for _ in range(count))
    return "".join(json.dumps({"id": n, "text": t}) + "\n" for n, t in enumerate(texts)).encode()


def _index_and_read(path: str) -> None:
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, TOWERFEED_CACHE=cache):
        source = towerfeed.from_json(path, keys=["text"])
        with source.open() as read:
            for first in range(0, len(source), 256):
                read(np.arange(first, min(first + 256, len(source))))


def _loop(folder: str) -> None:
    for path in Path(folder).iterdir():
        with path.open("rb") as lines:
            for line in lines:
                json.loads(line)["text"].encode()


def _cpu_seconds(work: Callable[[str], None], folder: str) -> float:
    start = time.process_time()
    work(folder)
    return time.process_time() - start


def _peak(path: str) -> float:
    return probe.peak_of(functools.partial(_index_and_read, path))


def json_files(work: str, settings: Settings) -> Iterator[Figure]:
    """JSON Lines: indexing, and then one full read of the text"""
    shard = _shard(max(8, round(750 * settings.scale)))
    with tempfile.TemporaryDirectory(dir=work) as folder:
        for number in range(SHARDS):
            Path(folder, f"{number}.jsonl").write_bytes(shard)
        ways = {"ours": _index_and_read, "loop": _loop}
        timed = {name: functools.partial(_cpu_seconds, way, folder) for name, way in ways.items()}
        cpu = interleave(timed, settings.rounds)
        size = SHARDS * len(shard) / 1e6
        yield Figure(f"CPU seconds, {size:.0f} MB in {SHARDS} files", cpu["ours"], at_most=0.5)
        yield Figure("that / one pass of json.loads", cpu["ours"] / cpu["loop"])
    with tempfile.TemporaryDirectory(dir=work) as folder:
        frame, path = pa.compress(shard, "zstd", asbytes=True), f"{folder}/all.jsonl.zst"
        Path(path).write_bytes(frame * 17 * SHARDS)
        peak = probe.in_a_new_process(_peak, path, idle=None)
        yield Figure(f"peak MB, one zstd file that holds {17 * size:,.0f} MB", peak, at_most=300)
