"""Which columns the fields of JSON rows become, and how rows become a record batch of them."""

import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from towerfeed.datasets.shards.selection import Names
from towerfeed.datasets.tables.arrow_leaves import OBJECT_BYTES, Leaf, Statistics, pa
from towerfeed.datasets.tables.json_fields import TYPES, VALUE_BYTES, Field, Place
from towerfeed.datasets.tables.json_rows import RowParser, arrow_rows
from towerfeed.datasets.tables.json_runs import Run
from towerfeed.inputs.columns.patterns import matching

# How values become text: all as JSON; all but nulls, which `fill` replaces; or all but nulls and
# strings, for a `schema` to convert.
JSON, JSON_OR_NULL, LOOSE = "JSON text", "JSON text or null", "text"
_DTYPES = {"string": "O", "null": "float64", JSON: "O", JSON_OR_NULL: "O", LOOSE: "O"}
_dump = json.JSONEncoder(ensure_ascii=False, check_circular=False).encode
_FLOATS = "float64", "null"  # NaN stands for their nulls.
_NULL, _AS_TEXT = "is null or missing", ", so the column holds JSON text, with strings in quotes."
_FILLS = dict.fromkeys(("int64", "uint64"), "fill={{{0!r}: 0}}")
_FILLS |= {"string": "fill={{{0!r}: ''}}", "bool": "fill={{{0!r}: False}}"}
_TO_FILL = {kind: f" For plain values, pass {fill}." for kind, fill in _FILLS.items()}

Form = str | list[Any] | dict[str, Any]  # a leaf's kind, [the items' Form] or {key: Form}


class _Path(NamedTuple):
    """The way to a field.

    Attributes:
        steps: Keys, and None for the items of a list.
        lists: The fields of those lists.
        gap: Where one of them is first null.
        null: Where an object is first null, of those around the field and inside the last list.
    """

    steps: tuple[str | None, ...] = ()
    lists: tuple[Field, ...] = ()
    gap: Place | None = None
    null: Place | None = None

    @property
    def keys(self) -> list[str]:
        return [step for step in self.steps if step is not None]


class _Found(NamedTuple):
    path: _Path
    field: Field
    kind: str


def _first(*places: Place | None) -> Place | None:
    return min(filter(None, places), default=None)


def _innermost(field: Field) -> Field:
    return _innermost(field.item) if field.kind == "list" and field.item else field


def _names_inside(name: str, field: Field, given: Collection[str]) -> bool:
    """Whether `given` names a column that the field would become, were it not JSON text."""
    if _innermost(field).kind == "object":
        return any(each.startswith(f"{name}/") for each in given)
    return name in given


class JsonColumns:
    """The columns of all `rows`, given a user's choices, which `Selection` is left to check.

    A column that those do not name is not refused for a null, since it may never be read.

    Attributes:
        fill, schema: What stands in for the nulls of such columns.
        notes: For each column that a user might not expect as it is: where the cause first lies,
            and what to say of it, with "{0!r}" for the column's name.
    """

    def __init__(self, rows: Field, keys: Names, schema: Any, fill: Any) -> None:
        renamed = keys if isinstance(keys, Mapping) else {}

        def stored(given: Any) -> set[str]:
            names = given if isinstance(given, Mapping) else ()
            return {str(renamed.get(name, name)) for name in names}

        listed = [keys] if isinstance(keys, str) else renamed.values() or keys or ()
        self._keys, self._schema, self._fill = set(map(str, listed)), stored(schema), stored(fill)
        self._named = self._keys | self._schema | self._fill
        self._patterns = list(self._fill)
        self._found: dict[str, _Found] = {}
        self.fill: dict[str, Any] = {}
        self.schema: dict[str, str] = {}
        self.notes: dict[str, tuple[Place, str]] = {}
        for key, field in rows.fields.items():
            self._visit(field, _Path((key,)))

    def _visit(self, field: Field, path: _Path) -> None:
        name, kind, null = "/".join(path.keys), field.kind, _first(path.null, field.null)
        if kind != "object" and any(matching(key, [name]) for key in self._patterns):
            self._fill.add(name)
            self._named.add(name)
        why = _misfit(field, null) if not kind else None
        if kind and self._stays_text(name, field, path):
            plain = null and kind not in ("list", "object")
            why = (null, _NULL + _AS_TEXT + _TO_FILL[kind]) if null and plain else None
            kind = ""
        if kind == "object":
            for key, inner in field.fields.items():
                self._visit(inner, path._replace(steps=(*path.steps, key), null=null))
        elif kind == "list" and field.item:
            lists, gap = (*path.lists, field), _first(path.gap, null)
            self._visit(field.item, _Path((*path.steps, None), lists, gap))
        else:
            if not kind and name in self._schema:
                kind, why = LOOSE, None
            kind = kind or (JSON_OR_NULL if name in self._fill else JSON)
            kind = "" if name in self._found else kind
            self._found[name] = _Found(path._replace(null=null), field, kind)
            why = (None if name in self._named else self._stand_in(name)) or why
            self.notes |= {name: why} if why else {}

    def _stand_in(self, name: str) -> tuple[Place, str] | None:
        """Chooses what a column's nulls become, unless they are NaN or JSON's own anyway."""
        (_, lists, gap, null), _, kind = self._found[name]
        if gap and not (kind in _FLOATS and 0 < lists[0].shortest == lists[0].longest):
            self.fill[name] = []
            return gap, _NULL + ", so it is read as []. To choose, pass fill={{{0!r}: []}}."
        if lists or not null or kind not in _TO_FILL:
            return None
        if kind == "string":
            self.fill[name] = ""
            return null, f"{_NULL}, so it is read as empty. To choose, pass {_FILLS[kind]}."
        self.schema[name] = "float64"
        return null, f"{_NULL}, so the column is float64, with NaN there.{_TO_FILL[kind]}"

    def _stays_text(self, name: str, field: Field, path: _Path) -> bool:
        """For a field of one kind: whether its columns would lose something, or be refused."""
        kind, holds_objects = field.kind, _innermost(field).kind == "object"
        null, in_objects = path.null or field.null, bool(path.lists) and path.steps[-1] is not None
        if holds_objects and (name in self._keys or not _innermost(field).fields):
            return True
        if _names_inside(name, field, self._schema):
            return False
        if holds_objects and _names_inside(name, field, self._keys | self._fill):
            return False
        if kind == "list" and path.lists and not 0 < field.shortest == field.longest:
            return True
        if kind == "object":
            return in_objects and bool(null or any(each.null for each in field.fields.values()))
        if name in self._fill and not holds_objects:
            return False
        if not null or holds_objects:
            return bool(null)
        if in_objects:
            return kind not in _FLOATS
        if name in self._named:
            return False
        return _innermost(field).kind not in _FLOATS if path.lists else not field.fits_float

    def leaves(self) -> dict[str, Leaf]:
        leaves = {}
        for name, found in self._found.items():
            kind, sizes = found.kind or "two columns of that name", [None] * len(found.path.lists)
            leaves[name] = Leaf(found.path.keys, kind, _DTYPES.get(kind, found.kind), [*sizes], [])
        return leaves

    def is_json(self, name: str) -> bool:
        return self._found[name].kind in (JSON, JSON_OR_NULL)

    def statistics(self, name: str, files: int) -> list[Statistics]:
        """For each file. The first has the lengths and size of all."""
        found, seen = self._found[name], [Statistics() for _ in range(files)]
        path, field = found.path, found.field
        seen[0].ranges = [[each.shortest, each.longest] for each in path.lists]
        if (dtype := _DTYPES.get(found.kind, found.kind)) == "O":
            seen[0].size = field.size + (OBJECT_BYTES - VALUE_BYTES) * field.count
        else:
            seen[0].size = np.dtype(dtype).itemsize * field.count
        if path.null and found.kind != JSON:
            seen[path.null[0]].null = f"line {path.null[1]}"
        if path.gap:
            seen[path.gap[0]].gap = f"line {path.gap[1]}"
        return seen

    def steps(self, names: Iterable[str]) -> dict[str, Sequence[str | None]]:
        """What `BatchParser` needs to know of these columns."""
        return {name: self._found[name].path.steps for name in names}


def _misfit(field: Field, null: Place | None) -> tuple[Place, str] | None:
    if field.wide:
        return None
    (kind, first), *others = sorted(field.kinds.items(), key=lambda pair: pair[1])
    if field.kinds.keys() <= {"int", "float"}:
        cause = "starts to hold numbers, of which some are too large to share a type exactly"
        return first, cause + _AS_TEXT + " For numbers, pass schema={{{0!r}: 'float64'}}."
    other, place = next(pair for pair in others if {kind, pair[0]} != {"int", "float"})
    remedy = " For plain text, pass schema={{{0!r}: bytes}}"
    remedy += f" and {_FILLS['string']}." if null else "."
    return place, f"changes its type from {kind} to {other}{_AS_TEXT}{remedy}"


def _with(form: Any, steps: Sequence[str | None], kind: str) -> Form:
    if not steps:
        return kind
    if (key := steps[0]) is None:
        return [_with(form and form[0], steps[1:], kind)]
    form = form or {}
    form[key] = _with(form.get(key), steps[1:], kind)
    return form


def _type_of(form: Form) -> Any:
    if isinstance(form, dict):
        return pa.struct({key: _type_of(inner) for key, inner in form.items()})
    return pa.list_(_type_of(form[0])) if isinstance(form, list) else TYPES.get(form, pa.string())


def _conform(value: Any, form: Form) -> Any:
    if isinstance(form, dict):
        return {key: _conform((value or {}).get(key), inner) for key, inner in form.items()}
    if isinstance(form, list):
        return value and [_conform(item, form[0]) for item in value]
    if form in TYPES or (value is None and form != JSON) or (form == LOOSE and type(value) is str):
        return value
    return _dump(value)


class BatchParser:
    """Parses runs that have been surveyed, for some columns."""

    def __init__(self, leaves: dict[str, Leaf], steps: Mapping[str, Sequence[str | None]]) -> None:
        self._form: Any = {}
        for name, leaf in leaves.items():
            self._form = _with(self._form, steps[name], leaf.kind)
        self._type = _type_of(self._form)
        # U+FFFD in a name may stand for half a surrogate pair, which Arrow would skip as unknown.
        self._plain = all(leaf.kind in TYPES and "\ufffd" not in n for n, leaf in leaves.items())

    def parse(self, run: Run, name: str) -> Any:
        if self._plain and (batch := arrow_rows(run, self._type, "ignore")) is not None:
            return batch
        rows = [_conform(row, self._form) for _, row in RowParser(name).rows(run)]
        return pa.RecordBatch.from_struct_array(pa.array(rows, self._type))
