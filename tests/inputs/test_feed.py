import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

import towerfeed
from tests import tensors, warm
from tests.support import assert_same, cut
from tests.tensors import mirrored, take, take_replicas, take_towers
from towerfeed import Feed
from towerfeed.inputs.adapters.tensorflow import towers


def numbers(count):
    return towerfeed.from_arrays({"x": np.arange(count) + 1.0, "label": np.arange(count) % 3})


def mnist(data, **options):
    return towerfeed.load("mnist", "train", data.dir, **{"batch_size": 16, "seed": 3} | options)


@pytest.mark.parametrize("num_gpus", [0, 1, 2, 4, 8])
def test_towers_join_to_the_same_batch_for_any_gpu_count(data, num_gpus):
    feed = mnist(data, num_gpus=num_gpus)
    assert_same(take_towers(feed, 10), take(mnist(data, batch_size=5), 32))
    for number, tower in enumerate(next(feed.towers())):
        assert len(tower["images"]) == 16 // max(1, num_gpus)
        assert all(v.device.endswith(f"CPU:{number}") for v in tower.values() if tf.is_tensor(v))


def test_another_process_on_one_core_gives_the_same_stream(data, tmp_path):
    code = f"""
import os
if hasattr(os, "sched_setaffinity"):
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
import numpy, towerfeed
feed = towerfeed.load("mnist", "train", {str(data.dir)!r}, batch_size=160, seed=3)
batch = next(iter(feed.dataset()))
numpy.savez({str(tmp_path / "other")!r}, **batch)
"""
    warm.python("-c", code)
    assert_same(dict(np.load(tmp_path / "other.npz")), take(mnist(data), 10))


@pytest.mark.parametrize("replicas", [1, 2, 8])
def test_replica_i_gets_slice_i(data, replicas):
    assert_same(take_replicas(mnist(data), mirrored(replicas), 9), take(mnist(data), 9))


def test_start_step_applies_to_every_view(data):
    feed, strategy = mnist(data, num_gpus=2), mirrored(2)
    want = cut(take(feed, 6), 80)
    assert_same(take(feed, 1, start_step=5), want)
    assert_same(tensors.joined(next(feed.towers(5))), want)
    step = next(iter(feed.distribute(strategy, 5)))
    assert_same(tensors.joined(strategy.experimental_local_results(step)), want)
    np.testing.assert_array_equal(next(iter(feed.keras(start_step=5)))[0], want["images"])


@given(st.integers(1, 40), st.integers(1, 5), st.integers(1, 8), st.integers(1, 5))
def test_evaluation_counts_each_row_once_in_equal_steps(count, rows, num_gpus, shards):
    seen, steps = [], set()
    for k in range(shards):
        feed = Feed(
            numbers(count), rows * num_gpus, num_gpus, evaluate=True, eval_shard=f"{k}/{shards}"
        )
        batch = take_towers(feed)
        real = batch["mask"] == 1
        assert batch["index"][real].tolist() == list(
            range(k * count // shards, (k + 1) * count // shards)
        )
        assert real.sum() == feed.num_examples
        for name, value in {"mask": 0, "x": 0, "index": -1, "label": -1}.items():
            assert (batch[name][~real] == value).all()
        seen += batch["x"][real].tolist()
        steps |= {
            len(real) // feed.batch_size,
            feed.steps_per_epoch,
            int(feed.dataset().cardinality()),
        }
    assert seen == list(range(1, count + 1))
    assert len(steps) == 1


def test_a_replica_of_only_padding_still_takes_its_step():
    batch = take_replicas(Feed(numbers(3), 8, evaluate=True), mirrored(4))
    assert batch["index"].tolist() == [0, 1, 2, -1, -1, -1, -1, -1]


def test_a_long_evaluation_spans_calls_and_ends():
    feed = Feed(numbers(50_001), 100, evaluate=True)
    assert take(feed)["index"].tolist() == list(range(50_001)) + [-1] * 99
    assert not list(feed.dataset(start_step=501))


def test_training_is_endless_with_static_shapes(data):
    dataset = mnist(data).dataset()
    assert dataset.cardinality() == tf.data.INFINITE_CARDINALITY
    assert all(spec.shape.is_fully_defined() for spec in dataset.element_spec.values())


def test_a_batch_that_is_held_never_changes(data):
    steps = iter(mnist(data, batch_size=1024).dataset())
    held = [next(steps) for _ in range(3)]
    view = np.asarray(memoryview(next(steps)["images"]))
    copies = tensors.joined(held), view.copy()
    for _ in range(300):
        next(steps)
    assert_same(tensors.joined(held), copies[0])
    np.testing.assert_array_equal(view, copies[1])


def test_working_on_images_in_place_leaves_recons_image_alone(data):
    feed = mnist(data)
    doubled = feed.dataset().map(lambda b: b | {"images": b["images"] * 2})
    batch = tensors.joined(doubled.take(100))
    np.testing.assert_array_equal(batch["recons_image"], take(feed, 100)["images"])


def noise(batch, seeds):
    values = tf.map_fn(
        lambda s: tf.random.stateless_normal([], s), seeds, fn_output_signature="float32"
    )
    return {"x": tf.roll(batch["x"], 1, 0), "noise": values + batch.get("noise", 0.0)}


def test_map_sees_whole_steps_whatever_the_devices():
    def feed(num_gpus=0, batch_size=8):
        return Feed(numbers(10), batch_size, num_gpus, seed=1).map(noise)

    want = take(feed(), 4)
    np.testing.assert_array_equal(
        want["x"].reshape(4, 8), np.roll(want["index"].reshape(4, 8), 1, 1) + 1
    )
    assert len(set(want["noise"])) == 32
    assert_same(take_towers(feed(4), 4), want)
    assert_same(take_replicas(feed(), mirrored(2), 4), want)
    np.testing.assert_array_equal(take(feed(batch_size=2), 16)["noise"], want["noise"])
    assert not np.allclose(take(feed().map(noise), 4)["noise"], 2 * want["noise"])


def test_map_refuses_a_value_that_towers_cannot_share():
    with pytest.raises(ValueError, match="'step' no first axis"):
        Feed(numbers(4), 4, seed=0).map(lambda b, _: b | {"step": tf.constant(1)}).dataset()


def test_too_few_gpus_is_an_error_and_none_is_a_warning(monkeypatch):
    with pytest.warns(UserWarning, match="sees no GPU") as caught:
        Feed(numbers(8), 4, 4, seed=0).towers()
    assert [warning.filename for warning in caught] == [__file__]
    monkeypatch.setattr(towers, "_devices", lambda kind: [f"/{kind}:0", f"/{kind}:1"])
    assert towers.tower_devices(2) == ["/GPU:0", "/GPU:1"]
    with pytest.raises(ValueError, match="num_gpus=4, but TensorFlow sees 2"):
        towers.tower_devices(4)


def test_a_drawn_seed_is_logged_and_repeats_the_run(caplog):
    feed = Feed(numbers(30), 10)
    assert f"seed={feed.seed}" in caplog.text
    assert feed.seed != Feed(numbers(30), 10).seed
    assert_same(take(feed, 4), take(Feed(numbers(30), 10, seed=feed.seed), 4))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size must be"),
        ({"batch_size": 10**12}, "batch_size must be"),
        ({"batch_size": 10, "num_gpus": 4}, "multiple of 4"),
        ({"num_gpus": -1}, "num_gpus must be"),
        ({"seed": 1.5}, "seed must be"),
        ({"shuffle_bytes": 0}, "shuffle_bytes must be"),
        ({"eval_shard": "0/2"}, "only to evaluation"),
        ({"evaluate": True, "eval_shard": "2/2"}, "count from 0"),
        ({"evaluate": True, "eval_shard": 1}, '"k/n"'),
        ({"evaluate": True, "eval_shard": "half"}, '"k/n"'),
    ],
)
def test_an_impossible_argument_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        Feed(numbers(8), **options)


def test_distribute_refuses_a_batch_that_the_replicas_do_not_divide():
    with pytest.raises(ValueError, match="multiple of 4"):
        Feed(numbers(8), 6, seed=0).distribute(mirrored(4))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"mask": [1]}, "Rename the column 'mask'"),
        ({"index": [1]}, "Rename the column 'index'"),
        ({"a": [1], "b": [1, 2]}, "same number of rows"),
        ({"a": [[[1]], [[1, 2]]]}, "several shapes"),
        ({"a": [None]}, "holds object"),
        ({"a": np.zeros((0, 2))}, "has 0 rows"),
        ({}, "at least one column"),
    ],
)
def test_arrays_that_cannot_be_fed_are_refused(arrays, message):
    with pytest.raises(ValueError, match=message):
        Feed(towerfeed.from_arrays(arrays), seed=0)


def test_an_outside_source_that_breaks_its_schema_is_refused():
    class Wrong:
        def __init__(self):
            self.schema = {"x": ((4,), "float32")}

        def __len__(self):
            return 5

        def read(self, rows):
            return {"x": np.zeros((len(rows), 3), "float32")}

    with pytest.raises(towerfeed.DataError, match=r"Wrong.read gave float32 \[5, 3\]"):
        Feed(Wrong(), seed=0)


def test_the_dataset_is_an_ordinary_one_to_tensorflow():
    feed = towerfeed.Feed(towerfeed.from_arrays({"x": np.arange(10)}), 4, evaluate=True)
    dataset, steps = feed.dataset(), iter(feed.dataset())
    assert (
        tf.function(lambda: dataset.reduce(0.0, lambda n, b: n + tf.reduce_sum(b["mask"])))() == 10
    )
    step = tf.function(lambda iterator: next(iterator)["x"][0])
    assert [int(step(steps)), int(next(steps)["x"][0]), int(step(steps))] == [0, 4, 8]
    assert len(dataset) == len(list(dataset.prefetch(1).as_numpy_iterator())) == 3


def test_map_may_change_its_batch_and_branch_on_tensors():
    def double_the_second_step(batch, _):
        if batch["index"][0] > 0:
            batch["x"] *= 2
        return batch

    feed = towerfeed.Feed(towerfeed.from_arrays({"x": np.arange(4)}), 2, evaluate=True)
    assert take(feed.map(double_the_second_step))["x"].tolist() == [0, 1, 4, 6]
