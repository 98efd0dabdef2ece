"""What the rows of JSON files hold, field by field."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from towerfeed.datasets.tables.arrow_leaves import pa, pc
from towerfeed.datasets.tables.json_rows import (
    MAX_DEPTH,
    TOO_DEEP,
    RowParser,
    arrow_rows,
    count_objects,
)
from towerfeed.datasets.tables.json_runs import Run
from towerfeed.inputs.files.lines import line_error

MAX_ROW_KEYS, MAX_KEYS = 2**12, 2**14  # distinct ones: in the rows themselves, and at all levels
MAX_INNER_KEYS = 1000  # below one key of the rows. More are likely to be data, such as ids.
VALUE_BYTES = 8  # What a value counts for, besides a string's bytes. It is part of the order.
_EXACT = 2**53  # A float64 holds every integer up to this.
_MOST_CELLS = 2**23  # Arrow gives every object room for every key.
_KINDS = {str: "string", int: "int", float: "float", bool: "bool", list: "list", dict: "object"}

Place = tuple[int, int]  # a file's number and a line


class _TooDeep(Exception):
    pass


class _Unusual(Exception):
    """A run that Arrow has read must be read by Python."""


@dataclasses.dataclass(slots=True)
class Field:
    """The values under one path of keys and lists. The rows themselves are the outermost field.

    Attributes:
        kinds: Where each kind of value first is.
        null: Where it is first null, or missing from its object.
        count, size: The values that are not null, and their bytes with all that is inside them.
        low, high: Bounds of the integers.
        shortest, longest: The lengths of the lists.
        item, fields: What the lists hold, and what the objects do.
        wide: Whether it has too many keys below it to follow them.
    """

    kinds: dict[str, Place] = dataclasses.field(default_factory=dict)
    null: Place | None = None
    count: int = 0
    size: int = 0
    low: int = 0
    high: int = 0
    shortest: int = 2**62
    longest: int = 0
    item: Field | None = None
    fields: dict[str, Field] = dataclasses.field(default_factory=dict)
    wide: bool = False

    def stored(self) -> list[Any]:
        """As JSON values, for the index of one file."""
        kinds = {kind: line for kind, (_, line) in self.kinds.items()}
        numbers = [self.count, self.size, self.low, self.high, self.shortest, self.longest]
        fields = {key: field.stored() for key, field in self.fields.items()}
        item = self.item and self.item.stored()
        return [kinds, self.null and self.null[1], numbers, item, fields, self.wide]

    def merge(self, stored: list[Any], file: int) -> None:
        """Takes in what `stored` gave for a later file."""
        kinds, null, (count, size, low, high, shortest, longest), item, fields, wide = stored
        self.null = self.null or (null and (file, null))
        self.count, self.size = self.count + count, self.size + size
        self.low, self.high = min(self.low, low), max(self.high, high)
        self.shortest, self.longest = min(self.shortest, shortest), max(self.longest, longest)
        if wide:
            self._widen()
        if item and not self.wide:
            self.item = self.item or Field()
            self.item.merge(item, file)
        if "object" in kinds and not self.wide:
            for key in self.fields.keys() - fields.keys():
                self.fields[key].null = self.fields[key].null or (file, kinds["object"])
            for key, inner in fields.items():
                if key not in self.fields:
                    self.fields[key] = Field(null=self.kinds.get("object"))
                self.fields[key].merge(inner, file)
        for kind, line in kinds.items():
            self.kinds.setdefault(kind, (file, line))

    def _widen(self) -> None:
        self.wide, self.item, self.fields = True, None, {}

    def _keys(self) -> int:
        inner = sum(field._keys() for field in self.fields.values())
        return len(self.fields) + inner + (self.item._keys() if self.item else 0)

    def limit_keys(self, name: str, line: int) -> int:
        """For the rows: gives up on their wide fields, and counts the keys that are left."""
        total = len(self.fields)
        for field in self.fields.values():
            if (keys := field._keys()) > MAX_INNER_KEYS:
                field._widen()
            else:
                total += keys
        if len(self.fields) > MAX_ROW_KEYS or total > MAX_KEYS:
            cause = f"the rows have over {MAX_ROW_KEYS:,} keys, or {MAX_KEYS:,} at all levels"
            remedy = "Write one object a row, and nest keys that are data, such as ids, under one."
            raise line_error(name, line, cause, remedy)
        return total

    @property
    def kind(self) -> str:
        """What it is read as: "list", "object", a key of TYPES, or "" if no type holds it all."""
        kinds = self.kinds.keys()
        if self.wide:
            return ""
        if kinds == {"int"}:
            if self.low >= -(2**63) and self.high < 2**63:
                return "int64"
            return "uint64" if self.low >= 0 and self.high < 2**64 else ""
        if "float" in kinds and kinds <= {"int", "float"}:
            return "float64" if self.fits_float else ""
        return "" if len(kinds) > 1 else next(iter(kinds), "null")

    @property
    def fits_float(self) -> bool:
        """Whether a float64 holds each of its integers exactly."""
        return max(-self.low, self.high) <= _EXACT

    def arrow_type(self) -> Any:
        """The type of all its values so far, or None."""
        if (kind := self.kind) == "object":
            types = {key: field.arrow_type() for key, field in self.fields.items()}
            return None if any(t is None for t in types.values()) else pa.struct(types)
        if kind == "list" and self.item:
            return None if (item := self.item.arrow_type()) is None else pa.list_(item)
        return TYPES.get(kind)


TYPES = {kind: pa.type_for_alias(kind) for kind in ("string", "bool", "int64", "uint64", "float64")}
TYPES["null"] = pa.null()


def _size(value: Any, depth: int) -> int:
    if type(value) not in (list, dict):
        return (value is not None) * VALUE_BYTES + (type(value) is str and len(value.encode()))
    if depth > MAX_DEPTH:
        raise _TooDeep
    inside = value if type(value) is list else value.values()
    return VALUE_BYTES + sum(_size(item, depth + 1) for item in inside)


class Survey:
    """Learns a file's fields, a run at a time.

    Python takes each run that shows something new, such as a key, a type or a first null. Arrow
    takes the others, and lets other threads run meanwhile.
    """

    def __init__(self, name: str) -> None:
        self.rows, self.parser, self._name = Field(), RowParser(name), name
        self._type: Any = None
        self._keys = self._new_keys = 0
        self._never_null: dict[int, set[str]] = {}  # the keys of each field, by its id

    def add(self, run: Run) -> int:
        """Gives the number of its rows."""
        before = self.rows.count
        if not self._add_by_arrow(run):
            for line, row in self.parser.rows(run):
                try:
                    self._add(self.rows, row, (0, line), 1)
                except _TooDeep:
                    raise line_error(self._name, line, *TOO_DEEP) from None
                if self._new_keys > MAX_INNER_KEYS:
                    self._limit_keys(line)
            self._limit_keys(run.line)
            self._type = self.rows.arrow_type() if self.rows.fields else None
        return self.rows.count - before

    def _limit_keys(self, line: int) -> None:
        if self._new_keys:
            self._keys, self._new_keys = self.rows.limit_keys(self._name, line), 0

    def _add(self, field: Field, value: Any, place: Place, depth: int) -> int:
        """Gives the value's size."""
        if value is None:
            field.null = field.null or place
            return 0
        kind, size = _KINDS[type(value)], VALUE_BYTES
        if kind == "string":
            size += len(value) if value.isascii() else len(value.encode())
        elif kind == "int":
            if "float" in field.kinds and abs(value) < _EXACT:
                kind = "float"  # as Arrow reads it
            elif not field.low <= value <= field.high:
                bounded = max(-(2**64), min(value, 2**64))
                field.low, field.high = min(field.low, bounded), max(field.high, bounded)
        elif kind in ("list", "object"):
            if field.wide or depth > MAX_DEPTH:
                size = _size(value, depth)
            elif kind == "object":
                size += self._add_object(field, value, place, depth + 1)
            else:
                field.shortest = min(field.shortest, len(value))
                field.longest = max(field.longest, len(value))
                item = field.item = field.item or Field()
                size += sum([self._add(item, each, place, depth + 1) for each in value])
        if kind not in field.kinds:
            field.kinds[kind] = place
        field.count += 1
        field.size += size
        return size

    def _add_object(self, field: Field, value: dict[str, Any], place: Place, depth: int) -> int:
        size, fields, first = 0, field.fields, field.kinds.get("object")
        if first is None:
            self._never_null[id(field)] = set(value)
        elif missing := self._never_null[id(field)].difference(value):
            self._never_null[id(field)] -= missing
            for key in missing & fields.keys():
                fields[key].null = fields[key].null or place
        for key, inner in value.items():
            if key not in fields:
                if len(fields) > MAX_ROW_KEYS:  # It is wide or refused, so more would tell nothing.
                    size += _size(inner, depth)
                    continue
                fields[key] = Field(null=first)
                self._new_keys += 1
            size += self._add(fields[key], inner, place, depth)
        return size

    def _add_by_arrow(self, run: Run) -> bool:
        if self._type is None or _is_sparse(run, self._keys) or not (count := count_objects(run)):
            return False
        batch = arrow_rows(run, self._type, "error")
        if batch is None or len(batch) != count:
            return False
        updates: list[Callable[[], None]] = []
        try:
            _measure(self.rows, batch.to_struct_array(), updates)
        except _Unusual:
            return False
        for update in updates:
            update()
        return True


def _is_sparse(run: Run, keys: int) -> bool:
    """Whether Arrow would need too much memory for its objects, given that many keys."""
    return keys * len(run.text) > 3 * _MOST_CELLS and keys * run.text.count(b"{") > _MOST_CELLS


def _measure(field: Field, values: Any, updates: list[Callable[[], None]]) -> int:
    """Gives the values' size, and adds to `updates` what takes them into their fields."""
    if values.null_count:
        if not field.null:
            raise _Unusual
        values = values.drop_null()
    if not len(values):
        return 0
    kind, size, bounds = field.kind, VALUE_BYTES * len(values), (0, 0)
    if kind == "string":
        size += pc.sum(pc.binary_length(values)).as_py()
    elif kind == "object":
        inner = zip(field.fields.values(), values.flatten(), strict=True)
        size += sum(_measure(*pair, updates) for pair in inner)
    elif kind == "list" and field.item:
        size += _measure(field.item, values.flatten(), updates)
        bounds = tuple(pc.min_max(pc.list_value_length(values)).as_py().values())
    elif kind == "float64":  # Arrow would round a large integer, and has other words for NaN.
        if not pc.all(pc.is_finite(values)).as_py() or pc.max(pc.abs(values)).as_py() >= _EXACT:
            raise _Unusual
    elif kind != "bool":
        bounds = tuple(pc.min_max(values).as_py().values())
    updates.append(functools.partial(_update, field, len(values), size, *bounds))
    return size


def _update(field: Field, count: int, size: int, low: int, high: int) -> None:
    field.count, field.size = field.count + count, field.size + size
    if field.item:
        field.shortest, field.longest = min(field.shortest, low), max(field.longest, high)
    else:
        field.low, field.high = min(field.low, low), max(field.high, high)
