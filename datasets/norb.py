"""smallNORB: stereo pairs of toys. `meta` is instance, elevation, azimuth and lighting.

To convert: python -m towerfeed.datasets.norb --data_dir=D [--download]
"""

import dataclasses
import struct
from typing import IO

import numpy as np

from towerfeed.datasets.conversion import convert
from towerfeed.datasets.conversion.download import Download
from towerfeed.datasets.discovery import records_2017
from towerfeed.datasets.discovery.search import Search, find_prepared, the_one
from towerfeed.datasets.formats.row_file import (
    Header,
    RowFile,
    header_of,
    image_rows,
    label_rows,
    read_exactly,
)
from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.catalog.options import Options
from towerfeed.inputs.catalog.registry import Dataset
from towerfeed.inputs.columns.schema import Batch, Column
from towerfeed.inputs.files.raw_files import REPLACE, RawFile
from towerfeed.inputs.sources.derived import Mapped, SideBySide
from towerfeed.inputs.sources.source import Source
from towerfeed.inputs.transforms.small.recipe import Recipe

_STEMS = {
    "train": "smallnorb-5x46789x9x18x6x2x96x96-training",
    "test": "smallnorb-5x01235x9x18x6x2x96x96-testing",
}
MIRRORS = ("https://cs.nyu.edu/~ylclab/data/norb-v1.0-small/",)
DOWNLOADS = tuple(
    Download(split, f"{_STEMS[split]}-{kind}.mat.gz", sha256)
    for split, kind, sha256 in (
        ("train", "dat", "5ffd6272a07d32695ee1082a26a41a93a37aab8c28da047f8c34ed348d214873"),
        ("train", "cat", "2784e542c1922060691090952b6cd6278879a216c90f81476f0f00256d42cdaa"),
        ("train", "info", "de7eb932ebe7a4ee16217fead60660d0eb3d23632c2f4d1c51f88c501c17bf32"),
        ("test", "dat", "cf7104eed3e51174d2f65b66d1e5878b9da233b886f161b0d88f4510ba2c7474"),
        ("test", "cat", "ecaf6d5bb8c3bc5eab9cf0258f6d2198dd474e016e374836fc097f2e5ff509ff"),
        ("test", "info", "16adf314226327ee006d1a44db8cfef52773c06c829951d5653a9f6f310248a2"),
    )
)
_SCHEMA = {
    "image": Column((2, 96, 96), np.uint8, "CHW"),
    "label": Column((), np.int32),
    "meta": Column((4,), np.int32),
}
_TYPES = {
    0x1E3D4C51: "<f4",
    0x1E3D4C53: "<f8",
    0x1E3D4C54: "<i4",
    0x1E3D4C55: "u1",
    0x1E3D4C56: "<i2",
}


def open_split(data_dir: str, split: str) -> Source:
    """From the dat, cat and info matrices, or a TFDS folder."""
    search = Search(data_dir, "norb", archives="norb")
    files = {
        f"{_STEMS[split]}-{kind}.mat": search.find(rf"([^/]*-)?{split}(ing)?-{kind}(-mat)?")
        for kind in ("dat", "cat", "info")
    }
    sources = find_prepared(search, ("smallnorb",), split, _SCHEMA, _from_tfds)
    if search.complete(files):
        columns = zip(files.values(), _SCHEMA, strict=True)
        sources.insert(
            0, SideBySide(*(the_one([_matrix(f, key) for f in found]) for found, key in columns))
        )
    if not sources:
        raise search.not_found(split, f"{', '.join(files)} (.gz or not)")
    return the_one(sources)


def _read_header(stream: IO[bytes], name: str) -> Header:
    """The matrices are named .mat, but are not MATLAB files."""
    start = read_exactly(stream, 8, name)
    magic, rank = struct.unpack("<II", start)
    if magic not in _TYPES or not 1 <= rank <= 8:
        raise DataError(f"{name} is not a NORB matrix: it starts with {start.hex(' ')}. {REPLACE}")
    stored = max(3, rank)  # At least three sizes are written, whatever the rank.
    sizes = struct.unpack(f"<{stored}I", read_exactly(stream, 4 * stored, name))
    return Header(sizes[:rank], np.dtype(_TYPES[magic]), 8 + 4 * stored)


def _matrix(file: RawFile, key: str) -> Source:
    header, column = header_of(file, _read_header), _SCHEMA[key]
    if key == "label":
        return label_rows(file, header, 5)
    if (header.shape[1:], header.dtype) != (column.shape, column.dtype):
        raise DataError(
            f"{file.name} holds {header.dtype} {list(header.shape)}, where smallNORB has rows of "
            f"{column}. {file.remedy}"
        )
    return image_rows(file, header, "CHW") if key == "image" else RowFile(file, header, key)


def _from_tfds(batch: Batch) -> Batch:
    names = ("instance", "label_elevation", "label_azimuth", "label_lighting")
    meta = np.stack([batch[name] for name in names], 1) * [1, 1, 2, 1]  # TFDS halves azimuths.
    return {
        "image": np.stack([batch["image"][..., 0], batch["image2"][..., 0]], 1),
        "label": batch["label_category"].astype(np.int32),
        "meta": meta.astype(np.int32),
    }


def _open_2017(options: Options) -> Source | None:
    source = records_2017.open_named(
        Search(options.data_dir, "norb"), f"{options.split}duo.tfrecords", 5
    )
    if source is not None and options.validate:
        raise DataError(
            f"{source.name} have no validation split. Turn validate off, or use the raw download."
        )
    return source


def _halve(source: Source) -> Source:
    """96 to 48 pixels by taking every second one, as TensorFlow 1's bilinear resize did."""
    if source.schema["image"] != _SCHEMA["image"]:
        raise DataError(f"{source.name} do not hold 96 x 96 stereo pairs. Use the raw download.")
    image = dataclasses.replace(_SCHEMA["image"], shape=(2, 48, 48))
    return Mapped(source.name, source.schema | {"image": image}, _every_second_pixel, source)


def _every_second_pixel(batch: Batch) -> Batch:
    return batch | {"image": batch["image"][:, :, ::2, ::2]}


DATASET = Dataset(
    "norb",
    open_split,
    Recipe(
        crop=32, brightness=63, contrast=(0.2, 1.8), contrast_about="image", normalize="standardize"
    ),
    num_classes=5,
    prepare=_halve,
    open_ready_made=_open_2017,
)

if __name__ == "__main__":
    convert.main(DATASET, DOWNLOADS, MIRRORS)
