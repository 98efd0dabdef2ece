"""The keys under which a function's results are stored. docs/reference/cache-keys.md has the rules.

A key follows all that can change the results, and nothing that differs between processes.
"""

from __future__ import annotations

import builtins
import collections
import contextlib
import contextvars
import copyreg
import dataclasses
import enum
import importlib
import importlib.util
import inspect
import marshal
import sys
import types
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import xxhash

from towerfeed.inputs.base.errors import UnknownContent
from towerfeed.inputs.rows import packages
from towerfeed.inputs.rows.bytecode import Code, Import, Item, Use
from towerfeed.inputs.rows.contents import content_of

_ATOMS = {type(None), type(...), bool, int, float, complex, str, bytes}
_RUN, _ARRAY_BYTES = 256, 2**22  # items and bytes that are hashed at a time
_VOCABULARY = 100  # entries, at the least
_MISSING = ("missing",)
# Classes, and modules of classes, whose pickled form is all their content.
_VALUES = {
    *(f"builtins.{name}" for name in ("bytearray", "range", "slice", "dict", "list", "tuple")),
    *(f"builtins.{name}" for name in ("str", "bytes", "int", "float")),
    *("array", "collections", "datetime", "decimal", "fractions", "operator", "uuid", "zoneinfo"),
    *("functools.partial", "re.Pattern", "_regex.Pattern", "string.Template"),
    "numpy.dtype",
}
_RECORDS = {"types.SimpleNamespace", "argparse.Namespace"}
_SOURCE = "towerfeed.inputs.sources.source.Source"
# What Python notes in a class by itself, some of it only once the class is used or pickled.
_CLASS_NOTES = {
    *("__module__", "__qualname__", "__doc__", "__dict__", "__weakref__", "__firstlineno__"),
    *("__static_attributes__", "__slotnames__", "__slots__", "__abstractmethods__", "_abc_impl"),
    *("__annotations__", "__annotate_func__", "__annotations_cache__", "__orig_bases__"),
    *("__parameters__", "__dataclass_fields__", "__dataclass_params__"),
}
# A function's name and docstring count only for code that has one of these words.
_READERS = {"__name__": "__name__", "__doc__": "__doc__", "getdoc": "__doc__"}
_sources: contextvars.ContextVar[tuple[int, ...]] = contextvars.ContextVar("sources", default=())


def function_key(fn: Callable[..., object], version: object = None) -> str:
    """A hash of `version`, the code that `fn` reaches, and what that captures, as they are now.

    Raises:
        UnknownContent: It captures something whose content cannot be known, and `version` is None.
    """
    try:
        own = value_key(version)
    except UnknownContent:
        raise ValueError(f"version must be a number or a string, not {version!r}.") from None
    try:
        key = _Walk(strict=version is None).key(fn, "the function")
    except UnknownContent as error:
        raise UnknownContent(
            f"{error}. Pass version=1 with the function, and change it whenever that changes"
        ) from None
    return value_key([key, own])


def value_key(value: object, name: str = "the value") -> str:
    """A hash of anything that a function may capture. Raises UnknownContent, which uses `name`."""
    return _Walk(strict=True).key(value, name).hex()


def _hash(*parts: Any) -> bytes:
    """Of atoms, and lists and tuples of them. Later formats also write which objects are shared."""
    return xxhash.xxh3_128_digest(marshal.dumps(parts, 2))


def _names(kind: type) -> set[str]:
    """The modules and full names of a class and its bases."""
    modules = [(str(base.__module__), base.__name__) for base in kind.__mro__]
    return {each for module, name in modules for each in (module, f"{module}.{name}")}


def _is_record(value: object) -> bool:
    return dataclasses.is_dataclass(type(value)) or bool(_names(type(value)) & _RECORDS)


def _has_own_class(value: object) -> bool:
    """Whether its class is the user's or ours, and so keeps no state out of sight."""
    name = packages.installed_name(type(value))
    return name is None or name.release == packages.TOWERFEED


def _is_vocabulary(table: Mapping[Any, Any]) -> bool:
    """Its numbers are its order. Tokenizers list theirs differently in each process."""
    numbered = len(table) >= _VOCABULARY and {int}.issuperset(map(type, table.values()))
    return numbered and len(set(table.values())) == len(table)


def _in_order(items: Collection[Any]) -> list[Any] | None:
    kinds = set(map(type, items))
    return sorted(items) if kinds in ({str}, {int}, {bytes}) else None


class _Installed(NamedTuple):
    """An installed module, which need not have been imported."""

    name: str
    release: str


class _Walk:
    """One key's pass over all that a value reaches.

    Functions, classes and modules may all refer to one another. So each is given a number where
    it is first met, and is read later, once.

    Args:
        strict: Whether to refuse what has no known content. Else only its class counts.
        within: The ids of the containers that an outer walk is reading, outermost first.
    """

    def __init__(self, strict: bool, within: Iterable[int] = ()) -> None:
        self._strict = strict
        self._open = {each: depth for depth, each in enumerate(within)}
        self._done: dict[int, tuple[object, bytes]] = {}  # The object is kept, and so its id.
        self._tables: dict[int, bytes] = {}
        self._definitions: list[tuple[Any, str]] = []
        self._unordered = False
        self._where = ""
        self._notes: set[str] = set()

    def key(self, value: object, name: str) -> bytes:
        self._where = name
        try:
            parts = [self._digest(value)]
            for definition, where in self._definitions:  # It grows meanwhile.
                with self._at(where):
                    parts.append(self._define(definition))
        except RecursionError:
            raise UnknownContent(f"{self._where} is nested too deeply to be known") from None
        noted = [each for each, _ in self._definitions if not inspect.ismodule(each)]
        notes = [str(getattr(each, note)) for note in sorted(self._notes) for each in noted]
        return _hash(parts, notes)

    @contextlib.contextmanager
    def _at(self, where: str) -> Iterator[None]:
        outer, self._where = self._where, where
        yield
        self._where = outer

    def _unknown(self, what: str) -> None:
        if self._strict:
            raise UnknownContent(f"{self._where} holds {what}, whose content cannot be known")

    def _digest(self, value: Any, called: bool = False) -> bytes:
        """`called` is whether it is the `self` of a method."""
        if type(value) in _ATOMS:
            return _hash(value)
        if id(value) in self._open:
            return _hash("cycle", len(self._open) - self._open[id(value)])
        called = called and not isinstance(value, type)
        if id(value) in self._done and not called:
            return self._done[id(value)][1]
        self._open[id(value)] = len(self._open)
        digest = self._content(value, called)
        del self._open[id(value)]
        self._done[id(value)] = value, digest
        return digest

    def _all(self, tag: str, items: Iterable[object]) -> bytes:
        listed, digest = list(items), xxhash.xxh3_128(_hash(tag))
        for at in range(0, len(listed), _RUN):
            run = listed[at : at + _RUN]
            plain = _ATOMS.issuperset(map(type, run))
            digest.update(_hash(plain, run if plain else [self._digest(item) for item in run]))
        return digest.digest()

    def _any_order(self, items: Collection[object]) -> bytes:
        """Numbers would follow the order, so here each definition has a whole key of its own."""
        if (ordered := _in_order(items)) is not None:
            return self._all("sorted", ordered)
        outer, self._unordered = self._unordered, True
        digests = sorted(map(self._digest, items))
        self._unordered = outer
        return _hash("any order", digests)

    def _table(self, table: Mapping[Any, Any]) -> bytes:
        """A dict whose order does not count."""
        if (keys := _in_order(table)) is None:
            return self._any_order(list(table.items()))
        return _hash(self._all("table", keys), self._all("values", map(table.get, keys)))

    def _members(self, owner: str, members: Iterable[tuple[Any, Any]]) -> bytes:
        digests = []
        for name, value in members:
            with self._at(f"`{owner}.{name}`"):
                digests.append(self._all("member", [name, value]))
        return _hash(digests)

    def _content(self, value: Any, called: bool) -> bytes:
        kind = type(value)
        if kind in (list, tuple, _Installed):
            return self._all(kind.__name__, value)
        if kind in (dict, types.MappingProxyType):
            if _is_vocabulary(value):
                return self._table(value)
            return _hash(self._all("keys", value), self._all("values", value.values()))
        if issubclass(kind, (set, frozenset)):
            state = [kind, getattr(value, "__dict__", None)]
            return _hash(self._all("set", state), self._any_order(value))
        if kind is types.CodeType:
            code = Code(value)
            steps = self._all("code", (part for each in code.instructions for part in each[:2]))
            return _hash(sys.version_info[:2], code.signature, code.handlers, steps)
        if issubclass(kind, (types.FunctionType, type, types.ModuleType)):
            return self._reference(value)
        if (content := content_of(value)) is not None:
            return self._all("object", [kind, *content])
        if kind in (np.ndarray, np.memmap):
            return self._array(value)
        return self._all("object", [kind, *self._state(value, called)])

    def _reference(self, value: Any) -> bytes:
        if isinstance(value, types.ModuleType):
            if release := packages.release_of_module(value):
                return self._digest(_Installed(value.__name__, release))
        elif name := packages.installed_name(value):
            return _hash("named", *name)
        if self._unordered:
            within = [each for each in self._open if each != id(value)]
            return _Walk(self._strict, within).key(value, self._where)
        self._definitions.append((value, self._where))
        return _hash("definition", len(self._definitions))

    def _array(self, array: np.ndarray) -> bytes:
        """The same however the array lies in memory, of which it copies little at a time."""
        digest = xxhash.xxh3_128(_hash("array", str(array.dtype), array.shape))
        if array.dtype.names:  # The gaps between fields hold anything.
            return _hash(digest.digest(), [self._array(array[n]) for n in array.dtype.names])
        rows = np.atleast_1d(np.asarray(array))
        step = max(1, _ARRAY_BYTES // max(1, rows[:1].nbytes))
        for at in range(0, len(rows) if rows.nbytes else 0, step):
            run = np.ascontiguousarray(rows[at : at + step]).reshape(-1)
            is_objects = array.dtype.hasobject
            digest.update(self._all("objects", run.tolist()) if is_objects else run.view("B").data)
        return digest.digest()

    def _state(self, value: Any, called: bool) -> list[object]:
        """What stands for an object, beside its class."""
        kind, names = type(value), _names(type(value))
        if issubclass(kind, (np.ndarray, np.generic)):
            return [np.asarray(value), getattr(value, "__dict__", None)]
        if kind is types.MethodType:
            return [value.__func__, self._digest(value.__self__, called=True)]
        if callable(value) and (name := packages.installed_name(value)):
            return list(name)
        is_method = issubclass(kind, (types.BuiltinMethodType, types.MethodWrapperType))
        if is_method and value.__self__ is not None:
            return [value.__name__, value.__self__]
        if kind is np.ufunc and "(vectorized)" not in value.__name__:
            return [value.__name__]
        if _SOURCE in names:
            return [self._source(value)]
        is_code = (called or callable(value)) and _has_own_class(value)
        if (is_code or names & _VALUES or _is_record(value)) and (parts := _pickled(value)):
            if len(parts) > 2 and type(parts[2]) is dict:
                parts[2] = self._members(kind.__name__, parts[2].items())
            return parts
        self._unknown(f"an object of type {kind.__qualname__}")
        return [inspect.getattr_static(value, "__wrapped__", None)]

    def _source(self, source: Any) -> str | None:
        """It may be the very source that the function is part of."""
        if id(source) in _sources.get():
            return None
        token = _sources.set((*_sources.get(), id(source)))
        try:
            return source.content_key()
        except UnknownContent:
            self._unknown(f"the source {source.name}")
            return None
        finally:
            _sources.reset(token)

    def _define(self, value: Any) -> bytes:
        if isinstance(value, types.FunctionType):
            return self._function(value)
        members = sorted(vars(value).items())
        if isinstance(value, types.ModuleType):
            if not (vars(value).get("__file__") or ".py").endswith((".py", ".pyc")):
                self._unknown(f"the compiled module {value.__name__}")
            own = [(n, v) for n, v in members if not n.startswith("__") or n == "__getattr__"]
            return self._members(value.__name__, own)
        members = [(name, each) for name, each in members if name not in _CLASS_NOTES]
        if isinstance(value, enum.EnumType):  # Its _tables_ grow as flags are combined.
            members = [(n, v) for n, v in members if n[-1] != "_" or inspect.isroutine(v)]
            members += value.__members__.items()
        hints = inspect.get_annotations(value).items()
        fields = [(n, v if type(v) is str else getattr(v, "__name__", None)) for n, v in hints]
        head = self._all("class", [value.__name__, type(value), fields, *value.__bases__])
        return _hash(head, self._members(value.__name__, members))

    def _function(self, fn: Any) -> bytes:
        code, title, release = fn.__code__, fn.__name__, packages.release_of_function(fn)
        if fn.__globals__.get("__name__") == "functools" and "registry" in vars(fn):
            return self._all("singledispatch", [fn.registry])  # Its closure holds a cache.
        cells = {}
        for name, cell in zip(code.co_freevars, fn.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # It has no value yet.
                cells[name] = cell.cell_contents
        attributes = sorted(pair for pair in vars(fn).items() if pair[0] != "__signature__")
        parts = [self._digest(code), _hash(release), self._members(title, attributes)]
        codes = list(Code(code).tree())
        uses = [use for each in codes for use in each.uses()]
        positional = reversed(code.co_varnames[: code.co_argcount])
        defaults = dict(zip(positional, reversed(fn.__defaults__ or ()), strict=False))
        for name, default in sorted((defaults | (fn.__kwdefaults__ or {})).items()):
            own = [use for use in uses if use.name == name and not use.is_global]
            with self._at(f"the default of `{name}` in {title}"):
                found = [self._used(default, use) for use in own] or [self._digest(default)]
                parts.append(_hash(name, found))
        if release:  # What an installed decorator or factory made: only its closure is the user's.
            return _hash(parts, self._members(title, cells.items()))
        imported = collections.defaultdict(list)
        for each in codes:
            self._notes.update(_READERS[word] for word in each.words() & _READERS.keys())
            for statement in each.imports():
                with self._at(f"`{statement.name}` in {title}"):
                    imported[statement.name].append(self._import(statement, fn.__globals__))
        for use in uses:
            scope = fn.__globals__ if use.is_global else cells
            value = scope.get(use.name, usual := vars(builtins).get(use.name, _MISSING))
            values = [] if value is usual or use.name == "__name__" else [value]
            with self._at(f"`{use.name}` in {title}"):
                if use.is_global and not values and use.name in ("eval", "exec", "globals"):
                    self._unknown("a way to reach any name")
                parts.append(_hash([self._used(v, use) for v in values + imported[use.name]]))
        return _hash(parts)

    def _import(self, statement: Import, scope: dict[str, Any]) -> object:
        """What an import inside a function gives. Only the user's own modules are imported."""
        name = "." * statement.level + statement.module
        try:
            name = importlib.util.resolve_name(name, scope.get("__package__"))
            if release := packages.release_of_import(name):
                return _Installed(name, release)
            found: Any = importlib.import_module(name)
            if statement.whole:
                return sys.modules[name.partition(".")[0]]
            for part in statement.path:
                has = hasattr(found, part)
                found = getattr(found, part) if has else importlib.import_module(f"{name}.{part}")
        except ImportError:
            return _MISSING
        except Exception as error:  # The function may never come to that line.
            self._unknown(f"the module {name} (importing it raises {error!r})")
            return _MISSING
        return found

    def _used(self, value: Any, use: Use) -> bytes:
        """Only the part that is used, so `args.size` does not depend on `args.rank`."""
        path = list(use.path)
        while path and (part := self._part(value, path[0])) is not _MISSING:
            value = part
            del path[0]
        if not (use.looked_up and path in ([], ["get"]) and type(value) is dict):
            return self._digest(value)
        if id(value) not in self._tables:
            self._tables[id(value)] = self._table(value)
        return self._tables[id(value)]

    def _part(self, value: Any, step: str | Item) -> object:
        """An attribute or item that is plainly stored in `value`, or _MISSING."""
        if isinstance(step, Item):
            return value.get(step.key, _MISSING) if type(value) is dict else _MISSING
        if isinstance(value, types.ModuleType):
            is_flags = (value.__name__, step) == ("absl.flags", "FLAGS")
            is_read = is_flags or not packages.release_of_module(value)
            return vars(value).get(step, _MISSING) if is_read else _MISSING
        if isinstance(value, type) or inspect.isdatadescriptor(getattr(type(value), step, None)):
            return _MISSING
        # Where `version` vouches for an object, what is read straight from it still counts.
        if _is_record(value) or (not self._strict and _has_own_class(value)):
            return getattr(value, "__dict__", {}).get(step, _MISSING)
        return _MISSING


def _pickled(value: Any) -> list[Any] | None:
    """The parts that pickle would store, if it can."""
    reduce = copyreg.dispatch_table.get(type(value))
    try:
        parts = reduce(value) if reduce else value.__reduce_ex__(4)
    except Exception:  # A class may refuse with any error.
        return None
    if isinstance(parts, str):  # Only its name, which says nothing of its content.
        return None
    return [*parts[:3], *(list(each) if isinstance(each, Iterator) else each for each in parts[3:])]
