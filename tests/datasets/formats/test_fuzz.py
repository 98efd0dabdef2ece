"""Any bytes give data or our own error, and no claim in a header is believed."""

import functools
import gzip
import io
import json
import operator
import pickle
import random
import zipfile
import zlib

import numpy as np
import pytest
import tensorflow as tf

import towerfeed
from tests import builders
from tests.builders import save
from tests.memory import peak_below
from tests.support import everything
from towerfeed import DataError
from towerfeed.datasets import cifar10, mnist, norb
from towerfeed.inputs.records import manifest

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
ROUNDS = 150
ODD_BYTES = [
    b"\0",
    b"\xff",
    b"\x80",
    b"\xff\xff\xff\x7f",
    b"\x7f\xff\xff\xff",
    bytes(4),
    b"\n",
    b":",
]


def mutants(content):
    rng = random.Random(0)
    for _ in range(ROUNDS):
        changed = bytearray(content)
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(rng.choice([16, 64, 256, len(content)]))
            at = rng.choice([at, at, max(0, len(changed) - at)])
            new = rng.choice([*ODD_BYTES, b"", rng.randbytes(1), rng.randbytes(1)])
            changed[at : at + rng.choice([len(new)] * 6 + [0, 1, len(content)])] = new
        yield bytes(changed)


def assert_data_or_our_error(path, contents, open_source):
    assert len(everything(open_source()))
    refused = 0
    with peak_below(2**26):
        for content in contents:
            save(path, content)
            try:
                source = open_source()
                source.read(np.arange(min(len(source), 20)))
            except DataError as error:
                assert str(path.parent) in str(error)
                refused += 1
    assert refused


def npz(images, labels):
    file = io.BytesIO()
    np.savez(file, x_test=images, y_test=labels)
    return file.getvalue()


def record_2017():
    example = tf.train.Example()
    example.features.feature["image_raw"].bytes_list.value.append(bytes(784))
    for key, value in {"height": 28, "width": 28, "depth": 1, "label": 3}.items():
        example.features.feature[key].int64_list.value.append(value)
    return example.SerializeToString()


def framed(path, payload):
    with tf.io.TFRecordWriter(str(path)) as writer:
        writer.write(payload)
    return path.read_bytes()


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("name", ["images-idx3", "labels-idx1"])
def test_idx(tmp_path, name, pack):
    builders.mnist(tmp_path, 1, 2, zipped=False)
    path = tmp_path / f"t10k-{name}-ubyte"
    contents = [*map(pack, mutants(path.read_bytes())), *mutants(pack(path.read_bytes()))][::2]
    assert_data_or_our_error(path, contents, lambda: mnist.open_split(tmp_path, "test"))


def test_npz(tmp_path):
    path = save(tmp_path / "mnist.npz", npz(*builders.rows(2, (3, 3))))
    with zipfile.ZipFile(path) as archive:
        x, y = map(archive.read, archive.namelist())

    def rezipped(content):
        file = io.BytesIO()
        with zipfile.ZipFile(file, "w") as archive:
            archive.writestr("x_test.npy", content)
            archive.writestr("y_test.npy", y)
        return file.getvalue()

    contents = [*mutants(path.read_bytes()), *map(rezipped, mutants(x))]
    assert_data_or_our_error(path, contents, lambda: mnist.open_split(tmp_path, "test"))


@pytest.mark.parametrize("kind", ["dat", "cat", "info"])
def test_norb(tmp_path, kind):
    builders.norb(tmp_path, 1, 1)
    path = tmp_path / f"{builders.NORB_STEMS['test']}-{kind}.mat"
    assert_data_or_our_error(
        path, mutants(path.read_bytes()), lambda: norb.open_split(tmp_path, "test")
    )


@pytest.mark.parametrize("protocol", [None, 2, 5])
def test_cifar10(tmp_path, protocol):
    images, labels = builders.rows(1, (3072,))
    content = builders.cifar_binary(images, labels)
    if protocol:
        content = pickle.dumps({b"labels": labels.tolist(), b"data": images}, protocol)
    path = save(tmp_path / "test_batch", content)
    assert_data_or_our_error(path, mutants(content), lambda: cifar10.open_split(tmp_path, "test"))


@pytest.mark.parametrize("dtype", ["?", "f4"])
def test_nnef(tmp_path, dtype):
    path = builders.nnef_file(tmp_path / "x.dat", np.ones((3, 5), dtype))
    assert_data_or_our_error(
        path, mutants(path.read_bytes()), lambda: towerfeed.from_nnef({"x": path})
    )


def test_records_of_2017(tmp_path):
    path, payload = tmp_path / "test_0shifted_mnist.tfrecords", record_2017()
    contents = [framed(path, mutant) for mutant in mutants(payload)]
    whole = framed(path, payload)
    contents += [*mutants(whole), *mutants(zlib.compress(whole))][::2]
    assert_data_or_our_error(
        path, contents, lambda: towerfeed.load("mnist", "test", tmp_path).source
    )


def test_text(tmp_path):
    a, t, v = (tmp_path / name for name in "atv")
    save(a, b"1,2 qid:3 1:0.5 3:-2e1 # c\n0 qid:4 2:1\n")
    save(t, b"a\tO\n\nb\tP\n")
    save(v, b"2 2\na 1 2\nb 3e1 -4\n")
    for path, open_source in (
        (a, lambda: towerfeed.from_libsvm(a, 3, multilabel=True, num_labels=9)),
        (t, lambda: towerfeed.from_tokens(t, {"a": [1]}, ["O", "P"])),
        (v, lambda: towerfeed.from_tokens(save(t, b"a\tO\n"), v, ["O"])),
    ):
        assert_data_or_our_error(path, mutants(path.read_bytes()), open_source)


def places(node, path=()):
    children = (
        node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ()
    )
    for key in children:
        yield (*path, key)
        yield from places(node[key], (*path, key))


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_manifest(tmp_path, compression):
    source = towerfeed.from_libsvm(save(tmp_path / "a", b"1 1:1\n0 2:2\n"), 2)
    towerfeed.write_records(source, tmp_path, compression, max_shard=1)
    path = tmp_path / manifest.FILE_NAME
    whole = path.read_bytes()

    def edits():  # Every value in turn, under a checksum that passes.
        for *parents, last in places(json.loads(whole)["tables"]):
            for value in (
                None,
                -1,
                0,
                3,
                2**30,
                2**70,
                0.5,
                True,
                "",
                "../a",
                "|S0",
                [],
                [2**27],
                {},
            ):
                document = json.loads(whole)
                functools.reduce(operator.getitem, parents, document["tables"])[last] = value
                document["checksum"] = manifest.checksum(document["tables"])
                yield json.dumps(document).encode()

    contents = [*mutants(whole), b"[" * 10**5, *edits()]
    assert_data_or_our_error(path, contents, lambda: towerfeed.from_records(tmp_path))
