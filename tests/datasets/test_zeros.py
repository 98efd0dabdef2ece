"""Files that an unfinished download or a power cut left partly filled with zeros."""

import gzip
import shutil

import numpy as np
import pytest

import towerfeed
from tests import shard_files
from tests.support import everything
from towerfeed.datasets import cifar10, mnist, norb
from towerfeed.datasets.formats import idx
from towerfeed.datasets.shards.tar_files import index_tar, warn_of_blanks
from towerfeed.inputs.files.files import File

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
MEMBERS = [(f"{number}.cls", b"%d" % number) for number in range(100)]


def blank_from(path, offset):
    content = path.read_bytes()
    path.write_bytes(content[:offset].ljust(len(content), b"\0"))


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("kept", [0, 40])
def test_a_tar_that_ends_in_zeros_is_named_at_every_opening(tmp_path, pack, kept):
    whole = shard_files.tar(MEMBERS)
    (tmp_path / "a.tar").write_bytes(pack(whole))
    (tmp_path / "b.tar").write_bytes(pack(whole[: kept * 2048].ljust(len(whole), b"\0")))
    for read in (towerfeed.from_webdataset, towerfeed.from_path):
        with pytest.warns(UserWarning, match=r"b\.tar ends in a long run of zeros"):
            assert len(read(tmp_path)) == 100 + kept


def test_a_tars_own_padding_is_no_cause_for_a_warning(tmp_path):
    for blocks in range(20):  # Each amount of padding, after a member that ends in zeros itself.
        content = shard_files.tar([("a.bin", bytes(512 * (40 + blocks)))])
        (tmp_path / f"{blocks}.tar").write_bytes(content)
    assert len(towerfeed.from_webdataset(tmp_path)) == 20


def test_a_stored_index_with_no_count_of_zeros_warns_too(tmp_path):
    (path := tmp_path / "a.tar").write_bytes(shard_files.tar(MEMBERS))
    blank_from(path, 40 * 2048)
    index = index_tar(file := File.at(path))
    del index.facts["zeros"]
    with pytest.warns(UserWarning, match="zeros"):
        warn_of_blanks([file], [index])


@pytest.mark.parametrize("kept", [0, 1000, 1001])
def test_tfrecords_that_end_in_zeros_are_refused(tmp_path, kept):
    (path := tmp_path / "a").write_bytes(shard_files.framed([b"\n\0" * 2] * 200))
    blank_from(path, kept)
    for read in (towerfeed.from_tfrecords, towerfeed.from_path):
        with pytest.raises(towerfeed.DataError, match="ends in zeros"):
            read(path)


@pytest.mark.parametrize("compression", [None, "gzip"])
@pytest.mark.parametrize("size", [3, 20_000], ids=["blocks", "rows"])
def test_each_file_of_records_is_checked(tmp_path, size, compression):
    rows = [np.random.default_rng(n).bytes(size + n) for n in range(20)]
    towerfeed.write_records(towerfeed.from_arrays({"x": rows}), tmp_path, compression)
    for path in [path for path in tmp_path.iterdir() if path.name[0] != "."]:
        content = path.read_bytes()
        for kept in (0, len(content) // 2):
            blank_from(path, kept)
            with pytest.raises(towerfeed.DataError, match=f"{path.name} is damaged"):
                everything(towerfeed.from_records(tmp_path))
            path.write_bytes(content)


@pytest.mark.parametrize("kind", ["images", "labels"])
def test_idx_files_that_end_in_zeros_are_named(tmp_path, kind):
    arrays = {"images": np.ones((2000, 28, 28), np.uint8), "labels": np.ones(2000, np.uint8)}
    arrays["images"][-1], arrays["labels"][-100:] = 0, 0
    for name, array in arrays.items():
        (tmp_path / f"train-{name}-ubyte").write_bytes(idx.encode(array))
    assert len(mnist.open_split(str(tmp_path), "train")) == 2000
    blank_from(tmp_path / f"train-{kind}-ubyte", 1024)
    with pytest.warns(UserWarning, match=f"train-{kind}-ubyte ends in"):
        mnist.open_split(str(tmp_path), "train")


@pytest.mark.parametrize(("module", "pattern"), [(norb, "*training-dat*"), (cifar10, "*batch_3*")])
def test_other_raw_files_that_end_in_zeros_are_named(tmp_path, data, module, pattern):
    (path,) = shutil.copytree(data.dir, tmp_path / "copy").rglob(pattern)
    if path.suffix == ".gz":
        path.write_bytes(gzip.decompress(path.read_bytes()))
    blank_from(path, 512)
    with pytest.warns(UserWarning) as caught:
        module.open_split(str(tmp_path), "train")
    assert any(f"{path.name} ends in" in str(warning.message) for warning in caught)


def test_a_tensor_that_ends_in_zeros_is_named(tmp_path):
    towerfeed.write_nnef(np.ones((100, 100), np.float32), tmp_path / "x")
    blank_from(tmp_path / "x", 20_000)
    with pytest.warns(UserWarning, match="x ends in"):
        towerfeed.from_nnef({"x": tmp_path / "x"})


@pytest.mark.parametrize("kept", [0, 30, 33, 598])
@pytest.mark.parametrize(
    ("line", "read"),
    [
        ("1 1:2\n", lambda path: towerfeed.from_libsvm(path, 1)),
        ("aaa\tO\n", lambda path: towerfeed.from_tokens(path, {"aaa": [1]}, ["O"])),
        ("aa 12\n", lambda path: towerfeed.from_tokens(path, path, ["O"])),
    ],
    ids=["libsvm", "tokens", "vectors"],
)
def test_text_that_ends_in_zeros_is_refused(tmp_path, line, read, kept):
    (path := tmp_path / "a").write_text(line * 100)
    blank_from(path, kept)
    with pytest.raises(towerfeed.DataError, match=f"line {kept // 6 + 1}: zeros follow"):
        read(path)


def test_zeros_in_place_of_a_later_gzip_stream_are_named(tmp_path):
    (tmp_path / "a.gz").write_bytes(gzip.compress(b"1 1:2\n") + bytes(20_000))
    with pytest.warns(UserWarning, match="a.gz ends in"):
        assert len(towerfeed.from_libsvm(tmp_path / "a.gz", 1)) == 1
