"""Whether a process can import the main script, and then finds the values that its parent has."""

import mmap
import pickle
import random
import re
import sys
import types
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

Digests = dict[str, str]  # by name in the main script; "" for a value that cannot be compared

_SCRIPT = "__main__", "__mp_main__"  # as its program and as a spawned process call it
_COMPARED = 2**20  # values, spread over a larger array
_GENERATORS = random.Random, np.random.RandomState, np.random.BitGenerator


def is_guarded() -> bool:
    """Whether the main script asks if it is `__main__`. If not, importing it would run it all."""
    try:
        text = Path(sys.modules["__main__"].__file__ or "").read_bytes()
    except (AttributeError, OSError):  # a notebook, or `python -c`
        return False
    return bool(re.search(rb"(?m)^[^#\n]*['\"]__(mp_)?main__['\"]", text))


def digests(names: Iterable[str]) -> Digests:
    """Of those that the script defines in this process."""
    script = vars(sys.modules["__main__"])
    return {name: _digest(script[name]) for name in names if name in script}


class _Describing(pickle.Pickler):
    """Writes the same bytes in any process for values that the same code made."""

    def persistent_id(self, value: Any) -> Any:
        if type(value) in (str, int, float, bytes, tuple, list, dict):
            return None
        if isinstance(value, _GENERATORS):  # As copies, all processes' would draw alike.
            raise pickle.PicklingError
        if isinstance(value, types.ModuleType):
            return value.__name__
        if isinstance(value, types.FunctionType):
            return value.__qualname__, value.__code__.co_firstlineno
        if isinstance(value, type) and value.__module__ in _SCRIPT:
            return value.__qualname__
        if isinstance(value, (set, frozenset)):
            return sorted(map(repr, value))
        if isinstance(value, np.ndarray):
            return value.dtype.str, value.shape, _content(value)
        if type(value).__name__ in ("Tensor", "Parameter"):  # Its pickle holds an address.
            return [value.numpy(force=True)]
        return None


def _content(array: np.ndarray) -> object:
    owner: Any = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if isinstance(owner, mmap.mmap):  # A file of any size is not read.
        return str(getattr(array, "filename", ""))
    some = array.flat[:: 1 + array.size // _COMPARED]
    return some.tolist() if array.dtype.hasobject else some.tobytes()


def _digest(value: object) -> str:
    if isinstance(value, type) and value.__module__ in _SCRIPT:
        public = {name: each for name, each in vars(value).items() if not name.startswith("_")}
        value = {name: each for name, each in public.items() if not hasattr(each, "__get__")}
    digest = xxhash.xxh3_128()
    try:
        _Describing(types.SimpleNamespace(write=digest.update)).dump(value)
    except Exception:  # a lock, or an open file
        return ""
    return digest.hexdigest()
