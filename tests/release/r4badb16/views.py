"""The recorded cases that go through TensorFlow and Keras: {name: function of Files}."""

import itertools
import json
import shutil
import tempfile
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from absl import flags

import towerfeed
from tests import tensors
from tests.release import observe
from tests.release.r4badb16 import feeds, sources
from tests.release.recordings import noise
from towerfeed import Feed


def first(steps, count=3):
    return list(itertools.islice(steps, count))


def by_tower(steps):
    return [observe.columns(tower) for tower in zip(*steps, strict=True)]


def _digits(files, split="train", **options):
    options = {"batch_size": 10, "num_gpus": 2, "seed": 3} | options
    return towerfeed.load("mnist", split, files.mnist, **options)


def _distributed(feed):
    strategy = tensors.mirrored(2)
    return by_tower(map(strategy.experimental_local_results, first(feed.distribute(strategy, 1))))


def _mapped(**options):
    def seeded(batch, seeds):
        return batch | {"seeds": seeds, "seen": batch["label"] + 1}

    feed = Feed(sources.pictures(), 8, **options).map(seeded).map(lambda b, s: b | {"second": s})
    return [observe.columns(first(feed.dataset(start), 4)) for start in (0, 2)]


def for_keras(feed, *arguments, **options):
    batches = first(feed.keras(*arguments, **options))
    leaves = zip(*map(tf.nest.flatten, batches), strict=True)
    return {
        "structure": repr(tf.nest.map_structure(lambda _: 0, batches[0])),
        "leaves": [observe.column("image", parts) for parts in leaves],
    }


def _in_graph(files):
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        (tower,) = towerfeed.get_features("train", 6, 0, files.norb, 1, "norb", seed=2)
        fetched = {name: value for name, value in tower.items() if not isinstance(value, int)}
        return observe.columns(tower | session.run(fetched) for _ in range(3))


def _from_flags(files):
    values = flags.FlagValues()
    towerfeed.flags.define_input_flags(values)
    values(["train", f"--data_dir={files.mnist}", "--seed=4", "--pad=1", "--eval_shard=1/2"])
    made = [towerfeed.flags.feed_from_flags(s, values, batch_size=9) for s in ("train", "test")]
    return [observe.stream(feed) for feed in made]


def _loop_variables():
    kinds = [((2, 3), tf.float32), ((), tf.int64), ((4,), tf.bfloat16)]
    return [tf.Variable(tf.zeros(shape, dtype)) for shape, dtype in kinds]


class _Noisy(keras.Model):
    """Its seed generator belongs to no layer, and the release did not save it."""

    def __init__(self):
        super().__init__()
        self.seeds, self.dense = keras.random.SeedGenerator(1), keras.layers.Dense(3)

    def call(self, x):
        return self.dense(x + keras.random.normal((2,), seed=self.seeds))


def _fit(name, folder, epochs):
    if name == "fit":
        model = keras.Sequential([keras.layers.Dropout(0.2, seed=1), keras.layers.Dense(3)])
    else:
        model = _Noisy()
    model(np.zeros((1, 2), np.float32))
    model.compile(keras.optimizers.Adam(use_ema=name != "fit"), "mse", run_eagerly=True)
    rows = {"images": noise("x", 20, 2), "labels": noise("y", 20, 3)}
    feed = Feed(towerfeed.from_arrays({k: v / np.float32(256) for k, v in rows.items()}), 8, seed=5)
    history = towerfeed.fit(model, feed, epochs=epochs, checkpoint_dir=folder, verbose=0)
    return model, history


def save_checkpoints(folder):
    variables = _loop_variables()
    for number, variable in enumerate(variables, 1):
        variable.assign(tf.cast(noise(str(number), *variable.shape), variable.dtype))
    for steps_done in (3, 2):  # Two runs, of which the second resumes the first.
        feed = Feed(sources.pictures(), 8, seed=11, recipe=feeds.EVERY_STEP)
        towerfeed.Checkpoint(folder / "loop", feed, variables).save(steps_done)
    for name in ("fit", "fit_with_seeds_and_ema"):
        _fit(name, folder / name, 1)


def _saved_place(folder):
    with np.load(Path(folder) / "checkpoint.npz") as saved:
        about = json.loads(saved["about"].item())
    return [about["step"], about["feed"]]


def resumed_loop(saved):
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(saved / "checkpoint.npz", folder)
        variables, feed = (
            _loop_variables(),
            Feed(sources.pictures(), 5, 0, 1, recipe=feeds.EVERY_STEP),
        )
        checkpoint = towerfeed.Checkpoint(folder, feed, variables)
        checkpoint.save(4)
        return {
            "step": checkpoint.step,
            "variables": [tf.cast(v, tf.float64).numpy().tolist() for v in variables],
            "steps": observe.steps(checkpoint.feed, 3),
            "saved again": _saved_place(folder),
        }


def resumed_fit(saved):
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(saved / "checkpoint.npz", folder)
        model, _ = _fit(saved.name, folder, 1)  # That epoch is done, so this only restores.
        variables = [v.numpy().tolist() for v in [*model.weights, *model.optimizer.variables]]
        _, history = _fit(saved.name, folder, 2)
        return {"variables": variables, "epochs": len(history["loss"]), "at": _saved_place(folder)}


def _dataset(name, **options):
    return lambda f: observe.columns(first(Feed(sources.SMALL[name](f), 8, **options).dataset(), 6))


VIEWS = {
    "dataset of text": _dataset("arrays, text", evaluate=True),
    "dataset of every type": _dataset("arrays, every type", seed=1),
    "dataset of sparse rows": _dataset("multilabel", evaluate=True),
    "towers": lambda f: by_tower(first(_digits(f).towers(5))),
    "towers, evaluated": lambda f: by_tower(_digits(f, "test").towers()),
    "towers of sparse rows": lambda f: by_tower(first(Feed(sources.libsvm(f), 8, 4, 1).towers())),
    "distribute": lambda f: _distributed(_digits(f)),
    "map": lambda _: _mapped(seed=9),
    "map, evaluated": lambda _: _mapped(evaluate=True),
    "keras": lambda f: for_keras(_digits(f), start_step=5),
    "keras, evaluated": lambda f: for_keras(_digits(f, "test")),
    "keras, planar": lambda f: for_keras(towerfeed.load("cifar10", "train", f.cifar10, seed=1)),
    "keras, nested": lambda f: for_keras(
        _digits(f), ("images", "recons_label"), {"class": "labels", "id": "index"}
    ),
    "keras, guessed layout": lambda _: for_keras(
        Feed(sources.pictures(shape=(3, 6, 8)), 8, seed=1), "image", "label"
    ),
    "keras, sparse": lambda f: for_keras(
        Feed(sources.libsvm(f), 16, evaluate=True), "features", "label"
    ),
    "get_features": lambda f: by_tower(
        [towerfeed.get_features("train", 9, 2, f.mnist, 1, "mnist", True, False, 1, True, 1, 2)]
    ),
    "get_features, pairs": lambda f: by_tower(
        [towerfeed.get_features("test", 8, 2, f.mnist, 2, "mnist", eval_shard="1/3", start_step=7)]
    ),
    "get_features, in a graph": _in_graph,
    "flags": _from_flags,
    "checkpoint of a loop": lambda f: resumed_loop(f.recording / "checkpoints/loop"),
    "checkpoint of fit": lambda f: resumed_fit(f.recording / "checkpoints/fit"),
    "checkpoint of fit, with seeds and EMA": lambda f: resumed_fit(
        f.recording / "checkpoints/fit_with_seeds_and_ema"
    ),
}
