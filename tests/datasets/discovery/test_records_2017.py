import gzip
import shutil
import zlib

import numpy as np
import pytest
import tensorflow as tf

import towerfeed
from tests import builders
from tests.support import everything, flip_bit, real_rows
from tests.tensors import take
from towerfeed import DataError, MissingDataError


def stored(paths, key):
    """One feature of every record, by TensorFlow's own reader."""
    records = tf.data.TFRecordDataset(list(map(str, paths))).as_numpy_iterator()
    features = [tf.train.Example.FromString(r).features.feature[key] for r in records]
    return np.array([f.int64_list.value or list(f.bytes_list.value[0]) for f in features])


def write(path, images, labels, compression=""):
    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for image, label in zip(images, labels, strict=True):
            example = tf.train.Example()
            feature, side = example.features.feature, len(image)
            feature["image_raw"].bytes_list.value.append(image.tobytes())
            for key, value in {"height": side, "width": side, "depth": 1, "label": label}.items():
                feature[key].int64_list.value.append(int(value))
            writer.write(example.SerializeToString())
    return path


def pixels(images):
    return np.rint(images * 255).reshape(len(images), -1)


@pytest.fixture(params=[bytes, gzip.compress, zlib.compress], ids=["plain", "gzip", "zlib"])
def capsules(request, shared, tmp_path):
    for path in (shared / "capsules").glob("*/*"):
        builders.save(tmp_path / path.name, request.param(path.read_bytes()))
    return tmp_path


def test_real_digits_are_served_as_stored(shared, capsules):
    for split, name in (("train", "train_2"), ("test", "test_0")):
        paths = [shared / f"capsules/mnist/{name}shifted_mnist.tfrecords"]
        batch = take(towerfeed.load("mnist", split, capsules, batch_size=4, seed=1), 1)
        order = batch["index"]
        np.testing.assert_array_equal(pixels(batch["images"]), stored(paths, "image_raw")[order])
        np.testing.assert_array_equal(batch["recons_label"], stored(paths, "label")[order, 0])


def test_real_sharded_multimnist_is_served_as_stored(shared, capsules):
    paths = sorted((shared / "capsules/mnist").glob("multi*"))
    batch = take(towerfeed.load("mnist", "train", capsules, num_targets=2, batch_size=6, seed=1), 1)
    order = batch["index"]
    keys = {"images": "merged_raw", "recons_image": "image_raw_1", "spare_image": "image_raw_2"}
    for key, feature in keys.items():
        np.testing.assert_array_equal(pixels(batch[key]), stored(paths, feature)[order])
    assert batch["spare_label"][np.argsort(order)].tolist() == [0, 2, 7, 3, 8, 3]


def test_real_norb_pairs_are_halved_cropped_and_standardised(shared, capsules):
    raw = stored([shared / "capsules/norb/testduo.tfrecords"], "image_raw").reshape(6, 2, 96, 96)
    crops = raw[:, :, ::2, ::2][:, :, 8:40, 8:40]
    right = [(crop - crop.mean()) / crop.std() for crop in crops]
    batch = real_rows(take(towerfeed.load("norb", "test", capsules, batch_size=4)))
    np.testing.assert_allclose(batch["images"], right, atol=1e-5)
    assert batch["recons_label"].tolist() == [0, 1, 2, 3, 4, 0]
    with pytest.raises(DataError, match="no validation split"):
        towerfeed.load("norb", "train", capsules, validate=True)


def test_a_missing_shard_is_named(shared, tmp_path):
    folder = shutil.copytree(shared / "capsules/mnist", tmp_path / "d")
    next(folder.glob("*00002-of-00003")).unlink()
    with pytest.raises(MissingDataError, match="its shard 2 is missing"):
        towerfeed.load("mnist", "train", folder, num_targets=2)


@pytest.mark.parametrize("compression", ["", "GZIP", "ZLIB"])
def test_options_pick_the_file(tmp_path, compression):
    choices = {
        "train_3shifted_mnist": {"shift": 3},
        "train_0shifted_mnist": {"shift": 3, "evaluate": True},
        "train_2shifted_mnist_valid": {"validate": True},
        "shuffled_train_2shifted_mnist": {"shuffled": True},
    }
    made = {
        name: builders.rows(7, (28, 28), seed=len(name) + int(name[6] == "0")) for name in choices
    }
    for name, (images, labels) in made.items():
        write(tmp_path / f"{name}.tfrecords", images, labels, compression)
    with pytest.warns(UserWarning, match="not comparable"):
        feeds = {n: towerfeed.load("mnist", "train", tmp_path, **o) for n, o in choices.items()}
    for name, feed in feeds.items():
        np.testing.assert_array_equal(everything(feed.source)["image"][..., 0], made[name][0])
    with pytest.raises(MissingDataError, match=r"these options need train_2shifted_mnist\.tfrec"):
        towerfeed.load("mnist", "train", tmp_path)


def test_a_height_that_contradicts_pad_is_an_error(tmp_path):
    write(tmp_path / "test_0shifted_mnist.tfrecords", *builders.rows(3, (40, 40)))
    with pytest.raises(DataError, match=r"40 pixels high, but pad=0 means 28.*pass pad=6"):
        towerfeed.load("mnist", "test", tmp_path)
    assert take(towerfeed.load("mnist", "test", tmp_path, pad=6))["images"].shape[1:] == (40, 40, 1)


def test_a_damaged_or_cut_record_is_named(tmp_path):
    path = write(tmp_path / "test_0shifted_mnist.tfrecords", *builders.rows(5, (28, 28)))
    flip_bit(path, path.stat().st_size // 2)
    with pytest.raises(DataError, match=f"{path} is damaged: record 2 fails its checksum"):
        towerfeed.load("mnist", "test", tmp_path)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(DataError, match=f"{path} is cut short in record 4"):
        towerfeed.load("mnist", "test", tmp_path)
