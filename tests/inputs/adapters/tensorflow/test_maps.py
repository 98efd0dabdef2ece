import warnings

import numpy as np
import pytest
import tensorflow as tf

import towerfeed
from tests.builders import save
from tests.contract import joined_ranks, rows_of
from tests.tensors import take
from towerfeed import Feed, Recipe


def numbers(count):
    return towerfeed.from_arrays({"x": np.arange(count, dtype=np.float32)})


@pytest.mark.parametrize("shard", [None, "2/3", "0/7"])
def test_a_map_that_opens_a_path_works_on_padding_which_stays_empty(tmp_path, shard):
    def read(batch, _):
        return batch | {"size": tf.strings.length(tf.map_fn(tf.io.read_file, batch["path"]))}

    paths = [str(save(tmp_path / str(row), b"x" * (row + 1))) for row in range(5)]
    source = towerfeed.from_arrays({"path": paths, "x": np.ones(5)})
    batch = take(Feed(source, 3, evaluate=True, eval_shard=shard).map(read))
    real = batch["mask"] == 1
    assert not real.all() and (batch["size"][real] == batch["index"][real] + 1).all()
    assert set(batch["path"][~real]) == {b""} and not batch["x"][~real].any()


@pytest.mark.parametrize(
    "noise",
    [
        lambda x: tf.random.normal(x.shape),
        lambda x: tf.map_fn(lambda _: tf.random.uniform([], seed=1), x),
        lambda x: tf.random.get_global_generator().normal(x.shape),
    ],
)
def test_a_stateful_random_op_warns(noise):
    tf.random.get_global_generator()
    with pytest.warns(UserWarning, match="stateful op .* tf.random.stateless_"):
        Feed(numbers(4), 2, seed=1).map(lambda b, _: {"x": noise(b["x"])}).dataset()


def test_stateless_draws_and_tables_do_not_warn_and_ranks_share_whole_steps():
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer([0], [7]), -1)

    def mixed(batch, seeds):
        found = table.lookup(tf.cast(batch["index"], tf.int32))
        return {"x": batch["x"][::-1] + tf.random.stateless_normal([4], seeds[0]), "found": found}

    with warnings.catch_warnings(action="error", category=UserWarning):
        feed = Feed(numbers(9), 4, seed=1).map(mixed)
        right = {name: values.tolist() for name, values in take(feed, 3).items()}
    assert joined_ranks(feed, 2, 3) == right and 7 in right["found"]


def test_for_evaluation_keeps_the_recipe_the_towers_and_all_but_training_only_maps():
    images = towerfeed.from_arrays({"image": np.full((5, 4, 4, 1), 51, np.uint8)})
    feed = Feed(images, 4, 2, seed=1, recipe=Recipe(crop=2, brightness=50), weights=np.ones(5))
    feed = feed.map(lambda b, _: {"image": b["image"] * 10})
    feed = feed.map(lambda b, _: {"image": b["image"] * 0}, training_only=True)
    test = feed.for_evaluation(images)
    assert (test.evaluate, test.batch_size, test.num_gpus) == (True, 4, 2)
    np.testing.assert_allclose(rows_of(test)["image"][:5], np.full((5, 2, 2, 1), 2), 1e-6)
    assert not np.any(rows_of(feed, 1)["image"])
    assert feed.for_evaluation(images, batch_size=2, eval_shard="1/2").num_examples == 3


@pytest.mark.parametrize(("top", "normalize"), [(1, "scale"), (255, "scale"), (1, None)])
def test_a_recipe_that_would_scale_floats_again_warns(top, normalize):
    images = np.linspace(0, top, 32, dtype=np.float32).reshape(2, 4, 4, 1)
    with warnings.catch_warnings(record=True, action="always") as caught:
        Feed(
            towerfeed.from_arrays({"image": images}), 2, seed=1, recipe=Recipe(normalize=normalize)
        )
    assert ["normalize=None" in str(w.message) for w in caught] == [True] * (
        (top, normalize) == (1, "scale")
    )
