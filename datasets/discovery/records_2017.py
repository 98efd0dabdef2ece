"""The records of the 2017 capsule-network code, which hold their shifts, padding and pairs."""

import functools
import math
import os
import re
from typing import IO

import numpy as np

from towerfeed.datasets.discovery.search import Search, canonical, the_one
from towerfeed.datasets.formats.row_file import Header, RowFile, checked_labels
from towerfeed.datasets.shards.example import Key, Parser, keys_in
from towerfeed.datasets.shards.example_kernels import BYTES, INTEGERS
from towerfeed.datasets.shards.selection import convert
from towerfeed.inputs.base.errors import DataError, MissingDataError
from towerfeed.inputs.catalog.options import Options
from towerfeed.inputs.columns.schema import Batch, Column, Schema
from towerfeed.inputs.files import tfrecord
from towerfeed.inputs.files.raw_files import RawFile
from towerfeed.inputs.sources.concat import Concat
from towerfeed.inputs.sources.derived import Mapped
from towerfeed.inputs.sources.source import Source

_REMEDY = "Restore it, or convert the raw download."
_KEYS = {"image_raw": "image", "label": "label"}
_PAIR_KEYS = {
    "image_raw_1": "image",
    "label_1": "label",
    "image_raw_2": "spare_image",
    "label_2": "spare_label",
}


class _Numbered(RowFile):
    """Framed records as rows of bytes, checked as they are read."""

    def read_run(self, stream: IO[bytes], first: int, count: int) -> np.ndarray:
        run = super().read_run(stream, first, count)
        try:
            sizes = [found.sizes for found in tfrecord.runs([run.tobytes()], first)]
        except tfrecord.BadRecord as error:
            raise DataError(f"{self.name} is damaged: {error}. {_REMEDY}") from error
        if (np.concatenate(sizes) != self.row_bytes - tfrecord.OVERHEAD).any():
            raise DataError(f"{self.name} has records that differ in size. {_REMEDY}")
        return run


def open_file(file: RawFile, num_classes: int) -> Source:
    """One file. Its records are all of one size, which lets any be found without an index."""
    with file.open() as stream:
        length = tfrecord.payload_length(stream.read(tfrecord.HEADER))
    if length is None:
        raise DataError(f"{file.name} is not a TFRecord file, or record 0 is damaged. {_REMEDY}")
    count, rest = divmod(file.size(), length + tfrecord.OVERHEAD)
    if rest or not count:
        raise DataError(
            f"{file.name} is cut short in record {count}, or its records differ in size. {_REMEDY}"
        )
    header = Header((count, length + tfrecord.OVERHEAD), np.dtype(np.uint8), 0)
    framed = _Numbered(file, header, "record")
    with file.open() as stream:
        keys, schema = _layout(file, framed.read_run(stream, 0, 1))
    decode = functools.partial(_decode, file, keys, schema, num_classes)
    return Mapped(file.name, schema, decode, framed)


def _payloads(records: np.ndarray) -> tfrecord.Payloads:
    return tfrecord.split(records.ravel(), len(records), check_payloads=False)[0]


def _feature(payloads: tfrecord.Payloads, key: str, column: Column) -> np.ndarray:
    """Pixels are stored as one bytes value, and all else as integers. Raises ValueError."""
    parser, shape = Parser([Key(key, False)]), (len(payloads.starts), *column.shape)
    if column.dtype == np.uint8:
        (found,) = parser.parse(payloads, [BYTES], [1])
        return np.frombuffer(b"".join(found.values), np.uint8).reshape(shape)
    (found,) = parser.parse(payloads, [INTEGERS], [math.prod(column.shape)])
    return convert(found.values.reshape(shape), column)


def _foreign(file: RawFile, error: Exception) -> DataError:
    return DataError(
        f"{file.name} does not hold the 2017 capsule records ({type(error).__name__}: {error}). "
        f"{_REMEDY}"
    )


def _layout(file: RawFile, record: np.ndarray) -> tuple[dict[str, str], Schema]:
    label, payloads = Column((), np.int32), _payloads(record.reshape(1, -1))
    try:
        stored = {key.name for key in keys_in(payloads)}
        sizes = [_feature(payloads, key, label).item() for key in ("height", "width", "depth")]
        keys = _PAIR_KEYS if "merged_raw" in stored else _KEYS
        if min(sizes) < 1:
            raise ValueError(f"the image is not {sizes}")
        _feature(payloads, next(iter(keys)), image := Column(tuple(sizes), np.uint8, "HWC"))
    except ValueError as error:
        raise _foreign(file, error) from error
    if "meta" in stored:  # NORB, whose two cameras are planes
        image = Column((sizes[2], *sizes[:2]), np.uint8, "CHW")
        schema = {"image": image, "label": label, "meta": Column((4,), np.int32)}
        return keys | {"meta": "meta"}, schema
    return keys, {name: image if "image" in name else label for name in keys.values()}


def _decode(
    file: RawFile, keys: dict[str, str], schema: Schema, num_classes: int, framed: Batch
) -> Batch:
    payloads = _payloads(framed["record"])
    try:
        batch = {name: _feature(payloads, key, schema[name]) for key, name in keys.items()}
        if "spare_image" in batch:  # The feed adds the two itself, so that must be what is stored.
            merged = batch["image"] + np.minimum(batch["spare_image"], 255 - batch["image"])
            if not np.array_equal(merged, _feature(payloads, "merged_raw", schema["image"])):
                raise ValueError("merged_raw is not the capped sum of the two digits")
    except ValueError as error:
        raise _foreign(file, error) from error
    for name in batch.keys() & {"label", "spare_label"}:
        checked_labels(batch[name], num_classes, file)
    return batch


def names(search: Search, kind: str = "shifted-[^/]*|duo-") -> list[str]:
    """The sets of 2017 records that a folder has, each without its shard numbers."""
    files = search.loose(rf"[^/]*({kind})tfrecords(-\d+(-of-\d+)?)?")
    stems = {re.split(r"(?i).tfrecords", os.path.basename(file.path))[0] for file in files}
    return sorted(f"{stem}.tfrecords" for stem in stems)


def open_named(search: Search, name: str, num_classes: int) -> Source | None:
    """The records called `name`, as one file or as numbered shards."""
    stem = re.escape(canonical(name))
    sets: dict[tuple[str, int, bool], dict[int, RawFile]] = {}
    for found in search.loose(rf"(sharded-)?{stem}(-\d+(-of-\d+)?)?"):
        file = RawFile(found.path, remedy=_REMEDY)
        number, total = re.findall(r"tfrecords(?:-(\d+))?(?:-of-(\d+))?$", canonical(file.path))[0]
        group = (
            (os.path.dirname(file.path), int(total or 0), file.path.endswith(".gz"))
            if number
            else (file.path, 1, False)
        )
        sets.setdefault(group, {})[int(number or 0)] = file
    sources = []
    for (_, total, _), shards in sets.items():
        first = shards[min(shards)]
        for number in range(total or max(shards) + 1):
            if number not in shards:
                raise MissingDataError(
                    f"{first.name} is there, but its shard {number} is missing. {_REMEDY}"
                )
        parts = [open_file(shards[number], num_classes) for number in sorted(shards)]
        sources.append(Concat(parts, f"the 2017 records {first.name}"))
    return the_one(sources) if sources else None


def open_digits(options: Options, side: int) -> Source | None:
    """The MNIST, MultiMNIST or affNIST file that the options pick, if the folder has any."""
    shift = 0 if options.evaluate and not options.paired else options.shift_in_use
    name = (
        f"{'shuffled_' * options.shuffled}{'multi' * options.paired}{options.split}_{shift}shifted_"
        f"{options.dataset}{'_valid' * options.validate}.tfrecords"
    )
    search = Search(options.data_dir, options.dataset)
    source = open_named(search, name, 10)
    if source is None:
        others = names(search, f"shifted-{options.dataset}-(valid-)?")
        if not others:
            return None
        raise MissingDataError(
            f"{search.root} has 2017 records ({', '.join(others)}), but these options need {name}: "
            "such records hold one shift, validation split and shuffle each. Choose options that "
            "match a file, or use the raw download, which serves them all."
        )
    height = source.schema["image"].shape[0]
    pad = options.pad_in_use if options.dataset == "mnist" else 0
    if height != side + 2 * pad:
        raise DataError(
            f"{source.name} are {height} pixels high, but pad={pad} means {side + 2 * pad}. They "
            f"already hold their padding: pass pad={(height - side) // 2}, or use the raw download."
        )
    if ("spare_image" in source.schema) != options.paired:
        raise DataError(f"{source.name} do not hold {options.num_targets} digits a row. {_REMEDY}")
    return source
