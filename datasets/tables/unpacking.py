"""Ranges of what a gzip or zstd file holds, which can only be unpacked from its start."""

import dataclasses
from typing import Any

from towerfeed.datasets.tables.arrow_leaves import pa
from towerfeed.inputs.base.messages import warn
from towerfeed.inputs.base.threads import Lock, check_cancelled
from towerfeed.inputs.files.files import File
from towerfeed.inputs.files.signatures import kind_of_bytes

_AHEAD_BYTES = 2**20
_KEPT_STREAMS = 16
_FAR_BYTES = 2**30  # Skipping this much is worth a warning.


def codec_of(file: File) -> str:
    """A file's compression, by its content: "gzip", "zstd" or ""."""
    kind = kind_of_bytes(file.head())
    return kind if kind in ("gzip", "zstd") else ""


def unpacked(file: File, codec: str) -> Any:
    """A stream to `read`. It joins members or frames, and raises OSError if the last is cut."""
    stream = file.open(_AHEAD_BYTES if codec or file.is_remote else 0)
    return pa.CompressedInputStream(pa.PythonFile(stream, "r"), codec) if codec else stream


@dataclasses.dataclass(eq=False)
class _Cursor:
    """A stream, and the last range that it gave, in which the next unit may begin."""

    file: File
    stream: Any
    start: int = 0
    last: bytes = b""

    def advance(self, size: int) -> None:
        check_cancelled()
        self.start, self.last = self.start + len(self.last), self.stream.read(size)
        if len(self.last) < size:
            raise EOFError("it ends before its index does")


class Unpacker:
    """Keeps a few streams where they stopped, so ascending reads by any threads unpack a file once.

    It pickles, without them.
    """

    def __init__(self) -> None:
        self._idle, self._lock, self._warned = list[_Cursor](), Lock(), False

    def __reduce__(self) -> tuple[Any, ...]:
        return Unpacker, ()

    def read(self, file: File, codec: str, start: int, stop: int, end: int) -> bytes:
        """A file's ranges must not overlap unless they are equal, and none passes `end`."""
        if not codec:
            return file.read(start, stop - start)
        with self._lock:
            before = [each for each in self._idle if each.file == file and each.start <= start]
            if cursor := max(before, key=lambda each: each.start, default=None):
                self._idle.remove(cursor)
        cursor = cursor or _Cursor(file, unpacked(file, codec))
        if start - cursor.start > _FAR_BYTES and not self._warned:
            self._warned = True
            warn(
                f"{file.path} is read out of order, and each such read unpacks all that comes "
                "before it. For full speed, unpack it or cut it up, or use source.cache()."
            )
        while (gap := start - cursor.start - len(cursor.last)) > 0:
            cursor.advance(min(gap, _AHEAD_BYTES))
        if not gap:
            cursor.advance(stop - start)
        last, cursor.stream = cursor.last, cursor.stream if stop < end else None
        with self._lock:
            self._idle = [*self._idle[1 - _KEPT_STREAMS :], cursor]
        return last
