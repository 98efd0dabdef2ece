"""Users' functions as bytes for another process: by name where that works, else by value."""

import contextlib
import copy
import dis
import functools
import io
import mmap
import os
import pickle
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import cloudpickle
import numpy as np

T = TypeVar("T")

_LARGE = 2**20
_MEMOISED: Any = type(functools.cache(len))


class Portable(Generic[T]):
    """Lets plain pickle take a lambda, a closure or a notebook's function. Calls go to `fn`.

    What the main script defines goes by value, since the reader may be another program.
    """

    def __init__(self, fn: Callable[..., T], name: str = "The function") -> None:
        self.fn, self.name = fn, name

    def __call__(self, *arguments: Any, **options: Any) -> T:
        return self.fn(*arguments, **options)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Portable[T]":
        return Portable(copy.deepcopy(self.fn, memo), self.name)

    def __reduce__(self) -> tuple[Any, ...]:
        return _portable, (pickled(self.fn, self.name, not script_globals(self.fn)), self.name)


class HoldsFunction:
    """Lets plain pickle take an object whose attribute `fn` is a lambda or a closure."""

    def __getstate__(self) -> dict[str, Any]:
        fn = vars(self)["fn"]
        return vars(self) | {"fn": Portable(fn) if "<" in getattr(fn, "__qualname__", "") else fn}

    def __setstate__(self, state: dict[str, Any]) -> None:
        fn = state["fn"]
        vars(self).update(state, fn=fn.fn if isinstance(fn, Portable) else fn)


def _portable(sent: bytes, name: str) -> Portable[Any]:
    return Portable(pickle.loads(sent), name)


class _ByName(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        return (Portable, (value.fn, value.name)) if type(value) is Portable else NotImplemented


def _importable(function: Any) -> bool:
    return function.__module__ != "__main__" and "<locals>" not in function.__qualname__


def _memoised(fn: Callable[..., T], options: dict[str, Any]) -> Callable[..., T]:
    """`functools.cache` would pickle by name. Each process fills a cache of its own."""
    return functools.lru_cache(**options)(fn)


class _ByValue(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is Portable:
            return Portable, (value.fn, value.name)
        if type(value) is _MEMOISED and not _importable(value):
            return _memoised, (value.__wrapped__, value.cache_parameters())
        if type(value) is np.memmap and isinstance(value.base, mmap.mmap) and value.filename:
            mode, order = "r+" if value.mode == "w+" else value.mode, "CF"[np.isfortran(value)]
            if mode != "c":  # Then the file has all that the array has, and may be of any size.
                file = os.fspath(value.filename), value.dtype, mode, value.offset
                return np.memmap, (*file, value.shape, order)
        return super().reducer_override(value)


def by_value(function: object) -> bytes:
    """As `pickled`, with no other way. It raises whatever pickling does."""
    stream = io.BytesIO()
    _ByValue(stream, pickle.HIGHEST_PROTOCOL).dump(function)
    return stream.getvalue()


def pickled(
    function: object,
    name: str,
    by_name: bool = True,
    buffers: list[pickle.PickleBuffer] | None = None,
) -> bytes:
    """What a process is sent. If the way that `by_name` chooses fails, the other is taken.

    `name` is what messages call the user's part of it. With `buffers`, large arrays are added to
    that list and left out, for `pickle.loads(buffers=)`. Raises ValueError.
    """
    errors, apart = {}, list[pickle.PickleBuffer]()

    def in_band(buffer: pickle.PickleBuffer) -> bool:
        if buffers is None or buffer.raw().nbytes < _LARGE:
            return True
        apart.append(buffer)
        return False

    for pickler in (_ByName, _ByValue) if by_name else (_ByValue, _ByName):
        try:
            apart.clear()
            stream = io.BytesIO()
            pickler(stream, pickle.HIGHEST_PROTOCOL, buffer_callback=in_band).dump(function)
            if buffers is not None:
                buffers.extend(apart)
            return stream.getvalue()
        except Exception as error:  # `__reduce__` may raise anything.
            errors[pickler] = str(error)
    raise ValueError(
        f"{name} cannot be sent to processes ({errors[_ByValue]}). It may hold no open file or "
        "lock: open those when they are used, or pass processes=0."
    )


_classes: "weakref.WeakValueDictionary[int, type]" = weakref.WeakValueDictionary()


def _same_class(number: int) -> type:
    return _classes[number]


class _Copying(_ByValue):
    """Read where it was written, a class that went by value would overwrite its own methods."""

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, type):
            return super().reducer_override(value)
        _classes[id(value)] = value
        return _same_class, (id(value),)


def copied(function: T, name: str) -> T:
    """A copy such as a process gets, but with the same classes and arrays. Raises ValueError.

    A script's function gets globals of its own, in which it may open a file.
    """
    for pickler in _Copying, _ByName:
        stream, arrays = io.BytesIO(), list[pickle.PickleBuffer]()
        with contextlib.suppress(Exception):
            pickler(stream, pickle.HIGHEST_PROTOCOL, buffer_callback=arrays.append).dump(function)
            return pickle.loads(stream.getbuffer(), buffers=arrays)
    pickled(function, name)  # It says why it cannot be sent, unless only processes can read it.
    return function


class _Search(_ByValue):
    """Meets all that would go by value, and notes which of the script's globals that uses."""

    def __init__(self, sink: Any) -> None:
        super().__init__(sink, pickle.HIGHEST_PROTOCOL)
        self.script, self.names = vars(sys.modules["__main__"]), set[str]()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return int, ()  # It may be a mapped file of any size.
        if isinstance(value, (type, types.FunctionType)) and value.__module__ == "__main__":
            self.names.add(value.__qualname__.partition(".")[0])
        if isinstance(value, types.CodeType):
            reads = (op for op in dis.get_instructions(value) if op.opname == "LOAD_GLOBAL")
            if value.co_filename == self.script.get("__file__"):
                self.names.update(op.argval for op in reads)
        return super().reducer_override(value)


def script_globals(function: object) -> set[str]:
    """The names in the main script that `function` reaches, as far as it could go by value."""
    with open(os.devnull, "wb") as sink:
        search = _Search(sink)
        with contextlib.suppress(Exception):
            search.dump(function)
    return search.names & search.script.keys() - {"__name__", "__file__"}
