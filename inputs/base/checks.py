"""The checks of arguments that several entry points share."""

import importlib
import numbers
import os
from types import ModuleType
from typing import Any

from towerfeed.inputs.base.errors import DataError, MissingDataError
from towerfeed.inputs.base.extras import needs
from towerfeed.inputs.base.limits import MAX_SIDE


def integer(name: str, value: object, low: int | None = 0, high: int | None = None) -> int:
    """Returns `value` as an int in [low, high], or raises a ValueError that names the argument."""
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        number = int(value)
        if (low is None or number >= low) and (high is None or number <= high):
            return number
    bounds = "" if low is None else f" of {low} or more"
    if high is not None:
        bounds = f" from {low} to {high}"
    raise ValueError(f"{name} must be an integer{bounds}, not {value!r}.")


def sides(name: str, size: Any) -> tuple[int, int]:
    """(height, width) from one side or a pair."""
    height, width = size if isinstance(size, (tuple, list)) and len(size) == 2 else (size, size)
    return integer(name, height, 1, MAX_SIDE), integer(name, width, 1, MAX_SIDE)


def optional(module: str, extra: str) -> ModuleType:
    """Imports a module that only the named extra installs."""
    with needs(extra):
        return importlib.import_module(module)


def existing(path: str | os.PathLike[str], kind: str = "file") -> str:
    """Returns the absolute form of a local path, which must be a "file" or a "folder"."""
    full = os.path.abspath(os.path.expanduser(path))
    if not os.path.exists(full):
        raise MissingDataError(f"The {kind} {full} does not exist. Check the path.")
    if os.path.isdir(full) != (kind == "folder"):
        raise DataError(f"{full} is not a {kind}. Pass the path of the {kind} itself.")
    return full
