"""Ranges of a file, local or remote, as the file was when it was opened."""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import io
import itertools
import os
from collections.abc import Iterator, Sequence
from typing import IO, Any

import numpy as np

from towerfeed.inputs.base.buffers import Pool
from towerfeed.inputs.base.errors import DataError, MissingDataError
from towerfeed.inputs.files import bulk, downloads, storage
from towerfeed.inputs.files.stores import Range, Remote, Version, base_name, changed

_POOLED_BYTES = 2**23  # A larger buffer is not worth keeping for good.
_scratch = Pool(spare=2)


@dataclasses.dataclass(frozen=True, slots=True)
class File:
    """One version of a file. It pickles, any threads may share it, and it holds no descriptor.

    Every read returns just the bytes asked for, or raises: a DataError if the file has changed or
    the range passes its end, a MissingDataError if it is gone, and an OSError if the disk fails
    or a store still does after `TOWERFEED_RETRY_SECONDS`. Each names the file.

    Attributes:
        path: An absolute path, or a `urls.Url` of fsspec or tf.io.gfile.
        stamp: Changes when the file is written. It differs between copies, so never hash it.
        ctime: When a local file or its attributes last changed. Unlike `stamp`, it cannot be set.
    """

    path: str
    size: int
    stamp: str
    ctime: int = dataclasses.field(default=0, compare=False)  # A chmod must not stop a run.

    @classmethod
    def at(cls, path: storage.PathLike) -> File:
        """The file as it is now. Remotely this is one request."""
        path = storage.normalise(path, "path")
        file = find(path)
        if file is None:
            raise DataError(f"{path} is a folder. Pass the path of the file itself.")
        return file

    @property
    def is_remote(self) -> bool:
        return not self.path.startswith("/")

    @property
    def name(self) -> str:
        return base_name(self.path)

    def read(self, offset: int = 0, size: int | None = None) -> bytes:
        """`size` bytes from `offset`; by default, all that follow. Remotely, one request."""
        size = self.size - offset if size is None else size
        if self.is_remote:
            return read_ranges([(self, offset, size)])[0]
        self._require(offset, size)
        with self.descriptor() as descriptor:
            data = os.pread(descriptor, size, offset)
        # One call gives at most 2 GiB.
        if len(data) < size:
            data += self._rest(offset, size, len(data))
        return data

    def read_into(self, offset: int, buffer: Any) -> None:
        """Fills a contiguous array or other buffer. Locally this makes no copy."""
        view = memoryview(buffer)
        if not view.nbytes:
            return
        view = view.cast("B")
        if self.is_remote:
            view[:] = self.read(offset, len(view))
            return
        self._require(offset, len(view))
        with self.descriptor() as descriptor:
            count = os.preadv(descriptor, [view], offset)
        if count < len(view):
            view[count:] = self._rest(offset, len(view), count)

    def head(self, size: int = 512) -> bytes:
        """The first `size` bytes, or all of a shorter file."""
        return self.read(0, min(size, self.size))

    def open(self, ahead: int = 0) -> IO[bytes]:
        """A seekable file object for one thread, as pyarrow, tarfile and gzip take.

        Each small read fetches `ahead` bytes, which suits reading from start to end. With 0, it
        fetches only what is asked for. It need not be closed.
        """
        cursor: Any = FileStream(self)
        return io.BufferedReader(cursor, ahead) if ahead else cursor

    def check(self) -> None:
        """Raises if the file has changed. For a library that reads `path` by itself."""
        if find(self.path) != self:
            raise changed(self.path)

    def _require(self, offset: int, size: int) -> None:
        if offset < 0 or size < 0 or offset + size > self.size:
            raise DataError(
                f"{self.path} is cut short or damaged: it has {self.size} bytes, and {size} are "
                f"needed from byte {offset}. Restore the file."
            )

    def _rest(self, offset: int, size: int, done: int) -> bytes:
        if not done:
            raise changed(self.path)
        return self.read(offset + done, size - done)

    @contextlib.contextmanager
    def descriptor(self) -> Iterator[int]:
        try:
            descriptor = os.open(self.path, os.O_RDONLY)
        except FileNotFoundError as error:
            raise _gone(self.path) from error
        try:
            yield descriptor
            status = os.fstat(descriptor)  # Afterwards, so as to see a write during the read.
        except OSError as error:
            raise OSError(error.errno, error.strerror, self.path) from error
        finally:
            os.close(descriptor)
        if status.st_size != self.size or str(status.st_mtime_ns) != self.stamp:
            raise changed(self.path)


def find(path: str) -> File | None:
    """The file at a normalised path, or None for a folder. Raises MissingDataError."""
    try:
        version = getattr(path, "listed", None) or storage.store_of(path).version(path)
    except (FileNotFoundError, NotADirectoryError) as error:
        cause = "is a link to nothing" if os.path.islink(path) else "does not exist"
        if storage.is_url(path) and "not found" in str(error.strerror):  # The Hub says what.
            cause += f": {error.strerror}"
        raise MissingDataError(f"{path} {cause}. Check the path.") from error
    return version and File(storage.like(path, path), *version)


def read_ranges(ranges: Sequence[tuple[File, int, int]]) -> list[bytes]:
    """The bytes of each (file, offset, size). Remote ones are fetched many at a time."""
    results = [b""] * len(ranges)
    remote: dict[Remote, dict[int, Range]] = {}
    for number, (file, offset, size) in enumerate(ranges):
        if not file.is_remote:
            results[number] = file.read(offset, size)
        elif size:
            file._require(offset, size)
            part = Range(file.path, Version(file.size, file.stamp), int(offset), int(size))
            remote.setdefault(storage.remote_store(file.path), {})[number] = part
    for store, parts in remote.items():
        try:
            fetched = downloads.read(store, list(parts.values()))
        except FileNotFoundError as error:
            raise _gone(error.filename or str(error)) from error
        for number, data in zip(parts, fetched, strict=True):
            results[number] = data
    return results


def read_joined(ranges: Sequence[tuple[File, int, int]]) -> np.ndarray:
    """What `read_ranges` gives, end to end in an array of uint8."""
    remote = any(file.is_remote for file, _, _ in ranges)
    parts, total, at = read_ranges(ranges) if remote else [], sum(r[2] for r in ranges), 0
    joined = (_scratch.empty if total <= _POOLED_BYTES else np.empty)((total,), np.uint8)
    view = joined.data
    if remote:
        for part in parts:
            view[at : at + len(part)] = part
            at += len(part)
        return joined
    if len(ranges) > 1:
        rows = [(offset, size, file.size, int(file.stamp)) for file, offset, size in ranges]
        if bulk.read_unchanged([file.path for file, _, _ in ranges], rows, joined):
            return joined
    for file, offset, size in ranges:  # This way names the cause of a failure.
        file.read_into(offset, view[at : at + size])
        at += size
    return joined


def read_views(ranges: Sequence[tuple[File, int, int]]) -> Sequence[bytes | memoryview]:
    """As `read_ranges`, but local ones are read in one call, and share a buffer."""
    if any(file.is_remote for file, _, _ in ranges):
        return read_ranges(ranges)
    joined, ends = read_joined(ranges).data, itertools.accumulate(r[2] for r in ranges)
    return [joined[end - size : end] for (_, _, size), end in zip(ranges, ends, strict=True)]


def _gone(path: str) -> MissingDataError:
    return MissingDataError(
        f"{path} was removed after it was opened. Restore it, and open the source again."
    )


class FileStream(io.RawIOBase):
    """What `File.open` gives, with nothing read ahead."""

    def __init__(self, file: File) -> None:
        self._file, self._at, self.name, self.mode = file, 0, file.path, "rb"

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._at

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        offset += (0, self._at, self._file.size)[whence]
        if offset < 0:
            raise OSError(errno.EINVAL, "A seek went before the start", self.name)
        self._at = offset
        return offset

    def read(self, size: int | None = -1) -> bytes:
        left = max(0, self._file.size - self._at)
        size = left if size is None or size < 0 else min(size, left)
        data = self._file.read(self._at, size) if size else b""
        self._at += size
        return data

    def readall(self) -> bytes:
        return self.read()

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")[: max(0, self._file.size - self._at)]
        self._file.read_into(self._at, view)
        self._at += len(view)
        return len(view)
