"""A user's file as it is: plain or compressed whatever its name, loose or in an archive."""

from __future__ import annotations

import bz2
import contextlib
import dataclasses
import functools
import gzip
import io
import lzma
import os
import zipfile
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any

from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.files import signatures, storage
from towerfeed.inputs.files.files import File

REPLACE = "Replace it with a fresh copy."
MAX_DEFLATE_RATIO = 1032
_UNPACKERS: dict[str, Callable[[], Any]] = {
    "bzip2": bz2.BZ2Decompressor,
    "xz": lzma.LZMADecompressor,
    "zlib": zlib.decompressobj,
}


@dataclasses.dataclass(eq=False)
class RawFile:
    """A file, or a member of an archive.

    Attributes:
        remedy: What messages tell the user to do if the file is bad.
        content: A member's bytes, if its archive cannot be read again cheaply.
    """

    path: str
    member: str | None = None
    remedy: str = REPLACE
    content: bytes | None = dataclasses.field(default=None, repr=False)

    def __post_init__(self) -> None:
        with self.explaining():
            self._file = File.at(self.path)

    @classmethod
    def at(cls, path: storage.PathLike) -> RawFile:
        """A file that the user named, and so is to be read as a whole."""
        file = cls(storage.normalise(path, "path"))
        with file.open() as stream:
            kind = signatures.kind_of_bytes(stream.read(512))
        if kind in ("zip", "zstd"):
            raise DataError(f"{file.name} {signatures.OTHER_DATA[kind]}")
        return file

    @property
    def file(self) -> File:
        """The file itself, or a member's archive."""
        return self._file

    @property
    def name(self) -> str:
        return self.path if self.member is None else f"{self.member} in {self.path}"

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        """Turns what libraries raise for a bad file into an error that names it."""
        try:
            yield
        except DataError as error:
            error.args = (str(error).replace(REPLACE, self.remedy),)
            raise
        except EOFError as error:
            raise DataError(
                f"{self.name} is cut short (an interrupted download?). {self.remedy}"
            ) from error
        except (zlib.error, lzma.LZMAError, gzip.BadGzipFile, zipfile.BadZipFile) as error:
            raise self._damaged(error) from error
        except OSError as error:
            if error.args == ("Invalid data stream",):  # bz2 has no exception of its own.
                raise self._damaged(error) from error
            raise DataError(
                f"{self.name} cannot be read ({error.strerror or error}). Restore it, or check "
                "its permissions."
            ) from error

    def _damaged(self, error: Exception) -> DataError:
        return DataError(f"{self.name} is damaged or cut short ({error}). {self.remedy}")

    @contextlib.contextmanager
    def _stored(self) -> Iterator[IO[bytes]]:
        if self.content is not None:
            yield io.BytesIO(self.content)
            return
        stream = self._file.open(2**20 if self._file.is_remote else 2**16)
        if self.member is not None:
            with _zip_errors(self.name), zipfile.ZipFile(stream) as archive:
                stream = archive.open(self.member)
        with stream:
            yield stream

    def members(self) -> list[str]:
        """The files in this zip archive."""
        with self.open() as stream, _zip_errors(self.name):
            return [name for name in zipfile.ZipFile(stream).namelist() if not name.endswith("/")]

    @functools.cached_property
    def compression(self) -> str | None:
        """Is "gzip", "bzip2", "xz", "zlib" or None. Refuses what is plainly not data."""
        with self.explaining(), self._stored() as stream:
            head = stream.read(1024)
        kind = signatures.kind_of_bytes(head)
        if kind == "empty":
            raise DataError(f"{self.name} is empty. {self.remedy}")
        if kind == "page":
            raise DataError(
                f"{self.name} is a web page, not data (a failed download?). {self.remedy}"
            )
        if kind in signatures.NOT_DATA:
            raise DataError(f"{self.name} {signatures.NOT_DATA[kind]}")
        if kind == "zlib" and not signatures.is_zlib_of_records(head):
            return None  # Text may start with the same two bytes.
        if kind in ("gzip", *_UNPACKERS):  # Zeros may pad a stream, or stand where another was.
            self.warn_of_zeros(signatures.PADDING + 1)
            return kind
        return None

    def warn_of_zeros(self, count: int) -> None:
        """Warns if the file ends in `count` zeros. An archive checks its own members."""
        if self.member is None:
            with self.explaining():
                signatures.warn_of_zeros(signatures.ending_in_zeros([self._file], count))

    @property
    def sequential(self) -> bool:
        """Whether reaching a byte means decompressing all that come before it."""
        return self.compression is not None or (self.member is not None and self.content is None)

    @contextlib.contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """The decompressed bytes."""
        compression = self.compression
        with self.explaining(), self._stored() as stream:
            if compression in _UNPACKERS:
                yield io.BufferedReader(_Streams(_UNPACKERS[compression], stream))
            else:
                yield gzip.open(stream) if compression else stream  # type: ignore[misc]  # noqa: SIM115

    @property
    def most_bytes(self) -> int:
        """A bound on the decompressed size; exact if not `sequential`."""
        if self.compression in ("bzip2", "xz"):  # Their highest ratios would bound nothing.
            return self.size()
        size = self._file.size if self.content is None else len(self.content)
        layers = (self.compression is not None) + (self.member is not None and self.content is None)
        return size * MAX_DEFLATE_RATIO**layers

    def size(self) -> int:
        """The decompressed size."""
        if not self.sequential:
            return self.most_bytes
        with self.open() as stream:
            return drain(stream)

    def read(self, limit: int) -> bytes:
        size = self.size()
        if size > limit:
            raise DataError(f"{self.name} passes the limit of {limit >> 30} GiB. Split it up.")
        with self.open() as stream:
            return stream.read(size)

    @property
    def unpacked_path(self) -> str:
        """Where the file is, or would be if its archive were unpacked in place."""
        return os.path.join(os.path.dirname(self.path), self.member) if self.member else self.path


@contextlib.contextmanager
def _zip_errors(name: str) -> Iterator[None]:
    try:
        yield
    except DataError:
        raise
    except RuntimeError as error:  # A password, or a method such as Windows' Deflate64.
        raise DataError(
            f"{name} cannot be unpacked here ({error}). Unpack it in place with another tool."
        ) from error
    except (ValueError, OverflowError) as error:  # A garbled name, or an impossible offset.
        raise zipfile.BadZipFile(error) from error


def drain(stream: IO[bytes]) -> int:
    """Reads to the end, where compressed streams check their checksum. Returns the bytes read."""
    return sum(map(len, iter(functools.partial(stream.read, 2**20), b"")))


class _Streams(io.RawIOBase):
    """Compressed streams, one after another, as a file.

    The standard library's files take a later stream that fails at its start for the end.
    """

    def __init__(self, new: Callable[[], Any], stream: IO[bytes]) -> None:
        self._new, self._stream, self._unpacker, self._position = new, stream, new(), 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def _packed(self) -> bytes | None:
        """What the unpacker is to be given next, or None at the end."""
        if not self._unpacker.eof:
            # zlib leaves unused input to its caller. Its checksum is last, so some is left for as
            # long as output is.
            packed = getattr(self._unpacker, "unconsumed_tail", b"")
            needed = getattr(self._unpacker, "needs_input", not packed)
            if needed and not (packed := self._stream.read(2**16)):
                raise EOFError
            return packed
        packed = self._unpacker.unused_data
        while not (packed := packed.lstrip(b"\0")):  # Zeros may pad a stream.
            if not (packed := self._stream.read(2**16)):
                return None
        self._unpacker = self._new()
        return packed

    def readinto(self, buffer: Any) -> int:
        data = b""
        while not data and (packed := self._packed()) is not None:
            data = self._unpacker.decompress(packed, len(buffer))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def seek(self, offset: int, whence: int = 0) -> int:
        if whence:
            offset += self._position if whence == os.SEEK_CUR else self.seek(2**62)
        if offset < self._position:
            self._stream.seek(0)
            self._unpacker, self._position = self._new(), 0
        while self._position < offset and self.read(min(2**20, offset - self._position)):
            pass
        return self._position
