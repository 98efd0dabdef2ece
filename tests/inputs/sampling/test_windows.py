import gzip
import itertools

import numpy as np
import pytest
import tensorflow as tf

import towerfeed
from tests import builders
from tests.reference import order
from tests.support import assert_same, flip_bit, real_rows
from tests.tensors import take
from towerfeed import Feed
from towerfeed.inputs.sources import blocks

ROWS, ROW_BYTES, WINDOW = 1000, 2**14, 3 * 2**20  # 16 blocks of 64 rows, in 6 windows
X = np.random.default_rng(0).integers(0, 4, (ROWS, ROW_BYTES), np.uint8)


@pytest.fixture
def folder(tmp_path):
    towerfeed.write_records(towerfeed.from_arrays({"x": X}), tmp_path, max_shard=64)
    return tmp_path


def expected(epochs, seed=1):
    return np.concatenate(
        [order.windowed_epoch_rows(seed, e, ROWS, ROW_BYTES, WINDOW) for e in epochs]
    )


@pytest.mark.parametrize("form", ["arrays", "memmap", "records", "odd shards", "gzip", "nnef.gz"])
def test_the_order_is_the_documented_one_whatever_the_files(tmp_path, form):
    source = towerfeed.from_arrays({"x": X})
    if form == "memmap":
        np.save(tmp_path / "x.npy", X)
        source = towerfeed.from_arrays({"x": np.load(tmp_path / "x.npy", mmap_mode="r")})
    elif form == "nnef.gz":
        towerfeed.write_nnef(X, tmp_path / "x")
        packed = builders.save(tmp_path / "z", gzip.compress((tmp_path / "x").read_bytes(), 0))
        source = towerfeed.from_nnef({"x": packed})
    elif form != "arrays":
        options = {"records": {}, "odd shards": {"max_shard": 97}, "gzip": {"compression": "gzip"}}
        towerfeed.write_records(source, tmp_path, **options[form])
        source = towerfeed.from_records(tmp_path)
    batch = take(Feed(source, 50, seed=1, shuffle_bytes=WINDOW), 40)
    np.testing.assert_array_equal(batch["index"], expected([0, 1]))
    np.testing.assert_array_equal(batch["x"], X[batch["index"]])
    assert sorted(batch["index"][ROWS:]) == list(range(ROWS))


def test_a_source_past_the_limit_gets_windows_unasked(folder, monkeypatch):
    monkeypatch.setattr(blocks, "MEMORY_LIMIT", ROWS * ROW_BYTES - 1)
    monkeypatch.setattr(blocks, "SHUFFLE_BYTES", WINDOW)
    source = towerfeed.from_records(folder)
    np.testing.assert_array_equal(take(Feed(source, 500, seed=1), 2)["index"], expected([0]))
    shard = real_rows(take(Feed(source, 70, evaluate=True, eval_shard="1/3")))
    assert_same(shard, {"x": X[333:666], "index": np.arange(333, 666), "mask": np.ones(333)})
    assert not source.loaded


def test_start_step_needs_only_its_own_window(folder):
    feed = Feed(towerfeed.from_records(folder), 10, seed=1, shuffle_bytes=WINDOW)
    epoch = expected([10**7])
    needed = set(epoch[:100] // 64)
    assert len(needed) == 2
    for block, shard in enumerate(sorted(folder.glob("*.tfrecord*"))):
        if block not in needed:
            shard.unlink()
    np.testing.assert_array_equal(take(feed, 1, start_step=10**9)["x"], X[epoch[:10]])


def test_each_block_is_read_once_an_epoch_and_few_windows_ahead(folder, monkeypatch):
    source, opened = towerfeed.from_records(folder), []
    load = source.table_builder
    monkeypatch.setattr(source, "table_builder", lambda at, *a: opened.extend(at) or load(at, *a))
    take(Feed(source, 10, seed=1, shuffle_bytes=WINDOW), 200)
    assert 32 <= len(opened) <= 32 + 3 * 3


@pytest.mark.parametrize(
    "damage",
    [
        lambda path, other: flip_bit(path, 40_000),
        lambda path, other: path.write_bytes(path.read_bytes()[: path.stat().st_size // 2]),
        lambda path, other: path.unlink(),
        lambda path, other: path.write_bytes(other.read_bytes()),
    ],
    ids=["damaged", "cut", "missing", "replaced"],
)
def test_a_shard_that_goes_bad_in_mid_run_raises_and_nothing_is_skipped(folder, damage):
    feed = Feed(towerfeed.from_records(folder), 10, seed=1, shuffle_bytes=WINDOW)
    want, shards = expected([0]), sorted(folder.glob("*.tfrecord*"))
    steps, seen = feed.towers(), []
    seen += next(steps)[0]["index"].numpy().tolist()
    victim = shards[want[-1] // 64]
    damage(victim, shards[want[0] // 64])
    with pytest.raises(towerfeed.DataError, match=victim.name):
        for (tower,) in itertools.islice(steps, 100):
            np.testing.assert_array_equal(tower["x"], X[tower["index"]])
            seen += tower["index"].numpy().tolist()
    assert len(seen) > 600
    assert seen == want[: len(seen)].tolist()
    dataset = feed.dataset(start_step=99)
    for view, error in ((dataset, towerfeed.DataError), (dataset.take(50), tf.errors.OpError)):
        batches = iter(view)
        for _ in range(12):  # Carrying on after the error must not step over the bad rows.
            with pytest.raises(error, match=victim.name):
                next(batches)


def test_a_raw_file_that_changes_in_mid_run_is_named(tmp_path):
    towerfeed.write_nnef(X, tmp_path / "x.dat")
    steps = Feed(
        towerfeed.from_nnef({"x": tmp_path / "x.dat"}), 10, seed=1, shuffle_bytes=WINDOW
    ).towers()
    next(steps)
    towerfeed.write_nnef(X[::-1], tmp_path / "x.dat")
    with pytest.raises(towerfeed.DataError, match=r"x\.dat has changed"):
        list(itertools.islice(steps, 100))
