"""Rates on the built-in data sets."""

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

import towerfeed
from benchmarks import baselines, data
from benchmarks.measure import BATCH, Figure, Rate, Settings, interleave

TOWERS = 8


def _feed(work: str, settings: Settings, dataset: str, **options: Any) -> towerfeed.Feed:
    folder = data.records(work, dataset, settings.rows(data.ROWS[dataset]))
    return data.feed(folder, dataset, **options)


def loaders(work: str, settings: Settings) -> Iterator[Figure]:
    """Against other loaders: thousands of images a second at batch 1024, and ratios"""
    for dataset, over_textbook in (("mnist", 20), ("cifar10", 10)):
        feed, small = (_feed(work, settings, dataset, batch_size=size) for size in (BATCH, 128))
        rows, batch = feed.source.read(np.arange(len(feed.source))), next(iter(feed.dataset()))
        larger = data.feed(data.records(work, dataset, 10 * len(feed.source)), dataset)
        steps = {
            "towerfeed": feed.dataset(),
            "towerfeed, numpy()": feed.numpy(),
            "textbook tf.data": baselines.textbook(dataset, rows, BATCH),
            "ceiling, idle tf.data iterator": baselines.constant(batch),
            "ceiling, NumPy gather and cast": baselines.gather_and_cast(
                rows["image"], np.size(batch["images"][0])
            ),
            "towerfeed on 10 times the rows": larger.dataset(),
        }
        timed = {name: Rate(each, BATCH, settings) for name, each in steps.items()}
        contenders: dict[str, Callable[[], float]] = {
            **timed,
            "towerfeed, batch 128": Rate(small.dataset(), 128, settings),
            "ceiling, idle iterator, batch 128": Rate(
                baselines.constant(next(iter(small.dataset()))), 128, settings
            ),
        }
        for peer, command in settings.peers.items():
            contenders[peer] = functools.partial(
                baselines.peer_rate, command, dataset, settings.seconds
            )
        rates = interleave(contenders, settings.rounds)
        yield from (Figure(f"{dataset}: {name}", rate / 1000) for name, rate in rates.items())
        ours = rates["towerfeed"]
        targets = {"textbook tf.data": over_textbook, "ffcv": 1.25}
        for name in ("textbook tf.data", *settings.peers):
            yield Figure(f"{dataset}: towerfeed / {name}", ours / rates[name], targets.get(name))
        yield Figure(f"{dataset}: numpy() / dataset()", rates["towerfeed, numpy()"] / ours, 1)
        bound = np.minimum(ours, rates["ceiling, idle iterator, batch 128"])
        name = f"{dataset}: batch 128 / the lower of batch 1024 and its ceiling"
        yield Figure(name, rates["towerfeed, batch 128"] / bound, 0.8)
        for name in ("towerfeed", "textbook tf.data"):
            yield Figure(f"{dataset}: CPU µs an image, {name}", timed[name].cpu)


def towers(work: str, settings: Settings) -> Iterator[Figure]:
    """Eight towers on logical CPUs: thousands of images a second at batch 1024, and ratios"""
    strategy = tf.distribute.MirroredStrategy([f"/cpu:{i}" for i in range(TOWERS)])
    for dataset in ("mnist", "cifar10"):
        feed = _feed(work, settings, dataset, num_gpus=TOWERS)
        ready = baselines.constant(
            {k: v[: BATCH // TOWERS] for k, v in next(iter(feed.dataset())).items()}
        )
        steps = {
            "dataset()": feed.dataset(),
            "towers()": feed.towers(),
            "ceiling, constant towers": baselines.constant_towers(next(feed.towers())),
            "ceiling, dataset() and constant towers in one loop": zip(
                feed.dataset(), baselines.constant_towers(next(feed.towers())), strict=False
            ),
            "distribute()": feed.distribute(strategy),
            "ceiling, constant replicas": strategy.distribute_datasets_from_function(
                lambda _, ready=ready: ready
            ),
        }
        timed = {name: Rate(each, BATCH, settings) for name, each in steps.items()}
        rates = interleave(timed, settings.rounds)
        yield from (Figure(f"{dataset}: {name}", rate / 1000) for name, rate in rates.items())
        for ours, bound, target in (
            ("towers()", "dataset()", 0.7),
            ("towers()", "ceiling, dataset() and constant towers in one loop", 0.8),
            ("distribute()", "ceiling, constant replicas", 0.8),
        ):
            yield Figure(f"{dataset}: {ours} / {bound}", rates[ours] / rates[bound], target)


def datasets(work: str, settings: Settings) -> Iterator[Figure]:
    """Each data set at its real size: GB of images written a second, and ratios"""
    feeds = {name: _feed(work, settings, name) for name in data.ROWS}
    feeds["MultiMNIST"] = _feed(work, settings, "mnist", num_targets=2)
    timed = {}
    for name, feed in feeds.items():
        size = 4 * feed.dataset().element_spec["images"].shape.num_elements()
        timed[name] = Rate(feed.dataset(), size * (3 if name == "MultiMNIST" else 1), settings)
    rates = interleave(timed, settings.rounds)
    yield from (Figure(name, rate / 1e9) for name, rate in rates.items())
    for name, kin in (("MultiMNIST", "mnist"), ("affnist", "mnist"), ("norb", "cifar10")):
        yield Figure(f"{name} / {kin}", rates[name] / rates[kin], 0.5)


def training(work: str, settings: Settings) -> Iterator[Figure]:
    """Training the example's network on mnist at batch 128"""
    import train_example

    feed = _feed(work, settings, "mnist", batch_size=128)
    model = train_example.build_model(next(feed.towers())[0])
    model.compile("adam", tf.keras.losses.CategoricalCrossentropy(from_logits=True))
    model.optimizer.build(model.trainable_variables)
    step = tf.function(model.train_step)

    def train(batches: Iterator[Any]) -> tuple[float, float]:
        count, waited, start = 0, 0.0, time.perf_counter()
        while (now := time.perf_counter()) < start + settings.seconds:
            batch = next(batches)
            count, waited = count + 1, waited + time.perf_counter() - now
            step(batch)
        return 1000 * (now - start) / count, 100 * waited / (now - start)

    rows = feed.source.read(np.arange(len(feed.source)))
    inputs = {
        "towerfeed": ((batch["images"], batch["labels"]) for batch in feed.dataset()),
        "textbook tf.data": iter(baselines.textbook("mnist", rows, 128)),
    }
    for batches in inputs.values():
        step(next(batches))
    contenders = {name: functools.partial(train, batches) for name, batches in inputs.items()}
    for name, results in interleave(contenders, settings.rounds).items():
        yield Figure(f"{name}: ms a step", results[:, 0])
        yield Figure(f"{name}: % of that spent waiting for input", results[:, 1])
