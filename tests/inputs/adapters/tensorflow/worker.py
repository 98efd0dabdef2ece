"""One worker of test_distribute.py: worker.py DATA_DIR FOLDER. It leaves what it saw in FOLDER."""

import itertools
import pickle
import sys
from pathlib import Path

import tensorflow as tf

import towerfeed
from tests.inputs.adapters.tensorflow.kinds import spread_feeds
from towerfeed.inputs.runtime.builder import BatchBuilder

strategy = tf.distribute.MultiWorkerMirroredStrategy()
me, folder = strategy.cluster_resolver.task_id, Path(sys.argv[2])
painted, render = set(), BatchBuilder.compute


def spy(self, positions, *rest):
    painted.update((positions % 12).tolist())
    return render(self, positions, *rest)


def load(split="train", **options):
    return towerfeed.load("mnist", split, sys.argv[1], **{"batch_size": 12, "seed": 7} | options)


def own(feed, steps=None):
    steps = itertools.islice(feed.distribute(strategy), steps)
    parts = (strategy.experimental_local_results(step)[0] for step in steps)
    return [{key: value.numpy() for key, value in part.items()} for part in parts]


def refusal(**options):
    try:
        load(**options if me == 1 else {}).distribute(strategy)
    except ValueError as error:
        return str(error)


BatchBuilder.compute = spy
seen = {"train": own(load(), 7), "painted": sorted(painted)}
seen["restored"] = own(load(seed=None).restore(load(batch_size=5).state(3)), 2)
seen["windows"] = own(load(shuffle_bytes=10_000), 7)
seen["mapped"] = own(load().map(lambda b, _: b | {"images": b["images"][::-1]}), 2)
seen["test"] = own(load("test", eval_shard="1/2", batch_size=6))
seen["short"] = own(load("test", where=lambda c: c["index"] < 13))
seen |= {name: own(feed, 7) for name, feed in spread_feeds(folder).items()}
seen["refusals"] = [
    refusal(**options)
    for options in ({"seed": 8}, {"seed": None}, {"shift": 1}, {"where": lambda c: c["label"] > 0})
]
(folder / f"{me}.pickle").write_bytes(pickle.dumps(seen))
