"""What every source promises, checked through feed.numpy(). It does not import TensorFlow."""

import itertools
import json
import pickle
import warnings
from unittest import mock

import numpy as np

from towerfeed import Feed, Ragged, SparseRows
from towerfeed.inputs.runtime import producer


def plain(values):
    """A column as a list with one plain Python value a row."""
    if isinstance(values, SparseRows):
        rows = itertools.pairwise(values.starts.tolist())
        pairs = list(zip(values.columns.tolist(), values.values.tolist(), strict=True))
        return [dict(pairs[first:last]) for first, last in rows]
    if isinstance(values, (Ragged, list)):
        return [row.tolist() if isinstance(row, np.ndarray) else row for row in values]
    return np.asarray(values).tolist()


def rows_of(steps, count=None):
    """{name: plain rows} of the first `count` steps, end to end."""
    columns = {}
    for step in itertools.islice(steps, count):
        for name, values in step.items():
            columns.setdefault(name, []).extend(plain(values))
    return columns


def joined_ranks(feed, world, count=None):
    """`rows_of` the steps that `world` ranks compute apart."""
    ranks = [feed.numpy(shard=(rank, world)) for rank in range(world)]
    steps = itertools.islice(zip(*ranks, strict=True), count)
    return rows_of(part for step in steps for part in step)


@mock.patch.object(producer, "_CALL_STEPS", 3)  # So that a few steps make several calls.
def check_source(source, right):
    """`right` holds every row of some columns, from an independent reader.

    The source's `index` must be its own row numbers.
    """
    right, size = {name: plain(values) for name, values in right.items()}, len(source)

    def check(columns, rows):
        for name, values in right.items():
            np.testing.assert_equal(plain(columns[name]), [values[row] for row in rows], name)

    assert {len(values) for values in right.values()} == {size}
    scattered = [size - 1, 0, size // 2, 0]
    check(source.read(scattered), scattered)
    assert source.read([]).keys() == source.schema.keys()
    for name in right:
        with source.open([name]) as read:
            np.testing.assert_equal(plain(read(np.arange(size))[name]), right[name], name)
    unused, steps = pickle.dumps(source), -(-2 * size // 8) + 1
    for options in ({}, {"shuffle_bytes": source.row_bytes * size // 3 + 1}, {"lanes": 4}):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*lanes")
            feed = Feed(source, 8, seed=5, **options)
            stream = rows_of(feed, steps)
            check(stream, stream["index"])
            if "lanes" not in options:
                for epoch in (stream["index"][:size], stream["index"][size : 2 * size]):
                    assert sorted(epoch) == list(range(size))
            np.testing.assert_equal(joined_ranks(feed, 4, steps), stream)
            state = json.dumps(feed.state(1))
            assert len(state) < 1024
            for copy in (pickle.loads(unused), pickle.loads(pickle.dumps(feed)).source):
                resumed = Feed(copy, 8, seed=6, **options).restore(json.loads(state))
                later = {name: values[8:] for name, values in stream.items()}
                np.testing.assert_equal(rows_of(resumed, steps - 1), later)
            seen = []
            for k in range(2):
                shard = Feed(source, 8, evaluate=True, eval_shard=(k, 2), **options)
                batch = joined_ranks(shard, 2)
                real = np.flatnonzero(batch["mask"])
                batch = {name: [values[row] for row in real] for name, values in batch.items()}
                check(batch, batch["index"])
                seen += batch["index"]
            assert sorted(seen) == list(range(size))
