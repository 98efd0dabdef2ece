"""Keras miscounts padded batches and replays datasets. None of that may show through a feed."""

import warnings

import keras
import numpy as np
import pytest
import scipy.special
import tensorflow as tf

import towerfeed
from tests.builders import png, save
from tests.contract import rows_of
from tests.inputs.adapters.tensorflow.kinds import Decoding, EveryKind, check_rows
from tests.reference import stream_rows
from tests.tensors import mirrored, take, to_numpy
from towerfeed import transforms as T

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
@pytest.mark.parametrize(("shard", "rows"), [(None, slice(19)), ("0/6", slice(3))])
@pytest.mark.parametrize(
    ("replicas", "kind"), [(0, "metrics"), (0, "weighted_metrics"), (4, "metrics")]
)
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


def feed_of(batch_size=8, **options):
    """An evaluation feed of the arrays among `options`."""
    arrays = {
        k: options.pop(k) for k in list(options) if isinstance(options[k], (np.ndarray, list))
    }
    return towerfeed.Feed(towerfeed.from_arrays(arrays), batch_size, **{"evaluate": True} | options)


def first(dataset):
    return tf.nest.map_structure(to_numpy, next(iter(dataset)))


def identity(shape, loss, **options):
    model = keras.Sequential([keras.Input(shape), keras.layers.Identity()])
    model.compile(loss=loss, run_eagerly=True, **options)
    return model


def cross_entropy(logits, labels):
    return -np.take_along_axis(scipy.special.log_softmax(logits, -1), labels[..., None], -1)[..., 0]


def test_the_plural_keys_come_first_then_the_singular_ones():
    a, b, c, d = np.arange(4 * 3).reshape(4, 3)
    assert first(feed_of(image=a, label=b, images=c, labels=d).keras())[1].tolist() == d.tolist()
    assert first(feed_of(image=a, label=b, images=c).keras())[0].tolist() == c.tolist()
    assert first(feed_of(image=a, label=b, segmentation=c).keras())[1].tolist() == b.tolist()
    assert first(feed_of(image=a, segmentation=c).keras())[1].tolist() == c.tolist()
    assert first(feed_of(image=a, cls=b).keras())[1].tolist() == b.tolist()
    assert first(feed_of(image=a, cls=b, segmentation=c).keras())[1].tolist() == c.tolist()
    with pytest.raises(ValueError, match=r"no key 'labels'.*y=\(\)"):
        feed_of(image=X).keras()
    got = identity((4,), None).predict(feed_of(image=X).keras(y=()), verbose=0)
    np.testing.assert_array_equal(got, X)


# Every side is 8, like the batch, so that a weight on the wrong axis would raise nothing.
@pytest.mark.parametrize("weight", [None, "row", "each"])
@pytest.mark.parametrize("kind", ["scores", "tokens", "float tokens", "pixels", "image"])
def test_any_target_gives_numpys_weighted_loss(kind, weight):
    sides = {"scores": (), "tokens": (8,), "float tokens": (8,)}.get(kind, (8, 8))
    x = RNG.normal(size=(19, *sides, 8)).astype("f4")
    if kind not in ("scores", "image"):
        y = RNG.integers(0, 8, x.shape[:-1], np.uint8)
        loss, losses = keras.losses.SparseCategoricalCrossentropy(True), cross_entropy(x, y)
        y = y.astype("f4") if kind == "float tokens" else y
    else:
        y = RNG.random(x.shape, "f")
        loss, losses = "mse", np.mean((x - y) ** 2, -1)
    row, each = RNG.random(19), RNG.random(losses.shape)
    factor = {None: 1, "row": row.reshape(-1, *[1] * len(sides)), "each": each}[weight]
    batches = feed_of(image=x, label=y, row=row, each=each).keras(weight=weight)
    got = identity(x.shape[1:], loss).evaluate(batches, verbose=0)
    np.testing.assert_allclose(got, np.mean(losses * factor), 1e-5)
    if kind == "scores":
        assert batches.element_spec[2].shape.rank == 1


@pytest.mark.filterwarnings("ignore:The model does not have any trainable")
@pytest.mark.parametrize(
    ("sides", "hot"), [((), False), ((), True), ((5,), False), ((5, 6), False)]
)
def test_class_weight_multiplies_the_sample_weights(sides, hot):
    x, y = RNG.normal(size=(8, *sides, 3)).astype("f4"), RNG.integers(0, 3, (8, *sides))
    row, label = RNG.random(8), np.eye(3, dtype="f4")[y] if hot else y
    loss = (
        keras.losses.CategoricalCrossentropy if hot else keras.losses.SparseCategoricalCrossentropy
    )
    feed = feed_of(image=x, label=label, row=row, evaluate=False, seed=1)
    options = {"weight": "row", "class_weight": {0: 3, 1: 0.5, 2: 1}, "verbose": 0}
    got = towerfeed.fit(identity(x.shape[1:], loss(True)), feed, **options)["loss"]
    losses = cross_entropy(x, y) * np.array([3, 0.5, 1])[y]
    np.testing.assert_allclose(got, np.mean(losses.reshape(8, -1).mean(1) * row), 1e-5)


# The feed is not told of the strategy. With 17 rows, the last batch leaves replicas empty.
@pytest.mark.parametrize(
    ("rows", "replicas", "y"),
    [(19, 0, ["label", "big"]), (17, 2, ("label", "big")), (17, 2, {"a": "label", "b": "big"})],
)
def test_each_of_several_outputs_reports_its_exact_loss(rows, replicas, y):
    big = RNG.random((rows, 2, 2), "f")
    with strategy_of(replicas).scope():
        x = keras.Input((4,))
        outputs = [keras.layers.Identity(name="a")(x), keras.layers.Reshape((2, 2), name="b")(x)]
        losses = [keras.losses.SparseCategoricalCrossentropy(True), "mse"]
        if isinstance(y, dict):
            outputs, losses = (dict(zip("ab", each, strict=True)) for each in (outputs, losses))
        model = keras.Model(x, outputs)
        model.compile(loss=losses)
    feed = feed_of(image=X[:rows], label=Y[:rows], big=big)
    got = model.evaluate(feed.keras(y=y), verbose=0, return_dict=True)
    a, b = cross_entropy(X, Y)[:rows].mean(), np.mean((X[:rows].reshape(-1, 2, 2) - big) ** 2)
    assert got == pytest.approx({"loss": a + b, "a_loss": a, "b_loss": b}, 1e-5)


@pytest.mark.filterwarnings("ignore:The model does not have any trainable")
def test_targets_of_unlike_ranks_go_by_name_to_a_list_of_outputs():
    x, big, row = keras.Input((4,)), RNG.random((8, 2, 2, 1), "f"), RNG.random(8)
    outputs = [keras.layers.Identity(name="b")(x), keras.layers.Reshape((2, 2, 1), name="a")(x)]
    model, y = keras.Model(x, outputs), {"a": "big", "b": "label"}
    losses = {"a": "mse", "b": keras.losses.SparseCategoricalCrossentropy(True)}
    model.compile(loss=losses, run_eagerly=True)
    want = cross_entropy(X, Y)[:8] + np.mean((X[:8] - big.reshape(8, 4)) ** 2, 1)
    arrays = {"image": X[:8], "label": Y[:8], "big": big, "row": row}
    got = model.evaluate(feed_of(**arrays).keras(y=y), verbose=0)[0]
    assert got == pytest.approx(want.mean(), 1e-5)
    train = feed_of(**arrays, evaluate=False, seed=1)
    got = towerfeed.fit(model, train, y=y, weight="row", verbose=0)["loss"]
    assert got == pytest.approx([np.mean(want * row)], 1e-5)


def test_several_targets_keep_their_batches_and_their_exact_losses_through_tf_data():
    x = keras.Input((4,))
    model = keras.Model(x, [keras.layers.Identity(name=name)(x) for name in "ab"])
    model.compile(loss="mse")
    batches = feed_of(image=X, a=2 * X, b=3 * X).keras(y=["a", "b"])
    assert [len(x) for x, _, _ in batches] == [8, 8, 3]
    batches = batches.take(3).map(lambda x, y, weight: (x, y)).prefetch(1)
    got = model.evaluate(batches, verbose=0, return_dict=True)
    assert got["a_loss"] == pytest.approx(np.mean(X**2), 1e-5)


def test_each_target_may_have_weights_of_its_own():
    feed = feed_of(image=X, label=Y, u=np.arange(19), v=-np.arange(19), evaluate=False, seed=1)
    _, (_, index), (u, v) = first(feed.keras(y=["label", "index"], weight=["u", "v"]))
    assert u.tolist() == index.tolist() == (-v).tolist() and u.dtype == np.float32
    with pytest.raises(ValueError, match="keys arranged as y"):
        feed.keras(weight=["u", "v"])
    with pytest.raises(ValueError, match=r"no key 'w'. Choose weight"):
        feed.keras(weight="w")


def test_a_guessed_layout_is_warned_of_and_can_be_overruled():
    x = RNG.random((3, 4, 50, 8), "f")
    feed, moved = feed_of(image=x, label=Y[:3]), x.transpose(0, 2, 3, 1)
    with pytest.warns(UserWarning, match=r"\[4, 50, 8\].*transpose=False"):
        np.testing.assert_array_equal(first(feed.keras())[0], moved)
    declared = towerfeed.from_arrays({"image": x, "label": Y[:3]}, layout="CHW")
    with warnings.catch_warnings(action="error", category=UserWarning):
        np.testing.assert_array_equal(first(feed.keras(transpose=False))[0], x)
        np.testing.assert_array_equal(first(feed.keras(transpose=True))[0], moved)
        np.testing.assert_array_equal(first(feed.for_evaluation(declared).keras())[0], moved)


def test_fit_passes_its_keys_to_a_validation_feed_that_has_no_weights():
    x, y = RNG.random((2, 8, 4, 6, 5), "f")
    train = feed_of(a=x, b=y, w=np.full(8, 3), evaluate=False, seed=1)
    keys = {"x": "a", "y": "b", "weight": "w", "transpose": False}
    with warnings.catch_warnings(action="ignore"):  # The model has nothing to train.
        model, test = identity((4, 6, 5), "mse"), feed_of(a=x[:3], b=y[:3])
        history = towerfeed.fit(model, train, validation_data=test, verbose=0, **keys)
    assert history["loss"] == pytest.approx([3 * np.mean((x - y) ** 2)], 1e-5)
    assert history["val_loss"] == pytest.approx([np.mean((x - y)[:3] ** 2)], 1e-5)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("options", "y"),
    [
        ({"lanes": 4}, "index"),
        ({"lanes": 2, "eval_shard": "1/2"}, ("index", "label")),
        ({"lanes": 4, "on_error": "mask", "recipe": Decoding((0, 1, 9, 21))}, "index"),
        ({"group_by_length": "ragged"}, "index"),
    ],
)
def test_every_kind_of_column_is_cut_to_its_real_rows_wherever_the_padding_is(options, y):
    feed = towerfeed.Feed(EveryKind(), 8, evaluate=True, **{"recipe": Decoding()} | options)
    for start in (0, 1):
        want, seen = rows_of(feed.numpy(start)), []
        for x, index, weight in feed.keras(["sparse", "ragged", "text", "half"], y, start):
            rows = tf.nest.flatten(index)[0].numpy()
            check_rows(rows, *x)
            assert weight.numpy().tolist() == [1] * len(rows) != []
            seen += rows.tolist()
        assert seen == [row for row, real in zip(want["index"], want["mask"], strict=True) if real]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("replicas", [0, 2])
def test_training_loses_masked_rows_but_no_step(replicas):
    order = stream_rows(1, 19, 12).reshape(3, 4)
    recipe = Decoding((order[0, 1].item(), *order[1].tolist()))
    options = {"evaluate": False, "seed": 1, "on_error": "mask", "recipe": recipe}
    feed = feed_of(4, num_gpus=replicas, image=X, label=Y, **options)
    steps = [(i.numpy(), w.numpy()) for i, _, w in feed.keras("index").take(3)]
    assert [i[w > 0].tolist() for i, w in steps] == [[*order[0, [0, 2, 3]]], [], [*order[2]]]
    assert [len(i) for i, _ in steps] == ([4, 2, 4] if replicas else [3, 1, 4])
    with strategy_of(replicas).scope():
        model = keras.Sequential([keras.Input((4,)), keras.layers.Identity()])
        model.compile(loss=keras.losses.SparseCategoricalCrossentropy(True))
    got = towerfeed.fit(model, feed, steps_per_epoch=1, epochs=2, verbose=0)["loss"]
    assert got == pytest.approx([cross_entropy(X, Y)[order[0, [0, 2, 3]]].mean(), 0], 1e-5)


@pytest.mark.parametrize("replicas", [0, 2])
def test_fit_takes_sparse_rows_under_xla_and_under_a_strategy(replicas):
    with strategy_of(replicas).scope():
        model = keras.Sequential([keras.Input((5,), sparse=True), keras.layers.Dense(3)])
        loss = keras.losses.SparseCategoricalCrossentropy(True)
        model.compile(keras.optimizers.SGD(0.0), loss, jit_compile=not replicas)
    feed, rows = towerfeed.Feed(EveryKind(), 22, seed=1), np.arange(22)
    test = feed.for_evaluation(EveryKind(), batch_size=8)
    with warnings.catch_warnings(record=True, action="always") as caught:
        got = towerfeed.fit(model, feed, x="sparse", validation_data=test, verbose=0)
    said = [str(each.message) for each in caught if each.category is UserWarning]
    assert ["jit_compile=False" in message for message in said] == [True] * (not replicas)
    want = cross_entropy(model.get_weights()[0][rows % 5] * rows[:, None], rows % 3).mean()
    assert got["loss"] + got["val_loss"] == pytest.approx([want, want], 1e-5)


@pytest.mark.parametrize(
    ("key", "remedy"), [("sparse", "to_dense"), ("ragged", "PadSequences"), ("text", "feed.map")]
)
def test_what_keras_cannot_take_under_a_strategy_comes_with_a_remedy(key, remedy):
    feed = towerfeed.Feed(EveryKind(), 8, seed=1)
    with mirrored(2).scope(), pytest.warns(UserWarning, match=f"{key}.*{remedy}"):
        feed.keras(key)
    if key != "sparse":
        with pytest.raises(ValueError, match=remedy):
            towerfeed.fit(build(2), feed, x=key)


@pytest.mark.filterwarnings("ignore:.*3.png")
def test_photos_and_their_masks_reach_keras_unasked_without_the_damaged_one(tmp_path):
    pixels, masks = RNG.integers(0, 256, (7, 6, 6, 3), "u1"), RNG.integers(0, 3, (7, 6, 6), "u1")
    for row in range(7):
        save(tmp_path / f"photos/{row}.png", png(pixels[row])[: 60 if row == 3 else None])
        save(tmp_path / f"masks/{row}.png", png(masks[row]))
    source = towerfeed.from_images(tmp_path / "photos", masks=tmp_path / "masks")
    steps = [T.CenterCrop(6), T.Normalize(dtype="bfloat16", layout="CHW")]
    recipe = T.Compose(steps, masks=["segmentation"])
    feed = towerfeed.Feed(source, 4, evaluate=True, recipe=recipe, on_error="mask")
    model = identity((6, 6, 3), keras.losses.SparseCategoricalCrossentropy(True))
    want = np.delete(cross_entropy(pixels / 255, masks), 3, 0).mean()
    assert model.evaluate(feed.keras(), verbose=0) == pytest.approx(want, 1e-3)
