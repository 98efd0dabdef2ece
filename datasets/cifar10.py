"""CIFAR-10, as binary batches or Python pickles, loose or in either archive.

To convert: python -m towerfeed.datasets.cifar10 --data_dir=D [--download]
"""

import functools
import re

import numpy as np

from towerfeed.datasets.conversion import convert
from towerfeed.datasets.conversion.download import Download
from towerfeed.datasets.discovery.prepared import find_prepared
from towerfeed.datasets.discovery.search import Search, canonical, the_one
from towerfeed.datasets.formats import cifar_pickle
from towerfeed.datasets.formats.header import Header
from towerfeed.datasets.formats.row_file import RowFile, checked_labels
from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.base.messages import warn
from towerfeed.inputs.catalog.registry import Dataset
from towerfeed.inputs.columns.schema import Batch, Column
from towerfeed.inputs.files.raw_files import RawFile
from towerfeed.inputs.sources.concat import Concat
from towerfeed.inputs.sources.derived import Mapped
from towerfeed.inputs.sources.source import Source, Table
from towerfeed.inputs.transforms.small.recipe import Recipe

MIRRORS = ("https://www.cs.toronto.edu/~kriz/",)
DOWNLOADS = tuple(
    Download(
        split,
        "cifar-10-binary.tar.gz",
        "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",
    )
    for split in ("train", "test")
)
_BATCHES = {"train": [f"data_batch_{number}" for number in range(1, 6)], "test": ["test_batch"]}
_OFFICIAL_BATCH_ROWS = 10_000
_RECORD_BYTES = 1 + 3 * 32 * 32
_SCHEMA = {"image": Column((3, 32, 32), np.uint8, "CHW"), "label": Column((), np.int32)}


def open_split(data_dir: str, split: str) -> Source:
    search = Search(data_dir, "cifar10", archives=r"cifar-?10(?!0)")
    pattern = f"({'|'.join(map(canonical, _BATCHES[split]))})(-bin)?"
    sources = find_prepared(search, ("cifar10",), split, _SCHEMA, _from_tfds)
    found = search.find(pattern) or ([] if sources else search.find_in_tars(pattern))
    files = {
        name: [
            f for f in found if re.search(f"{canonical(name)}(-bin)?$", canonical(f.unpacked_path))
        ]
        for name in _BATCHES[split]
    }
    if search.complete(files):
        batches = [the_one([_batch(file) for file in copies]) for copies in files.values()]
        more = " and four more" if split == "train" else ""
        sources.insert(0, Concat(batches, batches[0].name + more))
        if any(len(batch) != _OFFICIAL_BATCH_ROWS for batch in batches):
            warn(
                f"{sources[0].name}: {len(sources[0])} rows, where the official CIFAR-10 has "
                f"{len(batches) * _OFFICIAL_BATCH_ROWS}, {_OFFICIAL_BATCH_ROWS} a file. If you "
                "did not mean that, a file is cut short."
            )
    if not sources:
        raise search.not_found(split, f"{', '.join(files)} (.bin or pickled), or their archive")
    return the_one(sources)


def _batch(file: RawFile) -> Source:
    with file.open() as stream:
        pickled = stream.read(1) in (b"\x80", b"(", b"}")  # A binary batch starts with a label.
    if pickled:
        data = file.read(cifar_pickle.MAX_BYTES)
        with file.explaining():
            images, labels = cifar_pickle.read_batch(data, file.name)
        return Table(
            {"image": images, "label": checked_labels(labels, 10, file)}, _SCHEMA, file.name
        )
    count, rest = divmod(file.size(), _RECORD_BYTES)
    if rest:
        raise DataError(
            f"{file.name} is cut short: it ends {rest} bytes into record {count}. {file.remedy}"
        )
    records = RowFile(file, Header((count, _RECORD_BYTES), np.dtype(np.uint8), 0), "record")
    return Mapped(file.name, _SCHEMA, functools.partial(_unpack, file), records)


def _unpack(file: RawFile, batch: Batch) -> Batch:
    records = batch["record"]
    labels = checked_labels(records[:, 0], 10, file)
    return {"image": records[:, 1:].reshape(-1, 3, 32, 32), "label": labels}


def _from_tfds(batch: Batch) -> Batch:
    return {"image": batch["image"].transpose(0, 3, 1, 2), "label": batch["label"].astype(np.int32)}


DATASET = Dataset(
    "cifar10",
    open_split,
    Recipe(crop=24, flip=True, brightness=63, contrast=(0.2, 1.8), normalize="standardize"),
    num_classes=10,
    takes=("shuffled",),
)

if __name__ == "__main__":
    convert.main(DATASET, DOWNLOADS, MIRRORS)
