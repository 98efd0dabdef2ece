"""What `map`, `select` and `filter` cost."""

import json
import os
import tempfile
from collections.abc import Iterator
from typing import Any

import numpy as np

import towerfeed
from benchmarks import data
from benchmarks.measure import BATCH, Figure, Rate, Settings, interleave, seconds_of


def _unchanged(row: dict[str, Any]) -> dict[str, Any]:
    return row


def _scored(row: dict[str, Any]) -> bool:
    return json.loads(row["json"])["score"] > 4


def _rates(source: towerfeed.Source, settings: Settings, **options: Any) -> dict[str, np.ndarray]:
    sources = {
        "alone": source,
        "batched map": source.map(_unchanged, batched=True),
        "select": source.select({"x": "image", "y": "label"}),
    }
    feeds = {name: towerfeed.Feed(s, BATCH, seed=1, **options) for name, s in sources.items()}
    timed = {name: Rate(feed.numpy(), BATCH, settings) for name, feed in feeds.items()}
    return interleave(timed, settings.rounds)


def _filter_seconds(work: str, source: towerfeed.Source) -> tuple[float, float]:
    """Of the first run and of a later one."""
    version = os.path.basename(tempfile.mkdtemp(dir=work))
    first, later = (seconds_of(lambda: source.filter(_scored, version=version)) for _ in range(2))
    return first, later


def deriving(work: str, settings: Settings) -> Iterator[Figure]:
    """Functions that do nothing, on mnist-shaped rows at batch 1024: thousands a second, ratios"""
    rows = settings.rows(data.ROWS["mnist"])
    images = towerfeed.as_source(data.Images("mnist", rows))
    arrays = towerfeed.from_arrays(images.read(np.arange(rows)))
    records = towerfeed.from_records(data.records(work, "mnist", rows))
    windows = {"shuffle_bytes": rows * records.row_bytes // 4}
    for place, source, options in (
        ("in memory", arrays, {}),
        ("in memory, 8 lanes", arrays, {"lanes": 8}),
        ("with a Recipe", arrays, {"recipe": towerfeed.Recipe(flip=True)}),
        ("in windows of a quarter", records, windows),
    ):
        rates = _rates(source, settings, **options)
        yield Figure(f"{place}, with no function", rates["alone"] / 1000)
        yield Figure(f"{place}: batched map / none", rates["batched map"] / rates["alone"], 0.85)
        yield Figure(f"{place}: select / none", rates["select"] / rates["alone"])
    by_row = Rate(towerfeed.Feed(arrays.map(_unchanged), BATCH, seed=1).numpy(), BATCH, settings)
    yield Figure("map, row by row", np.array([by_row() for _ in range(settings.rounds)]) / 1000)
    scores = towerfeed.from_arrays({"json": [b'{"score": %d}' % (n % 10) for n in range(rows)]})
    first, later = np.transpose([_filter_seconds(work, scores) for _ in range(settings.rounds)])
    yield Figure("filter by a score in JSON, first run", rows / first / 1000)
    yield Figure("filter by a score in JSON, later runs", rows / later / 1000)
