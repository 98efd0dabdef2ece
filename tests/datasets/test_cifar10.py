import functools
import os
import pickle
import shutil

import numpy as np
import pytest

import towerfeed
from tests import builders
from tests.support import assert_same, everything
from towerfeed import DataError, MissingDataError

pytestmark = pytest.mark.filterwarnings("ignore:.*the official CIFAR-10")


def rows(folder, split="train"):
    return everything(towerfeed.load("cifar10", split, folder, seed=0).source)


def pickled(images, labels, protocol=2):
    batch = {b"data": images.reshape(len(images), -1), b"labels": labels.tolist()}
    return pickle.dumps(batch, protocol)


@pytest.mark.parametrize("archive", [None, "gztar", "tar", "zip"])
@pytest.mark.parametrize("protocol", [None, 2, 5])
def test_every_packaging_gives_the_same_rows(tmp_path, archive, protocol):
    form = (functools.partial(pickled, protocol=protocol), "") if protocol else ()
    made = builders.cifar10(tmp_path / "loose/cifar-10-batches", *form)
    if archive:
        shutil.make_archive(tmp_path / "packed/cifar-10-python", archive, tmp_path / "loose")
    for split, (images, labels) in made.items():
        found = rows(tmp_path / ("packed" if archive else "loose"), split)
        assert_same(found, {"image": images, "label": labels})


def test_a_real_binary_batch(shared, tmp_path):
    shutil.copy(shared / "cifar10/data_batch_1.bin", tmp_path / "test_batch.bin")
    with pytest.warns(UserWarning, match="474 rows, where the official CIFAR-10 has 10000"):
        found = rows(tmp_path, "test")
    assert found["label"][:10].tolist() == [6, 9, 9, 4, 1, 1, 2, 7, 8, 3]
    assert found["image"][0, :, 0, 0].tolist() == [59, 62, 63]


def test_a_real_python_2_pickle(shared, tmp_path):
    path = shutil.copy(shared / "cifar10/data_batch_4", tmp_path / "test_batch")
    found = rows(tmp_path, "test")
    assert found["label"][:10].tolist() == [0, 6, 0, 2, 7, 2, 1, 2, 4, 1]
    assert found["image"].shape == (300, 3, 32, 32)
    assert found["image"].tobytes() in path.read_bytes()


def test_a_real_interrupted_download(shared):
    with pytest.raises(DataError, match=r"cifar-10-binary\.tar\.gz is .*cut short.*--download"):
        rows(shared / "cifar10/truncated")


def test_a_pickle_never_runs_what_it_names(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    builders.save(tmp_path / "test_batch", pickle.dumps({b"data": MakesFolder()}))
    with pytest.raises(DataError, match=r"test_batch .*mkdir, which was not run"):
        rows(tmp_path, "test")
    assert not (tmp_path / "ran").exists()


def test_training_needs_all_five_batches_whole(tmp_path):
    builders.cifar10(tmp_path)
    path = tmp_path / "data_batch_3.bin"
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(DataError, match=r"data_batch_3\.bin is cut short.*record 7"):
        rows(tmp_path)
    path.unlink()
    with pytest.raises(MissingDataError, match="without data_batch_3"):
        rows(tmp_path)


def test_both_packagings_side_by_side_must_agree(tmp_path):
    images, labels = builders.cifar10(tmp_path / "bin")["test"]
    builders.cifar10(tmp_path / "py", pickled, "")
    np.testing.assert_array_equal(rows(tmp_path, "test")["image"], images)
    builders.save(tmp_path / "py/test_batch", pickled(255 - images, labels))
    with pytest.raises(DataError, match=r"bin/test_batch\.bin and .*py/test_batch hold different"):
        rows(tmp_path, "test")


def test_a_tfds_folder_gives_planar_images(tmp_path):
    images, labels = builders.rows(9, (32, 32, 3))
    builders.tfds_folder(
        tmp_path / "cifar10/3.0.2",
        "cifar10",
        lambda f: {"id": f.Text(), "image": f.Image(shape=(32, 32, 3)), "label": np.int64},
        [[{"id": "x", "image": x, "label": y} for x, y in zip(images, labels, strict=True)]],
        disableShuffling=True,
    )
    assert_same(rows(tmp_path), {"image": images.transpose(0, 3, 1, 2), "label": labels})
