"""How well each way of shuffling mixes data that is stored sorted by class."""

import itertools
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

import towerfeed
from benchmarks.measure import BATCH, Figure, Settings
from benchmarks.scale import AFFNIST_ROW_BYTES


def _window_order(rows: int, shuffle_bytes: int, lanes: int | None = None) -> np.ndarray:
    """One epoch from a real feed. The order depends on the size of a row, not on its content."""
    chunk = {"x": np.zeros((1, AFFNIST_ROW_BYTES), np.uint8)}

    class Blank:
        schema = towerfeed.from_arrays(chunk).schema

        def __len__(self) -> int:
            return rows

        def read(self, wanted: np.ndarray) -> dict[str, np.ndarray]:
            return {"x": chunk["x"].repeat(len(wanted), 0)}

    feed = towerfeed.Feed(Blank(), BATCH, seed=1, shuffle_bytes=shuffle_bytes, lanes=lanes)
    steps = itertools.islice(feed, rows // BATCH)
    return np.concatenate([batch["index"] for batch in steps])


def _distance(order: np.ndarray, classes: int) -> float:
    """The mean total variation distance between a batch's classes and the whole set's."""
    labels = (order * classes // len(order)).clip(max=classes - 1).reshape(-1, BATCH)
    shares = np.array([np.bincount(batch, minlength=classes) for batch in labels]) / BATCH
    return float(np.abs(shares - 1 / classes).sum(1).mean() / 2)


def mixing(work: str, settings: Settings) -> Iterator[Figure]:
    """10 GB sorted by class: a batch's distance from the true class shares (0 is best, 1 worst)"""
    rows = settings.rows(10e9 / AFFNIST_ROW_BYTES) // BATCH * BATCH
    buffered = tf.data.Dataset.range(rows).shuffle(10_000, seed=1).batch(2**20)
    orders = {
        "full shuffle": np.random.default_rng(1).permutation(rows),
        "512 MiB windows": _window_order(rows, 2**29),
        "512 MiB windows in 8 lanes": _window_order(rows, 2**29, 8),
        "512 MiB windows in 256 lanes": _window_order(rows, 2**29, 256),
        "64 MiB windows": _window_order(rows, 2**26),
        "10,000-row buffer": np.concatenate(list(buffered)),
    }
    for classes in (10, 1000):
        for name, order in orders.items():
            yield Figure(f"{classes} classes: {name}", _distance(order, classes))
