"""Broken and unbroken runs of `fit`. As a program, it compares them on $KERAS_BACKEND."""

import sys
from pathlib import Path

import keras
import numpy as np

import towerfeed

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(19, 4)).astype("f4"), RNG.integers(0, 3, 19)
SOURCE = towerfeed.from_arrays({"image": X, "label": Y})
STEPS = 5  # in an epoch


class Noisy(keras.Model):
    """It draws from a generator of its own, and from one in a layer."""

    def __init__(self):
        super().__init__()
        self.noise = keras.random.SeedGenerator()
        self.dropout, self.dense = keras.layers.Dropout(0.3), keras.layers.Dense(3)

    def call(self, x, training=False):
        if training:
            x = x + keras.random.normal(keras.ops.shape(x), seed=self.noise)
        return self.dense(self.dropout(x, training=training))


def build(seed):
    keras.utils.set_random_seed(seed)
    model = Noisy()
    model(X)
    optimizer = keras.optimizers.SGD(0.1, momentum=0.5, use_ema=True, ema_momentum=0.5)
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(True))
    return model


class Kill(keras.callbacks.Callback):
    """Counts the steps, and ends the run during the one after `last`."""

    def __init__(self, last=None):
        super().__init__()
        self.last, self.steps = last, 0

    def on_train_batch_end(self, batch, logs=None):
        if self.steps == self.last:
            raise KeyboardInterrupt
        self.steps += 1


def run(model, folder, *callbacks, **options):
    """Three epochs, saved after every second step. None if it was killed."""
    feed = towerfeed.Feed(SOURCE, 4, seed=1)
    options = {"epochs": 3, "save_every": 2, "verbose": 0} | options
    try:
        return towerfeed.fit(model, feed, checkpoint_dir=folder, callbacks=callbacks, **options)
    except KeyboardInterrupt:
        return None


def check_resuming(folder):
    def halve():
        return keras.callbacks.LearningRateScheduler(lambda _, rate: rate / 2)

    test = towerfeed.Feed(SOURCE, 8, evaluate=True)
    want = run(unbroken := build(1), None, halve(), validation_data=test)
    assert run(build(1), folder, halve(), Kill(STEPS + 3), validation_data=test) is None
    got = run(broken := build(2), folder, halve(), counter := Kill(), validation_data=test)
    assert counter.steps == 8 and got["val_loss"] == want["val_loss"][1:]
    finished = build(3)
    assert run(finished, folder) == {}
    for model in (broken, finished):
        for one, two in zip(model.get_weights(), unbroken.get_weights(), strict=True):
            np.testing.assert_array_equal(one, two)


def check_sparse_rows(path):
    path.write_text("1 1:2\n0 3:4\n")
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1, kernel_initializer="ones")])
    model.compile("sgd", "mae")
    feed = towerfeed.Feed(towerfeed.from_libsvm(path, 3), 2, seed=1)
    assert towerfeed.fit(model, feed, x="features", verbose=0)["loss"] == [2.5]


if __name__ == "__main__":
    check_resuming(sys.argv[1])
    check_sparse_rows(Path(sys.argv[1], "rows"))
    print(keras.backend.backend())
