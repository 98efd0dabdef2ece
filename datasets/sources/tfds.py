"""A folder that TensorFlow Datasets prepared, read offline."""

import contextlib
import functools
import glob
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from towerfeed.datasets.sources.files import File
from towerfeed.inputs.base import storage
from towerfeed.inputs.base.checks import existing
from towerfeed.inputs.base.errors import DataError, MissingDataError
from towerfeed.inputs.base.threads import check_cancelled
from towerfeed.inputs.columns.batches import blank
from towerfeed.inputs.columns.schema import Batch, Column
from towerfeed.inputs.columns.text import narrowest
from towerfeed.inputs.records import framing
from towerfeed.inputs.sources.access import Access
from towerfeed.inputs.sources.arrays import as_array
from towerfeed.inputs.sources.parted import PartedSource
from towerfeed.inputs.sources.source import Keys, Reader, Source

_REMEDY = "Prepare the data set again."


def _builder(folder: str) -> Any:
    # TFDS would otherwise ask Google's storage and metadata hosts about the data set.
    os.environ.setdefault("NO_GCE_CHECK", "true")
    import tensorflow_datasets as tfds
    from tensorflow_datasets.core.utils import gcs_utils

    gcs_utils._is_gcs_disabled = True
    try:
        return tfds.builder_from_directory(folder)
    except Exception as error:  # TFDS raises many kinds for bad metadata.
        raise DataError(f"TFDS cannot open {folder} ({error}). {_REMEDY}") from error


def _flat(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    leaves: dict[str, Any] = {}
    for key, value in sorted(tree.items()):
        nested = isinstance(value, Mapping)
        leaves |= _flat(value, f"{prefix}{key}/") if nested else {prefix + key: value}
    return leaves


class _Shards(PartedSource):
    def __init__(self, folder: str, split: str, keys: Sequence[str] | None) -> None:
        info = _builder(folder).info
        if split not in list(info.splits):
            raise MissingDataError(
                f"{folder} has no split {split!r}. Choose from {list(info.splits)}."
            )
        if info.file_format is not None and info.file_format.value != "tfrecord":
            raise DataError(
                f"{folder} holds {info.file_format.value}. Prepare it with file_format='tfrecord'."
            )
        paths = [os.path.join(folder, name) for name in info.splits[split].filenames]
        for path in paths:
            if not os.path.exists(path):
                raise MissingDataError(
                    f"{path} is listed in dataset_info.json but is missing. {_REMEDY}"
                )
        self._files = [File(path, remedy=_REMEDY) for path in paths]
        self._features, self._lengths = info.features, info.splits[split].shard_lengths
        self._offsets = functools.cache(functools.partial(_offsets, self._files, self._lengths))
        tensors = _flat(info.features.get_tensor_info())
        schema = {}
        for key in tensors if keys is None else keys:
            if key not in tensors or None in tensors[key].shape:
                cause = "varies in shape" if key in tensors else "is not a feature"
                fixed = [name for name, tensor in tensors.items() if None not in tensor.shape]
                raise DataError(f"{key!r} in {folder} {cause}. Pass `keys`, with some of {fixed}.")
            dtype = np.dtype(tensors[key].np_dtype)
            schema[key] = Column(tensors[key].shape, "S1" if dtype.kind in "OUS" else dtype)
        super().__init__(f"the TFDS folder {folder}", schema, self._lengths)
        texts = [key for key, column in schema.items() if column.dtype.kind == "S"]
        # Text is stored at one width, and only a pass over the rows can tell which.
        for part, length in enumerate(self._lengths if texts else ()):
            for row in self._examples(part, np.arange(length)):
                for key in texts:
                    dtype = np.promote_types(
                        self.schema[key].dtype, narrowest(as_array(key, row[key]))
                    )
                    self.schema[key] = Column(schema[key].shape, dtype)
        size = sum(column.nbytes for column in self.schema.values())
        # Small rows are all Python.
        self.access = Access(row_bytes=size, threads=1) if size < 2**14 else Access(row_bytes=size)

    def _examples(self, part: int, rows: np.ndarray) -> Iterator[dict[str, Any]]:
        file, offsets = self._files[part], self._offsets(part)
        with file.open() as stream:
            for row in rows.tolist():
                check_cancelled()
                stream.seek(int(offsets[row]))
                try:
                    example = self._features.deserialize_example_np(
                        next(framing.records(stream, row))
                    )
                except Exception as error:  # As above.
                    raise DataError(
                        f"{file.name} is damaged at record {row}: {error}. {_REMEDY}"
                    ) from error
                yield _flat(example)

    def open_part(self, part: int, keys: Keys) -> Reader:
        def read(rows: np.ndarray) -> Batch:
            batch = blank(self.schema, len(rows))
            for at, example in enumerate(self._examples(part, rows)):
                for key, column in batch.items():
                    column[at, ...] = as_array(key, example[key])
            return batch

        return contextlib.nullcontext(read)


def _offsets(files: list[File], lengths: list[int], part: int) -> np.ndarray:
    """Where each record of a shard starts. Counting them finds a file cut between two."""
    file, offsets = files[part], [0]
    with file.open() as stream:
        while (length := framing.payload_length(stream.read(framing.HEADER_BYTES))) is not None:
            offsets.append(offsets[-1] + length + framing.OVERHEAD)
            stream.seek(offsets[-1])
    if len(offsets) - 1 != lengths[part] or offsets[-1] != file.size():
        raise DataError(
            f"{file.name} is cut short or damaged: it should have {lengths[part]} records, and "
            f"stops at or in record {len(offsets) - 1}. {_REMEDY}"
        )
    return np.array(offsets)


def from_tfds(folder: storage.PathLike, split: str, *, keys: Sequence[str] | None = None) -> Source:
    """One split of a prepared local folder, in stored order. Nothing is looked up or downloaded.

    `folder` holds dataset_info.json, or has just one such folder below it. Nested features are
    named "outer/inner"; `keys` picks some of them, and each must have a fixed shape.
    """
    folder = existing(folder, "folder")
    for depth in range(4):
        found = glob.glob(os.path.join(glob.escape(folder), *"*" * depth, "dataset_info.json"))
        if len(found) > 1:
            raise DataError(
                f"{folder} holds both {found[0]} and {found[1]}. Pass the folder of one."
            )
        if found:
            return _Shards(os.path.dirname(found[0]), split, keys)
    raise MissingDataError(f"{folder} has no dataset_info.json. Pass a folder that TFDS prepared.")
