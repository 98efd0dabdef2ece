"""Every source of users' files pickles, before and after use, as other processes need."""

import pickle

import numpy as np
import pytest

import towerfeed
from tests import builders, tensors  # noqa: F401 (from_tfds imports TensorFlow)
from tests.contract import check_source
from tests.datasets.discovery.test_records_2017 import write as write_2017
from tests.support import assert_same, everything
from towerfeed.datasets import affnist, cifar10, mnist, norb

IMAGES, LABELS = builders.rows(23, (28, 28, 1))


@pytest.mark.filterwarnings("ignore:.*official CIFAR-10")
@pytest.mark.parametrize("module", [mnist, norb, cifar10, affnist])
def test_raw_files(data, module):
    name = module.DATASET.name
    images, labels, *_ = getattr(data, name)["test"]
    unused = pickle.loads(pickle.dumps(module.open_split(str(data.dir / name), "test")))
    found = everything(unused)
    np.testing.assert_equal([found["image"].ravel(), found["label"]], [images.ravel(), labels])
    feed = towerfeed.load(name, "train", data.dir / name, batch_size=2, seed=1)
    assert_same(next(feed.numpy(3)), next(pickle.loads(pickle.dumps(feed)).numpy(3)))


def _npz(folder):
    np.savez_compressed(folder / "mnist.npz", x_test=IMAGES[..., 0], y_test=LABELS)


def _tfds(folder):
    def features(kinds):
        return {"image": kinds.Image(shape=(28, 28, 1)), "label": np.int64}

    examples = [{"image": x, "label": y} for x, y in zip(IMAGES, LABELS, strict=True)]
    builders.tfds_folder(folder / "a", "mnist", features, [examples], "test", disableShuffling=True)


def _records_2017(folder):
    write_2017(folder / "test_0shifted_mnist.tfrecords", IMAGES, LABELS)


@pytest.mark.parametrize("write", [_npz, _tfds, _records_2017])
def test_other_packagings(tmp_path, write):
    write(tmp_path)
    source = towerfeed.load("mnist", "test", tmp_path).source
    found = pickle.loads(pickle.dumps(source)).read(np.arange(23))
    np.testing.assert_equal(found, {"image": IMAGES, "label": LABELS})


def test_nnef(tmp_path):
    arrays = {"bits": IMAGES[:, 0, :5, 0] > 127, "label": LABELS}
    paths = {name: builders.nnef_file(tmp_path / name, x) for name, x in arrays.items()}
    check_source(towerfeed.from_nnef(paths), arrays)


def test_libsvm(tmp_path):
    text = "".join(f"{label} {row + 1}:2\n" for row, label in enumerate(LABELS))
    path, features = builders.save(tmp_path / "a", text.encode()), [{n: 2} for n in range(23)]
    check_source(towerfeed.from_libsvm(path, 23), {"features": features, "label": LABELS})
    check_source(towerfeed.from_libsvm(path, 23, multilabel=True), {"label": np.eye(10)[LABELS]})


def test_token_windows_stay_unbuilt(tmp_path):
    path = builders.save(tmp_path / "a", b"a\tO\nb\tP\n" * 9)
    source = towerfeed.from_tokens(path, {"a": [1], "b": [2]}, ["O", "P"], 0)
    check_source(source, {"features": [[1], [2]] * 9, "label": [0, 1] * 9})
    wide = towerfeed.from_tokens(path, {"a": [1], "b": [2]}, ["O", "P"], 1000)
    assert len(pickle.dumps(wide)) < 12_000
