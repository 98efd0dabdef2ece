"""Checks of the steps' arguments. Equal arguments come out equal, however they were written."""

import enum
import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from towerfeed.inputs.base import checks
from towerfeed.inputs.base.limits import MAX_SIDE
from towerfeed.inputs.base.messages import warn


class InterpolationMode(enum.Enum):
    """Steps also take these as strings, torchvision's own enum, and Pillow's constants.

    Both NEAREST and NEAREST_EXACT are Pillow's: the pixel under the new one's centre.
    """

    NEAREST = "nearest"
    NEAREST_EXACT = "nearest-exact"
    BILINEAR = "bilinear"
    BICUBIC = "bicubic"
    LANCZOS = "lanczos"


Size = int | Sequence[int]
Numbers = npt.ArrayLike
Interpolation = str | int | enum.Enum

_SPELLINGS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic", "nearest-exact": "nearest"}


def store(step: object, **fields: Any) -> None:
    """Sets fields of a frozen dataclass."""
    vars(step).update(fields)


def choice(name: str, given: Any, *known: object) -> Any:
    if given not in known:
        raise ValueError(f"{name} must be one of {known}, not {given!r}.")
    return given


def interpolation(given: Any, *known: str) -> str:
    value = getattr(given, "value", given)
    name = _SPELLINGS.get(value, value) if isinstance(value, (int, str)) else None
    if name not in known:
        raise ValueError(f"interpolation must be one of {known}, not {given!r}.")
    return str(name)


def resizing(given: Any, antialias: bool | None) -> dict[str, Any]:
    name = interpolation(given, "nearest", "bilinear", "bicubic", "lanczos")
    if antialias is False and name != "nearest":
        warn("antialias=False is ignored: resizing is always antialiased, as Pillow's is.")
    return {"interpolation": name, "antialias": True}


def size(given: Any) -> tuple[int, int]:
    one = isinstance(given, (list, tuple)) and len(given) == 1
    return checks.sides("size", given[0] if one else given)


def floats(name: str, given: Any, low: float = -math.inf, high: float = math.inf) -> Any:
    """A tuple, from one number or several."""
    items = np.ravel(np.asarray(given, object)).tolist()
    real = all(isinstance(x, numbers.Real) and math.isfinite(x) for x in items)
    if not (items and real and low <= min(items) and max(items) <= high):
        bounds = f" from {low:g} to {high:g}" if high < math.inf else f" of {low:g} or more"
        bounds = bounds if low > -math.inf else ""
        raise ValueError(f"{name} must be made of finite numbers{bounds}, not {given!r}.")
    return tuple(map(float, items))


def number(name: str, given: Any, low: float, high: float) -> float:
    if np.ndim(given):
        raise ValueError(f"{name} must be one number, not {given!r}.")
    return floats(name, given, low, high)[0]


def interval(name: str, given: Any, low: float, high: float) -> tuple[float, float]:
    ends = floats(name, given, low, high)
    if len(ends) != 2 or ends[0] > ends[1]:
        raise ValueError(f"{name} must be (low, high) with low <= high, not {given!r}.")
    return ends


def fill(given: Any) -> tuple[int, ...]:
    return tuple(map(int, floats("fill", 0 if given is None else given, 0, 255)))


def padding(given: Any, colour: Any, mode: str) -> dict[str, Any]:
    """`padding` becomes (left, top, right, bottom)."""
    widths = given if isinstance(given, (list, tuple)) else [given or 0]
    if len(widths) not in (1, 2, 4):
        raise ValueError(f"padding must be 1, 2 or 4 widths, not {given!r}.")
    choice("padding_mode", mode, "constant", "edge", "reflect", "symmetric")
    widths = tuple(checks.integer("padding", width, 0, MAX_SIDE) for width in widths)
    return {"padding": widths * (4 // len(widths)), "fill": fill(colour)}
