"""Hands runs of images to the kernels in fused.py, and keeps each thread's scratch memory."""

import ctypes
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from towerfeed.inputs.base.pictures import fused

MAX_SCRATCH_BYTES = 2**32
_FIRST_BYTES, _KEPT_BYTES = 2**22, 2**27  # Only the pages that are touched take memory.
_thread = threading.local()


class Run:
    """The table of addresses that a kernel reads. It keeps what they point to alive."""

    def __init__(self, images: Sequence[Any] | np.ndarray, channels: int | None = None) -> None:
        self.count = count = len(images)
        self.table = table = np.zeros((fused.FIELDS + 1, count), np.int64)
        self._held: Any
        if isinstance(images, np.ndarray) and images.ndim == 4:
            self._held, self.has_files = _packed(images, channels, 4), False
            table[0] = np.arange(count) * self._held.strides[0] + self._held.ctypes.data
            table[1:5].T[:] = fused.ARRAY, *images.shape[1:3], self._held.strides[1]
        elif set(map(type, images)) == {bytes}:
            self._held, self.has_files = (ctypes.c_char_p * count)(*images), True
            table[0], table[1] = np.frombuffer(self._held, np.int64), list(map(len, images))
        else:
            self._held, self.has_files = [], False
            for row, image in enumerate(images):
                if isinstance(image, np.ndarray):
                    held = _packed(image, channels, 3)
                    table[:5, row] = held.ctypes.data, fused.ARRAY, *held.shape[:2], held.strides[0]
                else:
                    held, self.has_files = np.frombuffer(image, np.uint8), True
                    table[:2, row] = held.ctypes.data, len(held)
                self._held.append(held)

    @property
    def outcomes(self) -> list[int]:
        return self.table[fused.FIELDS].tolist()


def _packed(pixels: np.ndarray, channels: int | None, axes: int) -> np.ndarray:
    """`pixels`, with each row's bytes side by side. With no `channels`, none will be read."""
    if channels is None:
        return pixels
    if pixels.dtype != np.uint8 or pixels.ndim != axes or pixels.shape[-1] != channels:
        raise ValueError(
            f"An image must be uint8 [height, width, {channels}], "
            f"not {pixels.dtype} {list(pixels.shape[axes - 3 :])}."
        )
    return pixels if pixels.strides[-2:] == (channels, 1) else np.ascontiguousarray(pixels)


def scratch(size: int = 0) -> np.ndarray:
    """At least `size` bytes, which are this thread's until it asks again."""
    kept = getattr(_thread, "scratch", None)
    if kept is not None and len(kept) >= size:
        return kept
    if size > _KEPT_BYTES:
        return np.empty(size, np.uint8)
    _thread.scratch = np.empty(min(max(2 * size, _FIRST_BYTES), _KEPT_BYTES), np.uint8)
    return _thread.scratch
