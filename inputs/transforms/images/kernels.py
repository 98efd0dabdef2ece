"""Kernels that change an image in place, to the levels that Pillow gives, and their stage.

Each takes the image and `terms`, the address of its parameters. Those that read a pixel's
surroundings do so from a copy in scratch memory.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from towerfeed.inputs.native import jit
from towerfeed.inputs.native.jit import F32, F64, I32, I64, U8, Kernel, Value, Variable
from towerfeed.inputs.pictures import batch, fused
from towerfeed.inputs.transforms.images.job import Job
from towerfeed.inputs.transforms.images.masks import FILL
from towerfeed.inputs.transforms.images.stages import Stage

LANES = 16
MAX_RADIUS = 255
_POINT = 32  # The bits after the point, in a warp's coordinates.
_LINE_LANES = 32
_SLACK = 4 * _LINE_LANES  # Vectors may run past the end of a line.


class _Image(NamedTuple):
    """uint8 HWC pixels that a kernel changes in place, and the address of its scratch memory."""

    channels: int
    pixels: Value
    height: Value
    width: Value
    scratch: Value


def _pieces(k: Kernel, image: _Image, step: int, write: bool = True) -> Iterator[Value]:
    """The addresses of `step` bytes at a time. A short last piece is a copy, filled with zeros."""
    start, size, spare = image.pixels, image.height * image.width * image.channels, k.stack(step)
    k.store(spare, k.constant(0, U8, step))
    for at in k.steps(size, step):
        short = size - at < step
        with k.when(short):
            k.copy(spare, start + at, size - at)
        yield short.choose(spare, start + at)
        if write:
            with k.when(short):
                k.copy(start + at, spare, size - at)


def _planes(k: Kernel, at: Value, channels: int = 3) -> list[Value]:
    loaded = k.load(at, U8, LANES * channels)
    return [loaded.pick(range(c, LANES * channels, channels)).to(I32) for c in range(channels)]


def _store_planes(k: Kernel, at: Value, planes: list[Value]) -> None:
    order = [plane * LANES + pixel for pixel in range(LANES) for plane in range(3)]
    k.store(at, jit.join([plane.to(U8) for plane in (*planes, planes[2])]).pick(order))


def _grey(planes: list[Value]) -> Value:
    if len(planes) == 1:
        return planes[0]
    return (planes[0] * 19595 + planes[1] * 38470 + planes[2] * 7471 + 0x8000) >> 16


def floats(value: Value) -> Value:
    return value.to(I32).to(F32, True)


def _clipped(value: Value) -> Value:
    return value.at_least(0).at_most(255).to(I32)


def _blend(base: Value, pixels: Value, factor: Value) -> Value:
    return _clipped((pixels - base) * factor + base)


def _blend_with_level(k: Kernel, image: _Image, level: Value, terms: Value) -> None:
    factor = k.load(terms, F64).to(F32)
    for at in _pieces(k, image, 2 * LANES):
        values = floats(k.load(at, U8, 2 * LANES))
        k.store(at, _blend(values.like(level), values, factor).to(U8))


def brightness(k: Kernel, image: _Image, terms: Value) -> None:
    _blend_with_level(k, image, k.constant(0, F32), terms)


def contrast(k: Kernel, image: _Image, terms: Value) -> None:
    total, c, area = Variable(k.constant(0, I64, LANES)), image.channels, image.height * image.width
    for at in _pieces(k, image, LANES * c, write=False):
        total.add(_grey(_planes(k, at, c)).to(I64))
    mean = (total.get().total() * 2 + area) // (area * 2)
    _blend_with_level(k, image, floats(mean), terms)


def saturation(k: Kernel, image: _Image, terms: Value) -> None:
    factor = k.load(terms, F64).to(F32)
    for at in _pieces(k, image, LANES * 3) if image.channels == 3 else ():
        planes = _planes(k, at)
        grey = floats(_grey(planes))
        _store_planes(k, at, [_blend(grey, floats(plane), factor) for plane in planes])


def hue(k: Kernel, image: _Image, terms: Value) -> None:
    """Goes through 8-bit HSV. One level of hue is six of a channel, so precisions are Pillow's."""
    shift = k.load(terms).to(I32)
    for at in _pieces(k, image, LANES * 3) if image.channels == 3 else ():
        red, green, blue = map(floats, _planes(k, at))
        top = red.at_least(green).at_least(blue)
        span = top - red.at_most(green).at_most(blue)
        reddest, greenest = red.equals(top), green.equals(top)
        ahead = reddest.choose(blue, greenest.choose(red, green))
        behind = reddest.choose(green, greenest.choose(blue, red))
        ahead, behind = (((top - plane) / span.at_least(1)).to(F64) for plane in (ahead, behind))
        sector = reddest.choose(top.like(0), greenest.choose(top.like(2), 4)).to(F64)
        turn = (sector + ahead - behind).to(F32).to(F64) / 6 + 1
        turn = (turn < 1).choose(turn, turn - 1).to(F32)
        sixths = (((turn.to(F64) * 255).to(I32) + shift) & 255) * 6
        depth = floats(((span / top.at_least(1)).to(F64) * 255).to(I32)) * top * (1 / 255)
        planes = []
        for start in (5, 3, 1):  # Each channel is a trapezoid of the hue.
            place = sixths + start * 255
            place = (place < 6 * 255).choose(place, place - 6 * 255)
            dip = floats(place.at_most(-place + 4 * 255).at_most(255).at_least(0))
            planes.append((top - depth * dip * (1 / 255) + 0.5).to(I32))
        _store_planes(k, at, planes)


def posterize(k: Kernel, image: _Image, terms: Value) -> None:
    kept = (k.constant(0xFF00) >> k.load(terms)).to(U8)
    for at in _pieces(k, image, 4 * LANES):
        k.store(at, k.load(at, U8, 4 * LANES) & kept)


def solarize(k: Kernel, image: _Image, terms: Value) -> None:
    """Inverts the levels from its term on, which is at most 256."""
    k.leave_if(k.load(terms) > 255)
    first = (k.load(terms) ^ 128).to(U8)  # Comparisons are signed.
    for at in _pieces(k, image, 4 * LANES):
        values = k.load(at, U8, 4 * LANES)
        k.store(at, ((values ^ 128) < first).choose(values, ~values))


def solarize_add(k: Kernel, image: _Image, terms: Value) -> None:
    """Adds its term, which is at most 128, to the levels below 128."""
    amount = k.load(terms).to(U8)
    for at in _pieces(k, image, 4 * LANES):
        values = k.load(at, U8, 4 * LANES)
        k.store(at, (values < 0).choose(values, values + amount))


def permute(k: Kernel, image: _Image, terms: Value) -> None:
    """Its terms are the channels that become the first, second and third."""
    order = [k.constant(0, I32, LANES) + channel.to(I32) for channel in k.fields(terms, 3)]
    for at in _pieces(k, image, LANES * 3) if image.channels == 3 else ():
        red, green, blue = _planes(k, at)
        planes = [c.equals(0).choose(red, c.equals(1).choose(green, blue)) for c in order]
        _store_planes(k, at, planes)


def _by_histogram(k: Kernel, image: _Image) -> Iterator[tuple[Value, Value, Value, Value]]:
    """Gives each channel's (counts, lowest level, highest, table to change), then applies those."""
    c, pixels, count = image.channels, image.pixels, image.height * image.width
    counts, tables = k.stack(c * 256 * 8), k.stack(c * 256)
    for level in k.range(c * 256):
        k.store(counts + level * 8, k.constant(0))
        k.store(tables + level, level.to(U8))

    def levels(pixel: Value) -> list[Value]:
        return [k.load(pixels + pixel * c + plane, U8).to(I64) + plane * 256 for plane in range(c)]

    for pixel in k.range(count):
        for level in levels(pixel):
            k.store(counts + level * 8, k.load(counts + level * 8) + 1)
    for channel in k.range(c):
        low, high = k.variable(255), k.variable(0)
        for level in k.range(256):
            with k.when(k.load(counts + (channel * 256 + level) * 8) > 0):
                low.set(low.get().at_most(level))
                high.set(level)
        with k.when(low.get() < high.get()):
            yield counts + channel * 256 * 8, low.get(), high.get(), tables + channel * 256
    for pixel in k.range(count):
        for plane, level in enumerate(levels(pixel)):
            k.store(pixels + pixel * c + plane, k.load(tables + level, U8))


def autocontrast(k: Kernel, image: _Image, terms: Value) -> None:
    for _counts, low, high, table in _by_histogram(k, image):
        gain = k.constant(255, F64) / (high - low).to(F64)
        for level in k.range(256):
            k.store(table + level, _clipped(level.to(F64) * gain - low.to(F64) * gain).to(U8))


def equalize(k: Kernel, image: _Image, terms: Value) -> None:
    for counts, _low, high, table in _by_histogram(k, image):
        step = (image.height * image.width - k.load(counts + high * 8)) // 255
        with k.when(step > 0):
            below = Variable(step // 2)
            for level in k.range(256):
                k.store(table + level, (below.get() // step).at_most(255).to(U8))
                below.add(k.load(counts + level * 8))


def scratch_bytes(height: np.ndarray, width: np.ndarray, channels: int) -> np.ndarray:
    return (height * width + width + 4 * (width + 2 * MAX_RADIUS)) * channels + 3 * _SLACK


def sharpness(k: Kernel, image: _Image, terms: Value) -> None:
    """Blends with a 3 x 3 smoothing, which leaves the outermost pixels as they are."""
    c, pixels, h, w, old = image
    stride, inner, factor = w * c, (w - 2) * c, k.load(terms, F64).to(F32)
    line = old + h * stride + _SLACK
    k.leave_if(w < 3)
    k.copy(old, pixels, h * stride)
    for y in k.range(h - 2):
        for x in k.steps(inner, _LINE_LANES):
            near = [
                floats(k.load(old + (y + down) * stride + x + across * c, U8, _LINE_LANES))
                for down in range(3)
                for across in range(3)
            ]
            smooth = floats(sum(near, near[4] * 4) * (1 / 13) + 0.5)
            k.store(line + x, _blend(smooth, near[4], factor).to(U8))
        k.copy(pixels + (y + 1) * stride + c, line, inner)


def _reflected(at: Value, size: Value) -> Value:
    period = (size * 2 - 2).at_least(1)
    at = at.at_least(-at) % period
    return at.at_most(period - at)


def blur(k: Kernel, image: _Image, terms: Value) -> None:
    """Its terms, down then across: a radius, and where float32 weights lie, centre first."""
    c, pixels, h, w, old = image
    down, down_weights, across, across_weights = k.fields(terms, 4)
    stride, lines = w * c, k.stack(16 * (MAX_RADIUS + 1))
    line = old + h * stride + _SLACK
    sums = line + stride + _SLACK + MAX_RADIUS * c * 4
    k.copy(old, pixels, h * stride)

    def weighed(radius: Value, weights: Value, tap: Callable[[Value, int], Value]) -> Value:
        total = Variable(tap(k.constant(0), 0) * k.load(weights, F32))
        for far in k.range(radius + 1, k.constant(1)):
            total.add((tap(far, 0) + tap(far, 1)) * k.load(weights + far * 4, F32))
        return total.get()

    def above_or_below(x: Value, far: Value, side: int) -> Value:
        return floats(k.load(k.load(lines + far * 16 + side * 8) + x, U8, _LINE_LANES))

    def beside(x: Value, far: Value, side: int) -> Value:
        return k.load(sums + (x + (far if side else -far) * c) * 4, F32, _LINE_LANES)

    for y in k.range(h):
        for far in k.range(down + 1):
            for side, at in enumerate((y - far, y + far)):
                k.store(lines + far * 16 + side * 8, old + _reflected(at, h) * stride)
        for x in k.steps(stride, _LINE_LANES):
            k.store(sums + x * 4, weighed(down, down_weights, functools.partial(above_or_below, x)))
        for far in k.range(across):
            for at in (-far - 1, w + far):
                k.store(sums + at * c * 4, k.load(sums + _reflected(at, w) * c * 4, F32, c))
        for x in k.steps(stride, _LINE_LANES):
            total = weighed(across, across_weights, functools.partial(beside, x))
            k.store(line + x, _clipped(total + 0.5).to(U8))
        k.copy(pixels + y * stride, line, stride)


def _linear(near: Sequence[Value], part: Value) -> Value:
    return (near[1] - near[0]) * part + near[0]


def _cubic(near: Sequence[Value], part: Value) -> Value:
    before, left, right, after = near
    cubed = left - before + after - right
    squared = before - left - cubed
    return ((cubed * part + squared) * part + (right - before)) * part + left


def warp(interpolation: str, k: Kernel, image: _Image, terms: Value) -> None:
    """An affine map. The terms are x by column, by row and at 0, the same for y, and the fill."""
    c, pixels, h, w, old = image
    *matrix, fill_at = k.fields(terms, 7)
    if interpolation == "nearest":  # Pillow picks its pixels with 16 bits after the point.
        matrix = [(term + 2**15) & -(2**16) for term in matrix]
    x_by_column, x_by_row, first_x, y_by_column, y_by_row, first_y = matrix
    stride, fill = w * c, k.load(fill_at, U8, c)
    k.copy(old, pixels, h * stride)

    taps, between = (2, _linear) if interpolation == "bilinear" else (4, _cubic)
    wide = max(4, c)  # the lanes of one tap
    line, patch = wide * taps, k.stack(wide * taps * taps)

    def first_tap(at: Value) -> tuple[Value, Value]:
        at = at - (1 << _POINT - 1)
        part = floats((at >> _POINT - 24) & 2**24 - 1) * 2.0**-24
        return at.shift_signed(_POINT) - (taps // 2 - 1), part

    def pixel(x: Value, y: Value) -> Value:
        if interpolation == "nearest":
            return k.load(old + (y >> _POINT) * stride + (x >> _POINT) * c, U8, c)
        (left, across), (top, down) = first_tap(x), first_tap(y)
        corner, step = Variable(old + top * stride + left * c), Variable(stride)
        with k.when((left | top | (w - taps - left) | (h - taps - top)) < 0):
            for i in k.range(taps):  # Past an edge, the last pixel repeats.
                start = old + (top + i).at_least(0).at_most(h - 1) * stride
                for j in range(taps):
                    at = start + (left + j).at_least(0).at_most(w - 1) * c
                    k.store(patch + i * line + j * c, k.load(at, U8, wide))
            corner.set(patch)
            step.set(k.constant(line))
        near = jit.join([k.load(corner.get() + step.get() * i, U8, line) for i in range(taps)])
        lanes = np.add.outer(np.arange(taps) * line, np.arange(wide)).ravel()
        lines = between([floats(near.pick((lanes + j * c).tolist())) for j in range(taps)], across)
        value = between([lines.pick(range(i, i + wide)) for i in range(0, line, wide)], down)
        return _clipped(value).to(U8).pick(range(c))

    for row in k.range(h):
        x, y = Variable(first_x + row * x_by_row), Variable(first_y + row * y_by_row)
        for column in k.range(w):
            target = pixels + row * stride + column * c
            inside = (x.get() >> _POINT < w) & (y.get() >> _POINT < h)  # Negatives become huge.
            with k.when(inside):
                k.store(target, pixel(x.get(), y.get()))
            with k.when(~inside):
                k.store(target, fill)
            x.add(x_by_column)
            y.add(y_by_column)


_WARPS = ("nearest", "bilinear", "bicubic")
_TONES = brightness, contrast, saturation, hue, posterize, solarize, autocontrast, equalize
_KERNELS: dict[str, Callable[..., None]] = {
    **{body.__name__: body for body in (*_TONES, solarize_add, permute, sharpness, blur)},
    **{name: functools.partial(warp, name) for name in _WARPS},  # last, for `move`
}
_CODES = {name: code for code, name in enumerate(_KERNELS, 1)}
_WORDS = 8  # of a call: a kernel's code, or 0 for none, and its terms


@jit.compiled(5, exact=True)
def _kernel(name: str, channels: int, k: Kernel, *arguments: Value) -> None:
    *image, terms = arguments
    _KERNELS[name](k, _Image(channels, *image), terms)


@jit.compiled(6)
def _runner(names: frozenset[str], channels: int, k: Kernel, *arguments: Value) -> None:
    images, sizes, count, calls, turns, scratch = arguments
    for row in k.range(count):
        image = k.load(images + row * 8), *k.fields(sizes + row * 16, 2)
        for turn in k.range(turns):
            call = calls + (row * turns + turn) * (8 * _WORDS)
            for name in sorted(names):
                with k.when(k.load(call).equals(_CODES[name])):
                    k.call(_kernel(name, channels), *image, scratch, call + 8)


class KernelStage(Stage):
    """Gives each image its own list of kernels, and runs them all in one native call.

    Each row has `turns` places for a kernel. `held` keeps alive what their terms point to.
    """

    def __init__(self, job: Job, turns: int = 1) -> None:
        self._sizes, self._channels = np.ascontiguousarray(job.sizes), job.channels
        self._scratch = int(scratch_bytes(job.sizes[:, 0], job.sizes[:, 1], job.channels).max())
        self._calls = np.zeros((len(job.sizes), turns, _WORDS), np.int64)
        self._names, self.held = frozenset[str](), list[np.ndarray]()
        self._warps = job.warps  # The job itself holds its stages.

    def call(self, name: str, where: np.ndarray, *terms: Any) -> None:
        """Runs a kernel `where`, [rows, turns] or [rows]. Terms broadcast to that shape."""
        self._names |= {name}
        calls = self._calls[:, 0] if where.ndim == 1 else self._calls
        for word, term in enumerate(map(np.asarray, (_CODES[name], *terms))):
            table = calls.view(np.float64) if term.dtype.kind == "f" else calls
            np.copyto(table[..., word], term, where=where)

    def warp(self, name: str, where: np.ndarray, matrix: np.ndarray, fill: Any) -> None:
        """`matrix` [..., 2, 3] takes an output's (x, y, 1) to the input's x and y."""
        self._warps.append((name, where, matrix, fill))
        matrix = matrix.copy()
        matrix[..., 2] += (matrix[..., 0] + matrix[..., 1]) / 2  # the first pixel's centre
        fixed = np.floor(matrix * 2.0**_POINT).astype(np.int64)
        self.held.append(colour := np.full(self._channels, fill, np.uint8))
        terms = np.moveaxis(fixed.reshape(*where.shape, 6), -1, 0)
        self.call(name, where, *terms, colour.ctypes.data)

    def absorb(self, following: Stage) -> bool:
        if isinstance(following, KernelStage):
            self._calls = np.concatenate([self._calls, following._calls], 1)
            self._names |= following._names
            self.held += following.held
        return isinstance(following, KernelStage)

    def __call__(self, images: Any, run: slice, failures: batch.Failures) -> Any:
        if isinstance(images, np.ndarray):
            starts = images.ctypes.data + images.strides[0] * np.arange(len(images))
        else:
            starts = np.array([image.ctypes.data for image in images], np.int64)
        calls, scratch = self._calls[run], fused.scratch(self._scratch)
        runner = _runner(self._names, self._channels)
        runner(starts, self._sizes[run], len(images), calls, calls.shape[1], scratch.address)
        return images

    def move(self, mask: np.ndarray, row: int, fill: int = FILL) -> np.ndarray:
        for call in self._calls[row]:
            if call[0] >= _CODES[_WARPS[0]]:
                mask, terms = mask.copy(), call[1:].copy()
                pixel = np.full(mask.shape[2:], fill, mask.dtype)
                terms[-1], scratch = pixel.ctypes.data, fused.scratch(mask.nbytes)
                _kernel("nearest", pixel.nbytes)(mask, *mask.shape[:2], scratch.address, terms)
        return mask
