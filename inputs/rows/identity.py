"""The keys under which a function's results are stored. docs/reference/cache-keys.md has the rules.

A key follows all that can change the results, and nothing that differs between processes.
"""

from __future__ import annotations

import collections
import contextlib
import copyreg
import dataclasses
import enum
import functools
import importlib
import importlib.util
import inspect
import logging
import marshal
import os
import pathlib
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import xxhash

from towerfeed.inputs.base.errors import UnknownContent
from towerfeed.inputs.rows import tokenizer_content
from towerfeed.inputs.rows.bytecode import Code, Import, Item, Use
from towerfeed.inputs.rows.packages import release_of_file, release_of_module
from towerfeed.inputs.rows.tokenizer_content import is_instance

_ATOMS = {type(None), type(...), bool, int, float, complex, str, bytes}
_RUN, _ARRAY_BYTES = 256, 2**22  # items and bytes that are hashed at a time
_MISSING = ("missing",)
# Classes, and modules of classes, whose pickled form is all their content.
_VALUES = {
    *(f"builtins.{name}" for name in ("bytearray", "range", "slice", "dict", "list", "tuple")),
    *(f"builtins.{name}" for name in ("str", "bytes", "int", "float")),
    *("array", "collections", "datetime", "decimal", "fractions", "operator", "uuid", "zoneinfo"),
    *("functools.partial", "re.Pattern", "_regex.Pattern", "string.Template", "numpy.dtype"),
    *("torch.dtype", "torch.device"),
}
_RECORDS = {"types.SimpleNamespace", "argparse.Namespace"}
# What Python notes in a class by itself, some of it only once the class is used or pickled.
_CLASS_NOTES = {
    *("__module__", "__qualname__", "__doc__", "__dict__", "__weakref__", "__firstlineno__"),
    *("__static_attributes__", "__slotnames__", "__slots__", "__abstractmethods__", "_abc_impl"),
    *("__annotations__", "__annotate_func__", "__annotations_cache__", "__orig_bases__"),
    *("__parameters__", "__dataclass_fields__", "__dataclass_params__"),
}
_WRAPPERS: dict[type, tuple[str, ...]] = {
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset", "fdel"),
    functools.cached_property: ("func",),
    functools.partialmethod: ("func", "args", "keywords"),
    type(functools.cache(len)): ("__wrapped__",),
    np.vectorize: ("pyfunc", "otypes", "excluded", "signature"),
    types.MemberDescriptorType: ("__name__",),
    type(vars(collections.namedtuple("Pair", "a"))["a"]): (),
    logging.Logger: (),
    logging.RootLogger: (),
    type(os.environ): (),
}


def function_key(fn: Callable[..., object], version: object = None) -> str:
    """A hash of `version`, the code that `fn` reaches, and what that captures, as they are now.

    Raises:
        UnknownContent: It captures something whose content cannot be known, and `version` is None.
    """
    name = getattr(fn, "__name__", type(fn).__name__)
    try:
        own = value_key(version)
    except UnknownContent:
        raise ValueError(f"version must be a number or a string, not {version!r}.") from None
    try:
        key = _Walk(strict=version is None).key(fn, name)
    except UnknownContent as error:
        raise UnknownContent(
            f"{error}. Pass version=1 with the function, and change it whenever that changes"
        ) from None
    return value_key([sys.version_info[:2], key, own])


def value_key(value: object, name: str = "the value") -> str:
    """A hash of anything that a function may capture. Raises UnknownContent, which uses `name`."""
    return _Walk(strict=True).key(value, name).hex()


def _hash(*parts: object) -> bytes:
    """Of atoms, and lists and tuples of them. Later formats also write which objects are shared."""
    return xxhash.xxh3_128_digest(marshal.dumps(parts, 2))  # type: ignore[arg-type]


def _names(kind: type) -> set[str]:
    """The modules and full names of a class and its bases."""
    modules = [(str(base.__module__), base.__name__) for base in kind.__mro__]
    return {each for module, name in modules for each in (module, f"{module}.{name}")}


def _is_record(value: object) -> bool:
    return dataclasses.is_dataclass(type(value)) or bool(_names(type(value)) & _RECORDS)


def _installed_name(value: Any) -> tuple[str, str, str] | None:
    """The release, module and name under which an installed package has this very object."""
    module, name = getattr(value, "__module__", None), getattr(value, "__qualname__", None)
    if not isinstance(module, str) or not isinstance(name, str) or module not in sys.modules:
        return None
    found: Any = sys.modules[module]
    for part in name.split("."):
        found = getattr(found, part, None)
    is_builtin = isinstance(value, type) and value.__flags__ & 0x100  # It cannot be changed.
    if getattr(found, "__func__", found) is not value and not is_builtin:
        return None
    release = release_of_module(module)
    return (release, module, name) if release else None


@dataclasses.dataclass(frozen=True)
class _Installed:
    """An installed module, which need not have been imported."""

    name: str
    release: str


class _Walk:
    """One key's pass over all that a value reaches.

    Functions, classes and modules may all refer to one another. So each is given a number where
    it is first met, and is read later, once.
    """

    def __init__(self, strict: bool, within: Iterable[int] = ()) -> None:
        self._strict = strict
        self._definitions: list[tuple[Any, str]] = []
        self._open = {each: depth for depth, each in enumerate(within)}
        self._done: dict[int, tuple[object, bytes]] = {}  # The object is kept, and so its id.
        self._unordered = False
        self._where = ""
        self._attributes: set[str] = set()

    def key(self, value: object, name: str) -> bytes:
        self._where = name
        try:
            parts = [self._digest(value)]
            for definition, self._where in self._definitions:  # noqa: B020  It grows meanwhile.
                parts.append(self._define(definition))
        except RecursionError:
            raise UnknownContent(f"{self._where} is nested too deeply to be known") from None
        for note in ("__name__", "__doc__"):  # They count only for code that reads them.
            if note in self._attributes:
                found = [each for each, _ in self._definitions if not inspect.ismodule(each)]
                parts.append(_hash([str(getattr(each, note)) for each in found]))
        return _hash(parts)

    @contextlib.contextmanager
    def _at(self, where: str) -> Iterator[None]:
        outer, self._where = self._where, where
        yield
        self._where = outer

    def _unknown(self, what: str) -> None:
        if self._strict:
            raise UnknownContent(f"{self._where} holds {what}, whose content cannot be known")

    def _digest(self, value: Any) -> bytes:
        if type(value) in _ATOMS:
            return _hash(value)
        if id(value) in self._done:
            return self._done[id(value)][1]
        if id(value) in self._open:
            return _hash("cycle", len(self._open) - self._open[id(value)])
        self._open[id(value)] = len(self._open)
        digest = self._content(value)
        del self._open[id(value)]
        self._done[id(value)] = value, digest
        return digest

    def _all(self, tag: str, items: Iterable[object]) -> bytes:
        listed, digest = list(items), xxhash.xxh3_128(tag.encode())
        for at in range(0, len(listed), _RUN):
            run = listed[at : at + _RUN]
            plain = _ATOMS.issuperset(map(type, run))
            digest.update(_hash(plain, run if plain else [self._digest(item) for item in run]))
        return digest.digest()

    def _any_order(self, tag: str, items: Iterable[object]) -> bytes:
        """Numbers would follow the order, so here each definition has a whole key of its own."""
        outer, self._unordered = self._unordered, True
        digests = sorted(map(self._digest, items))
        self._unordered = outer
        return _hash(tag, digests)

    def _content(self, value: Any) -> bytes:
        kind = type(value)
        if kind in (list, tuple):
            return self._all(kind.__name__, value)
        if kind in (dict, types.MappingProxyType):
            return _hash(self._all("keys", value), self._all("values", value.values()))
        if issubclass(kind, (set, frozenset)):
            state = [kind, getattr(value, "__dict__", None)]
            return _hash(self._all("set", state), self._any_order("set", value))
        if kind is types.CodeType:
            code = Code(value)
            steps = (part for each in code.instructions for part in each[:2])
            return _hash(code.signature, code.handlers, self._all("code", steps))
        if kind is _Installed:
            return _hash("installed", value.name, value.release)
        if issubclass(kind, (types.FunctionType, type, types.ModuleType)):
            return self._reference(value)
        if (array := self._array(value)) is not None:
            return array
        return self._all("object", [kind, *self._state(value)])

    def _reference(self, value: Any) -> bytes:
        if isinstance(value, types.ModuleType):
            if release := release_of_module(value.__name__):
                return self._digest(_Installed(value.__name__, release))
        elif name := _installed_name(value):
            return _hash("named", name)
        if self._unordered:
            within = [each for each in self._open if each != id(value)]
            return _Walk(self._strict, within).key(value, self._where)
        self._definitions.append((value, self._where))
        return _hash("definition", len(self._definitions))

    def _array(self, value: Any) -> bytes | None:
        if isinstance(value, np.ma.MaskedArray):
            return self._all("masked", [value.data, value.mask, value.fill_value])
        if isinstance(value, (np.ndarray, np.generic)):
            kind = np.ndarray if isinstance(value, np.memmap) else type(value)
            state = None if kind is np.ndarray else getattr(value, "__dict__", None)
            return self._all("array", [kind.__name__, state, self._numbers_of(np.asarray(value))])
        if is_instance(value, "torch", "Tensor") and not value.is_meta:
            torch = sys.modules["torch"]
            if value.layout != torch.strided or value.is_quantized:
                return None
            flat = value.detach().cpu().resolve_conj().resolve_neg().contiguous().reshape(-1)
            content = flat.clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy()
            return self._all("tensor", [str(value.dtype), tuple(value.shape), content])
        if type(value).__name__ in ("EagerTensor", "ArrayImpl"):  # TensorFlow's and JAX's
            with contextlib.suppress(TypeError, ValueError, RuntimeError):
                return self._all(type(value).__name__, [np.asarray(value)])
        return None

    def _numbers_of(self, array: np.ndarray) -> bytes:
        """The same however the array lies in memory, of which it copies little at a time."""
        digest = xxhash.xxh3_128(_hash(str(array.dtype), array.shape))
        if array.dtype.names:  # The gaps between fields hold anything.
            return _hash(digest.digest(), [self._numbers_of(array[n]) for n in array.dtype.names])
        if array.dtype.hasobject:
            return _hash(digest.digest(), self._all("objects", array.ravel().tolist()))
        rows = np.atleast_1d(array)
        step = max(1, _ARRAY_BYTES // max(1, rows[:1].nbytes))
        for at in range(0, len(rows) if rows.nbytes else 0, step):
            digest.update(np.ascontiguousarray(rows[at : at + step]).reshape(-1).view("B").data)
        return digest.digest()

    def _state(self, value: Any, called: bool = False) -> list[object]:
        """What stands for an object, beside its class. `called`: one of its methods is."""
        kind, names = type(value), _names(type(value))
        if kind in _WRAPPERS:
            return [getattr(value, name) for name in _WRAPPERS[kind]]
        if kind is types.MethodType:
            return [value.__func__, self._owner(value.__self__)]
        if kind in (types.BuiltinMethodType, types.MethodWrapperType):
            owner = value.__self__
            if owner is not None and not inspect.ismodule(owner):
                return [value.__name__, owner]
        if kind in (types.MethodDescriptorType, types.WrapperDescriptorType):
            return [value.__name__, value.__objclass__]
        if isinstance(value, enum.Enum):
            own = {name: each for name, each in vars(value).items() if not name.startswith("_")}
            return [value._name_, value._value_, own]
        if isinstance(value, pathlib.PurePath):
            return [str(value)]
        if kind.__module__ in ("typing", "dataclasses") or isinstance(value, types.GenericAlias):
            return [getattr(value, name, None) for name in ("__origin__", "__args__", "_name")]
        if (content := tokenizer_content.content_of(value)) is not None:
            return [content]
        is_own = release_of_module(str(kind.__module__)) in (None, "towerfeed")
        if names & _VALUES or _is_record(value) or (is_own and (called or callable(value))):
            with contextlib.suppress(TypeError):
                return self._pickled(value)
        if callable(value) and (name := _installed_name(value)):
            return [name]
        if kind is np.ufunc and "(vectorized)" not in value.__name__:
            return [value.__name__]
        self._unknown(f"an object of type {kind.__qualname__}")
        return [inspect.getattr_static(value, "__wrapped__", None)]

    def _owner(self, value: Any) -> object:
        """The `self` of a method."""
        is_own = release_of_module(str(type(value).__module__)) in (None, "towerfeed")
        if not is_own or isinstance(value, (type, set, frozenset)) or id(value) in self._open:
            return value
        self._open[id(value)] = len(self._open)
        digest = self._all("object", [type(value), *self._state(value, called=True)])
        del self._open[id(value)]
        return digest

    def _pickled(self, value: Any) -> list[object]:
        """What pickle would store. Raises TypeError if that would not be all."""
        reduce = copyreg.dispatch_table.get(type(value))
        parts = reduce(value) if reduce else value.__reduce_ex__(4)
        if isinstance(parts, str):
            return [parts]
        found = [list(part) if isinstance(part, Iterator) else part for part in parts]
        if len(found) > 2 and type(state := found[2]) is dict:
            found[2] = self._members(type(value).__name__, state, ordered=True)
        return found

    def _members(self, owner: str, members: dict[Any, Any], ordered: bool = False) -> bytes:
        digests = []
        for name in members if ordered else sorted(members):
            with self._at(f"`{owner}.{name}`"):
                digests += [self._digest(name), self._digest(members[name])]
        return _hash(digests)

    def _define(self, value: Any) -> bytes:
        if isinstance(value, types.FunctionType):
            return self._function(value)
        members = dict(vars(value))
        if isinstance(value, types.ModuleType):
            if not (members.get("__file__") or ".py").endswith((".py", ".pyc")):
                self._unknown(f"the compiled module {value.__name__}")
            own = {n: v for n, v in members.items() if n[:2] != "__" or n == "__getattr__"}
            return self._members(value.__name__, own)
        members = {name: each for name, each in members.items() if name not in _CLASS_NOTES}
        if isinstance(value, enum.EnumType):
            members = {name: each for name, each in members.items() if inspect.isroutine(each)}
            members = {name: each for name, each in members.items() if name[-1] != "_"} | {
                "members": dict(value.__members__),
                "properties": [each for each in vars(value).values() if type(each) is property],
                "hooks": [vars(value).get(n) for n in ("_missing_", "__str__", "__call__")],
            }
        head = self._all("class", [value.__name__, type(value), *value.__bases__])
        return _hash(head, self._members(value.__name__, members))

    def _function(self, fn: Any) -> bytes:
        code, title = fn.__code__, fn.__name__
        release = release_of_file(code.co_filename)
        if str(fn.__globals__.get("__name__")).startswith("towerfeed."):
            release = "towerfeed"
        if release and "registry" in vars(fn):  # singledispatch, which also holds a cache
            return self._all("dispatch", [fn.registry])
        cells = {}
        for name, cell in zip(code.co_freevars, fn.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # It has no value yet.
                cells[name] = cell.cell_contents
        parts = [self._digest(code), _hash(release), self._members(title, vars(fn))]
        positional = reversed(code.co_varnames[: code.co_argcount])
        defaults = dict(zip(positional, reversed(fn.__defaults__ or ()), strict=False))
        for name, default in sorted((defaults | (fn.__kwdefaults__ or {})).items()):
            with self._at(f"the default of `{name}` in {title}"):
                parts.append(self._all(name, [default]))
        if release:  # What an installed decorator or factory made: only its closure is the user's.
            return _hash(parts, self._members(title, cells))
        codes = list(Code(code).tree())
        imported = collections.defaultdict(list)
        for each in (each for code in codes for each in code.imports()):
            with self._at(f"`{each.name}` in {title}"):
                imported[each.name].append(self._import(each, fn.__globals__))
        for use in (use for code in codes for use in code.uses()):
            self._attributes.update(step for step in use.path if isinstance(step, str))
            scope = fn.__globals__ if use.is_global else cells
            values = [scope[use.name]] if use.name in scope and use.name != "__name__" else []
            with self._at(f"`{use.name}` in {title}"):
                if use.is_global and not values and use.name in ("eval", "exec", "globals"):
                    self._unknown("a way to reach any name")
                parts.append(_hash([self._used(v, use) for v in values + imported[use.name]]))
        return _hash(parts)

    def _import(self, statement: Import, scope: dict[str, Any]) -> object:
        """What an import inside a function gives. Only the user's own modules are imported."""
        try:
            name = "." * statement.level + statement.module
            name = importlib.util.resolve_name(name, scope.get("__package__"))
            if release := release_of_module(name):
                return _Installed(name, release)
            found: Any = importlib.import_module(name)
            if statement.whole:
                return sys.modules[name.partition(".")[0]]
            for part in statement.path:
                has = hasattr(found, part)
                found = getattr(found, part) if has else importlib.import_module(f"{name}.{part}")
        except ImportError:
            return _MISSING
        return found

    def _used(self, value: Any, use: Use) -> bytes:
        """Only the part that is used, so `args.size` does not depend on `args.rank`."""
        path = list(use.path)
        while path and (part := _part(value, path[0])) is not _MISSING:
            value = part
            del path[0]
        if use.looked_up and path in ([], ["get"]) and type(value) is dict:
            return self._lookup_table(value)
        return self._digest(value)

    def _lookup_table(self, table: dict[Any, Any]) -> bytes:
        """A dict whose order is not seen. A vocabulary's often differs between processes."""
        if {str}.issuperset(map(type, table)) or {int}.issuperset(map(type, table)):
            keys = sorted(table)
            return _hash(self._all("table", keys), self._all("values", map(table.get, keys)))
        return self._any_order("table", table.items())


def _part(value: Any, step: str | Item) -> object:
    """An attribute or item that is plainly stored in `value`, or _MISSING."""
    if isinstance(step, Item):
        return value.get(step.key, _MISSING) if type(value) is dict else _MISSING
    if isinstance(value, types.ModuleType):
        is_own = not release_of_module(value.__name__)
        is_flags = (value.__name__, step) == ("absl.flags", "FLAGS")
        return vars(value).get(step, _MISSING) if is_own or is_flags else _MISSING
    if _is_record(value) and not inspect.isdatadescriptor(getattr(type(value), step, None)):
        return getattr(value, "__dict__", {}).get(step, _MISSING)
    return _MISSING
