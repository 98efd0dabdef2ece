"""What a uint8 pixel becomes in the output: itself, or a normalised float."""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np
import numpy.typing as npt

from towerfeed.inputs.native import jit
from towerfeed.inputs.native.jit import F32, I16, I32, U8, Kernel, Value

FLOATS = ("float32", "float16", "bfloat16")
_PIXELS = 16  # a vector


@dataclasses.dataclass(frozen=True)
class Normalization:
    """`(x / 255 - mean) / std`, with one number for all channels or a tuple of one for each.

    It is computed as `x * gain + offset`, rounded to float32 after each operation and then to
    the output's type, so it is the same on every CPU.
    """

    mean: npt.ArrayLike = 0.0
    std: npt.ArrayLike = 1.0


@functools.lru_cache(64)
def terms(levels: Normalization, channels: int) -> np.ndarray:
    """float32 [2, channels]: the gains and the offsets."""
    mean, std = (np.full(channels, given, np.float64) for given in (levels.mean, levels.std))
    found = np.array([1 / (255 * std), 0 - mean / std], np.float32)
    found.flags.writeable = False
    return found


def to_bfloat16(value: Value) -> Value:
    bits = value.view(I32, value.lanes)
    return ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(I16)


def to_float16(value: Value) -> Value:
    """Rounds to the nearest, ties to even. Not every CPU has an instruction for it."""
    lanes = value.lanes
    bits = value.view(I32, lanes)
    size = bits & 0x7FFFFFFF
    normal = ((size + (0xFFF - (112 << 23)) + ((size >> 13) & 1)) >> 13).at_most(0x7C00)
    # The last bit of 0.5 is worth 2 ** -24, as is that of the smallest float16.
    tiny = (size.view(F32, lanes) + 0.5).view(I32, lanes) - (126 << 23)
    return ((size < 113 << 23).choose(tiny, normal) | ((bits >> 16) & 0x8000)).to(I16)


@jit.compiled(4, exact=True)
def writer(channels: int, dtype: np.dtype, planar: bool, k: Kernel, *arguments: Value) -> None:
    """Writes a uint8 HWC image of `count` pixels."""
    pixels, count, target, terms = arguments
    narrow = {"float16": to_float16, "bfloat16": to_bfloat16}.get(dtype.name, lambda value: value)
    planes, size = channels if planar else 1, dtype.itemsize
    if dtype != np.uint8:
        gains, offsets = (k.load(terms + 4 * channels * at, F32, channels) for at in range(2))

    def write(at: Value, run: int, plane: int, store: Callable[[Value, Value], None]) -> None:
        loaded = k.load(pixels + at * channels, U8, run * channels)
        lanes = range(plane, run * channels, planes)
        start = target + (count * plane + at * (channels // planes)) * size
        for part in range(0, len(lanes), _PIXELS):
            value = loaded.pick(lanes[part : part + _PIXELS])
            if dtype != np.uint8:
                of = [lane % channels for lane in lanes[part : part + _PIXELS]]
                value = value.to(I32).to(F32, True) * gains.pick(of) + offsets.pick(of)
            store(start + part * size, narrow(value))

    # Batches outgrow the cache, so they go straight past it, where their alignment allows.
    aligned = ((target | (count * size if planes > 1 else 0)) & 15).equals(0)
    for plane in range(planes):
        for condition, store in ((aligned, k.stream), (~aligned, k.store)):
            with k.when(condition):
                for run in k.range(count // _PIXELS):
                    write(run * _PIXELS, _PIXELS, plane, store)
        for at in k.range(count, count & -_PIXELS):
            write(at, 1, plane, k.store)
