"""Feeds that the tests of every framework's view share."""

import gc
import threading
import time

import numpy as np

import towerfeed
from towerfeed import Feed


def numbers(rows=40, batch_size=8, **options):
    """`x` is three times `index`."""
    source = towerfeed.from_arrays({"x": 3 * np.arange(rows, dtype=np.int32)})
    return Feed(source, batch_size, **{"seed": 1} | options)


def pictures(rows=50, batch_size=16, side=40, **options):
    images = np.random.default_rng(0).integers(0, 256, (rows, side, side, 3), np.uint8)
    source = towerfeed.from_arrays({"image": images, "label": np.arange(rows) % 5})
    return Feed(source, batch_size, **{"seed": 1, "recipe": towerfeed.Recipe(shift=2)} | options)


class Given:
    """A user's source, of any kinds of column."""

    def __init__(self, schema, columns):
        self.schema, self.columns = schema, columns

    def __len__(self):
        return len(next(iter(self.columns.values())))

    def read(self, rows):
        return {name: values[rows] for name, values in self.columns.items()}


def of_every_kind(rows=21, keys=None):
    rng = np.random.default_rng(0)
    lengths = rng.integers(0, 4, rows)
    total, names = lengths.sum(), np.array([b"n%d\0" % row for row in range(rows)], object)
    places = np.concatenate([np.sort(rng.choice(9, n, replace=False)) for n in lengths])
    columns = {
        "dense": (((2,), "f4"), rng.random((rows, 2), "f4")),
        "name": (((), object), names),
        "tokens": (
            ((None,), "u2"),
            towerfeed.Ragged.from_lengths(lengths, np.arange(total, dtype="u2")),
        ),
        "words": (
            ((None,), object),
            towerfeed.Ragged.from_lengths(lengths, np.resize(names, total)),
        ),
        "bag": (
            towerfeed.Column((9,), "f4", sparse=True),
            towerfeed.SparseRows.from_lengths(lengths, places, 1 + rng.random(total, "f4")),
        ),
    }
    picked = {name: columns[name] for name in keys or columns}
    return Given(*({name: pair[i] for name, pair in picked.items()} for i in (0, 1)))


def own_threads():
    return {thread for thread in threading.enumerate() if thread.name.startswith("towerfeed")}


def soon(condition):
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.005)
    return condition()


class ThreadWatch:
    """Tells whether the threads started within it have ended, with no garbage collection."""

    def __enter__(self):
        gc.disable()
        self._before = own_threads()
        return self

    def __exit__(self, *_):
        gc.enable()

    def started(self):
        return own_threads() - self._before

    def ended(self):
        return soon(lambda: not self.started())
