"""A file object whose next reads are fetched together, where Arrow would ask one by one."""

import bisect
import io
import itertools
from typing import Any

from towerfeed.inputs.files.files import File, read_joined

_REQUEST_BYTES = 2**22


class PrefetchedFile(io.RawIOBase):
    """Any other read goes to the file itself."""

    def __init__(self, file: File) -> None:
        self._cursor, self._file = file.open(), file
        self._starts: list[int] = []
        self._runs: list[memoryview] = []

    def fetch(self, ranges: list[tuple[int, int]]) -> None:
        """Holds these ascending (start, size) ranges, in place of the last ones."""
        runs: list[list[int]] = []
        for start, size in ranges:
            # Some writers put a chunk's metadata after it.
            if runs and 0 <= start - sum(runs[-1]) < 1024 and runs[-1][1] < _REQUEST_BYTES:
                runs[-1][1] = start + size - runs[-1][0]
            else:
                runs.append([start, size])
        self._starts, self._runs = [], []
        joined = read_joined([(self._file, start, size) for start, size in runs]).data
        ends = itertools.accumulate(size for _, size in runs)
        self._runs = [joined[end - size : end] for (_, size), end in zip(runs, ends, strict=True)]
        self._starts = [start for start, _ in runs]

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        return self._cursor.seek(offset, whence)

    def tell(self) -> int:
        return self._cursor.tell()

    def read(self, size: int = -1) -> Any:
        at = self.tell()
        run = bisect.bisect_right(self._starts, at) - 1
        if run < 0 or not 0 <= size <= self._starts[run] + len(self._runs[run]) - at:
            return self._cursor.read(size)
        self.seek(at + size)
        return self._runs[run][at - self._starts[run] :][:size]
