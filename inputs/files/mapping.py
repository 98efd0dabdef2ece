"""Local files side by side in memory, as one read-only array."""

import ctypes
import mmap
import os
from collections.abc import Sequence

import numpy as np

from towerfeed.inputs.files.files import File

MAX_FILES = 2**15  # Linux allows a process 65,530 mappings.
ALIGNMENT = 2**16  # a multiple of every system's page size
_MAP_FIXED = 0x10

# Python's own mmap can neither choose an address nor let go of the file's descriptor.
_mmap = ctypes.CDLL(None, use_errno=True).mmap
_mmap.restype = ctypes.c_ssize_t
_mmap.argtypes = [ctypes.c_size_t] * 2 + [ctypes.c_int] * 3 + [ctypes.c_int64]


def places(files: Sequence[File]) -> np.ndarray:
    """Where each file starts in `side_by_side`, then the end."""
    return np.cumsum([0, *(-(-file.size // ALIGNMENT) * ALIGNMENT for file in files)])


def side_by_side(files: Sequence[File]) -> np.ndarray:
    """uint8. Reading a file that has since been cut ends the process, so `check` it first."""
    starts = places(files).tolist()
    whole = np.frombuffer(mmap.mmap(-1, max(1, starts[-1]), mmap.MAP_PRIVATE, mmap.PROT_READ), "u1")
    for file, start in zip(files, starts, strict=False):
        file.check()
        with open(file.path, "rb") as stream:
            at, flags = whole.ctypes.data + start, mmap.MAP_SHARED | _MAP_FIXED
            if file.size and _mmap(at, file.size, mmap.PROT_READ, flags, stream.fileno(), 0) == -1:
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), file.path)
    return whole[: starts[-1]]
