"""HDF5 and Zarr arrays, read in place."""

import contextlib
import functools
import glob
import importlib
import itertools
import math
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from towerfeed.inputs.base.errors import DataError, UnknownContent
from towerfeed.inputs.base.limits import MAX_BLOCKS
from towerfeed.inputs.base.messages import warn
from towerfeed.inputs.base.threads import check_cancelled
from towerfeed.inputs.columns import text
from towerfeed.inputs.columns.batches import join, mean_row_bytes, pick
from towerfeed.inputs.columns.ragged import Ragged
from towerfeed.inputs.columns.schema import Batch, Column, Schema
from towerfeed.inputs.columns.values import as_column
from towerfeed.inputs.files.files import File
from towerfeed.inputs.files.stores import changed
from towerfeed.inputs.sources import hdf5
from towerfeed.inputs.sources.access import SINGLE_ROW_BYTES, Access, How
from towerfeed.inputs.sources.content import files_key, paths_key, source_key
from towerfeed.inputs.sources.fingerprint import Digest, fingerprint_of
from towerfeed.inputs.sources.source import Keys, Read, Source

# These decide the units, so they are part of the order.
_UNIT_BYTES = 2**16, 2**20  # Between them, small chunks are joined into about `_UNITS`.
_UNITS = 1024
_MAX_UNIT_BYTES = 2**29
_SAMPLES, _SAMPLED_ROWS = 4, 4

_KEPT_BYTES = 2**24  # A reader keeps a column's last chunks, if they are no larger.
_FILES_AT_OPENING = 2**17  # With more, each Zarr chunk is first looked at when it is first read.


def is_chunked(value: Any) -> bool:
    """Whether this is an array on disk, by what h5py's and Zarr's have and others lack."""
    described = all(hasattr(value, name) for name in ("chunks", "attrs", "dtype", "__getitem__"))
    return described and bool(getattr(value, "shape", None))


def _path_of(array: Any) -> str | None:
    return str(getattr(array, "store_path", "")).removeprefix("file://") or None


def _zarr_folder(array: Any) -> str | None:
    """The local folder of a Zarr array's chunks. Warns if it has none, though Zarr allows that."""
    root = getattr(getattr(array, "store", None), "root", None)
    if not isinstance(root, os.PathLike) or not hasattr(array, "shards"):
        return None
    folder = os.path.abspath(os.path.join(root, array.path))
    if array.size and all(name == "zarr.json" for name in glob.iglob("*", root_dir=folder)):
        warn(
            f"{folder} has no chunks, so all its values are {array.fill_value}. If it is a copy, "
            "copy the whole folder."
        )
    return folder


def _unreadable(array: Any, what: str, path: str | None, error: Exception) -> DataError:
    remedy = hdf5.remedy_for(array) or "If that means damage, restore it from a copy."
    return DataError(f"{what} in {path or 'its store'} cannot be read ({error}). {remedy}")


def copied(name: str, array: Any) -> np.ndarray | Ragged:
    """The whole of such an array, in memory."""
    hdf5.checked_parts(array)
    path = _zarr_folder(array) or getattr(getattr(array, "file", None), "filename", _path_of(array))
    try:
        values = np.asarray(array)
    except MemoryError:
        raise
    except Exception as error:  # Each codec has errors of its own.
        raise _unreadable(array, repr(name), path, error) from error
    return as_column(name, values)


class _ZarrFiles:
    """A hash of the sizes and times of the local files that hold each run of rows. It pickles."""

    def __init__(self, folder: str, array: Any) -> None:
        self.folder, self._metadata = folder, array.metadata
        extents = array.shards or array.chunks
        counts = [-(-size // extent) for size, extent in zip(array.shape, extents, strict=True)]
        self._rows, self._inner = extents[0], counts[1:]
        self._hashes = np.zeros(counts[0], np.int64)  # 0 until it is looked at.
        if math.prod(counts) <= _FILES_AT_OPENING:
            self.check(0, array.shape[0])

    def check(self, start: int, stop: int) -> None:
        """Raises if a file of these rows was written, added or removed."""
        for run in range(start // self._rows, -(-stop // self._rows)):
            places = itertools.product([run], *map(range, self._inner))
            found = hash(tuple(map(self._version, places))) | 1
            if self._hashes[run] not in (0, found):
                raise changed(self.folder)
            self._hashes[run] = found

    def _version(self, place: tuple[int, ...]) -> tuple[int, ...]:
        try:
            status = os.stat(f"{self.folder}/{self._metadata.encode_chunk_key(place)}")
        except FileNotFoundError:  # Zarr stores no chunk that holds only the fill value.
            return ()
        return status.st_size, status.st_mtime_ns


class ChunkedArray:
    """An HDF5 or Zarr array. h5py's own do not pickle, so a copy opens the file again."""

    def __init__(self, name: str, array: Any) -> None:
        self.array, self.shape, self.dtype = array, tuple(array.shape), np.dtype(array.dtype)
        self._name, self._file, self._inner = name, None, getattr(array, "name", None)
        chunks = array.chunks
        self.chunk_rows = chunks[0] if chunks and isinstance(chunks[0], int) else 1
        self.path, self._parts = _path_of(array), hdf5.checked_parts(array)
        if hasattr(array, "file") and os.path.isfile(array.file.filename):
            if array.file.mode != "r":
                array.file.flush()
            self._file = File.at(array.file.filename)
            self.path = self._file.path
        self._chunk_files = _ZarrFiles(folder, array) if (folder := _zarr_folder(array)) else None
        # HDF5's rows of varying length. Those of uint8 are how it holds encoded files.
        items = (self.dtype.metadata or {}).get("vlen")
        self._items = None if items in (None, str, bytes) else np.dtype(items)

    def __len__(self) -> int:
        return self.shape[0]

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if k != "array" or self._file is None}

    @functools.cached_property
    def array(self) -> Any:
        assert self._file is not None
        self._file.check()
        return importlib.import_module("h5py").File(self._file.path, "r")[self._inner]

    def content_key(self) -> str:
        if self._file is not None:
            parts = paths_key([part.path for part in self._parts])
            return fingerprint_of(files_key([self._file]), self._inner, parts)
        if self._chunk_files is None:
            raise UnknownContent(f"{self._name!r} lies in no local file, so its content is unknown")
        folder = self._chunk_files.folder
        below = os.walk(folder, followlinks=True)
        return paths_key(sorted(f"{inner}/{name}" for inner, _, names in below for name in names))

    def column(self, layout: str | None) -> Column:
        if self._items is not None and self._items != np.uint8:
            return Column((None, *self.shape[1:]), self._items)
        if self.dtype.kind in "SUOT":
            return Column(self.shape[1:], object)
        return Column(self.shape[1:], self.dtype, layout if len(self.shape) == 4 else None)

    def run(self, start: int, stop: int) -> Any:
        """Rows in a column's own form."""
        check_cancelled()
        try:
            rows = np.asarray(self.array[start:stop])
        except DataError:
            raise
        except Exception as error:  # Each codec has errors of its own.
            self._check(start, stop)
            what = f"Rows {start} to {stop - 1} of {self._name!r}"
            raise _unreadable(vars(self).get("array"), what, self.path, error) from error
        self._check(start, stop)
        if len(rows) != stop - start:
            raise DataError(f"{self._name!r} has shrunk since it was opened. Open it again.")
        if self._items == np.uint8:
            return text.objects([row.tobytes() for row in rows.ravel()], rows.shape)
        if self._items is not None:
            joined = np.concatenate(list(rows), dtype=self._items.newbyteorder("="))
            return Ragged.from_lengths(list(map(len, rows)), joined)
        if self.dtype.kind in "SUOT":
            if (words := text.encoded(rows)) is None:
                raise DataError(f"{self._name!r} holds objects. Store numbers, text or bytes.")
            return words
        return rows.astype(rows.dtype.newbyteorder("="), copy=False)

    def _check(self, start: int, stop: int) -> None:
        if self._file is not None:
            self._file.check()
        if self._chunk_files is not None:
            self._chunk_files.check(start, stop)
        for part in self._parts:
            if part.start < stop and start < part.stop:
                part.check()


class _ChunkReader:
    """Reads a column by whole chunks, and keeps the last: a narrow one's may span many units."""

    def __init__(self, stored: ChunkedArray, column: Column) -> None:
        self._stored, self._start, self._kept = stored, 0, Batch(rows=())
        fits = stored.chunk_rows * (column.nbytes or 64) <= _KEPT_BYTES
        self._step = stored.chunk_rows if fits else 1

    def __call__(self, rows: np.ndarray) -> Any:
        chunks = rows // self._stored.chunk_rows
        runs = np.split(rows, np.flatnonzero(np.diff(chunks) > 1) + 1)
        return join([self._run(run) for run in runs])["rows"]

    def _run(self, rows: np.ndarray) -> Batch:
        low, high = int(rows[0]), int(rows[-1]) + 1
        if low < self._start or high > self._start + len(self._kept["rows"]):
            start, stop = low - low % self._step, min(high + -high % self._step, len(self._stored))
            self._kept, self._start = {"rows": self._stored.run(start, stop)}, start
        return pick(self._kept, rows - self._start)


class ChunkedSource(Source):
    """ChunkedArrays, beside any columns in memory. The largest one's chunks make the units."""

    def __init__(self, columns: dict[str, Any], schema: Schema) -> None:
        self._columns = columns
        stored = {name: each for name, each in columns.items() if isinstance(each, ChunkedArray)}
        super().__init__("arrays", schema, len(next(iter(stored.values()))))
        sizes = {name: column.nbytes for name, column in schema.items()}
        if (varying := [name for name, size in sizes.items() if not size]) and len(self):
            sample = self._sample(varying)
            sizes |= {n: mean_row_bytes({n: sample[n]}, {n: schema[n]}) + 48 for n in varying}
        main, size = stored[max(sorted(stored), key=sizes.__getitem__)], max(1, sum(sizes.values()))
        self._origin, self.name = main.path, main.path or self.name
        if main.chunk_rows == 1 and size >= SINGLE_ROW_BYTES:
            self.access = Access(How.ROWS, size)
            return
        least = int(np.clip(len(self) * size // _UNITS, *_UNIT_BYTES))
        step = max(1, least // (main.chunk_rows * size)) * main.chunk_rows
        step = math.ceil(step / math.ceil(step * size / _MAX_UNIT_BYTES))
        if len(self) > step * MAX_BLOCKS:
            raise DataError(f"{self.name} has over {MAX_BLOCKS} chunks of rows. Use fewer rows.")
        self.access = Access(How.UNITS, size, np.append(np.arange(0, len(self), step), len(self)))

    def _sample(self, keys: Keys) -> Batch:
        firsts = np.linspace(0, max(0, len(self) - _SAMPLED_ROWS), _SAMPLES, dtype=np.int64)
        with self.reader(keys) as read:
            return read(np.unique(firsts[:, None] + np.arange(min(len(self), _SAMPLED_ROWS))))

    @functools.cached_property
    def fingerprint(self) -> str:
        digest = Digest(self.schema, len(self), self.row_bytes)
        if len(self):
            digest.add(self._sample(None))
        return digest.result()

    def content_key(self) -> str:
        columns = self._columns.values()
        return source_key(
            self,
            [each.content_key() if isinstance(each, ChunkedArray) else each for each in columns],
        )

    def origin(self, row: int) -> str | None:
        return self._origin

    @contextlib.contextmanager
    def reader(self, keys: Keys) -> Iterator[Read]:
        getters = {
            n: _ChunkReader(each, self.schema[n])
            if isinstance(each, ChunkedArray)
            else each.__getitem__
            for n, each in self._columns.items()
            if keys is None or n in keys
        }

        def read(rows: np.ndarray) -> Batch:
            if not getters or (rows[1:] > rows[:-1]).all():
                return {name: get(rows) for name, get in getters.items()}
            distinct, places = np.unique(rows, return_inverse=True)
            return pick(read(distinct), places)

        yield read
