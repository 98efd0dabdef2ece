"""Errors name the true cause, and doing what they say gives the rows."""

import gzip
import os
import shlex
import shutil
import subprocess
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import towerfeed
from tests import shard_files
from towerfeed import DataError
from towerfeed.datasets import mnist
from towerfeed.datasets.conversion.download import Download, fetch
from towerfeed.datasets.formats import idx
from towerfeed.inputs.files import index_cache
from towerfeed.inputs.files.files import File


def refusal(read, *arguments, says):
    with pytest.raises(DataError, match=says) as caught:
        read(*arguments)
    assert "damaged" not in str(caught.value).replace(str(arguments[0]), "")
    return str(caught.value)


def labels(path):
    return shard_files.all_rows(towerfeed.from_path(path))["cls"]


def test_a_gzipped_parquet_file_is_to_be_unpacked(tmp_path):
    pq.write_table(pa.table({"cls": [1]}), path := tmp_path / "a.parquet")
    path.write_bytes(gzip.compress(path.read_bytes()))
    for read in (towerfeed.from_path, towerfeed.from_parquet, towerfeed.from_tfrecords):
        refusal(read, path, says="compressed with gzip. Unpack it")
    path.write_bytes(gzip.decompress(path.read_bytes()))
    assert labels(path) == [1]


def gnu_tar(folder, *arguments):
    if b"GNU" not in subprocess.run(["tar", "--version"], capture_output=True).stdout:
        pytest.skip("the remedies name GNU tar's options")
    subprocess.run(["tar", *arguments], cwd=folder, check=True)


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_a_tar_with_links_is_to_be_packed_again(tmp_path, link):
    (tmp_path / "0.cls").write_text("7")
    link(tmp_path / "0.cls", tmp_path / "1.cls")
    gnu_tar(tmp_path, "-cf", "a.tar", "0.cls", "1.cls")
    refusal(labels, tmp_path / "a.tar", says="tar --dereference --hard-dereference")
    gnu_tar(tmp_path, "--dereference", "--hard-dereference", "-cf", "a.tar", "0.cls", "1.cls")
    assert labels(tmp_path / "a.tar") == [7, 7]


@pytest.mark.parametrize(
    ("archives", "says", "options"),
    [
        ([[("0.cls", b"5")], [("1.cls", b"6")]], "tar --ignore-zeros", ["--ignore-zeros"]),
        ([[("0.cls", b"4"), ("1.cls", b"6"), ("0.cls", b"5")]], "twice. Unpack it", []),
    ],
)
def test_joined_and_updated_tars_are_to_be_unpacked(tmp_path, archives, says, options):
    (tmp_path / "a.tar").write_bytes(b"".join(map(shard_files.tar, archives)))
    refusal(labels, tmp_path / "a.tar", says=says)
    gnu_tar(tmp_path, *options, "-xf", "a.tar")
    gnu_tar(tmp_path, "-cf", "a.tar", "0.cls", "1.cls")
    assert labels(tmp_path / "a.tar") == [5, 6]


def test_a_file_that_its_stored_index_does_not_fit_is_to_be_touched(tmp_path):
    def write(name):
        members = [(f"{n}.cls" if n != 5 else name, b"%d" % n) for n in range(30)]
        (tmp_path / "a.tar").write_bytes(shard_files.tar(members))
        os.utime(tmp_path / "a.tar", (1, 1))

    write("5.cls")
    with index_cache.beside_data():
        labels(tmp_path)
    write(".hide")
    refusal(labels, tmp_path, says="`touch` it")
    os.utime(tmp_path / "a.tar")
    assert labels(tmp_path) == [n for n in range(30) if n != 5]


def test_zipped_text_is_to_be_unpacked(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("a", "1 1:2\n")
    refusal(towerfeed.from_libsvm, tmp_path / "a.zip", 1, says="zip archive. Unpack it")
    shutil.unpack_archive(tmp_path / "a.zip", tmp_path)
    assert len(towerfeed.from_libsvm(tmp_path / "a", 1)) == 1


DIGITS = {
    "train-images-ubyte": idx.encode(np.ones((2, 28, 28), np.uint8)),
    "train-labels-ubyte": idx.encode(np.ones(2, np.uint8)),
}


def test_a_zip_of_another_method_is_to_be_unpacked_in_place(tmp_path):
    with zipfile.ZipFile(tmp_path / "mnist.zip", "w") as archive:
        for name, content in DIGITS.items():
            archive.writestr(name, content)
            archive.getinfo(name).compress_type = 9  # Deflate64
    refusal(mnist.open_split, str(tmp_path), "train", says="with another tool")
    for name, content in DIGITS.items():
        (tmp_path / name).write_bytes(content)
    assert len(mnist.open_split(str(tmp_path), "train")) == 2


def test_the_download_command_names_a_folder_as_a_shell_needs(tmp_path):
    (folder := tmp_path / "my data").mkdir()
    (folder / "mnist.npz").write_bytes(b"<html>")
    for data_dir in (folder, folder / "mnist.npz"):
        message = refusal(mnist.open_split, str(data_dir), "train", says="web page")
        assert shlex.split(message.partition("run: ")[2])[-1] == f"--data_dir={folder}"


def test_a_download_adds_nothing_to_another_data_set_of_the_same_names(tmp_path):
    (tmp_path / "labels").write_bytes(b"of clothes")
    downloads = [Download("train", name, "0" * 64) for name in ("images", "labels")]
    with pytest.raises(DataError, match="labels is there but is not the official file"):
        fetch(downloads, [], str(tmp_path))


def test_records_that_may_not_be_read_are_not_to_be_converted_again(tmp_path, monkeypatch):
    def refuse(file, *_):
        raise PermissionError(13, "Permission denied", file.path)

    towerfeed.write_records(towerfeed.from_arrays({"x": np.arange(3)}), tmp_path)
    source = towerfeed.from_records(tmp_path)
    monkeypatch.setattr(File, "read_into", refuse)
    refusal(source.read, [0], says="Check its permissions")
