"""Arrow data as columns: which a source has, and how record batches become their rows.

It knows nothing of files, so any format that can give record batches can use it.
"""

import copy
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from towerfeed.datasets.shards.selection import Names, Selection, convert
from towerfeed.datasets.tables.arrow_leaves import (
    Leaf,
    Statistics,
    null_mask,
    pa,
    packed,
    to_numpy,
    unnest,
    viewed,
)
from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.columns import text
from towerfeed.inputs.columns.packed_text import PackedText
from towerfeed.inputs.columns.ragged import Ragged, offsets_of
from towerfeed.inputs.columns.schema import Batch, Column, Schema
from towerfeed.inputs.rows.failures import Misfit

_UNKNOWN = (None, 0)  # No schema gives this shape.
_DOCUMENT_BYTES = 256  # From this mean size on, Python's lists are as quick a way to bytes.


class TableLeaves(NamedTuple):
    """A file or table that has rows. `folders` has the one value of each leaf of that role."""

    name: str
    leaves: dict[str, Leaf]
    folders: Mapping[str, int | bytes | None] = {}


# Given a stored name and whether the lengths of its lists are needed: those of each shard.
StatisticsOf = Callable[[str, bool], Iterable[Statistics]]
# Given a stored name and the numbers of some shards: whether each lacks any value for it.
EmptyIn = Callable[[str, list[int]], list[bool]]


@dataclasses.dataclass(frozen=True, eq=False)
class _ColumnDecoder:
    """How one column is read. `leaf` is what its shards agree on, and `filler` stands for nulls.

    One that `lends` gives Arrow's own memory where it can: see `Source.lend`.
    """

    name: str
    column: Column
    filler: np.ndarray | None
    leaf: Leaf
    lends: bool = False

    def rows(self, array: Any, path: list[str]) -> Any:
        """The rows of the leaf at `path` in a field. Raises Misfit."""
        (levels, values), column = unnest(array, path), self.column
        if not levels and not column.ragged:
            return self._packed(values) or self._items(values, column)
        if values.null_count == len(values) and (
            len(levels) < len(self.leaf.sizes) or (pa.types.is_null(values.type) and not levels)
        ):  # In this shard, nulls stand for lists.
            levels, values = [*levels, pa.nulls(len(values), pa.int32())], values[:0]
        if levels:
            rows = self._lists(levels, values, 0)
        elif self.leaf.dtype == "O" and not column.is_text:  # Each value holds raw numbers.
            raw = convert(to_numpy(values.cast(pa.large_binary()).fill_null(b"")), column)
            rows = Ragged(raw.values.ravel(), raw.offsets * math.prod(column.shape[1:]))
            rows = self._filled(rows, values, column)
        else:
            rows = Ragged(self._items(values, Column((), column.dtype)), np.arange(len(values) + 1))
        return convert(rows, column)

    def _lists(self, levels: list[Any], values: Any, level: int) -> Ragged:
        """The lists at a level, each as all the items below it. A Misfit's row is a list."""
        lengths, column = levels[level], self.column
        offsets = offsets_of((lengths.fill_null(0) if lengths.null_count else lengths).to_numpy())
        try:
            if level + 1 == len(levels):
                lists = Ragged(self._items(values, Column((), column.dtype)), offsets)
            else:
                inner = self._lists(levels, values, level + 1)
                lists = Ragged(inner.values, inner.offsets[offsets])
        except Misfit as error:
            raise Misfit(offsets.searchsorted(error.row, "right") - 1, error.cause) from None
        if level and lengths.null_count:
            joined = len(column.shape) < len(self.leaf.sizes)  # by a schema
            column = Column((None,) if joined else column.shape[level:], column.dtype)
        return self._filled(lists, lengths, column)

    def _filled(self, lists: Ragged, stored: Any, column: Column) -> Ragged:
        """`lists`, with the filler for a `column` in each that is null in `stored`."""
        if not stored.null_count:
            return lists
        gaps = null_mask(stored)
        filler = self._filler(column, int(gaps.argmax())).ravel()
        if not len(filler):
            return lists
        places = np.repeat(lists.offsets[:-1][gaps], len(filler))
        items = np.insert(lists.values, places, np.tile(filler, gaps.sum()))
        return Ragged.from_lengths(np.where(gaps, len(filler), lists.lengths), items)

    def _packed(self, values: Any) -> PackedText | None:
        column = self.column
        found = packed(values) if self.lends and column.is_text and not column.shape else None
        if found and values.null_count:
            nulls = null_mask(values)
            found.replace(np.flatnonzero(nulls), self._filler(column, int(nulls.argmax())).item())
        return found

    def _items(self, values: Any, column: Column) -> np.ndarray:
        stored = None if column.shape else viewed(values, column.dtype)
        if not values.null_count:
            if stored is not None:
                return stored if self.lends else stored.copy()
            return _converted(values, column) if len(values) else _empty(0, column)
        nulls = null_mask(values)
        filler = self._filler(column, int(nulls.argmax()))
        if stored is not None:
            return np.where(nulls, filler, stored)
        items = _empty(len(values), column)
        items[nulls] = filler
        try:
            items[~nulls] = self._items(values.drop_null(), column)
        except Misfit as error:
            raise Misfit(np.flatnonzero(~nulls)[error.row], error.cause) from None
        return items

    def _filler(self, column: Column, row: int) -> np.ndarray:
        """One row of `column`, to stand for a null. That may be a row, an inner list or an item."""
        filler = self.filler
        if filler is not None and column.ragged:
            return np.resize(filler, (1, *column.shape[1:])) if len(filler) == 1 else filler
        if filler is not None and len(filler) in (1, math.prod(column.shape)):
            return np.resize(filler, column.shape)
        inside = column.shape != self.column.shape  # A fill of several values is for whole rows.
        if column.dtype.kind == "f" and not column.ragged and (filler is None or inside):
            return np.full(column.shape, np.nan, column.dtype)
        if filler is None:
            raise Misfit(row, f"has a null. {self.remedy(column.ragged)}")
        remedy = f"Give one value, as in fill={{{self.name!r}: {self._example}}}"
        if not inside:
            raise Misfit(row, f"is null, and fill's {len(filler)} values are no {column}. {remedy}")
        remedy += ", and a null row becomes a list of it"
        if not column.is_text:
            remedy += f". Or pass schema={{{self.name!r}: 'float64'}}, to have NaN there"
        raise Misfit(row, f"has a null inside a list, which fill does not cover. {remedy}")

    @property
    def _example(self) -> str:
        return "''" if self.column.is_text else "value"

    def remedy(self, is_list: bool) -> str:
        fill = f"fill={{{self.name!r}: {'[]' if is_list else self._example}}}"
        if self.leaf.role == "file":
            return (
                "Such a row may have only the path of its file, not the content. Read the paths "
                f"with keys=['{'/'.join(self.leaf.path[:-1])}/path'], and pass them to "
                f"towerfeed.from_images. For rows with no file, pass {fill}"
            )
        return f"Pass {fill}, or leave it out of keys"


def _array(values: Any) -> np.ndarray:
    """`to_numpy`. That imports pandas, for a third of a second, which documents need not wait."""
    if pa.types.is_string(values.type) and values.nbytes >= _DOCUMENT_BYTES * len(values):
        return text.objects(values.cast(pa.binary()).to_pylist())
    return to_numpy(values)


def _converted(values: Any, column: Column) -> np.ndarray:
    try:
        return convert(_array(values), column)
    except pa.ArrowInvalid:
        if not pa.types.is_decimal(values.type):
            raise
    if column.dtype != np.int64:  # Their digits may fit the type that a schema gives.
        return convert(to_numpy(values.cast(pa.string())), column)
    row = next(row for row, value in enumerate(values.to_pylist()) if not -(2**63) <= value < 2**63)
    raise Misfit(row, f"holds {values[row]}, which int64 cannot. Give 'float64' for it in schema")


def _empty(count: int, column: Column) -> np.ndarray:
    return np.empty((count, *column.shape), column.dtype)


def _stands_for(leaf: Leaf, other: Leaf) -> bool:
    """Whether `leaf` is the struct around `other`, in a shard with no value to tell its type."""
    return leaf.kind == "null" and other.path[:-1][: len(leaf.path)] == leaf.path


def _distinct(shards: Sequence[TableLeaves]) -> list[TableLeaves]:
    """The first of the shards that share each dict of leaves."""
    firsts: dict[int, TableLeaves] = {}
    return [shard for shard in shards if firsts.setdefault(id(shard.leaves), shard) is shard]


def select(
    shards: Sequence[TableLeaves], where: str, keys: Names, schema: Any, fill: Any
) -> Selection:
    """Without `keys`, every column but files' paths and the nulls that stand for structs."""
    pairs = [pair for shard in _distinct(shards) for pair in shard.leaves.items()]
    stored = dict(pairs) | {name: leaf for name, leaf in pairs if leaf.kind != "null"}
    if not stored:
        raise DataError(f"{where} has no columns. Check the path.")
    nested = [leaf for leaf in stored.values() if len(leaf.path) > 1]
    nulls = [name for name, leaf in stored.items() if leaf.kind == "null"]
    structs = {name for name in nulls if any(_stands_for(stored[name], leaf) for leaf in nested)}
    structs -= set(fill if isinstance(fill, Mapping) else ())
    usual = [name for name, leaf in stored.items() if leaf.role != "path" and name not in structs]
    return Selection(stored, where, usual if keys is None else keys, schema, fill)


class ColumnPlan:
    """The columns of shards that must agree. It pickles.

    Attributes:
        labelled: The first shard and the stored name of the column whose class names count.
    """

    lends = False

    def __init__(
        self,
        shards: list[TableLeaves],
        selection: Selection,
        statistics: StatisticsOf,
        empty_in: EmptyIn | None = None,
    ) -> None:
        self.shards, self.selection, self._sizes = shards, selection, dict[str, int]()
        self._decoders: dict[str, _ColumnDecoder] = {}
        labelled = {}
        for name, stored in selection.names.items():
            self._add_null_structs(stored)
            if empty_in and _disagreement(name, _typed(stored, self.shards), selection):
                self._untype_empty(stored, empty_in)
            leaf = _agreed(name, self.shards, selection)
            self._decoders[name] = self._decoder(name, leaf, statistics)
            if leaf.classes:
                at = next(n for n, s in enumerate(shards) if s.leaves.get(stored) is leaf)
                labelled[name] = at, stored
        alone = len(labelled) == 1 and "label" not in selection.names
        self.labelled = next(iter(labelled.values())) if alone else labelled.get("label")
        self.schema: Schema = {name: made.column for name, made in self._decoders.items()}

    def _replace(self, stored: str, leaves: dict[int, Leaf]) -> None:
        """Gives the shards of those numbers another leaf. The caller's shards stay as they are."""
        self.shards = [
            shard._replace(leaves=shard.leaves | {stored: leaves[n]}) if n in leaves else shard
            for n, shard in enumerate(self.shards)
        ]

    def _add_null_structs(self, stored: str) -> None:
        """A shard that has nulls in place of a struct has those nulls for each of its fields."""
        if lacking := [n for n, shard in enumerate(self.shards) if stored not in shard.leaves]:
            field = next(shard.leaves[stored] for shard in self.shards if stored in shard.leaves)
            leaves = ((n, leaf) for n in lacking for leaf in self.shards[n].leaves.values())
            self._replace(stored, {n: leaf for n, leaf in leaves if _stands_for(leaf, field)})

    def _untype_empty(self, stored: str, empty_in: EmptyIn) -> None:
        """Writers guess the type of a column that has no values: pandas makes it float64."""
        held = {n: s.leaves[stored] for n, s in enumerate(self.shards) if stored in s.leaves}
        typed = [n for n, leaf in held.items() if leaf.kind != "null" and leaf.dtype]
        empty = itertools.compress(typed, empty_in(stored, typed))
        self._replace(stored, {n: held[n]._replace(kind="null", tensor=[]) for n in empty})

    def _statistics(
        self, stored: str, depth: int, of: Callable[[str], list[Statistics]]
    ) -> Iterator[Statistics]:
        """Each shard's, in terms of `depth` levels of lists, which an empty one may not have."""
        for number, (shard, seen) in enumerate(zip(self.shards, of(stored), strict=True)):
            own = shard.leaves.get(stored)
            struct = "/".join(own.path) if own and own.kind == "null" else stored
            if own and own.role != "file" and struct != stored:
                seen = dataclasses.replace(of(struct)[number], size=0)
            if depth > len(own.sizes if own else ()):
                seen = dataclasses.replace(seen, gap=seen.gap or (seen.null if own else "a row"))
            deeper = len(seen.ranges) > depth
            yield dataclasses.replace(seen, ranges=seen.ranges[:depth]) if deeper else seen

    def _decoder(self, name: str, leaf: Leaf, statistics: StatisticsOf) -> _ColumnDecoder:
        selection, stored, dtype = self.selection, self.selection.names[name], leaf.dtype
        textual = isinstance(selection.fill.get(name), (str, bytes)) or leaf.role == "file"
        if leaf.kind == "null" and (textual or selection.is_overridden(name)):
            dtype = "O"
        column = selection.column(name, Column(_UNKNOWN, dtype))
        filler = selection.filler(name, column.dtype)
        open_shape = column.shape == _UNKNOWN
        of = functools.cache(lambda name: list(statistics(name, open_shape)))
        found = list(self._statistics(stored, len(leaf.sizes), of))
        if open_shape:
            shape = _shape(name, leaf, found, filler, self.shards[0].name)
            column = dataclasses.replace(column, shape=shape)
        decoder = _ColumnDecoder(name, column, filler, leaf)
        for shard, seen in zip(self.shards, found, strict=True):
            # A ragged row has no length, so NaN cannot stand for it as for a list inside.
            place, row = seen.gap or seen.null, column.ragged and seen.gap not in ("", "a list")
            if place and filler is None and (row or column.dtype.kind != "f"):
                remedy = decoder.remedy(row)
                raise DataError(f"In {shard.name}, {place} has a null in {stored!r}. {remedy}.")
        self._sizes[name] = 0 if column.nbytes else sum(seen.size for seen in found)
        return decoder

    def only(self, names: Sequence[str]) -> "ColumnPlan":
        other = copy.copy(self)
        other.selection, other.schema = (
            self.selection.only(names),
            {n: self.schema[n] for n in names},
        )
        if self.labelled and self.labelled[1] not in other.selection.names.values():
            other.labelled = None
        return other

    def lending(self, names: Sequence[str]) -> "ColumnPlan":
        """One that decodes these columns for `Source.lend`, from batches that never change."""
        other = copy.copy(self)
        other.lends = True
        other._decoders = {n: dataclasses.replace(self._decoders[n], lends=True) for n in names}
        return other

    @property
    def size(self) -> int:
        """The bytes of all rows, once decoded, in columns that have no fixed size."""
        return sum(self._sizes[name] for name in self.schema)

    def row_bytes(self, rows: int) -> int:
        varying = sum(8 for column in self.schema.values() if column.ragged)
        return sum(c.nbytes for c in self.schema.values()) + varying + self.size // max(1, rows)

    def leaves(self, names: list[str], shard: int) -> dict[str, Leaf]:
        """The leaves of a shard that must be read for the named columns, by stored name."""
        (_, leaves, folders), stored = self.shards[shard], (self.selection.names[n] for n in names)
        return {name: leaves[name] for name in stored if name in leaves and name not in folders}

    def decode(
        self, names: list[str], leaves: dict[str, Leaf], batch: Any, count: int, shard: int = 0
    ) -> Batch:
        """The named columns of `count` rows in a record batch of a shard. Raises Misfit."""
        columns, folders = {}, self.shards[shard].folders
        for name in names:
            stored, decoder = self.selection.names[name], self._decoders[name]
            try:
                if leaf := leaves.get(stored):
                    columns[name] = decoder.rows(batch.column(leaf.path[0]), leaf.path)
                else:  # All rows are alike.
                    one = decoder.rows(pa.array([folders.get(stored)]), [])
                    columns[name] = one[:][np.zeros(count, np.intp)]  # `[:]` makes one object.
            except Misfit as error:
                raise Misfit(error.row, f"of {name!r} {error.cause}") from None
        return columns


def _described(leaf: Leaf) -> str:
    return "lists of " * len(leaf.sizes) + leaf.kind + (f" {leaf.tensor}" if leaf.tensor else "")


def _typed(stored: str, shards: Sequence[TableLeaves]) -> list[tuple[str, Leaf]]:
    """The shards' names and leaves, without those of nothing but nulls unless all are."""
    held = [(s.name, s.leaves[stored]) for s in _distinct(shards) if stored in s.leaves]
    typed = [pair for pair in held if pair[1].kind != "null"]
    deepest = max(held, key=lambda pair: len(pair[1].sizes))
    return sorted(typed or [deepest], key=lambda pair: not pair[1].classes)


def _disagreement(name: str, typed: list[tuple[str, Leaf]], selection: Selection) -> str:
    stored, (first, leaf) = selection.names[name], typed[0]
    for where, other in typed:
        numbers = all(each.kind == each.dtype for each in (leaf, other))
        castable = numbers and (len(other.sizes), other.tensor) == (len(leaf.sizes), leaf.tensor)
        settled = castable and selection.is_overridden(name)
        if _described(other) != _described(leaf) and not settled:
            remedy = f"Pass schema={{{name!r}: dtype}}" if castable else "Leave it out of keys"
            return (
                f"The shards disagree: {stored!r} holds {_described(leaf)} in {first}, and "
                f"{_described(other)} in {where}. {remedy}."
            )
        if other.classes not in ("", leaf.classes):
            return (
                f"The shards disagree: {stored!r} has other class names in {where} than in "
                f"{first}. Read them as separate sources."
            )
    return ""


def _agreed(name: str, shards: Sequence[TableLeaves], selection: Selection) -> Leaf:
    """The leaf that stands for all shards'."""
    typed = _typed(stored := selection.names[name], shards)
    lacking = next((shard.name for shard in shards if stored not in shard.leaves), None)
    if lacking and name not in selection.fill:
        raise DataError(
            f"{lacking} has no column {stored!r}, which {typed[0][0]} has. Leave it out of keys, "
            f"or pass fill={{{name!r}: value}}."
        )
    for where, leaf in typed:
        if not leaf.dtype:
            raise DataError(
                f"In {where}, {stored!r} is {leaf.kind}, which cannot be read. "
                "Leave it out of keys."
            )
    if problem := _disagreement(name, typed, selection):
        raise DataError(problem)
    return typed[0][1]


def _shape(
    name: str, leaf: Leaf, found: Sequence[Statistics], filler: np.ndarray | None, where: str
) -> tuple[Any, ...]:
    whole = Statistics()
    for seen in found:
        for level, (low, high) in enumerate(seen.ranges):
            whole.widen(level, low, high)
    lengths = [low if low == high and low else None for low, high in whole.ranges]
    shape = lengths + leaf.sizes[len(lengths) :]
    if leaf.kind == "null" and not shape and filler is not None and not len(filler):
        return (None,)  # Only `fill` tells that these nulls are lists.
    if None in shape[1:] and (len(lengths) < len(shape) or not whole.ranges[-1][1]):
        return (None,)  # No list has a value, so nothing tells the inner lengths.
    if None in shape[1:]:
        raise DataError(
            f"In {where}, {name!r} holds lists of lists of varying length, and only the outer one "
            f"may vary. Leave it out of keys, or join each row's lists with "
            f"schema={{{name!r}: ((None,), {'bytes' if leaf.dtype == 'O' else repr(leaf.dtype)})}}."
        )
    if shape and shape[0] and filler is not None and any(seen.gap for seen in found):
        shape[0] = shape[0] if len(filler) in (1, math.prod(filter(None, shape))) else None
    return (*shape[:-1], *leaf.tensor) if leaf.tensor else tuple(shape)
