"""MNIST, and anything in its layout, such as Fashion-MNIST. With num_targets=2, MultiMNIST.

To convert: python -m towerfeed.datasets.mnist --data_dir=D [--download]
"""

import functools
import re
from collections.abc import Iterator

import numpy as np

from towerfeed.datasets.conversion import convert
from towerfeed.datasets.conversion.download import Download
from towerfeed.datasets.discovery import records_2017
from towerfeed.datasets.discovery.search import Search, canonical, find_prepared, the_one
from towerfeed.datasets.formats import idx, npy
from towerfeed.datasets.formats.row_file import header_of, image_rows, label_rows
from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.base.messages import warn
from towerfeed.inputs.catalog.registry import Dataset
from towerfeed.inputs.columns.schema import Batch, Column
from towerfeed.inputs.sources.derived import SideBySide
from towerfeed.inputs.sources.source import Source
from towerfeed.inputs.transforms.small.recipe import Recipe

MIRRORS = (
    "https://storage.googleapis.com/cvdf-datasets/mnist/",
    "https://ossci-datasets.s3.amazonaws.com/mnist/",
    "http://yann.lecun.com/exdb/mnist/",
)
DOWNLOADS = (
    Download(
        "train",
        "train-images-idx3-ubyte.gz",
        "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
    ),
    Download(
        "train",
        "train-labels-idx1-ubyte.gz",
        "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
    ),
    Download(
        "test",
        "t10k-images-idx3-ubyte.gz",
        "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
    ),
    Download(
        "test",
        "t10k-labels-idx1-ubyte.gz",
        "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
    ),
)
_SCHEMA = {"image": Column((28, 28, 1), np.uint8, "HWC"), "label": Column((), np.int32)}


def open_split(data_dir: str, split: str) -> Source:
    """From IDX files, Keras' mnist.npz or a TFDS folder."""
    search = Search(data_dir, "mnist", archives=r"(?<!aff)mnist")
    stem, prefix = ("train", "train") if split == "train" else ("t10k", "t10k|test")
    patterns = {
        f"{stem}-{kind}-idx{rank}-ubyte": rf"([^/]*-)?({prefix})-{kind}-(idx\d(-ubyte)?|ubyte)"
        for kind, rank in (("images", 3), ("labels", 1))
    }
    files = {name: search.find(pattern) for name, pattern in patterns.items()}
    sources = [
        *_from_npz(search, split),
        *find_prepared(search, ("mnist", "fashion_mnist", "kmnist"), split, _SCHEMA, _from_tfds),
    ]
    if not sources and not any(files.values()):
        files = {name: search.find_in_tars(pattern) for name, pattern in patterns.items()}
    if search.complete(files):
        images, labels = (
            [(f, header_of(f, idx.read_header)) for f in found] for found in files.values()
        )
        pair = (
            [image_rows(*found, "HWC") for found in images],
            [label_rows(*found, 10) for found in labels],
        )
        sources.insert(0, SideBySide(*map(the_one, pair)))
        if any(re.search(r"(^|[/-])emnist-[^/]*$", canonical(f.unpacked_path)) for f, _ in images):
            warn(
                f"{sources[0].name} is EMNIST, whose images are stored transposed, and are served "
                "so. To stand them upright as MNIST's are, swap their height and width axes."
            )
    if not sources:
        raise search.not_found(split, f"{' and '.join(files)} (.gz or not), or mnist.npz")
    return the_one(sources)


def _from_npz(search: Search, split: str) -> Iterator[Source]:
    for archive in search.loose(r".*-npz"):
        names = [f"x_{split}.npy", f"y_{split}.npy"]
        if set(names) <= set(search.members(archive)):
            x, y = (search.file(archive.path, name) for name in names)
            try:
                images = image_rows(x, header_of(x, npy.read_header), "HWC")
                labels = label_rows(y, header_of(y, npy.read_header), 10)
            except DataError:
                if search.is_own(archive):
                    raise
                continue  # Keras keeps imdb.npz and others, with the same keys, in one folder.
            if search.is_own(archive) or images.schema["image"] == _SCHEMA["image"]:
                yield SideBySide(images, labels)


def _from_tfds(batch: Batch) -> Batch:
    return {"image": batch["image"], "label": batch["label"].astype(np.int32)}


DATASET = Dataset(
    "mnist",
    open_split,
    Recipe(),
    num_classes=10,
    takes=("shift", "pad", "shuffled", "num_targets"),
    open_ready_made=functools.partial(records_2017.open_digits, side=28),
)

if __name__ == "__main__":
    convert.main(DATASET, DOWNLOADS, MIRRORS)
