"""CIFAR-10, as binary batches or Python pickles, loose or in either archive.

To convert: python -m towerfeed.datasets.cifar10 --data_dir=D [--download]
"""

import functools
import io
import pickle
import pickletools
import re
from typing import Any

import numpy as np

from towerfeed.datasets.conversion import convert
from towerfeed.datasets.conversion.download import Download
from towerfeed.datasets.discovery.search import Search, canonical, find_prepared, the_one
from towerfeed.datasets.formats.row_file import Header, RowFile, checked_labels
from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.base.messages import warn
from towerfeed.inputs.catalog.registry import Dataset
from towerfeed.inputs.columns.schema import Batch, Column
from towerfeed.inputs.files.raw_files import REPLACE, RawFile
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
_MAX_PICKLE_BYTES = 2**31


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
        data = file.read(_MAX_PICKLE_BYTES)
        with file.explaining():
            images, labels = _unpickled(data, file.name)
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


class _Inert:
    """Remembers how the pickle would have built an object."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments, self.state = arguments, ()

    def __setstate__(self, state: Any) -> None:
        self.state = state


_ALLOWED = {
    ("numpy", "ndarray"),
    ("numpy", "dtype"),
    ("numpy.core.multiarray", "_reconstruct"),
    ("numpy.core.numeric", "_frombuffer"),  # These two appear once Python 3 has saved it again.
    ("_codecs", "encode"),
}


class _Unpickler(pickle.Unpickler):
    """Runs nothing that a pickle names, so not even NumPy is called with a file's arguments."""

    def find_class(self, module: str, name: str) -> Any:
        if (module.replace("._core.", ".core."), name) not in _ALLOWED:
            raise pickle.UnpicklingError(f"it names {module}.{name}, which was not run")
        return lambda *arguments: _Inert(*arguments)


def _plain(value: Any) -> Any:
    """Bytes for anything that Python 2 called a str."""
    if isinstance(value, _Inert):
        value = value.arguments[0]
    return value.encode("latin1") if isinstance(value, str) else value


def _array(value: Any) -> np.ndarray:
    if not isinstance(value, _Inert):
        return np.array([item if type(item) is int else None for item in value])
    if value.state:
        _, shape, dtype, fortran, data = value.state
    else:
        data, dtype, shape, order = value.arguments
        fortran = order == "F"
    code = _plain(dtype.state[1]) + _plain(dtype.arguments[0])
    if code not in (b"|u1", b"<i4", b"<i8"):
        raise ValueError("an array is not of bytes or integers")
    return np.frombuffer(_plain(data), code.decode()).reshape(shape, order="F" if fortran else "C")


def _unpickled(data: bytes, name: str) -> tuple[np.ndarray, np.ndarray]:
    """uint8 images [n, 3, 32, 32] and integer labels [n]."""
    try:
        # The C unpickler allocates whatever a length or a memo index claims, so look first.
        for code, argument, _ in pickletools.genops(data):
            if code.name.endswith(("PUT", "FRAME")) and int(argument or 0) > len(data):
                raise ValueError("it claims more than it holds")
        loaded = _Unpickler(io.BytesIO(data), encoding="bytes").load()
        batch = {_plain(key): value for key, value in loaded.items()}
        images, labels = _array(batch[b"data"]), _array(batch[b"labels"])
        if images.dtype != np.uint8 or images.shape[1:] != (3072,) or labels.dtype.kind not in "iu":
            raise ValueError("its rows are not 3072 bytes with integer labels")
        if labels.shape != images.shape[:1]:
            raise ValueError(f"it has {len(images)} images but {len(labels)} labels")
    except Exception as error:  # Unpickling bad bytes can raise almost anything.
        raise DataError(
            f"{name} is not a whole CIFAR-10 batch ({type(error).__name__}: {error}). {REPLACE}"
        ) from error
    return images.reshape(-1, 3, 32, 32), labels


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
