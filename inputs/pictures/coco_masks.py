"""COCO's `segmentation` of one object, as JSON: polygons, or run lengths down the columns."""

import json
from typing import Any

import numpy as np

from towerfeed.inputs.base.checks import optional

MAX_OUTLINE = 2**20  # pixels round a polygon, for each of which pycocotools allocates 80 bytes


def decode(text: bytes, size: tuple[int, int]) -> np.ndarray:
    """uint8 [height, width] of 0 and 1, as pycocotools gives. Raises ValueError with the cause."""
    mask = np.zeros(size, np.uint8, "F")
    paint(mask, text, 1)
    return mask


def paint(mask: np.ndarray, text: bytes, bits: int) -> None:
    """Sets these bits in the object's pixels. `mask` is uint8, in Fortran's order."""
    try:
        parts = _parts(json.loads(text), mask.shape)
    except (json.JSONDecodeError, TypeError, KeyError, OverflowError, RecursionError):
        raise ValueError("it is not the JSON of polygons, nor of `size` and `counts`") from None
    for counts in parts:
        if counts.min(initial=0) < 0 or counts.sum(dtype=np.float64) != mask.size:
            raise ValueError(f"its run lengths do not add up to the {mask.size} pixels")
        inner = counts[1 : len(counts) // 2 * 2]
        values = np.zeros(len(inner), np.uint8)
        values[::2] = bits
        span = values.repeat(inner)
        mask.ravel("F")[counts[0] : counts[0] + len(span)] |= span


def _parts(segmentation: Any, size: tuple[int, ...]) -> list[np.ndarray]:
    """The run lengths of each part."""
    if isinstance(segmentation, dict):
        if (own := tuple(segmentation["size"])) != size:
            raise ValueError(f"its size is {own}, but the upright image has {size}")
        counts = segmentation["counts"]
        if isinstance(counts, str):
            return [_expanded(counts.encode())]
        return [np.fromiter(counts, np.int64)]
    polygons = [np.fromiter(polygon, np.float64) for polygon in segmentation]
    polygons = [polygon for polygon in polygons if len(polygon) >= 6]  # Fewer enclose nothing.
    for polygon in polygons:  # pycocotools' C code trusts its input.
        if not np.abs(polygon).max() <= MAX_OUTLINE:
            raise ValueError(f"a polygon has a number that is not finite, or past {MAX_OUTLINE}")
        if np.abs(polygon[2:] - polygon[:-2]).sum() > MAX_OUTLINE:
            raise ValueError(f"a polygon's outline is longer than {MAX_OUTLINE} pixels")
    drawn: Any = polygons and optional("pycocotools.mask", "detection").frPyObjects(polygons, *size)
    return [_expanded(part["counts"]) for part in drawn]


def _expanded(text: bytes) -> np.ndarray:
    """Compressed run lengths: signed numbers, five bits a character, lowest first.

    From the fourth on, each is the difference from the last but one.
    """
    digits = np.frombuffer(text, np.uint8).astype(np.int64) - 48
    ends = np.flatnonzero(digits < 32)
    lengths = np.diff(ends, prepend=-1)
    if not len(ends) or digits[-1] >= 32 or (digits >> 6).any() or lengths.max() > 7:
        raise ValueError("its `counts` are not compressed run lengths")
    starts = ends - lengths + 1
    places = np.arange(len(digits)) - starts.repeat(lengths)
    counts = np.add.reduceat((digits & 31) << 5 * places, starts)
    counts -= (digits[ends] >> 4 & 1) << 5 * lengths
    counts[1::2], counts[2::2] = counts[1::2].cumsum(), counts[2::2].cumsum()
    return counts
