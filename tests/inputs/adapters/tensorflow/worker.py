"""One worker of test_workers.py: worker.py DATA_DIR. It prints what it saw, as JSON."""

import itertools
import json
import sys

import tensorflow as tf

import towerfeed
from towerfeed.inputs.runtime.workshop import Workshop

strategy = tf.distribute.MultiWorkerMirroredStrategy()
me = strategy.cluster_resolver.task_id
painted, render = set(), Workshop.compute


def spy(self, positions, *rest):
    painted.update((positions % 12).tolist())
    return render(self, positions, *rest)


def load(split="train", **options):
    return towerfeed.load("mnist", split, sys.argv[1], **{"batch_size": 12, "seed": 7} | options)


def gathered(feed, steps=None):
    steps = itertools.islice(feed.distribute(strategy), steps)
    whole = [{key: strategy.gather(step[key], 0) for key in ("index", "images")} for step in steps]
    return {key: tf.concat([step[key] for step in whole], 0).numpy().tolist() for key in whole[0]}


def refusal(**options):
    try:
        load(**options if me == 1 else {}).distribute(strategy)
    except ValueError as error:
        return str(error)


Workshop.compute = spy
seen = {"train": gathered(load(), 7), "painted": sorted(painted)}
seen["restored"] = gathered(load(seed=None).restore(load(batch_size=5).state(3)), 2)
seen["windows"] = gathered(load(shuffle_bytes=10_000), 7)
seen["mapped"] = gathered(load().map(lambda b, _: b | {"images": b["images"][::-1]}), 2)
seen["test"] = gathered(load("test", eval_shard="1/2", batch_size=6))
seen["short"] = gathered(load("test", where=lambda c: c["index"] < 13))
seen["refusals"] = [
    refusal(**options)
    for options in ({"seed": 8}, {"seed": None}, {"shift": 1}, {"where": lambda c: c["label"] > 0})
]
print(json.dumps(seen))
