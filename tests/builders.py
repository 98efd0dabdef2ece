"""Writes raw files from the formats' descriptions, with no towerfeed code."""

import gzip
import struct
from types import SimpleNamespace

import numpy as np
import scipy.io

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
