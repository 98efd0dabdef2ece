import bz2
import gzip
import io
import lzma
import shutil
import struct
import tarfile
import zipfile

import numpy as np
import pytest

import towerfeed
from tests import builders
from tests.builders import idx, save
from tests.support import assert_same, everything, flip_bit, real_rows
from tests.tensors import take
from towerfeed import DataError, MissingDataError

IMAGES, LABELS = builders.rows(23, (28, 28))
NAMES = ("t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte")


def load(folder, **options):
    return towerfeed.load("mnist", "test", folder, **options)


def write(folder, name=lambda name: name, pack=bytes, arrays=(IMAGES, LABELS)):
    return [save(folder / name(n), pack(idx(a))) for n, a in zip(NAMES, arrays, strict=True)]


def zipped(folder):
    with zipfile.ZipFile(folder / "archive.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for name, array in zip(NAMES, (IMAGES, LABELS), strict=True):
            archive.writestr(f"{name}/{name}", idx(array))
            archive.writestr(f"__MACOSX/._{name}", b"\0\5\x16\7")


def tarred(folder):
    with tarfile.open(folder / "MNIST.tar.gz", "w:gz") as archive:
        for name, array in zip(NAMES, (IMAGES, LABELS), strict=True):
            member, content = tarfile.TarInfo(f"MNIST/raw/{name}.gz"), gzip.compress(idx(array))
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


def keras_folder(folder):
    np.savez_compressed(folder / "mnist.npz", x_test=IMAGES, y_test=LABELS)
    np.savez(folder / "boston.npz", x_test=np.ones((5, 13)), y_test=np.ones(5))


LAYOUTS = {
    "official": lambda d: write(d, "{}.gz".format, gzip.compress),
    "unpacked": write,
    "unpacked by a browser": lambda d: write(d, "{}.gz".format),
    "packed without its suffix": lambda d: write(d, pack=gzip.compress),
    "dotted": lambda d: write(d, lambda n: n.replace("-idx", ".idx")),
    "in folders of their name": lambda d: write(d, "archive/{0}/{0}".format),
    "upper case": lambda d: write(d, str.upper),
    "downloaded twice": lambda d: [
        write(d, f.format, gzip.compress) for f in ("{}.gz", "{} (1).gz")
    ],
    "torchvision": lambda d: [write(d / "MNIST/raw"), LAYOUTS["official"](d / "MNIST/raw")],
    "zip": zipped,
    "tar": tarred,
    "keras": keras_folder,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_files_as_users_have_them_give_the_same_rows(tmp_path, layout):
    LAYOUTS[layout](tmp_path)
    assert_same(everything(load(tmp_path).source), {"image": IMAGES[..., None], "label": LABELS})


def test_the_real_test_files_come_out_pixel_for_pixel(shared):
    pixels, labels = (gzip.decompress((shared / f"mnist/{n}.gz").read_bytes()) for n in NAMES)
    batch = real_rows(take(load(shared / "mnist", batch_size=3000)))
    assert np.rint(batch["images"] * 255).astype(np.uint8).tobytes() == pixels[16:]
    assert batch["recons_label"].tolist() == list(labels[8:])


def test_a_real_tfds_folder_gives_the_raw_files_rows_in_their_order(shared):
    assert_same(*(everything(load(shared / name).source) for name in ("tfds", "mnist")))


@pytest.mark.parametrize("other", ["FashionMNIST/raw", "keras"])
def test_two_data_sets_under_one_folder_are_both_named(tmp_path, other):
    write(tmp_path / "MNIST/raw")
    images, labels = builders.rows(23, (28, 28), seed=1)
    if other == "keras":
        np.savez(save(tmp_path / "keras/mnist.npz", b""), x_test=images, y_test=labels)
    else:
        write(tmp_path / other, arrays=(images, labels))
    with pytest.raises(DataError, match="different data") as caught:
        load(tmp_path)
    assert all(f"{tmp_path}/{name}/" in str(caught.value) for name in ("MNIST/raw", other))


HUGE = b"\0\0\x08\x03" + struct.pack(">3I", 2**32 - 1, 28, 28) + bytes(1000)
FAULTS = {
    "is a web page": b"\n<!DOCTYPE html><html><title>403 Forbidden</title></html>",
    "Git LFS pointer.*git lfs pull": b"version https://git-lfs.github.com/spec/v1\nsize 1648877\n",
    "is empty": b"",
    "cut short.*needs 18048 bytes": idx(IMAGES)[:-784],
    "cut short .an interrupted": gzip.compress(idx(IMAGES))[:-3000],
    "too long": idx(IMAGES) + b"\0",
    "unpacks to 18049 bytes": gzip.compress(idx(IMAGES) + b"\0"),
    "needs 3367254359296 bytes, and it has 1016": HUGE,
    "needs 3367254359296 bytes, and it has too few": gzip.compress(HUGE),
    "not IDX data": b"PK\3\4" + bytes(100),
    "not uint8 images": idx(LABELS),
    "has 22 rows but .*labels-idx1-ubyte has 23": idx(IMAGES[1:]),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_bad_file_is_named_with_its_cause(tmp_path, cause):
    write(tmp_path)[0].write_bytes(FAULTS[cause])
    with pytest.raises(DataError, match=f"{tmp_path}/{NAMES[0]} .*{cause}"):
        load(tmp_path)


def test_one_flipped_bit_in_a_gzip_file_is_found(tmp_path):
    flip_bit(write(tmp_path, pack=gzip.compress)[0], 5000)
    with pytest.raises(DataError, match=f"{NAMES[0]} is damaged.*--download"):
        load(tmp_path)


def test_a_label_that_is_no_digit_is_refused(tmp_path):
    write(tmp_path, arrays=(IMAGES, LABELS + 1))
    with pytest.raises(DataError, match=f"{NAMES[1]} has the label 10"):
        load(tmp_path)


@pytest.mark.parametrize(("make", "name"), [(tarred, "MNIST.tar.gz"), (keras_folder, "mnist.npz")])
def test_a_cut_archive_is_named(tmp_path, make, name):
    make(tmp_path)
    save(tmp_path / name, (tmp_path / name).read_bytes()[:9000])
    with pytest.raises(DataError, match=f"{name} is .*cut short"):
        load(tmp_path)


def test_what_is_missing_is_named(tmp_path):
    write(tmp_path / "d")[1].unlink()
    with pytest.raises(MissingDataError, match=f"{NAMES[0]} is there.*without {NAMES[1]}"):
        load(tmp_path / "d")
    with pytest.raises(MissingDataError, match=f"has no train data.*It holds {NAMES[0]}"):
        towerfeed.load("mnist", "train", tmp_path / "d")
    shutil.rmtree(tmp_path / "d")
    with pytest.raises(FileNotFoundError, match=f"{tmp_path}/d does not exist"):
        load(tmp_path / "d")


def test_emnist_is_served_as_stored_with_a_word_on_its_transposition(tmp_path, recwarn):
    write(tmp_path / "emnist-folder")
    load(tmp_path / "emnist-folder")
    assert not recwarn
    write(tmp_path / "gzip", lambda name: name.replace("t10k", "emnist-digits-test"))
    with pytest.warns(UserWarning, match="emnist-digits-test.* images are stored transposed"):
        source = load(tmp_path / "gzip").source
    assert_same(everything(source), {"image": IMAGES[..., None], "label": LABELS})


@pytest.mark.parametrize(("name", "pack"), [("{}.bz2", bz2.compress), ("{}.xz", lzma.compress)])
def test_other_compressions_are_read_and_bound_a_header(tmp_path, name, pack):
    images, _ = write(tmp_path, name.format, pack)
    assert_same(everything(load(tmp_path).source), {"image": IMAGES[..., None], "label": LABELS})
    save(images, pack(b"\0\0\x08\x03" + struct.pack(">3I", 2**31, 28, 28) + bytes(99)))
    with pytest.raises(DataError, match="cut short, or its header is damaged"):
        load(tmp_path)
