import numpy as np
import pytest
import tensorflow as tf

import towerfeed
from tests.builders import tfds_folder
from tests.support import assert_same, everything, flip_bit
from towerfeed import DataError, MissingDataError


@pytest.fixture
def folder(tmp_path):
    def features(kinds):
        box = {"corner": kinds.Tensor(shape=(2,), dtype=np.float32)}
        return {"name": kinds.Text(), "box": box, "words": kinds.Sequence(np.int64)}

    rows = [{"name": "é" * n, "box": {"corner": [n, 0.5]}, "words": [1] * n} for n in range(5)]
    return tfds_folder(tmp_path / "things/1.0.0", "things", features, [rows[:2], rows[2:]])


def test_nested_and_text_features_are_read_across_shards(folder, tmp_path):
    with pytest.raises(DataError, match=r"'words' .* varies in shape.*'box/corner', 'name'"):
        towerfeed.from_tfds(folder, "train")
    found = everything(towerfeed.from_tfds(tmp_path, "train", keys=["name", "box/corner"]))
    names = [("é" * n).encode() for n in range(5)]
    assert_same(found, {"name": names, "box/corner": [[n, 0.5] for n in range(5)]})


def test_a_shard_that_is_damaged_or_cut_between_records_is_named(folder):
    path = folder / "things-train.tfrecord-00001-of-00002"
    first = next(tf.data.TFRecordDataset(str(path)).as_numpy_iterator())
    flip_bit(path, -6)
    with pytest.raises(DataError, match=f"{path} is damaged at record 2"):
        everything(towerfeed.from_tfds(folder, "train", keys=["box/corner"]))
    path.write_bytes(path.read_bytes()[: len(first) + 16])
    with pytest.raises(DataError, match=f"{path} is cut short.*should have 3 records"):
        everything(towerfeed.from_tfds(folder, "train", keys=["box/corner"]))


def test_a_real_folder_equals_tensorflows_decoding(shared):
    path = str(shared / "tfds/mnist/3.0.1/mnist-test.tfrecord-00000-of-00001")
    records = tf.data.TFRecordDataset(path).take(8).as_numpy_iterator()
    pngs = [tf.train.Example.FromString(r).features.feature["image"] for r in records]
    images = [tf.io.decode_png(png.bytes_list.value[0]) for png in pngs]
    source = towerfeed.from_tfds(shared / "tfds", "test")
    assert len(source) == 10_000
    assert_same(source.read(np.arange(8)), {"image": images, "label": [2, 0, 4, 8, 7, 6, 0, 6]})
    with pytest.raises(MissingDataError, match=r"mnist-train\.tfrecord-00000-of-00001 is listed"):
        towerfeed.from_tfds(shared / "tfds", "train")
    with pytest.raises(MissingDataError, match="no split 'dev'"):
        towerfeed.from_tfds(shared / "tfds", "dev")
