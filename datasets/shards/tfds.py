"""A folder that TensorFlow Datasets prepared, read offline."""

import contextlib
import functools
import glob
import json
import os
import re
import tempfile
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from towerfeed.inputs.base.checks import existing
from towerfeed.inputs.base.errors import DataError, MissingDataError
from towerfeed.inputs.base.extras import needs
from towerfeed.inputs.base.messages import warn
from towerfeed.inputs.base.threads import check_cancelled
from towerfeed.inputs.columns import text
from towerfeed.inputs.columns.batches import blank
from towerfeed.inputs.columns.schema import RESERVED, Batch, Column, Schema
from towerfeed.inputs.columns.values import as_array
from towerfeed.inputs.files import storage, tfrecord
from towerfeed.inputs.files.files import File
from towerfeed.inputs.files.known_files import each
from towerfeed.inputs.files.raw_files import RawFile
from towerfeed.inputs.pictures.picture import open_stored
from towerfeed.inputs.sources.access import Access
from towerfeed.inputs.sources.content import raw_files_key, source_key
from towerfeed.inputs.sources.parted import PartedSource
from towerfeed.inputs.sources.source import Keys, Reader, Source

_GREYS, _COLOURS = ("1", "L", "LA"), ("P", "RGB", "RGBA")
_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
_REMEDY = "Delete its folder, which TFDS would otherwise reuse, and prepare the data set again."
_DESCRIPTION = re.compile(r"[^/]*\.(json|txt|subwords|tokens|bytes)")
_switching = threading.Lock()


def _flat(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """A nested dict's leaves, named "outer/inner"."""
    leaves: dict[str, Any] = {}
    for key, value in sorted(tree.items()):
        nested = isinstance(value, Mapping)
        leaves |= _flat(value, f"{prefix}{key}/") if nested else {prefix + key: value}
    return leaves


def _parser(features: Any, names: Collection[str]) -> Callable[[bytes], dict[str, Any]]:
    """A function from a record to its flat features, of which only `names` are decoded.

    TFDS's own NumPy decoder takes an image's stored values for pixels, even a palette's indices.
    """
    decoders = _decoders(features, names, "")
    return lambda record: _flat(features.deserialize_example_np(record, decoders=decoders))


def _decoders(feature: Any, names: Collection[str], prefix: str) -> Any:
    import tensorflow_datasets as tfds

    kinds = tfds.features
    if isinstance(feature, kinds.FeaturesDict):
        return {key: _decoders(inner, names, f"{prefix}{key}/") for key, inner in feature.items()}
    if isinstance(feature, kinds.Sequence) and not isinstance(feature, kinds.Dataset):
        return _decoders(feature.feature, names, prefix)
    if not any(f"{name}/".startswith(prefix) for name in names):
        return _Decoder(None)
    if isinstance(feature, kinds.Image):
        return _Decoder(functools.partial(_image, tuple(feature.shape), np.dtype(feature.np_dtype)))
    return None


class _Decoder:
    """What TFDS takes in `decoders`. It applies `decode` to each value, or gives None."""

    def __init__(self, decode: Callable[[bytes], np.ndarray] | None) -> None:
        self._decode = decode

    def setup(self, *, feature: Any) -> None:
        pass

    def decode_example_np(self, stored: Any) -> Any:
        if self._decode is None:
            return None
        if isinstance(stored, bytes):
            return self._decode(stored)
        return [self.decode_example_np(item) for item in stored]

    decode_batch_example_np = decode_ragged_example_np = decode_example_np


def _image(shape: tuple[int, ...], dtype: np.dtype, data: bytes) -> np.ndarray:
    if dtype == np.float32:  # A float's four bytes are stored as RGBA.
        return _image((*shape[:-1], 4), np.dtype(np.uint8), data).view(np.float32)
    with open_stored(data, formats=("PNG", "JPEG", "BMP", "GIF", "WEBP")) as stored:
        if (stored.height, stored.width) != shape[-3:-1]:
            raise ValueError(f"an image of {list(shape)} is {stored.height} x {stored.width}")
        channels = shape[-1]
        known = _GREYS + _COLOURS if channels > 2 else _GREYS
        if dtype == np.uint8 and len(shape) == 3 and stored.mode in known:
            whole = stored.convert("RGBA") if stored.mode == "P" else stored
            return np.asarray(whole.convert(_MODES[channels])).reshape(shape)
    # 16 bits, CMYK, colour to grey and animations, as TFDS's own pipeline gives them.
    return _tensorflows_decoder(channels, dtype)(data).reshape(shape)


@functools.cache
def _tensorflows_decoder(channels: int, dtype: np.dtype) -> Callable[[bytes], np.ndarray]:
    """In a graph of its own, so that it runs whether or not the program is eager."""
    with needs("tensorflow"):
        import tensorflow as tf

    with tf.Graph().as_default():
        data = tf.compat.v1.placeholder(tf.string, ())
        pixels = tf.io.decode_image(data, channels, tf.as_dtype(dtype))
        config = tf.compat.v1.ConfigProto(device_count={"GPU": 0}, inter_op_parallelism_threads=-1)
        session = tf.compat.v1.Session(config=config)
    return lambda encoded: session.run(pixels, {data: encoded})


@contextlib.contextmanager
def _offline() -> Iterator[None]:
    """Keeps TFDS from asking Google's hosts about a data set, and then leaves it as it was."""
    with _switching, contextlib.ExitStack() as undo:
        if "NO_GCE_CHECK" not in os.environ:
            os.environ["NO_GCE_CHECK"] = "true"
            undo.callback(os.environ.pop, "NO_GCE_CHECK", None)
        with needs("tensorflow"):
            from tensorflow_datasets.core.utils import gcs_utils

        undo.callback(setattr, gcs_utils, "_is_gcs_disabled", gcs_utils._is_gcs_disabled)
        gcs_utils._is_gcs_disabled = True
        yield


@contextlib.contextmanager
def _described(folder: str) -> Iterator[str]:
    """A local folder with the descriptions in `folder`, so that TFDS opens no URL itself."""
    if not storage.is_url(folder):
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="towerfeed-") as copy:
        for name in filter(_DESCRIPTION.fullmatch, storage.names(folder)):
            Path(copy, name).write_bytes(File.at(os.path.join(folder, name)).read())
        yield copy


def _info(folder: str) -> Any:
    with _offline(), _described(folder) as local:
        import tensorflow_datasets as tfds

        try:
            return tfds.builder_from_directory(local).info
        except Exception as error:  # TFDS raises many kinds for bad metadata.
            raise DataError(f"TFDS cannot open {folder} ({error}). {_REMEDY}") from error


def _files(folder: str, info: Any, split: str) -> list[RawFile]:
    if split not in list(info.splits):
        raise MissingDataError(f"{folder} has no split {split!r}. Choose from {list(info.splits)}.")
    if info.file_format is not None and info.file_format.value != "tfrecord":
        raise DataError(
            f"{folder} holds {info.file_format.value}. Prepare it with file_format='tfrecord' in "
            "another data_dir, or give its files to towerfeed.from_path."
        )
    paths = [os.path.join(folder, name) for name in info.splits[split].filenames]
    there = set(storage.names(folder)) if (remote := storage.is_url(folder)) else ()
    for path in paths:
        if os.path.basename(path) not in there and not storage.exists(path):
            raise MissingDataError(
                f"{path} is listed in dataset_info.json but is missing. {_REMEDY}"
            )
    return each(functools.partial(RawFile, remedy=_REMEDY), paths, remote)


def _schema(folder: str, tensors: Mapping[str, Any], stored: Mapping[str, str]) -> Schema:
    """The columns that `stored`, {name: feature}, asks for. Text has no width yet."""
    schema = {}
    for name, key in stored.items():
        if key not in tensors or None in tensors[key].shape:
            cause = "varies in shape" if key in tensors else "is not a feature"
            fixed = [name for name, tensor in tensors.items() if None not in tensor.shape]
            raise DataError(f"{key!r} in {folder} {cause}. Pass `keys`, with some of {fixed}.")
        if name in RESERVED:
            renamed = {f"stored_{n}" if n in RESERVED else n: k for n, k in stored.items()}
            raise DataError(
                f"Every batch has its own {name!r}, so the feature {key!r} in {folder} needs "
                f"another name. Pass keys={renamed}."
            )
        dtype = np.dtype(tensors[key].np_dtype)
        schema[name] = Column(tensors[key].shape, "S1" if dtype.kind in "OUS" else dtype)
    return schema


class _TfdsSplit(PartedSource):
    def __init__(
        self, folder: str, split: str, keys: Sequence[str] | Mapping[str, str] | None
    ) -> None:
        info = _info(folder)
        self._folder, self._files = folder, _files(folder, info, split)
        self._features, self._lengths = info.features, list(info.splits[split].shard_lengths)
        self._offsets: dict[int, np.ndarray] = {}
        tensors = _flat(info.features.get_tensor_info())
        listed = tensors if keys is None else keys
        self._stored = dict(keys) if isinstance(keys, Mapping) else {key: key for key in listed}
        schema, size = self._measured(_schema(folder, tensors, self._stored))
        # Small rows are all Python.
        access = Access(row_bytes=size, threads=1) if size < 2**14 else Access(row_bytes=size)
        super().__init__(f"the TFDS folder {folder}", schema, self._lengths, access)
        if info.name == "emnist" and "image" in self._stored.values():
            warn(
                f"{folder} is EMNIST, whose images are stored transposed, and are served so. To "
                "stand them upright as MNIST's are, swap their height and width axes."
            )

    def __getstate__(self) -> dict[str, Any]:
        return {name: v for name, v in super().__getstate__().items() if name != "_features"}

    @functools.cached_property
    def _features(self) -> Any:
        return _info(self._folder).features

    def _measured(self, schema: Schema) -> tuple[Schema, int]:
        """`schema` with its text's widths, which take a pass to find, and the size of a row."""
        types = {name: column.dtype for name, column in schema.items() if column.is_text}
        totals = dict.fromkeys(types, 0)
        for part, length in enumerate(self._lengths if types else ()):
            for row in self._examples(part, np.arange(length), types):
                for name, value in row.items():
                    types[name] = np.promote_types(types[name], text.narrowest(value))
                    totals[name] += text.TEXT.size(value)
        schema = schema | {name: Column(schema[name].shape, t) for name, t in types.items()}
        varying = sum(totals[name] for name, dtype in types.items() if dtype.hasobject)
        fixed = sum(column.nbytes for column in schema.values())
        return schema, fixed + varying // max(1, sum(self._lengths))

    def _examples(self, part: int, rows: np.ndarray, names: Collection[str]) -> Iterator[Batch]:
        file = self._files[part]
        if part not in self._offsets:
            self._offsets[part] = _offsets(file, self._lengths[part])
        parse = _parser(self._features, [self._stored[name] for name in names])
        with file.open() as stream:
            for row in rows.tolist():
                check_cancelled()
                start, stop = self._offsets[part][row : row + 2].tolist()
                stream.seek(start)
                try:
                    example = parse(next(tfrecord.runs([stream.read(stop - start)], row)).each()[0])
                except tfrecord.BadRecord as error:
                    raise DataError(
                        f"{file.name} is damaged at record {row}: it {error.cause}. {_REMEDY}"
                    ) from error
                except (DataError, ImportError):
                    raise
                except Exception as error:  # TFDS raises many kinds for a value.
                    raise DataError(
                        f"{file.name} does not fit its features at record {row}: {error}. Leave "
                        "the feature out of `keys`."
                    ) from error
                yield {name: as_array(name, example[self._stored[name]]) for name in names}

    def content_key(self) -> str:
        features = json.dumps(self._features.to_json(), sort_keys=True)
        return source_key(self, raw_files_key(self._files), self._stored, features)

    def origin(self, row: int) -> str:
        return self._files[self.part_of(row)[0]].name

    def open_part(self, part: int, keys: Keys) -> Reader:
        def read(rows: np.ndarray) -> Batch:
            batch = blank(schema, len(rows))
            for at, example in enumerate(self._examples(part, rows, schema)):
                for name, column in batch.items():
                    column[at, ...] = example[name]
            return batch

        schema = {name: c for name, c in self.schema.items() if keys is None or name in keys}
        return contextlib.nullcontext(read)


def _offsets(file: RawFile, count: int) -> np.ndarray:
    """Where each record of a shard starts. Counting them finds a file cut between two."""
    offsets = [0]
    with file.open() as stream:
        while (length := tfrecord.payload_length(stream.read(tfrecord.HEADER))) is not None:
            offsets.append(offsets[-1] + length + tfrecord.OVERHEAD)
            stream.seek(offsets[-1])
    if len(offsets) - 1 != count or offsets[-1] != file.size():
        raise DataError(
            f"{file.name} is cut short or damaged: it should have {count} records, and "
            f"stops at or in record {len(offsets) - 1}. {_REMEDY}"
        )
    return np.array(offsets)


def _infos(folder: str, depth: int) -> list[str]:
    below = os.path.join(*"*" * depth, "dataset_info.json")
    if storage.is_url(folder):
        return storage.store_of(folder).glob(os.path.join(folder, below))
    return glob.glob(os.path.join(glob.escape(folder), below))


def from_tfds(
    folder: storage.PathLike,
    split: str,
    *,
    keys: Sequence[str] | Mapping[str, str] | None = None,
    storage_options: storage.StorageOptions | None = None,
    download_dir: storage.PathLike | None = None,
    download_limit: int | None = None,
) -> Source:
    """One split of a prepared folder, in stored order. Nothing is looked up anywhere else.

    `folder` holds dataset_info.json, or has just one such folder below it. Nested features are
    named "outer/inner"; `keys`, a list or {new name: stored name}, picks some of them, and each
    must have a fixed shape. Images have the channels and type that their feature declares.
    """
    folder = storage.normalise(
        storage.located(folder, storage_options, download_dir, download_limit), "folder"
    )
    folder = folder if storage.is_url(folder) else existing(folder, "folder")
    for depth in range(4):
        found = _infos(folder, depth)
        if len(found) > 1:
            raise DataError(
                f"{folder} holds both {found[0]} and {found[1]}. Pass the folder of one."
            )
        if found:
            return _TfdsSplit(os.path.dirname(found[0]), split, keys)
    raise MissingDataError(f"{folder} has no dataset_info.json. Pass a folder that TFDS prepared.")
