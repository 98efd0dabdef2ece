"""Memory for batches and windows, used again once nothing refers to it."""

import collections
import contextlib
import math
import mmap
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

_SMALL = 2**16  # Below this, malloc reuses memory by itself.

Allocate = Callable[[tuple[int, ...], Any], np.ndarray]


class Pool:
    """Page-aligned arrays, which TensorFlow takes without a copy.

    Fresh pages cost more than filling them does. A buffer comes back only when its array and
    every view and tensor of it are gone, so a batch that someone holds never changes. Each
    column has its own buffer: keeping a batch's labels does not keep its images.
    """

    def __init__(self, spare: int) -> None:
        self._spare = spare
        self._free: dict[int, collections.deque[mmap.mmap]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Pool, (self._spare,)

    def clear(self) -> None:
        """Gives spare buffers back to the system, and those in use as they are dropped."""
        self._free = {}

    def empty(self, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        count = math.prod(shape)
        size = count * np.dtype(dtype).itemsize
        if size < _SMALL or np.dtype(dtype).hasobject:
            return np.empty(shape, dtype)
        # Sizes are rounded so that nearly equal windows share buffers. Untouched pages are free.
        size = 1 << (size - 1).bit_length()
        free = self._free.setdefault(size, collections.deque(maxlen=self._spare))
        try:
            buffer = free.pop()
        except IndexError:
            buffer = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
            with contextlib.suppress(AttributeError, OSError):  # Huge pages are Linux's alone.
                buffer.madvise(mmap.MADV_HUGEPAGE)
        lease = np.frombuffer(buffer, dtype, count)
        weakref.finalize(lease, _give_back, weakref.ref(free), buffer).atexit = False
        return lease.reshape(shape)


def _give_back(pool: weakref.ref[collections.deque[mmap.mmap]], buffer: mmap.mmap) -> None:
    if (free := pool()) is not None:
        free.append(buffer)
