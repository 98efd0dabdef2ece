"""Parquet against Arrow's decoder and Hugging Face, a recommender's job, start-up and memory."""

import atexit
import contextlib
import functools
import glob
import importlib
import itertools
import multiprocessing
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

import towerfeed
from benchmarks import probe
from benchmarks.measure import BATCH, Figure, Rate, Settings, interleave, place, seconds_of
from towerfeed.inputs.base.cores import cores
from towerfeed.inputs.transforms.sequences.pad import PadSequences
from towerfeed.inputs.transforms.tables.stacking import Hash, Stack

SHARDS = 16
SHUFFLE_BYTES = 2**24  # Far less than the data, so that every row is read and decoded each time.
GROUP_BYTES = 2**21
CLICK_BATCH, CLICK_GROUP, CLICK_DAYS = 8192, 122_880, 8  # DuckDB writes row groups of that size.


class Choice(NamedTuple):
    """Hugging Face's settings, by default its own."""

    format: str | None = None
    buffer: int = 1000
    shards: int = 10


CHOICES = (
    *(Choice(form, 10_000, 1) for form in (None, "numpy")),
    *(Choice("arrow", buffer, shards) for buffer in (1000, 10_000) for shards in (1, 10)),
)


def _numbers(rng: np.random.Generator, count: int) -> pa.Table:
    columns = {f"x{n}": rng.random(count, np.float32) for n in range(16)}
    return pa.table(columns | {"label": rng.integers(0, 10, count)})


def _tokens(rng: np.random.Generator, count: int) -> pa.Table:
    offsets = np.append(0, rng.integers(16, 496, count).cumsum()).astype(np.int32)
    tokens = (rng.zipf(1.2, offsets[-1]) % 50_000).astype(np.int32)
    return pa.table({"tokens": pa.ListArray.from_arrays(offsets, tokens)})


def _text(rng: np.random.Generator, count: int) -> pa.Table:
    letters = rng.integers(97, 123, (50_000, 9), np.uint8)
    words = pa.array([row[: 2 + n % 8].tobytes().decode() for n, row in enumerate(letters)])
    lists = _tokens(rng, count)["tokens"].chunk(0)
    texts = pa.ListArray.from_arrays(lists.offsets, words.take(lists.values))
    return pa.table({"text": pc.binary_join(texts, " ")})


def _clicks(rng: np.random.Generator, count: int) -> pa.Table:
    """As Criteo's logs: 13 counts and 26 categories of 8 hex digits, with nulls; and a list."""
    columns = {"label": pa.array((rng.random(count) < 0.03).astype(np.int32))}
    for n in range(1, 14):
        counts = rng.geometric(0.5 ** (n % 10 + 1), count).astype(np.int32)
        columns[f"I{n}"] = pa.array(counts, mask=rng.random(count) < n % 4 * 0.15)
    words = pa.array([f"{word:08x}" for word in rng.integers(0, 2**32, count).tolist()])
    for n in range(1, 27):
        ranks = np.minimum(10 ** (n % 7 + 1), count) ** rng.random(count)  # Zipf's law
        columns[f"C{n}"] = words.take(
            pa.array(ranks.astype(int) - 1, mask=rng.random(count) < n % 3 * 0.1)
        )
    offsets = np.append(0, rng.integers(0, 30, count).cumsum()).astype(np.int32)
    items = rng.integers(1, 10**6, offsets[-1], np.int32)
    return pa.table(columns | {"history": pa.ListArray.from_arrays(offsets, items)})


# How to make each, its rows, and the least that we should reach of Arrow's decoder alone.
KINDS = {
    "17 numbers": (_numbers, 2_000_000, 0.3),
    "lists of 256 tokens": (_tokens, 160_000, 0.75),
    "texts of 1.5 KB": (_text, 100_000, 0.75),
}


def _write(folder: str, table: pa.Table, count: int) -> None:
    rows = max(1, GROUP_BYTES * len(table) // table.nbytes)
    pq.write_table(table, first := f"{folder}/0.parquet", row_group_size=rows)
    for number in range(1, count):
        shutil.copy(first, f"{folder}/{number}.parquet")


def _as_numpy(table: pa.Table) -> list[np.ndarray]:
    """The least work that gives NumPy arrays: a list column stays flat, beside its offsets."""
    arrays = []
    for column in (column.combine_chunks() for column in table.columns):
        parts = [column.flatten(), column.offsets] if pa.types.is_list(column.type) else [column]
        arrays += [part.to_numpy(zero_copy_only=False) for part in parts]
    return arrays


def _start_peer() -> None:
    os.environ.update(USE_TORCH="0", USE_TF="0", USE_JAX="0")
    # It would sleep for 5 seconds after each pass, which a large data set would not notice.
    importlib.import_module("datasets").config.SLEEP_TIME_ON_THREADS_SHUTDOWN = 0
    atexit.register(os._exit, 0)  # Its threads abort Python's shutdown after an unfinished pass.


def _peer_rate(files: list[str], choice: Choice, seconds: float) -> float:
    """Of a whole pass, if that takes under `seconds`: its rows come in bursts."""
    datasets = importlib.import_module("datasets")  # The checkout has a folder of that name.
    stream = datasets.load_dataset("parquet", data_files=files, split="train", streaming=True)
    stream = stream.with_format(choice.format).shuffle(
        seed=1, buffer_size=choice.buffer, max_buffer_input_shards=choice.shards
    )
    rows, start = 0, time.perf_counter()
    for batch in stream.iter(BATCH):
        rows += len(batch) if choice.format == "arrow" else len(next(iter(batch.values())))
        if choice.format == "arrow":
            _as_numpy(batch)
        if time.perf_counter() - start > seconds:
            break
    return rows / (time.perf_counter() - start)


def _peers_rate(pools: list[Any], folder: str, choice: Choice, seconds: float) -> float:
    """Each process has its own files. No batch has to reach a common consumer."""
    files = sorted(glob.glob(f"{folder}/*.parquet"))
    shares = [files[rank :: len(pools)] for rank in range(len(pools))]
    tasks = [p.submit(_peer_rate, s, choice, seconds) for p, s in zip(pools, shares, strict=True)]
    return sum(task.result() for task in tasks)


def _decoding_rate(folder: str, files: str = "*.parquet") -> float:
    """A pass that only decodes, a file on each core: nothing is shuffled, batched or kept."""

    def decode(path: str) -> int:
        file = pq.ParquetFile(path)
        groups = range(file.num_row_groups)
        return sum(len(file.read_row_group(group, use_threads=False)) for group in groups)

    start = time.perf_counter()
    with ThreadPoolExecutor(cores()) as pool:
        rows = sum(pool.map(decode, glob.glob(f"{folder}/{files}")))
    return rows / (time.perf_counter() - start)


def _rate(source: Any, settings: Settings) -> Rate:
    size = min(SHUFFLE_BYTES, len(source) * source.row_bytes // 4)
    return Rate(towerfeed.Feed(source, BATCH, seed=1, shuffle_bytes=size), BATCH, settings)


def parquet(work: str, settings: Settings) -> Iterator[Figure]:
    """Parquet: thousands of shuffled rows a second as NumPy, at batch 1024, and ratios"""
    with contextlib.ExitStack() as stack:
        work, spawn = stack.enter_context(place(work)), multiprocessing.get_context("spawn")
        count = min(cores(), SHARDS)
        pools = [
            stack.enter_context(ProcessPoolExecutor(1, spawn, _start_peer)) for _ in range(count)
        ]
        for name, (make, rows, least) in KINDS.items():
            folder = tempfile.mkdtemp(dir=work)
            rows = max(BATCH, settings.rows(rows) // SHARDS)
            _write(folder, make(np.random.default_rng(0), rows), SHARDS)
            theirs = functools.partial(_peers_rate, pools, folder)
            theirs(Choice(), 0)  # Its first pass imports more.
            best = max(CHOICES, key=lambda choice: theirs(choice, settings.seconds))
            ours = _rate(towerfeed.from_parquet(folder), settings)
            contenders: dict[str, Any] = {
                "ours": ours,
                "best": functools.partial(theirs, best, 4 * settings.seconds),
                "usual": functools.partial(
                    _peers_rate, pools[:1], folder, Choice(), settings.seconds * 2
                ),
                "ceiling": functools.partial(_decoding_rate, folder),
            }
            rates = interleave(contenders, settings.rounds)
            setting = f"{best.format}, buffer {best.buffer:,}, {best.shards} shard(s) at once"
            yield Figure(f"from_parquet, {name}", rates["ours"] / 1000)
            yield Figure(f"Hugging Face's best: {setting}, {count} processes", rates["best"] / 1000)
            yield Figure(f"{name}: ours / its best", rates["ours"] / rates["best"], 5)
            yield Figure(f"{name}: ours / its defaults", rates["ours"] / rates["usual"])
            yield Figure(
                f"{name}: ceiling, Arrow's decoder alone / its best",
                rates["ceiling"] / rates["best"],
            )
            ratio = rates["ours"] / rates["ceiling"]
            yield Figure(f"{name}: ours / Arrow's decoder alone on all cores", ratio, least)
            shutil.rmtree(folder)


def _write_clicks(folder: str, rows: int) -> None:
    table = _clicks(np.random.default_rng(0), max(BATCH, rows // CLICK_DAYS))
    for day in range(CLICK_DAYS + 1):
        os.makedirs(f"{folder}/day={day}")
        pq.write_table(table, f"{folder}/day={day}/0.parquet", row_group_size=CLICK_GROUP)


def _clicks_feed(folder: str, **options: Any) -> towerfeed.Feed:
    logs = towerfeed.from_parquet(folder, partitions=True, fill={"I*": 0, "C*": ""})
    days = logs.filter(lambda row: row["day"] < CLICK_DAYS, keys="day")
    recipe = [Stack("I*", "dense"), Hash("C*", 10**6, "sparse"), PadSequences(20, truncate="left")]
    size = min(2**29, len(days) * days.row_bytes // 3)  # However small, it is never held whole.
    return towerfeed.Feed(days, CLICK_BATCH, seed=1, recipe=recipe, shuffle_bytes=size, **options)


def criteo(work: str, settings: Settings) -> Iterator[Figure]:
    """Criteo's job on made-up logs: thousands of rows a second, at batch 8,192, and ratios"""
    with place(work) as folder:
        _write_clicks(folder, settings.rows(CLICK_DAYS * CLICK_GROUP))
        ours = {
            name: Rate(_clicks_feed(folder, shuffle=name == "shuffled"), CLICK_BATCH, settings, 4)
            for name in ("in stored order", "shuffled")
        }
        decoder = functools.partial(_decoding_rate, folder, f"day=[0-{CLICK_DAYS - 1}]/*.parquet")
        rates = interleave({**ours, "ceiling": decoder}, settings.rounds)
        for (name, rate), least in zip(ours.items(), (0.25, None), strict=True):
            yield Figure(f"filled, hashed, stacked and cut, {name}", rates[name] / 1000)
            yield Figure(f"{name}: for each second of CPU", 1000 / np.array(rate.cpu))
            ratio = rates[name] / rates["ceiling"]
            yield Figure(f"{name}: ours / Arrow's decoder alone on all cores", ratio, least)


def _peak(folder: str, steps: int) -> float:
    def run() -> None:
        feed = towerfeed.Feed(towerfeed.from_parquet(folder), BATCH, seed=1, shuffle_bytes=2**26)
        for _ in itertools.islice(feed, steps):
            pass

    return probe.peak_of(run)


def tables(work: str, settings: Settings) -> Iterator[Figure]:
    """Tables: start-up, memory, and the rates of CSV and Arrow in thousands of rows a second"""
    rng = np.random.default_rng(0)
    with place(work) as folder:
        count = max(2, round(1000 * settings.scale))
        table = _text(rng, 8).append_column("pair", pa.array([[1, 2]] * 8))
        _write(folder, table.append_column("tokens", _tokens(rng, 8)["tokens"]), count)
        opening = functools.partial(seconds_of, functools.partial(towerfeed.from_parquet, folder))
        yield Figure(f"seconds to index {count:,} Parquet shards", opening())
        cached = [opening() for _ in range(settings.rounds)]
        yield Figure("seconds to open them with the index cached", cached, at_most=2)
    with place(work) as folder:
        _write(folder, _tokens(rng, rows := settings.rows(100_000)), 1)
        peaks, size, links = [], os.path.getsize(f"{folder}/0.parquet"), itertools.count(1)
        for total in (4e9, 12e9):
            while len(os.listdir(folder)) * size < total * settings.scale:
                os.link(f"{folder}/0.parquet", f"{folder}/{next(links)}.parquet")
            peaks.append(probe.in_a_new_process(_peak, folder, 10 * rows // BATCH, idle=None))
            yield Figure(f"peak MB, {total * settings.scale / 1e9:g} GB of Parquet", peaks[-1])
        yield Figure("the second / the first", peaks[1] / peaks[0], at_most=1.1)
    with place(work) as folder:
        table = _numbers(rng, settings.rows(1_000_000))
        pyarrow.csv.write_csv(table, csv := f"{folder}/a.csv")
        with pa.ipc.new_stream(arrow := f"{folder}/a.arrow", table.schema) as writer:
            writer.write_table(table, 10_000)
        seconds = seconds_of(lambda: towerfeed.from_csv(csv))
        yield Figure(
            "indexing a CSV of 17 numbers: MB a second", os.path.getsize(csv) / 1e6 / seconds
        )
        sources = {"from_csv": towerfeed.from_csv(csv), "from_arrow": towerfeed.from_arrow(arrow)}
        timed = {name: _rate(source, settings) for name, source in sources.items()}
        for name, rates in interleave(timed, settings.rounds).items():
            yield Figure(f"{name}, 17 numbers", rates / 1000)
