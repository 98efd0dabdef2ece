"""Writes raw files from the formats' descriptions, with no towerfeed code."""

import gzip
import io
import json
import os
import re
import struct
from types import SimpleNamespace

import lmdb
import nnef
import numpy as np
import scipy.io
from PIL import Image

NORB_STEMS = {
    "train": "smallnorb-5x46789x9x18x6x2x96x96-training",
    "test": "smallnorb-5x01235x9x18x6x2x96x96-testing",
}


def save(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def rows(count, shape, classes=10, seed=0):
    rng = np.random.default_rng([seed, count])
    images = rng.integers(0, 256, (count, *shape), np.uint8)
    return images, rng.permutation(np.arange(count) % classes).astype(np.uint8)


def idx(array):
    return bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()


def mnist(folder, train=60, test=23, seed=0, zipped=True):
    made = {}
    for split, stem, count in (("train", "train", train), ("test", "t10k", test)):
        made[split] = rows(count, (28, 28), seed=seed)
        for kind, array in zip(("images-idx3", "labels-idx1"), made[split], strict=True):
            content = gzip.compress(idx(array), 1) if zipped else idx(array)
            save(folder / f"{stem}-{kind}-ubyte{'.gz' * zipped}", content)
    return made


def norb_matrix(array):
    magic = 0x1E3D4C55 if array.dtype == np.uint8 else 0x1E3D4C54
    sizes = [*array.shape, 1, 1][: max(3, array.ndim)]
    return struct.pack(f"<{2 + len(sizes)}i", magic, array.ndim, *sizes) + array.tobytes()


def norb(folder, train=36, test=18):
    made = {}
    for split, count in (("train", train), ("test", test)):
        images, labels = rows(count, (2, 96, 96), 5)
        n = np.arange(count, dtype=np.int32)
        made[split] = (
            images,
            labels.astype(np.int32),
            np.stack([n % 10, n % 9, n % 18 * 2, n % 6], 1),
        )
        for kind, array in zip(("dat", "cat", "info"), made[split], strict=True):
            save(folder / f"{NORB_STEMS[split]}-{kind}.mat", norb_matrix(array))
    return made


def cifar_binary(images, labels):
    return np.column_stack([labels, images.reshape(len(images), -1)]).tobytes()


def cifar10(folder, encode=cifar_binary, suffix=".bin"):
    made = {"train": rows(42, (3, 32, 32)), "test": rows(11, (3, 32, 32))}
    for number, part in enumerate(np.array_split(np.arange(42), 5), 1):
        save(folder / f"data_batch_{number}{suffix}", encode(*(a[part] for a in made["train"])))
    save(folder / f"test_batch{suffix}", encode(*made["test"]))
    return made


def affnist_file(path, images, labels):
    path.parent.mkdir(parents=True, exist_ok=True)
    fields = {
        "image": images.reshape(len(images), -1).T,
        "label_int": labels[None],
        "label_one_of_n": np.eye(10, dtype=np.uint8)[labels].T,
    }
    scipy.io.savemat(path, {"affNISTdata": fields})


def affnist(folder):
    made = {}
    for split, stem, count in (
        ("train", "training", 64),
        ("validation", "validation", 32),
        ("test", "test", 33),
    ):
        made[split] = rows(count, (40, 40))
        for number, part in enumerate(np.array_split(np.arange(count), 32), 1):
            affnist_file(folder / f"{stem}_batches/{number}.mat", *(a[part] for a in made[split]))
    return made


def all_datasets(folder):
    makers = (mnist, norb, cifar10, affnist)
    return SimpleNamespace(dir=folder, **{m.__name__: m(folder / m.__name__) for m in makers})


def varint(number):
    number %= 2**64
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def datum(image, label):
    """A Caffe Datum of CHW bytes or floats, or of an image file's content."""
    tail = b"\x28" + varint(int(label))
    if isinstance(image, bytes):
        return b"\x22" + varint(len(image)) + image + tail + b"\x38\x01"
    head = b"".join(bytes([8 * n]) + varint(size) for n, size in enumerate(image.shape, 1))
    if image.dtype == np.uint8:
        return head + b"\x22" + varint(image.size) + image.tobytes() + tail
    return head + tail + b"".join(b"\x35" + struct.pack("<f", value) for value in image.flat)


def database(path, values, **options):
    with lmdb.open(str(path), map_size=2**27, **options) as env, env.begin(write=True) as txn:
        for number, value in enumerate(values):
            txn.put(b"%08d" % number, value)
    return path


def png(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "png")
    return file.getvalue()


def nnef_file(path, array, **options):
    with open(path, "wb") as file:
        nnef.write_tensor(file, array, **options)
    return path


def tfds_folder(folder, name, features, shards, split="train", **about):
    """A prepared folder, by TFDS's own serialiser. `shards` holds lists of example dicts."""
    os.environ["NO_GCE_CHECK"] = "true"
    import tensorflow as tf
    import tensorflow_datasets as tfds
    from tensorflow_datasets.core.utils import gcs_utils

    gcs_utils._is_gcs_disabled = True
    features = tfds.features.FeaturesDict(features(tfds.features))
    folder.mkdir(parents=True)
    features.save_config(folder)
    for number, examples in enumerate(shards):
        path = folder / f"{name}-{split}.tfrecord-{number:05}-of-{len(shards):05}"
        with tf.io.TFRecordWriter(str(path)) as writer:
            for example in examples:
                writer.write(features.serialize_example(example))
    splits = [{"name": split, "shardLengths": [str(len(shard)) for shard in shards]}]
    info = {"name": name, "version": "1.0.0", "fileFormat": "tfrecord", "splits": splits}
    save(folder / "dataset_info.json", json.dumps(info | about).encode())
    return folder


TEXT_FORMS = {
    "byte order mark": lambda text: b"\xef\xbb\xbf" + text,
    "CRLF": lambda text: text.replace(b"\n", b"\r\n"),
    "CR": lambda text: text.replace(b"\n", b"\r"),
    "tabs": lambda text: text.replace(b" ", b"\t"),
    "several spaces": lambda text: re.sub(b"[ \t]", b"   ", text),
    "trailing blanks": lambda text: text.replace(b"\n", b" \t\n"),
    "blank lines": lambda text: b"\n \n" + text + b"\n\n",
    "comments": lambda text: b"# made today\n" + text.replace(b"\n", b"\n# a note\n", 1),
    "no final newline": lambda text: text.rstrip(b"\n"),
    "gzip": gzip.compress,
}
