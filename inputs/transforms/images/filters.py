"""Kernels that read a pixel's surroundings, from a copy in scratch. Arguments are tones.py's."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from towerfeed.inputs.native.jit import F32, F64, U8, Kernel, Value, Variable
from towerfeed.inputs.transforms.images.tones import blend, clipped, floats

MAX_RADIUS = 255
POINT = 32  # The bits after the point, in a warp's coordinates.
_LANES = 32
_SLACK = 4 * _LANES  # Vectors may run past the end of a line.


def scratch_bytes(height: np.ndarray, width: np.ndarray, channels: int) -> np.ndarray:
    return (height * width + width + 4 * (width + 2 * MAX_RADIUS)) * channels + 3 * _SLACK


def sharpness(
    c: int, k: Kernel, pixels: Value, h: Value, w: Value, terms: Value, old: Value
) -> None:
    """Blends with a 3 x 3 smoothing, which leaves the outermost pixels as they are."""
    stride, inner, factor = w * c, (w - 2) * c, k.load(terms, F64).to(F32)
    line = old + h * stride + _SLACK
    k.leave_if(w < 3)
    k.copy(old, pixels, h * stride)
    for y in k.range(h - 2):
        for x in k.steps(inner, _LANES):
            near = [
                floats(k.load(old + (y + down) * stride + x + across * c, U8, _LANES))
                for down in range(3)
                for across in range(3)
            ]
            smooth = floats(sum(near, near[4] * 4) * (1 / 13) + 0.5)
            k.store(line + x, blend(smooth, near[4], factor).to(U8))
        k.copy(pixels + (y + 1) * stride + c, line, inner)


def _reflected(at: Value, size: Value) -> Value:
    period = (size * 2 - 2).at_least(1)
    at = at.at_least(-at) % period
    return at.at_most(period - at)


def blur(c: int, k: Kernel, pixels: Value, h: Value, w: Value, terms: Value, old: Value) -> None:
    """Its terms, down then across: a radius, and where float32 weights lie, centre first."""
    down, down_weights, across, across_weights = k.fields(terms, 4)
    stride, lines = w * c, k.stack(16 * (MAX_RADIUS + 1))
    line = old + h * stride + _SLACK
    sums = line + stride + _SLACK + MAX_RADIUS * c * 4
    k.copy(old, pixels, h * stride)

    def weighed(radius: Value, weights: Value, tap: Callable[[Value, int], Value]) -> Value:
        total = Variable(tap(k.constant(0), 0) * k.load(weights, F32))
        for far in k.range(radius + 1, k.constant(1)):
            total.set(total.get() + (tap(far, 0) + tap(far, 1)) * k.load(weights + far * 4, F32))
        return total.get()

    def above_or_below(x: Value, far: Value, side: int) -> Value:
        return floats(k.load(k.load(lines + far * 16 + side * 8) + x, U8, _LANES))

    def beside(x: Value, far: Value, side: int) -> Value:
        return k.load(sums + (x + (far if side else -far) * c) * 4, F32, _LANES)

    for y in k.range(h):
        for far in k.range(down + 1):
            for side, at in enumerate((y - far, y + far)):
                k.store(lines + far * 16 + side * 8, old + _reflected(at, h) * stride)
        for x in k.steps(stride, _LANES):
            k.store(sums + x * 4, weighed(down, down_weights, functools.partial(above_or_below, x)))
        for far in k.range(across):
            for at in (-far - 1, w + far):
                k.store(sums + at * c * 4, k.load(sums + _reflected(at, w) * c * 4, F32, c))
        for x in k.steps(stride, _LANES):
            total = weighed(across, across_weights, functools.partial(beside, x))
            k.store(line + x, clipped(total + 0.5).to(U8))
        k.copy(pixels + y * stride, line, stride)


def _linear(near: Sequence[Value], part: Value) -> Value:
    return (near[1] - near[0]) * part + near[0]


def _cubic(near: Sequence[Value], part: Value) -> Value:
    before, left, right, after = near
    cubed = left - before + after - right
    squared = before - left - cubed
    return ((cubed * part + squared) * part + (right - before)) * part + left


def warp(
    interpolation: str,
    c: int,
    k: Kernel,
    pixels: Value,
    h: Value,
    w: Value,
    terms: Value,
    old: Value,
) -> None:
    """An affine map. The terms are x by column, by row and at 0, the same for y, and the fill."""
    *matrix, fill_at = k.fields(terms, 7)
    if interpolation == "nearest":  # Pillow picks its pixels with 16 bits after the point.
        matrix = [(term + 2**15) & -(2**16) for term in matrix]
    x_by_column, x_by_row, first_x, y_by_column, y_by_row, first_y = matrix
    stride, fill = w * c, k.load(fill_at, U8, c)
    k.copy(old, pixels, h * stride)

    def taps(at: Value, size: Value) -> tuple[list[Value], Value]:
        at = at - (1 << POINT - 1)
        steps = range(2) if interpolation == "bilinear" else range(-1, 3)
        places = [(at.shift_signed(POINT) + step).at_least(0).at_most(size - 1) for step in steps]
        return places, floats((at >> POINT - 24) & 2**24 - 1) * 2.0**-24

    def pixel(x: Value, y: Value) -> Value:
        if interpolation == "nearest":
            return k.load(old + (y >> POINT) * stride + (x >> POINT) * c, U8, c)
        (columns, across), (rows, down) = taps(x, w), taps(y, h)
        between = _linear if interpolation == "bilinear" else _cubic
        lines = [
            between([floats(k.load(old + r * stride + at * c, U8, 4)) for at in columns], across)
            for r in rows
        ]
        return clipped(between(lines, down)).to(U8).pick(range(c))

    for row in k.range(h):
        x, y = Variable(first_x + row * x_by_row), Variable(first_y + row * y_by_row)
        for column in k.range(w):
            target = pixels + row * stride + column * c
            inside = (x.get() >> POINT < w) & (y.get() >> POINT < h)  # Negatives become huge.
            with k.when(inside):
                k.store(target, pixel(x.get(), y.get()))
            with k.when(~inside):
                k.store(target, fill)
            x.set(x.get() + x_by_column)
            y.set(y.get() + y_by_column)
