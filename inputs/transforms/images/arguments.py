"""Checks of the steps' arguments. Equal arguments come out equal, however they were written."""

import enum
import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from towerfeed.inputs.base import checks
from towerfeed.inputs.base.messages import warn


class InterpolationMode(enum.Enum):
    """Steps also take these as strings, torchvision's own enum, and Pillow's constants."""

    NEAREST = "nearest"
    BILINEAR = "bilinear"
    BICUBIC = "bicubic"


Size = int | Sequence[int]
Numbers = npt.ArrayLike
Interpolation = str | int | enum.Enum

_SPELLINGS = {0: "nearest", 2: "bilinear", 3: "bicubic", "nearest-exact": "nearest"}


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
    if antialias is False:
        warn("antialias=False is ignored: resizing is always antialiased, as Pillow's is.")
    return {"interpolation": interpolation(given, "bilinear", "bicubic"), "antialias": True}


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
