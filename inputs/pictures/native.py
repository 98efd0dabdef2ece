"""Hands runs of images to the kernels in fused.py, and keeps each thread's scratch memory.

All of this holds the GIL, so it avoids NumPy, where each call takes microseconds.
"""

import array
import threading
from collections.abc import Sequence
from typing import Any, TypeGuard

import numpy as np

from towerfeed.inputs.pictures import fused

MAX_SCRATCH_BYTES = 2**32
_FIRST_BYTES, _KEPT_BYTES = 2**22, 2**27  # Only the pages that are touched take memory.
_thread = threading.local()


class Run:
    """The table of addresses that a kernel reads. It keeps what they point to alive."""

    def __init__(self, images: Sequence[Any] | np.ndarray, channels: int | None = None) -> None:
        self._held: list[Any] = []
        self.has_files, self.objects, fields = False, 0, list[int]()
        if _lists_files(images):
            self._held.append(images)
            self.has_files, self.objects = True, images.ctypes.data
            fields, images = [0] * (fused.FIELDS * len(images)), ()
        elif isinstance(images, np.ndarray) and images.ndim == 4:
            self._held.append(held := _packed(images, channels, 4))
            start, (step, stride) = held.ctypes.data, held.strides[:2]
            fields = [0, fused.ARRAY, *held.shape[1:3], stride, 0] * len(held)
            fields[:: fused.FIELDS] = [start + row * step for row in range(len(held))]
            images = ()
        for image in images:
            if type(image) is bytes:
                fields += id(image) + fused.DATA, len(image), 0, 0, 0, 0
                self.has_files = True
            elif isinstance(image, np.ndarray):
                image = _packed(image, channels, 3)
                fields += image.ctypes.data, fused.ARRAY, *image.shape[:2], image.strides[0], 0
            else:
                image = np.frombuffer(image, np.uint8)
                fields += image.ctypes.data, len(image), 0, 0, 0, 0
                self.has_files = True
            self._held.append(image)
        self._table = array.array("q", fields)
        self.address = self._table.buffer_info()[0]

    @property
    def outcomes(self) -> list[int]:
        return self._table[fused.FIELDS - 1 :: fused.FIELDS].tolist()


def _lists_files(images: Any) -> TypeGuard[np.ndarray]:
    """Judged by the first item. A kernel misses any that is not bytes, and it is tried alone."""
    is_list = isinstance(images, np.ndarray) and images.dtype == object and images.strides == (8,)
    return is_list and len(images) > 0 and type(images[0]) is bytes


def _packed(pixels: np.ndarray, channels: int | None, axes: int) -> np.ndarray:
    """`pixels`, with each row's bytes side by side. With no `channels`, none will be read."""
    if channels is None and pixels.ndim > 1:
        return pixels
    if pixels.dtype != np.uint8 or pixels.ndim != axes or pixels.shape[-1] != channels:
        raise ValueError(
            f"An image must be uint8 [height, width, {channels}], "
            f"not {pixels.dtype} {list(pixels.shape[axes - 3 :])}."
        )
    return pixels if pixels.strides[-2:] == (channels, 1) else np.ascontiguousarray(pixels)


class Scratch:
    def __init__(self, memory: np.ndarray) -> None:
        self._memory, self.address, self.size = memory, memory.ctypes.data, len(memory)


def scratch(size: int = 0) -> Scratch:
    """At least `size` bytes, which are this thread's until it asks again."""
    kept = getattr(_thread, "scratch", None)
    if kept is not None and kept.size >= size:
        return kept
    if size > _KEPT_BYTES:
        return Scratch(np.empty(size, np.uint8))
    _thread.scratch = Scratch(np.empty(min(max(2 * size, _FIRST_BYTES), _KEPT_BYTES), np.uint8))
    return _thread.scratch
