"""Caffe Datums in an LMDB database."""

import contextlib
import math
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format
from google.protobuf.message import DecodeError

from towerfeed.datasets.images import lmdb_pages
from towerfeed.inputs.base.checks import existing, optional, sides
from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.base.threads import check_cancelled
from towerfeed.inputs.columns.batches import blank
from towerfeed.inputs.columns.schema import Batch, Column
from towerfeed.inputs.files import storage
from towerfeed.inputs.files.files import File
from towerfeed.inputs.files.known_files import file_or_none
from towerfeed.inputs.pictures import picture
from towerfeed.inputs.sources import blocks
from towerfeed.inputs.sources.content import files_key, source_key
from towerfeed.inputs.sources.parted import PartedSource
from towerfeed.inputs.sources.source import Keys, Read, Source

# It is declared here so as not to need Caffe.
_PROTO = """
name: "datum.proto"
message_type {
  name: "Datum"
  field { number: 1 name: "channels" type: TYPE_INT32 }
  field { number: 2 name: "height" type: TYPE_INT32 }
  field { number: 3 name: "width" type: TYPE_INT32 }
  field { number: 4 name: "data" type: TYPE_BYTES }
  field { number: 5 name: "label" type: TYPE_INT32 }
  field { number: 6 name: "float_data" type: TYPE_FLOAT label: LABEL_REPEATED }
  field { number: 7 name: "encoded" type: TYPE_BOOL }
}
"""
_pool = descriptor_pool.DescriptorPool()
_pool.Add(text_format.Parse(_PROTO, descriptor_pb2.FileDescriptorProto()))
_Datum: Any = message_factory.GetMessageClass(_pool.FindMessageTypeByName("Datum"))

_databases: "weakref.WeakValueDictionary[object, _Database]" = weakref.WeakValueDictionary()
_opening = threading.Lock()


class _Database:
    """A read-only environment. LMDB forbids opening one twice in a process, so sources share it."""

    def __init__(self, path: str) -> None:
        self._lmdb, self.path, self.file = optional("lmdb", "lmdb"), path, File.at(path)
        with self._explaining(), _on_disk(self.file) as local:
            # Even read-only, locking would write to the folder.
            self._environment = self._lmdb.open(local, subdir=False, readonly=True, lock=False)
            if not self._is_whole(local):
                self._environment.close()  # Reading a page past the end would crash the process.
                raise DataError(f"{path} is cut short. Replace it with a whole copy.")
        weakref.finalize(self, self._environment.close)

    def _is_whole(self, local: str) -> bool:
        pages, size = self._environment.info()["last_pgno"] + 1, self.file.size
        if pages * self._environment.stat()["psize"] <= size:
            return True
        with open(local, "rb") as file:
            return lmdb_pages.holds_all_entries(file, size)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Database.at, (self.path, self.file)

    @classmethod
    def at(cls, path: str, stat: object = None) -> "_Database":
        """`stat`, if given, is what `File.at` said of the file before."""
        if stat is not None:
            _check_unchanged(path, stat)
        if storage.is_url(path):
            return cls(path)
        status = os.stat(path)
        with _opening:
            database = _databases.get((status.st_dev, status.st_ino)) or cls(path)
            _databases[status.st_dev, status.st_ino] = database
        return database

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except self._lmdb.Error as error:
            raise DataError(
                f"{self.path} cannot be opened as LMDB ({error}). Check that it is LMDB and "
                "readable, and that this process has closed it. Else replace it with a whole copy."
            ) from error

    @contextlib.contextmanager
    def cursor(self) -> Iterator[Any]:
        if not self.file.is_remote:
            _check_unchanged(self.path, self.file)
        with self._explaining(), self._environment.begin() as transaction:
            yield transaction.cursor()


@contextlib.contextmanager
def _on_disk(file: File) -> Iterator[str]:
    """LMDB maps its file, so a remote one is copied. The copy lasts while it is open."""
    if not file.is_remote:
        yield file.path
        return
    with tempfile.NamedTemporaryFile(prefix="towerfeed-") as copy:
        shutil.copyfileobj(file.open(), copy, 2**24)
        copy.flush()
        yield copy.name


def _check_unchanged(path: str, stat: object) -> None:
    if not storage.exists(path) or File.at(path) != stat:
        raise DataError(f"{path} has changed since it was opened. Start the program again.")


class _Datums(PartedSource):
    """Only each block's first key is kept, so memory does not grow with the rows."""

    def __init__(self, path: str, size: tuple[int, int] | None) -> None:
        self._database, self._size, self._channels = _Database.at(path), size, None
        self._first_size = size
        with self._database.cursor() as cursor:
            if not cursor.first():
                raise DataError(f"{path} has no entries. Check that it was committed.")
            image = self._image(cursor.key(), self._datum(*cursor.item()))
            self._channels = image.shape[0] if image.shape[0] in (1, 3) else None
            self._first_size = image.shape[1], image.shape[2]
            step, self._keys, count = blocks.rows_per_block(image.nbytes + 4), [], 0
            for count, key in enumerate(cursor.iternext(values=False), 1):
                if (count - 1) % step == 0:
                    self._keys.append(key)
        schema = {"image": Column(image.shape, image.dtype, "CHW"), "label": Column((), np.int32)}
        super().__init__(path, schema, np.diff(blocks.starts(count, image.nbytes + 4)))

    def _name(self, key: bytes) -> str:
        return f"The value of {key!r} in {self._database.path}"

    def _foreign(self, key: bytes, cause: object) -> DataError:
        return DataError(
            f"{self._name(key)} is not a Caffe Datum ({cause}). Other values need a source of "
            "your own."
        )

    def _datum(self, key: bytes, value: bytes) -> Any:
        try:
            return _Datum.FromString(value)
        except DecodeError as error:
            raise self._foreign(key, error) from error

    def _image(self, key: bytes, datum: Any) -> np.ndarray:
        if datum.encoded:
            # Images of several sizes are sound, so `verify` takes them as `size` would.
            size = self._first_size if picture.FINDS_HIDDEN_DAMAGE.get() else self._size
            pixels = picture.decode(datum.data, self._name(key), size, self._channels)
            return pixels.transpose(2, 0, 1)
        shape, data = (datum.channels, datum.height, datum.width), datum.data
        flat = np.frombuffer(data, np.uint8) if data else np.array(datum.float_data, np.float32)
        if min(shape) < 1 or math.prod(shape) != len(flat):
            raise self._foreign(key, f"{len(flat)} values for the shape {shape}")
        if self._size not in (None, shape[1:]):
            raise DataError(
                f"{self._name(key)} is raw, and only encoded images are resized. Drop `size`."
            )
        return flat.reshape(shape)

    def _like_the_first(self, key: bytes, image: np.ndarray) -> np.ndarray:
        column = self.schema["image"]
        if (image.shape, image.dtype) != (column.shape, column.dtype):
            raise DataError(
                f"{key!r} in {self.name} is {image.dtype} {list(image.shape)}, but the first "
                f"image is {column}. For encoded images, pass `size` to from_lmdb. Raw ones "
                "must be stored alike."
            )
        return image

    def content_key(self) -> str:
        return source_key(self, files_key([self._database.file]), self._size)

    def origin(self, row: int) -> str:
        return self._database.path

    @contextlib.contextmanager
    def open_part(self, part: int, keys: Keys) -> Iterator[Read]:
        def read(rows: np.ndarray) -> Batch:
            batch = blank(schema, len(rows))
            for at, (key, value) in enumerate(items[row] for row in rows):
                check_cancelled()
                datum = self._datum(key, value)
                batch["label"][at] = datum.label
                if "image" in batch:
                    batch["image"][at] = self._like_the_first(key, self._image(key, datum))
            return batch

        schema = self.schema if keys is None or "image" in keys else {"label": self.schema["label"]}
        with self._database.cursor() as cursor:
            cursor.set_key(self._keys[part])
            count = self.part_starts[part + 1] - self.part_starts[part]
            items = [item for _, item in zip(range(count), cursor, strict=False)]
        yield read


def from_lmdb(
    path: storage.PathLike,
    *,
    size: int | tuple[int, int] | None = None,
    storage_options: storage.StorageOptions | None = None,
    download_dir: storage.PathLike | None = None,
    download_limit: int | None = None,
) -> Source:
    """`image` (CHW) and `label` from a database's folder or file, in key order.

    Raw and float images keep their stored colour order. Encoded ones become RGB or grey, resized
    to `size` if it is given.
    """
    path = storage.normalise(
        storage.located(path, storage_options, download_dir, download_limit), "path"
    )
    if storage.is_url(path):
        file = path if file_or_none(path) else os.path.join(path, "data.mdb")
    else:
        file = existing(os.path.join(path, "data.mdb") if os.path.isdir(path) else path)
    return _Datums(file, None if size is None else sides("size", size))
