"""Local files side by side in memory, as one read-only array."""

import ctypes
import errno
import mmap
import os
from collections.abc import Iterable, Sequence

import numpy as np

from towerfeed.inputs.base.threads import Lock
from towerfeed.inputs.files.files import File

MAX_FILES = 2**15  # Linux allows a process 65,530 mappings.
ALIGNMENT = 2**16  # a multiple of every system's page size
HUGE_PAGE = 2**21  # Files that start at a multiple of it are mapped several times as fast.
_MAP_FIXED, _MADV_POPULATE_READ = 0x10, 22

# Python's own mmap can neither choose an address nor let go of the file's descriptor.
_mmap = ctypes.CDLL(None, use_errno=True).mmap
_mmap.restype = ctypes.c_ssize_t
_mmap.argtypes = [ctypes.c_size_t] * 2 + [ctypes.c_int] * 3 + [ctypes.c_int64]
_madvise = ctypes.CDLL(None, use_errno=True).madvise  # Python's own keeps the GIL.
_madvise.argtypes = [ctypes.c_size_t] * 2 + [ctypes.c_int]


def _places(sizes: Iterable[int], alignment: int = ALIGNMENT) -> np.ndarray:
    return np.cumsum([0, *(size + -size % alignment for size in sizes)])


def places(files: Sequence[File]) -> np.ndarray:
    """Where each file starts in `side_by_side`, then the end."""
    return _places(file.size for file in files)


class Space:
    """Addresses for files of these sizes, which threads may add in any order.

    Attributes:
        bytes: uint8. The files stay mapped as long as it, or a view of it, is held.
        count: How many have been added.
    """

    def __init__(self, sizes: Iterable[int], alignment: int = ALIGNMENT) -> None:
        size = int(_places(sizes, alignment)[-1])
        room = np.frombuffer(mmap.mmap(-1, size + HUGE_PAGE, mmap.MAP_PRIVATE, mmap.PROT_READ), "B")
        self.bytes, self.count = room[-room.ctypes.data % HUGE_PAGE :][:size], 0
        self._alignment, self._end, self._lock = alignment, 0, Lock()

    def add(self, file: File) -> int:
        """Maps a file after the last, and gives where it starts."""
        with self._lock:
            start, flags, size = self._end, mmap.MAP_SHARED | _MAP_FIXED, file.size
            at, end = self.bytes.ctypes.data + start, start + size + -size % self._alignment
            if end > len(self.bytes):
                raise ValueError(f"There is no room left to map {file.path}.")
            with file.descriptor() as descriptor:  # It refuses a file that has been replaced.
                if size and _mmap(at, size, mmap.PROT_READ, flags, descriptor, 0) == -1:
                    raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
            self._end, self.count = end, self.count + 1
        return start


def load(mapped: np.ndarray) -> bool:
    """Reads some mapped bytes from disk, in one go. False if their file has been cut, or fails.

    Before Linux 5.14 this only starts the reading.
    """
    skew = (address := mapped.ctypes.data) % mmap.PAGESIZE
    span = address - skew, len(mapped) + skew
    _madvise(*span, mmap.MADV_WILLNEED)
    return not _madvise(*span, _MADV_POPULATE_READ) or ctypes.get_errno() != errno.EFAULT


def side_by_side(files: Sequence[File]) -> np.ndarray:
    """uint8. Reading a file that has since been cut ends the process, so `check` it first."""
    space = Space(file.size for file in files)
    for file in files:
        space.add(file)
    return space.bytes
