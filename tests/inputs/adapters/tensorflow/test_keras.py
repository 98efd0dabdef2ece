"""Keras miscounts padded batches and replays datasets. None of that may show through a feed."""

import keras
import numpy as np
import pytest
import scipy.special
import tensorflow as tf

import towerfeed
from tests.reference import stream_rows
from tests.tensors import mirrored, take

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(19, 4)).astype("f4"), RNG.integers(0, 3, 19)
SOURCE = towerfeed.from_arrays({"x": X, "label": Y, "id": np.arange(19.0, dtype="f4")[:, None]})


def strategy_of(replicas):
    return mirrored(replicas) if replicas else tf.distribute.get_strategy()


def build(replicas=0, seed=0, **options):
    keras.utils.set_random_seed(seed)
    with strategy_of(replicas).scope():
        layers = [keras.Input((4,)), keras.layers.Dropout(0.3), keras.layers.Dense(3)]
        model = keras.Sequential(layers)
        model.compile("adam", keras.losses.SparseCategoricalCrossentropy(True), **options)
    return model


@pytest.mark.filterwarnings("ignore:Keras needs a first batch")
@pytest.mark.parametrize("replicas", [0, 4])
@pytest.mark.parametrize(("shard", "rows"), [(None, slice(19)), ("0/6", slice(3))])
@pytest.mark.parametrize("kind", ["metrics", "weighted_metrics"])
def test_reported_loss_and_accuracy_equal_numpy(replicas, shard, rows, kind):
    model = build(replicas, **{kind: ["accuracy"]})
    weights, bias = model.get_weights()
    logits = X[rows] @ weights + bias
    losses = -scipy.special.log_softmax(logits, 1)[np.arange(len(logits)), Y[rows]]
    feed = towerfeed.Feed(SOURCE, 16, replicas, evaluate=True, eval_shard=shard)
    got = model.evaluate(feed.keras("x", "label"), verbose=0)
    np.testing.assert_allclose(got, [losses.mean(), (logits.argmax(1) == Y[rows]).mean()], 1e-5)


class Recorder(keras.Model):
    """Notes the rows that reach each training step."""

    def __init__(self):
        super().__init__()
        self.seen = []
        self.dense = keras.layers.Dense(1)

    def call(self, x, training=False):
        if training:
            note = tf.numpy_function(
                lambda ids: self.seen.extend(ids.ravel().tolist()) or 0, [x], "int64"
            )
            with tf.control_dependencies([note]):
                x = tf.identity(x)
        return self.dense(x)


def recorder(replicas=0, **options):
    with strategy_of(replicas).scope():
        model = Recorder()
        model(np.zeros((1, 1)))
        model.compile("sgd", "mae", jit_compile=False, **options)
    return model


@pytest.mark.parametrize("replicas", [0, 2])
def test_epochs_carry_on_through_the_stream(replicas):
    feed, model = towerfeed.Feed(SOURCE, 4, seed=1), recorder(replicas)
    model.fit(feed.keras("id", "label"), epochs=3, steps_per_epoch=feed.steps_per_epoch, verbose=0)
    got, want = (
        np.sort(np.reshape(rows, (15, 4))) for rows in (model.seen, stream_rows(1, 19, 60))
    )
    np.testing.assert_array_equal(got, want)


def test_a_second_fit_continues_from_start_step():
    feed, model = towerfeed.Feed(SOURCE, 4, seed=1), recorder()
    for epoch in range(2):
        dataset = feed.keras("id", "label", start_step=5 * epoch)
        model.fit(dataset, initial_epoch=epoch, epochs=epoch + 1, steps_per_epoch=5, verbose=0)
    assert list(model.seen) == stream_rows(1, 19, 40).tolist()


def test_fit_refuses_a_steps_per_execution_that_would_overrun():
    feed = towerfeed.Feed(SOURCE, 4, seed=1)
    with pytest.raises(ValueError, match="steps_per_execution=2 must divide"):
        towerfeed.fit(recorder(steps_per_execution=2), feed, x="id", y="label")


def test_fit_counts_steps_that_keras_runs_in_groups(tmp_path):
    feed, model = towerfeed.Feed(SOURCE, 5, seed=1), recorder(steps_per_execution=2)
    for epochs in (1, 3):
        towerfeed.fit(
            model, feed, x="id", y="label", epochs=epochs, checkpoint_dir=tmp_path, verbose=0
        )
    assert list(model.seen) == stream_rows(1, 19, 60).tolist()


@pytest.mark.parametrize("replicas", [0, 2])
def test_fit_resumes_in_mid_epoch_to_the_same_weights(tmp_path, replicas):
    def run(folder, seed, die_after=None):
        steps = []

        def step(*_, **__):
            steps.append(1)
            if len(steps) == die_after:
                raise KeyboardInterrupt

        model = build(replicas, seed)
        towerfeed.fit(
            *(model, towerfeed.Feed(SOURCE, 4, seed=seed)),
            x="x",
            y="label",
            epochs=3,
            checkpoint_dir=folder,
            save_every=2,
            callbacks=[keras.callbacks.LambdaCallback(on_train_batch_end=step)],
            verbose=0,
        )
        return model.get_weights()[0], len(steps)

    for seed in (1, 2):  # Later runs adopt the saved seeds.
        with pytest.raises(KeyboardInterrupt):
            run(tmp_path, seed, die_after=4)
    weights, steps = run(tmp_path, 3)
    assert steps == 10
    np.testing.assert_array_equal(weights, run(None, 1)[0])


def test_images_reach_keras_channels_last(data):
    feed = towerfeed.load("norb", "test", data.dir, batch_size=20)
    (x, y, weight), want = next(iter(feed.keras())), take(feed)
    np.testing.assert_array_equal(x, want["images"][:18].transpose(0, 2, 3, 1))
    np.testing.assert_array_equal(y, want["labels"][:18])
    np.testing.assert_array_equal(weight, np.ones(18))
    with pytest.raises(ValueError, match="no key 'image'"):
        feed.keras("image")
