"""A stage that gives each image its own list of kernels, and runs them all in one native call."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from towerfeed.inputs.native import jit
from towerfeed.inputs.native.jit import Compiled, Kernel, Value
from towerfeed.inputs.pictures import batch, native
from towerfeed.inputs.transforms.images import filters, tones
from towerfeed.inputs.transforms.images.job import Job
from towerfeed.inputs.transforms.images.masks import FILL
from towerfeed.inputs.transforms.images.stages import Stage

_WARPS = ("nearest", "bilinear", "bicubic")
_KERNELS: dict[str, Callable[..., None]] = {
    "brightness": tones.brightness,
    "contrast": tones.contrast,
    "saturation": tones.saturation,
    "hue": tones.hue,
    "posterize": tones.posterize,
    "solarize": tones.solarize,
    "autocontrast": tones.autocontrast,
    "equalize": tones.equalize,
    "sharpness": filters.sharpness,
    "blur": filters.blur,
    **{name: functools.partial(filters.warp, name) for name in _WARPS},  # last, for `move`
}
_CODES = {name: code for code, name in enumerate(_KERNELS, 1)}
_WORDS = 8  # of an order: a kernel's code, or 0 for none, and its terms


@jit.once
def _kernel(name: str, channels: int) -> Compiled:
    return Compiled(functools.partial(_KERNELS[name], channels), 5, exact=True)


@jit.once
def _runner(names: frozenset[str], channels: int) -> Compiled:
    def body(k: Kernel, *arguments: Value) -> None:
        images, sizes, count, orders, turns, scratch = arguments
        for row in k.range(count):
            image = k.load(images + row * 8), *k.fields(sizes + row * 16, 2)
            for turn in k.range(turns):
                order = orders + (row * turns + turn) * (8 * _WORDS)
                for name in sorted(names):
                    with k.when(k.load(order).equals(_CODES[name])):
                        k.call(_kernel(name, channels), *image, order + 8, scratch)

    return Compiled(body, 6)


class Retouch(Stage):
    """Each row has `turns` places for a kernel. `held` keeps alive what their terms point to."""

    def __init__(self, job: Job, turns: int = 1) -> None:
        self._sizes, self._channels = np.ascontiguousarray(job.sizes), job.channels
        self._scratch = int(
            filters.scratch_bytes(job.sizes[:, 0], job.sizes[:, 1], job.channels).max()
        )
        self._orders = np.zeros((len(job.sizes), turns, _WORDS), np.int64)
        self._names, self.held = frozenset[str](), list[np.ndarray]()

    def order(self, name: str, where: np.ndarray, *terms: Any) -> None:
        """Runs a kernel `where`, [rows, turns] or [rows]. Terms broadcast to that shape."""
        self._names |= {name}
        orders = self._orders[:, 0] if where.ndim == 1 else self._orders
        for word, term in enumerate(map(np.asarray, (_CODES[name], *terms))):
            table = orders.view(np.float64) if term.dtype.kind == "f" else orders
            np.copyto(table[..., word], term, where=where)

    def warp(self, name: str, where: np.ndarray, matrix: np.ndarray, fill: Sequence[int]) -> None:
        """`matrix` [..., 2, 3] takes an output's (x, y, 1) to the input's x and y."""
        matrix = matrix.copy()
        matrix[..., 2] += (matrix[..., 0] + matrix[..., 1]) / 2  # the first pixel's centre
        fixed = np.floor(matrix * 2.0**filters.POINT).astype(np.int64)
        self.held.append(colour := np.full(self._channels, fill, np.uint8))
        terms = np.moveaxis(fixed.reshape(*where.shape, 6), -1, 0)
        self.order(name, where, *terms, colour.ctypes.data)

    def absorb(self, following: Stage) -> bool:
        if isinstance(following, Retouch):
            self._orders = np.concatenate([self._orders, following._orders], 1)
            self._names |= following._names
            self.held += following.held
        return isinstance(following, Retouch)

    def __call__(self, images: Any, run: slice, failures: batch.Failures) -> Any:
        if isinstance(images, np.ndarray):
            starts = images.ctypes.data + images.strides[0] * np.arange(len(images))
        else:
            starts = np.array([image.ctypes.data for image in images], np.int64)
        orders, scratch = self._orders[run], native.scratch(self._scratch)
        runner = _runner(self._names, self._channels)
        runner(starts, self._sizes[run], len(images), orders, orders.shape[1], scratch.address)
        return images

    def move(self, mask: np.ndarray, row: int) -> np.ndarray:
        for order in self._orders[row]:
            if order[0] >= _CODES[_WARPS[0]]:
                mask, terms = mask.copy(), order[1:].copy()
                fill = np.full(mask.shape[2:], FILL, mask.dtype)
                terms[-1], scratch = fill.ctypes.data, native.scratch(mask.nbytes)
                _kernel("nearest", fill.nbytes)(mask, *mask.shape[:2], terms, scratch.address)
        return mask
