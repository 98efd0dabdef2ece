import shutil

import numpy as np
import pytest

import towerfeed
from tests import builders
from tests.builders import affnist_file
from tests.support import assert_same, everything
from towerfeed import DataError, MissingDataError


def assert_holds(folder, images, labels, split="test"):
    found = everything(towerfeed.load("affnist", split, folder, seed=0).source)
    assert_same(found, {"image": images[..., None], "label": labels})


@pytest.fixture
def batches(data, tmp_path):
    return shutil.copytree(data.dir / "affnist/test_batches", tmp_path / "test_batches")


def test_batches_come_in_numeric_order_from_a_folder_or_its_zip(data, batches, tmp_path):
    assert_holds(batches, *data.affnist["test"])
    shutil.make_archive(batches, "zip", tmp_path, batches.name)
    assert_holds(tmp_path, *data.affnist["test"])
    shutil.rmtree(batches)
    assert_holds(tmp_path, *data.affnist["test"])


@pytest.mark.parametrize(("count", "dtype"), [(1, np.uint8), (5, np.float64)])
def test_one_zipped_file(tmp_path, count, dtype):
    images, labels = builders.rows(count, (40, 40))
    affnist_file(tmp_path / "a/test.mat", images.astype(dtype), labels)
    shutil.make_archive(tmp_path / "b/test.mat", "zip", tmp_path / "a")
    assert_holds(tmp_path / "b", images, labels)


def test_the_centred_set_is_never_served_for_the_transformed_one(tmp_path):
    digits, labels = builders.rows(8, (28, 28))
    affnist_file(tmp_path / "a/test.mat", np.pad(digits, [(0, 0), (6, 6), (6, 6)]), labels)
    with pytest.raises(MissingDataError, match=r"a/test\.mat is affNIST's centred set.*pad=6"):
        towerfeed.load("affnist", "test", tmp_path)
    moved = np.pad(digits, [(0, 0), (2, 10), (6, 6)])
    affnist_file(tmp_path / "b/test.mat", moved, labels)
    assert_holds(tmp_path, moved, labels)


def test_two_packagings_of_a_split_count_once_and_must_agree(data, batches, tmp_path):
    images, labels = data.affnist["test"]
    affnist_file(tmp_path / "test.mat", images[::-1], labels[::-1])
    assert_holds(tmp_path, images, labels)
    affnist_file(tmp_path / "test.mat", images[1:], labels[1:])
    with pytest.raises(DataError, match=r"test_batches/1\.mat.* and .*test\.mat hold different"):
        towerfeed.load("affnist", "test", tmp_path)


def test_training_and_validation_stands_in_for_training_unless_validating(data, batches, tmp_path):
    batches.rename(tmp_path / "training_and_validation_batches")
    assert_holds(tmp_path, *data.affnist["test"], "train")
    with pytest.raises(MissingDataError, match="has no train data"):
        towerfeed.load("affnist", "train", tmp_path, validate=True)


def test_a_missing_or_cut_batch_is_named(batches):
    (batches / "32.mat").unlink()
    with pytest.warns(UserWarning, match="31 batch files, where affNIST has 32"):
        towerfeed.load("affnist", "test", batches)
    (batches / "7.mat").write_bytes((batches / "7.mat").read_bytes()[:1000])
    with pytest.raises(DataError, match=r"/7\.mat is not a whole affNIST file"):
        towerfeed.load("affnist", "test", batches)
    (batches / "7.mat").unlink()
    with pytest.raises(MissingDataError, match=r"without 7\.mat"):
        towerfeed.load("affnist", "test", batches)
