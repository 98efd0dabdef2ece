"""What a function's bytecode does, apart from where it was written, and which names it reads."""

import bisect
import collections
import dis
import itertools
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

# These come and go with line breaks, docstrings, and whether a name was imported in the same file.
_IDLE = {"NOP", "EXTENDED_ARG", "PUSH_NULL", "NOT_TAKEN"}
_CLASS_NOTES = {"__doc__", "__qualname__", "__firstlineno__"}
_CONSTANTS = {"LOAD_CONST", "LOAD_SMALL_INT"}
_GLOBALS = {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"}
_LOCALS = ("LOAD_FAST", "LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF", "STORE_FAST_L")
_STORES = ("STORE_FAST", "STORE_DEREF", "STORE_GLOBAL", "STORE_NAME")
_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_NAMED = {*dis.hasname, *dis.haslocal, *dis.hasfree}
_CALLING = 0x2AC  # the flags for *args, **kwargs, generators and coroutines


class Instruction(NamedTuple):
    name: str
    value: Any
    effect: int | None  # on the stack's height, or None if it jumps or reorders the stack


class Item(NamedTuple):
    """`[key]`, as a step of a path. An attribute's step is its name."""

    key: Any


class Use(NamedTuple):
    """One reading of a name.

    Attributes:
        path: The attributes and constant items that are taken from it straight away.
        looked_up: Whether the end of the path is only asked for a key: `x[k]`, `k in x`, `x.get`.
    """

    name: str
    is_global: bool
    path: tuple[str | Item, ...]
    looked_up: bool


class Import(NamedTuple):
    """`name` is bound to `path` of the module, or with `whole` to its top package."""

    name: str
    module: str
    level: int
    path: tuple[str, ...]
    whole: bool


class Code:
    """One code object, without those nested in it, which are among its instructions' values."""

    def __init__(self, code: CodeType) -> None:
        parsed: Any = dis.Bytecode(code)
        kept = [each for each in parsed if each.opname not in _IDLE]
        notes = {
            at - back
            for at, each in enumerate(kept)
            if each.opname == "STORE_NAME" and each.argval in _CLASS_NOTES
            if kept[at - 1].opname in _CONSTANTS
            for back in (0, 1)
        }
        kept = [each for at, each in enumerate(kept) if at not in notes]
        offsets = [each.offset for each in kept]

        def place(offset: int) -> int:
            return bisect.bisect_left(offsets, offset)

        def instruction(each: dis.Instruction) -> Instruction:
            if each.opcode in _JUMPS:
                return Instruction(each.opname, place(each.argval), None)
            value: Any = each.argval if each.opcode in _NAMED else each.arg
            if each.opcode in dis.hasconst:
                value = code.co_consts[value]
            name = {"LOAD_METHOD": "LOAD_ATTR"}.get(each.opname, each.opname)
            name = "BINARY_SUBSCR" if (name, each.argrepr) == ("BINARY_OP", "[]") else name
            if name in ("SWAP", "COPY"):
                return Instruction(name, value, None)
            effect = dis.stack_effect(each.opcode, each.arg)
            return Instruction(name, value, effect + nulls[place(each.offset)])

        nulls = collections.Counter(place(n.offset) for n in parsed if n.opname == "PUSH_NULL")
        self.instructions = list(map(instruction, kept))
        self.handlers = [
            (place(entry.start), place(entry.end), place(entry.target), entry.depth, entry.lasti)
            for entry in parsed.exception_entries
        ]
        counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount
        named = counts[0] + counts[2] + (code.co_flags & 0xC).bit_count()
        self.signature = *counts, code.co_flags & _CALLING, *code.co_varnames[:named]

    def tree(self) -> Iterator["Code"]:
        """This code and all that is nested in it."""
        yield self
        for each in self.instructions:
            if isinstance(each.value, CodeType):
                yield from Code(each.value).tree()

    def words(self) -> set[str]:
        """The names of the attributes that it reads, and its strings, which may be such names."""
        reading = (each for each in self.instructions if each.name in ("LOAD_ATTR", "LOAD_CONST"))
        return {each.value for each in reading if isinstance(each.value, str)}

    def uses(self) -> Iterator[Use]:
        for at, (name, value, _) in enumerate(self.instructions):
            if name in _GLOBALS or name.startswith(_LOCALS):
                *others, last = value if isinstance(value, tuple) else [value]
                yield from (Use(other, False, (), False) for other in others)
                yield Use(last, name in _GLOBALS, *self._path(at + 1))

    def _path(self, at: int) -> tuple[tuple[str | Item, ...], bool]:
        path: list[str | Item] = []
        while True:
            name, value, _ = self.instructions[at]
            if (name, value) == ("LOAD_ATTR", "get"):
                return (*path, value), True
            if name == "LOAD_ATTR":
                path.append(value)
                at += 1
            elif name in _CONSTANTS and self.instructions[at + 1].name == "BINARY_SUBSCR":
                path.append(Item(value))
                at += 2
            else:
                return tuple(path), name == "CONTAINS_OP" or self._is_subscripted(at)

    def _is_subscripted(self, at: int) -> bool:
        """Whether the instructions from `at` compute one key, and look it up in what lies below."""
        first = self.instructions[at].name
        if first not in _CONSTANTS | _GLOBALS and not first.startswith(_LOCALS):
            return False
        height = 0
        for name, _, effect in itertools.islice(self.instructions, at, None):
            if height == 1 and name == "BINARY_SUBSCR":
                return True
            if effect is None or (height := height + effect) < 1:
                break
        return False

    def imports(self) -> Iterator[Import]:
        module, level, names = "", 0, None
        path: tuple[str, ...] = ()
        previous = ""
        for at, (name, value, _) in enumerate(self.instructions):
            if name == "IMPORT_NAME":
                level, names = (each.value for each in self.instructions[at - 2 : at])
                module = value
            elif name == "IMPORT_FROM":
                path = (value,) if names else ()  # `import a.b as c` has no names.
            elif name.startswith(_STORES) and previous.startswith("IMPORT_"):
                whole = previous == "IMPORT_NAME"
                bound = value[0] if isinstance(value, tuple) else value
                yield Import(bound, module, level, () if whole else path, whole)
            previous = name
