"""Strategies on one machine, and MultiWorkerMirroredStrategy with real processes."""

import pickle

import numpy as np
import pytest
import tensorflow as tf

import towerfeed
from tests.builders import png, save
from tests.inputs.adapters.tensorflow.kinds import Decoding, EveryKind, check_rows, spread_feeds
from tests.reference import stream_rows
from tests.support import ROOT, cut
from tests.tensors import joined, mirrored, take
from tests.warm import cluster


@pytest.mark.parametrize("count", [2, 3])
def test_any_number_of_workers_gives_the_same_batches(data, tmp_path, count):
    def load(split="train", **options):
        return towerfeed.load("mnist", split, data.dir, batch_size=12, seed=7, **options)

    for number in range(20):
        pixels = np.random.default_rng(number).integers(0, 256, (20 + number, 30, 3), np.uint8)
        save(tmp_path / f"photos/{number % 2}/{number}.png", png(pixels))
    stream = take(load(), 7)
    mapped = stream["images"][:24].reshape(2, 12, 28, 28, 1)[:, ::-1].reshape(24, 28, 28, 1)
    right = {
        "train": stream,
        "restored": cut(stream, 15, 39),
        "windows": take(load(shuffle_bytes=10_000), 7),
        "mapped": cut(stream, 0, 24) | {"images": mapped},
        "test": take(load("test", eval_shard="1/2")),
        # In its second step, only worker 0 has a real row.
        "short": take(load("test", where=lambda c: c["index"] < 13)),
    }
    right |= {name: take(feed, 7) for name, feed in spread_feeds(tmp_path).items()}
    cluster(count, ROOT / "tests/inputs/adapters/tensorflow/worker.py", data.dir, tmp_path)
    workers = [pickle.loads((tmp_path / f"{n}.pickle").read_bytes()) for n in range(count)]
    for name, batch in right.items():
        steps = zip(*(seen[name] for seen in workers), strict=True)
        got = joined(part for step in steps for part in step)
        for key in ("index", "images") if name == "mapped" else batch:
            np.testing.assert_array_equal(got[key], batch[key], name)
    for worker, seen in enumerate(workers):
        assert seen["painted"] == np.split(np.arange(12), count)[worker].tolist()
        seed, unseeded, shift, rows = seen["refusals"]
        assert "seed is 7 on worker 0 but 8 on worker 1" in seed
        assert "Pass one seed on every worker" in unseeded
        assert "shift is 2 on worker 0 but 1 on worker 1" in shift
        assert "rows is 60 on worker 0 but 54 on worker 1; the data's fingerprint" in rows


@pytest.mark.parametrize("replicas", [0, 3])
def test_the_default_and_a_mirrored_strategy_run_every_kind_of_column(replicas):
    strategy = mirrored(replicas) if replicas else tf.distribute.get_strategy()
    feed = towerfeed.Feed(EveryKind(), 6, seed=1, recipe=Decoding())
    keys = ("sparse", "ragged", "text", "half")
    run = tf.function(lambda step: strategy.run(lambda part: [part[k] for k in keys], (step,)))
    want = stream_rows(1, 22, 18).reshape(3, max(1, replicas), -1)
    for rows, step in zip(want, feed.distribute(strategy), strict=False):
        for own, part in zip(rows, strategy.experimental_local_results(run(step)), strict=True):
            check_rows(own, *part)
