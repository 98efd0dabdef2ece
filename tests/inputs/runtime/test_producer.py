"""Errors are final, threads may share an iterator, and nothing waits for rows that nobody wants."""

import collections
import gc
import itertools
import pickle
import threading
import time
import weakref

import numpy as np
import pytest
import tensorflow as tf

import towerfeed
from tests import support, tensors
from tests.contract import rows_of
from towerfeed import DataError, Feed
from towerfeed import transforms as T
from towerfeed.inputs.runtime import builder, producer
from towerfeed.inputs.runtime.schedule import Slices

pytestmark = pytest.mark.filterwarnings("ignore:.*lanes")
VIEWS = {
    "numpy": lambda feed: feed.numpy(),
    "dataset": lambda feed: iter(feed.dataset()),
    "towers": lambda feed: feed.towers(),
    "mapped numpy": lambda feed: feed.map(lambda batch, _: batch).numpy(),
    "mapped towers": lambda feed: feed.map(lambda batch, _: batch).towers(),
}
IN_A_GRAPH = {
    "prefetched": lambda feed: iter(feed.dataset().prefetch(2)),
    "distribute": lambda feed: iter(feed.distribute(tensors.mirrored(1))),
}


class Rows:
    """Windows of 1 MiB hold 1,024 of these. `before(rows)` runs ahead of each read."""

    schema = {"x": ((1024,), "u1")}  # noqa: RUF012

    def __init__(self, before=len, count=8192):
        self.before, self.count = before, count

    def __len__(self):
        return self.count

    def read(self, rows):
        self.before(rows)
        return {"x": np.zeros((len(rows), 1024), "u1")}


def windowed(source):
    return Feed(source, 256, evaluate=True, shuffle_bytes=2**20)


def first_row(step):
    return int((step[0] if isinstance(step, list) else step)["index"][0])


@pytest.mark.parametrize("view", [*VIEWS, "prefetched"])
def test_every_step_before_an_error_comes_and_none_after_it(view):
    failures = [DataError("bad rows")]  # Only once, as a disk may.

    def fail(rows):
        if rows[0] == 2048 and failures:
            raise failures.pop()

    steps = (VIEWS | IN_A_GRAPH)[view](windowed(Rows(fail)))
    assert [first_row(next(steps)) for _ in range(8)] == list(range(0, 2048, 256))
    for _ in range(50):  # More than the steps that were left.
        with pytest.raises(DataError if view in VIEWS else tf.errors.OpError):
            next(steps)


@pytest.mark.parametrize("derive", [lambda dataset: dataset, lambda dataset: dataset.prefetch(1)])
def test_no_step_follows_one_that_a_map_failed_on(derive):
    def check(batch, _):
        return batch | {"x": tf.debugging.check_numerics(batch["x"], "x")}

    source = towerfeed.from_arrays({"x": np.where(np.arange(60) == 35, np.nan, 1)})
    steps = iter(derive(Feed(source, 10, evaluate=True).map(check).dataset()))
    assert [first_row(next(steps)) for _ in range(3)] == [0, 10, 20]
    for _ in range(6):
        with pytest.raises(tf.errors.OpError):
            next(steps)


@pytest.mark.parametrize("view", VIEWS)
def test_threads_that_share_an_iterator_get_each_step_once(view):
    steps, seen = VIEWS[view](windowed(Rows(count=51_200))), []
    threads = [
        threading.Thread(target=lambda: seen.extend(map(first_row, steps))) for _ in range(4)
    ]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert sorted(seen) == list(range(0, 51_200, 256))


@pytest.mark.parametrize("view", [*VIEWS, *IN_A_GRAPH])
def test_dropping_an_iterator_does_not_wait_for_the_window_that_is_being_read(view):
    stuck, released, gave_up = threading.Event(), threading.Event(), []

    def stall(rows):
        if rows[0] >= 3072:
            stuck.set()
            gave_up.append(not released.wait(20))

    steps = (VIEWS | IN_A_GRAPH)[view](windowed(Rows(stall)))
    for _ in range(12):
        next(steps)
    assert stuck.wait(20)
    del steps
    gc.collect()
    assert not gave_up
    released.set()


@pytest.mark.parametrize("view", [*VIEWS, "prefetched"])
def test_a_dropped_iterator_closes_without_a_garbage_collection(view, monkeypatch):
    made = []
    monkeypatch.setattr(
        producer,
        "BatchBuilder",
        lambda *a, **k: made.append(builder.BatchBuilder(*a, **k)) or made[-1],
    )
    feed = windowed(Rows())
    gc.disable()
    try:
        step = next((VIEWS | IN_A_GRAPH)[view](feed))
        # TensorFlow lets go of NumPy's memory at its next call into Python.
        tf.numpy_function(lambda: 0, [], tf.int64)
        assert len(made) == 1 and made[0]._compute.closed
    finally:
        gc.enable()
    assert first_row(step) == 0


@pytest.mark.parametrize("view", [*VIEWS, "prefetched"])
def test_an_iterator_that_has_failed_is_freed(view):
    source = Rows(lambda rows: rows[0] < 1024 or divmod(1, 0))
    steps, alive = (VIEWS | IN_A_GRAPH)[view](windowed(source)), weakref.ref(source)
    with pytest.raises((ZeroDivisionError, tf.errors.OpError), match="by zero"):
        list(steps)
    del steps, source
    for _ in range(100):  # Threads end, and TensorFlow lets go, a moment later.
        gc.collect()
        tf.numpy_function(lambda: 0, [], tf.int64)
        if alive() is None:
            break
        time.sleep(0.02)
    assert alive() is None


def test_two_iterators_of_one_dataset_keep_their_own_windows():
    reads = collections.Counter()
    dataset = windowed(Rows(lambda rows: reads.update([rows[0]]), 16_384)).dataset()
    ahead, behind = iter(dataset), iter(dataset)
    for _ in itertools.chain(itertools.islice(ahead, 32), zip(ahead, behind, strict=False), behind):
        pass
    assert reads == dict.fromkeys(range(0, 16_384, 1024), 2)


def test_a_call_that_spans_many_windows_lets_go_of_them():
    held, most = weakref.WeakSet(), [0]
    reading = builder.Fetcher._reading

    def spy(self, *arguments):
        held.add(found := reading(self, *arguments))
        most[0] = max(most[0], len(held))
        return found

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(builder.Fetcher, "_reading", spy)
        step = next(Feed(Rows(count=20_480), 20_480, seed=1, shuffle_bytes=2**20).numpy())
    assert sorted(step["index"]) == list(range(20_480)) and most[0] <= 5


def test_numpy_gives_writable_batches_that_later_steps_leave_alone():
    x = np.arange(40_000, dtype=np.float32).reshape(-1, 40)
    feed = Feed(towerfeed.from_arrays({"x": x.copy()}), 500, seed=1)
    steps = iter(feed)
    held = next(steps)
    for step in itertools.islice(steps, 400):
        np.testing.assert_array_equal(step["x"][0], x[step["index"][0]])
        step["x"][:] = -1
    np.testing.assert_array_equal(held["x"], x[held["index"]])
    assert rows_of(pickle.loads(pickle.dumps(feed)), 1)["index"] == held["index"].tolist()


def test_a_rank_computes_only_its_own_slice(monkeypatch):
    computed, compute = [], builder.BatchBuilder.compute
    monkeypatch.setattr(
        builder.BatchBuilder, "compute", lambda s, at, *a: computed.extend(at) or compute(s, at, *a)
    )
    feed = Feed(towerfeed.from_arrays({"x": np.arange(30)}), 16, evaluate=True)
    assert rows_of(feed.numpy(shard=(7, 8)))["index"] == [14, 15, -1, -1]
    assert computed == [14, 15, 30, 31]
    for shard, message in (((2, 2), "rank"), ((0, 3), "multiple of 3"), (1, r"\(rank, world\)")):
        with pytest.raises(ValueError, match=message):
            feed.numpy(shard=shard)


def test_numpy_imports_no_framework():
    code = """
import sys, numpy, towerfeed
source = towerfeed.from_arrays({"image": numpy.ones((9, 4, 4, 1), "u1"), "name": ["a"] * 9})
next(towerfeed.Feed(source, 4, seed=1, recipe=towerfeed.Recipe(flip=True)).numpy())
print(*{"tensorflow", "keras", "torch", "jax"} & set(sys.modules))
"""
    assert support.python("-c", code) == ("\n", "")


@pytest.mark.parametrize("evaluate", [False, True])
def test_many_cores_share_calls_of_several_heavy_steps_and_give_the_same_stream(
    monkeypatch, evaluate
):
    images = np.random.default_rng(0).integers(0, 256, (13, 130, 130, 1), np.uint8)
    source = towerfeed.from_arrays({"image": images, "label": np.arange(13) % 3})
    recipe = [T.RandomResizedCrop(128), T.Normalize(), T.MixUp(1.0, 3)]
    feed = Feed(source, 4, seed=1, recipe=recipe, evaluate=evaluate)

    def run(cores):
        monkeypatch.setenv("TOWERFEED_THREADS", str(cores))
        steps = feed.numpy(1, shard=(1, 2))
        return producer.Producer(feed._schedule, Slices(2, (1,))).per_call, rows_of(steps, 5)

    (one, right), (several, rows) = run(2), run(32)
    assert one == 1 < several and rows == right
