import gzip
import shutil

import numpy as np
import pytest

import towerfeed
from tests import builders
from tests.support import assert_same, everything
from towerfeed import DataError, MissingDataError
from towerfeed.datasets import norb

STEM = builders.NORB_STEMS["test"]


def test_gzipped_files_in_upper_case_give_the_stored_rows(tmp_path):
    made = builders.norb(tmp_path / "plain")["test"]
    for path in (tmp_path / "plain").iterdir():
        builders.save(tmp_path / "d" / f"{path.name}.gz".upper(), gzip.compress(path.read_bytes()))
    found = everything(norb.open_split(tmp_path / "d", "test"))
    assert_same(found, dict(zip(("image", "label", "meta"), made, strict=True)))


def test_the_real_labels_and_viewpoints(shared, tmp_path):
    for kind in ("cat", "info"):
        shutil.copy(shared / f"smallnorb/{STEM}-{kind}.mat", tmp_path)
    with pytest.raises(MissingDataError, match=f"without {STEM}-dat.mat"):
        norb.open_split(tmp_path, "test")
    with open(tmp_path / f"{STEM}-dat.mat", "wb") as file:  # The images are a hole in the file.
        file.write(np.array([0x1E3D4C55, 4, 24300, 2, 96, 96], "<i4").tobytes())
        file.truncate(447_897_624)
    found = norb.open_split(tmp_path, "test").read([0, 5, 24299])
    assert found["meta"].tolist() == [[0, 0, 0, 0], [0, 0, 0, 1], [5, 8, 34, 5]]
    assert found["label"].tolist() == [0, 0, 4]


@pytest.mark.parametrize(
    ("kind", "content", "cause"),
    [
        ("info", builders.norb_matrix(np.zeros((18, 3), np.int32)), "where smallNORB has"),
        ("cat", builders.norb_matrix(np.zeros(17, np.int32)), "has 17"),
        ("cat", builders.norb_matrix(np.full(18, 5, np.int32)), "has the label 5"),
        ("dat", b"MATLAB 5.0 MAT-file", "not a NORB matrix"),
    ],
    ids=["info", "count", "label", "matlab"],
)
def test_a_wrong_matrix_is_named(tmp_path, kind, content, cause):
    builders.norb(tmp_path)
    builders.save(tmp_path / f"{STEM}-{kind}.mat", content)
    with pytest.raises(DataError, match=f"testing-{kind}.mat.* {cause}"):
        towerfeed.load("norb", "test", tmp_path)


def test_a_tfds_folder_gives_the_raw_files_values(data, tmp_path):
    names = ("instance", "label_elevation", "label_azimuth", "label_lighting", "label_category")

    def features(kinds):
        cameras = {name: kinds.Image(shape=(96, 96, 1)) for name in ("image", "image2")}
        return cameras | {name: kinds.ClassLabel(num_classes=18) for name in names}

    examples = [
        {"image": pair[0, ..., None], "image2": pair[1, ..., None]}
        | dict(zip(names, [*(meta // [1, 1, 2, 1]), label], strict=True))
        for pair, label, meta in zip(*data.norb["test"], strict=True)
    ]
    folder = tmp_path / "smallnorb/2.0.0"
    builders.tfds_folder(folder, "smallnorb", features, [examples], "test", disableShuffling=True)
    assert_same(*(everything(norb.open_split(d, "test")) for d in (tmp_path, data.dir)))
