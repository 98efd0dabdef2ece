"""Generated data in the shapes of the real sets. No measured rate depends on the values."""

import gzip
import os
from typing import Any

import numpy as np

import towerfeed
from benchmarks.measure import BATCH
from towerfeed.datasets.formats import idx

SHAPES = {"mnist": (28, 28, 1), "cifar10": (3, 32, 32), "norb": (2, 96, 96), "affnist": (40, 40, 1)}
ROWS = {"mnist": 60_000, "cifar10": 50_000, "norb": 24_300, "affnist": 1_600_000}
CLASSES = ["O", "COMMA", "PERIOD", "QUESTION"]


class Images:
    """A source of any length that repeats a few thousand random images."""

    def __init__(self, dataset: str, rows: int) -> None:
        rng = np.random.default_rng(0)
        self._rows, self._images = rows, rng.integers(0, 256, (4099, *SHAPES[dataset]), np.uint8)
        self.schema: dict[str, Any] = {"image": (SHAPES[dataset], "u1"), "label": ((), "i4")}
        if dataset == "norb":
            self.schema["image"] = towerfeed.Column(SHAPES[dataset], "u1", "CHW")
            self.schema["meta"] = ((4,), "i4")

    def __len__(self) -> int:
        return self._rows

    def read(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        return {
            "image": self._images[rows % len(self._images)],
            "label": (rows % 5).astype(np.int32),
            "meta": np.zeros((len(rows), 4), np.int32),
        }


def records(work: str, dataset: str, rows: int) -> str:
    folder = os.path.join(work, f"{dataset}-{rows}")
    if not os.path.exists(folder):
        towerfeed.write_records(Images(dataset, rows), folder, name=f"{dataset}-train")
    return folder


def feed(folder: str, dataset: str, batch_size: int = BATCH, **options: Any) -> towerfeed.Feed:
    return towerfeed.load(dataset, "train", folder, batch_size=batch_size, seed=1, **options)


def raw_mnist(work: str, rows: int) -> str:
    """Gzipped IDX files that are mostly blank, so that they unpack at about MNIST's speed."""
    folder, rng = os.path.join(work, f"raw-{rows}"), np.random.default_rng(0)
    images = np.zeros((rows, 28, 28), np.uint8)
    images[:, 4:24, 10:18] = rng.integers(0, 256, (rows, 20, 8), np.uint8)
    os.makedirs(folder, exist_ok=True)
    for name, array in (("images-idx3", images), ("labels-idx1", images[:, 9, 12] % 10)):
        with gzip.open(os.path.join(folder, f"train-{name}-ubyte.gz"), "wb", 1) as file:
            file.write(idx.encode(array))
    return folder


def vectors() -> dict[str, np.ndarray]:
    table = np.random.default_rng(0).random((50_000, 50), np.float32)
    return {f"w{number}": vector for number, vector in enumerate(table)}


def token_file(work: str, count: int) -> str:
    """Words with Zipf's frequencies, in documents of 100,000."""
    path, rng = os.path.join(work, f"tokens-{count}"), np.random.default_rng(0)
    lines = np.array([f"w{n // 4}\t{CLASSES[n % 4]}\n" for n in range(4 * 60_000)], object)
    with open(path, "w") as file:
        for start in range(0, count, 100_000):
            size = min(100_000, count - start)
            labels = rng.choice(4, size, p=[0.86, 0.07, 0.06, 0.01])
            file.write("".join(lines[rng.zipf(1.2, size) % 60_000 * 4 + labels]) + "\n")
    return path


def libsvm_file(work: str, rows: int, width: int) -> str:
    """Ten values a row, spread over `width` columns."""
    path, rng = os.path.join(work, f"libsvm-{width}"), np.random.default_rng(0)
    step = width // 10
    with open(path, "w") as file:
        for row in range(rows):
            indices = rng.integers(step, size=10) + np.arange(1, 10 * step + 1, step)
            file.write(f"{row % 2} {' '.join(map('{}:{:.6f}'.format, indices, rng.random(10)))}\n")
    return path
