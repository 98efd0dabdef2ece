import json
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import towerfeed
from tests import builders
from tests.reference import stream_rows
from tests.support import assert_same, cut, everything
from tests.tensors import take, take_towers

FIXTURES = Path(__file__).parents[1] / "fixtures"


def load(folder, **options):
    options = {"dataset": "mnist", "split": "train", "batch_size": 8, "seed": 1} | options
    return towerfeed.load(data_dir=folder, **options)


def test_a_state_resumes_on_other_files_devices_and_batch_size(data, tmp_path):
    feed = load(data.dir)
    towerfeed.write_records(feed.source, tmp_path, "gzip", name="mnist-train", max_shard=7)
    state = json.loads(json.dumps(feed.state(9)))
    resumed = load(tmp_path, batch_size=12, num_gpus=4, seed=None).restore(state)
    assert resumed.seed == 1
    assert_same(take_towers(resumed, 2), cut(take(feed, 12), 72))
    assert_same(take(feed.restore(resumed.state(2)), 1), take(feed, 1, start_step=12))
    with pytest.raises(ValueError, match="Drop start_step=3"):
        resumed.dataset(3)


def test_an_evaluation_resumes_within_its_shard(data):
    state = load(data.dir, split="test", batch_size=4, eval_shard="1/2").state(1)
    resumed = load(data.dir, split="test", batch_size=5, eval_shard=(1, 2)).restore(state)
    assert take(resumed)["index"].tolist() == [*range(15, 23), -1, -1]


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"shift": 3}, "shift is 2 saved but 3 here"),
        ({"pad": 1}, "pad is unset saved but 1 here"),
        ({"validate": True}, "validate"),
        ({"evaluate": True}, "evaluate"),
        ({"num_targets": 2}, "num_targets"),
        ({"shuffle_bytes": 10**6}, "shuffle_bytes"),
        ({"dataset": "affnist"}, "dataset is mnist saved but affnist here"),
        ({"where": lambda c: c["label"] > 0}, "rows is 60 saved but 54 here"),
    ],
)
def test_other_options_are_refused_by_name(data, options, named):
    with pytest.raises(ValueError, match=named):
        load(data.dir, **options).restore(load(data.dir).state(1))


def test_one_changed_pixel_is_other_data(data, tmp_path):
    images, _ = builders.mnist(tmp_path, zipped=False)["train"]
    state = load(data.dir).state(1)
    load(tmp_path).restore(state)
    images[31, 5, 5] ^= 1
    (tmp_path / "train-images-idx3-ubyte").write_bytes(builders.idx(images))
    with pytest.raises(ValueError, match="the data's fingerprint"):
        load(tmp_path).restore(state)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"state_version": 2}, "Upgrade"),
        ({"order_version": 2}, "Upgrade"),
        ({"position": -1}, "position must be"),
        ({"seed": "1"}, "seed must be"),
        ({"options": 3}, "not a state"),
    ],
)
def test_a_bad_state_is_refused(data, change, message):
    feed = load(data.dir)
    with pytest.raises(ValueError, match=message):
        feed.restore(feed.state(1) | change)


def test_the_largest_recipe_still_makes_a_small_state():
    source = towerfeed.from_arrays({"image": np.zeros((2, 9, 9, 32), np.uint8)}, layout="HWC")
    values = np.random.default_rng(0).random(32)
    recipe = towerfeed.Recipe(1, 5, 1, True, 1 / 3, 1 / 7, None, values, values, 2, "CHW", "image")
    feed = towerfeed.Feed(source, 2, seed=2**64, recipe=recipe, shuffle_bytes=2**30)
    assert len(json.dumps(feed.state(10**15))) < 1000


def fixture_rows():
    """What tests/fixtures/format_1 was written from."""
    image = (np.arange(5 * 4 * 4).reshape(5, 4, 4, 1) * 3).astype(np.uint8)
    return {"image": image, "label": np.array([3, -1, 200, 0, 7], np.int32), "w": np.arange(5) / 4}


def test_records_state_and_checkpoint_of_version_1_still_open():
    folder = FIXTURES / "format_1"
    for name in ("plain", "gzip"):
        source = towerfeed.from_records(folder, name)
        assert_same(everything(source), fixture_rows())
    sparse = take(towerfeed.Feed(towerfeed.from_records(folder, "sparse"), 3, evaluate=True))
    assert sparse["features"].tolist() == [[0.5, 0, 0, 2], [0, 0, 0, 0], [0, -1, 0, 0]]
    state = json.loads((folder / "state.json").read_text())
    for source in (towerfeed.from_records(folder, "gzip"), towerfeed.from_arrays(fixture_rows())):
        feed = towerfeed.Feed(source, 4, seed=0, recipe=towerfeed.Recipe(shift=1))
        assert take(feed.restore(state), 2)["index"].tolist() == stream_rows(7, 5, 8, 6).tolist()
    variable = tf.Variable([0.0, 0.0])
    checkpoint = towerfeed.Checkpoint(folder, feed, [variable])
    assert (checkpoint.step, checkpoint.feed.seed, variable.numpy().tolist()) == (3, 7, [1.5, -2])


def test_a_checkpoint_keeps_bfloat16_and_refuses_what_does_not_fit(data, tmp_path):
    feed, variable = load(data.dir), tf.Variable([1.5, 3], dtype="bfloat16")
    towerfeed.Checkpoint(tmp_path, feed, [variable]).save(2)
    variable.assign([0, 0])
    assert towerfeed.Checkpoint(tmp_path, feed, [variable]).step == 2
    assert variable.numpy().tolist() == [1.5, 3]
    with pytest.raises(towerfeed.DataError, match="same model"):
        towerfeed.Checkpoint(tmp_path, feed, [tf.Variable([1.0])])
    with pytest.raises(towerfeed.DataError, match=r"checkpoint\.npz.*shift"):
        towerfeed.Checkpoint(tmp_path, load(data.dir, shift=0), [variable])
    path = tmp_path / "checkpoint.npz"
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(towerfeed.DataError, match=r"checkpoint\.npz is damaged"):
        towerfeed.Checkpoint(tmp_path, feed, [variable])
