"""MultiWorkerMirroredStrategy, with real processes."""

import json

import numpy as np
import pytest

import towerfeed
from tests.support import ROOT, cluster, cut
from tests.tensors import take


@pytest.mark.parametrize("count", [1, 2, 3])
def test_any_number_of_workers_gives_the_same_batches(data, count):
    def load(split="train", **options):
        return towerfeed.load("mnist", split, data.dir, batch_size=12, seed=7, **options)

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
    for worker, out in enumerate(
        cluster(*[[ROOT / "tests/inputs/adapters/tensorflow/worker.py", data.dir]] * count)
    ):
        seen = json.loads(out)
        for name, batch in right.items():
            for key in ("index", "images"):
                np.testing.assert_array_equal(seen[name][key], batch[key], name)
        assert seen["painted"] == np.split(np.arange(12), count)[worker].tolist()
        if count > 1:
            seed, unseeded, shift, rows = seen["refusals"]
            assert "seed is 7 on worker 0 but 8 on worker 1" in seed
            assert "Pass one seed on every worker" in unseeded
            assert "shift is 2 on worker 0 but 1 on worker 1" in shift
            assert "rows is 60 on worker 0 but 54 on worker 1; the data's fingerprint" in rows
