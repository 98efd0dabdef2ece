"""Arrow data as columns: which a source has, and how record batches become their rows.

It knows nothing of files, so any format that can give record batches can use it.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from towerfeed.datasets.shards.selection import Names, Selection, convert
from towerfeed.datasets.tables.arrow_leaves import (
    Leaf,
    Statistics,
    first_null,
    pa,
    to_numpy,
    unnest,
)
from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.columns.ragged import Ragged, offsets_of
from towerfeed.inputs.columns.schema import Batch, Column, Schema
from towerfeed.inputs.rows.failures import Misfit

_UNKNOWN = (None, 0)  # No schema gives this shape.


class TableLeaves(NamedTuple):
    """A file or table that has rows."""

    name: str
    leaves: dict[str, Leaf]


# Given a stored name and whether the lengths of its lists are needed: those of each shard.
StatisticsOf = Callable[[str, bool], Iterable[Statistics]]


@dataclasses.dataclass(frozen=True, eq=False)
class _ColumnDecoder:
    """How one column is read. `filler` stands in for nulls."""

    name: str
    column: Column
    filler: np.ndarray | None
    role: str

    def rows(self, array: Any, path: list[str]) -> Any:
        """The rows of the leaf at `path` in a field. Raises Misfit."""
        levels, values = unnest(array, path)
        if not levels and not self.column.ragged:
            return self._items(values, self.column)
        if not levels and pa.types.is_null(values.type):  # It stands for lists in other shards.
            levels, values = [pa.nulls(len(values), pa.int32())], values[:0]
        offsets = np.arange(len(array) + 1)
        for level, lengths in enumerate(levels):
            if level and lengths.null_count:
                raise Misfit(_row_of(first_null(lengths), offsets), "has a null among its lists")
            known = lengths.fill_null(0) if lengths.null_count else lengths
            offsets = offsets_of(known.to_numpy())[offsets]
        try:
            rows = Ragged(self._items(values, Column((), self.column.dtype)), offsets)
        except Misfit as error:
            raise Misfit(_row_of(error.row, offsets), error.cause) from None
        if levels and levels[0].null_count:
            gaps = levels[0].is_null().to_numpy(False)
            filler = self._filler(self.column, int(gaps.argmax())).ravel()
            places, added = np.repeat(offsets[:-1][gaps], len(filler)), np.tile(filler, gaps.sum())
            lengths = np.where(gaps, len(filler), rows.lengths)
            rows = Ragged.from_lengths(lengths, np.insert(rows.values, places, added))
        return convert(rows, self.column)

    def _items(self, values: Any, column: Column) -> np.ndarray:
        if not values.null_count:
            return convert(to_numpy(values), column) if len(values) else _empty(0, column)
        nulls = values.is_null().to_numpy(False)
        items = _empty(len(values), column)
        items[nulls] = self._filler(column, int(nulls.argmax()))
        try:
            items[~nulls] = self._items(values.drop_null(), column)
        except Misfit as error:
            raise Misfit(np.flatnonzero(~nulls)[error.row], error.cause) from None
        return items

    def _filler(self, column: Column, row: int) -> np.ndarray:
        """One row of `column`, to stand for a null."""
        if self.filler is None:
            if column.dtype.kind != "f" or column.ragged:
                raise Misfit(row, f"has a null. {self.remedy(column.ragged)}")
            return np.full(column.shape, np.nan, column.dtype)
        if column.ragged:
            return self.filler
        if len(self.filler) not in (1, math.prod(column.shape)):
            raise Misfit(row, f"has a null {column}, and fill gives {len(self.filler)} values")
        return np.resize(self.filler, column.shape)

    def remedy(self, is_list: bool) -> str:
        if self.role == "file":
            return (
                f"Such a row has only the path of its file, not the content. Read the paths with "
                f"keys=['{self.name}/path'], and pass them to towerfeed.from_images"
            )
        value = "[]" if is_list else "''" if self.column.is_text else "value"
        return f"Pass fill={{{self.name!r}: {value}}}, or leave it out of keys"


def _empty(count: int, column: Column) -> np.ndarray:
    return np.empty((count, *column.shape), column.dtype)


def _row_of(item: int, offsets: np.ndarray) -> int:
    return int(offsets.searchsorted(item, "right")) - 1


def select(shards: Sequence[TableLeaves], where: str, keys: Names, *choices: Any) -> Selection:
    """Without `keys`, every column but the paths that go with files' content."""
    distinct = {id(shard.leaves): shard.leaves for shard in shards}.values()
    stored = {name: leaf for leaves in distinct for name, leaf in leaves.items()}
    if not stored:
        raise DataError(f"{where} has no columns. Check the path.")
    usual = [name for name, leaf in stored.items() if leaf.role != "path"]
    return Selection(stored, where, usual if keys is None else keys, *choices)


class ColumnPlan:
    """The columns of shards that must agree. It pickles.

    Attributes:
        size: The bytes of all rows, once decoded.
        labelled: The first shard and the stored name of the column whose class names count.
    """

    def __init__(self, shards: list[TableLeaves], selection: Selection, seen: StatisticsOf) -> None:
        self.shards, self.selection, self.size = shards, selection, 0
        self._decoders: dict[str, _ColumnDecoder] = {}
        labelled = {}
        for name, stored in selection.names.items():
            leaf = _agreed(name, shards, selection)
            self._decoders[name] = self._decoder(name, leaf, seen)
            if leaf.classes:
                at = next(n for n, s in enumerate(shards) if s.leaves.get(stored) is leaf)
                labelled[name] = at, stored
        alone = len(labelled) == 1 and "label" not in selection.names
        self.labelled = next(iter(labelled.values())) if alone else labelled.get("label")
        self.schema: Schema = {name: made.column for name, made in self._decoders.items()}

    def _decoder(self, name: str, leaf: Leaf, statistics: StatisticsOf) -> _ColumnDecoder:
        selection, stored, dtype = self.selection, self.selection.names[name], leaf.dtype
        textual = isinstance(selection.fill.get(name), (str, bytes)) or leaf.role == "file"
        if leaf.kind == "null" and (textual or selection.is_overridden(name)):
            dtype = "O"
        column = selection.column(name, Column(_UNKNOWN, dtype))
        filler = selection.filler(name, column.dtype)
        open_shape = column.shape == _UNKNOWN
        found = list(statistics(stored, open_shape))
        if open_shape:
            shape = _shape(name, leaf, found, filler, self.shards[0].name)
            column = dataclasses.replace(column, shape=shape)
        decoder = _ColumnDecoder(name, column, filler, leaf.role)
        for shard, seen in zip(self.shards, found, strict=True):
            place = seen.gap or seen.null
            nan = column.dtype.kind == "f" and not (seen.gap and column.ragged)
            if place and filler is None and not nan:
                remedy = decoder.remedy(bool(seen.gap) and column.ragged)
                raise DataError(f"In {shard.name}, {place} has a null in {stored!r}. {remedy}.")
        self.size += 0 if column.nbytes else sum(seen.size for seen in found)
        return decoder

    def row_bytes(self, rows: int) -> int:
        varying = sum(8 for column in self.schema.values() if column.ragged)
        return sum(c.nbytes for c in self.schema.values()) + varying + self.size // max(1, rows)

    def leaves(self, names: list[str], shard: int) -> dict[str, Leaf]:
        """The leaves of a shard that the named columns need, by stored name."""
        stored, leaves = map(self.selection.names.__getitem__, names), self.shards[shard].leaves
        return {name: leaves[name] for name in stored if name in leaves}

    def decode(self, names: list[str], leaves: dict[str, Leaf], batch: Any, count: int) -> Batch:
        """The named columns of `count` rows in a record batch. Raises Misfit."""
        columns = {}
        for name in names:
            leaf = leaves.get(self.selection.names[name])
            array = batch.column(leaf.path[0]) if leaf else pa.nulls(count)
            try:
                columns[name] = self._decoders[name].rows(array, leaf.path if leaf else [])
            except Misfit as error:
                raise Misfit(error.row, f"of {name!r} {error.cause}") from None
        return columns


def _described(leaf: Leaf) -> str:
    return "lists of " * len(leaf.sizes) + leaf.kind + (f" {leaf.tensor}" if leaf.tensor else "")


def _agreed(name: str, shards: Sequence[TableLeaves], selection: Selection) -> Leaf:
    """The leaf that stands for all shards'. One of nothing but nulls agrees with any."""
    stored = selection.names[name]
    distinct = list({id(shard.leaves): shard for shard in reversed(shards)}.values())[::-1]
    held = [(shard.name, shard.leaves[stored]) for shard in distinct if stored in shard.leaves]
    lacking = [shard.name for shard in distinct if stored not in shard.leaves]
    if lacking and name not in selection.fill:
        raise DataError(
            f"{lacking[0]} has no column {stored!r}, which {held[0][0]} has. Leave it out of keys, "
            f"or pass fill={{{name!r}: value}}."
        )
    typed = [pair for pair in held if pair[1].kind != "null"]
    typed = sorted(typed or held[:1], key=lambda pair: not pair[1].classes)
    first, leaf = typed[0]
    for where, other in typed:
        if not other.dtype:
            raise DataError(
                f"In {where}, {stored!r} is {other.kind}, which cannot be read. "
                "Leave it out of keys."
            )
        numbers = all(each.kind == each.dtype for each in (leaf, other))
        castable = numbers and (len(other.sizes), other.tensor) == (len(leaf.sizes), leaf.tensor)
        if _described(other) != _described(leaf) and not (
            castable and selection.is_overridden(name)
        ):
            remedy = f"Pass schema={{{name!r}: dtype}}" if castable else "Leave it out of keys"
            raise DataError(
                f"The shards disagree: {stored!r} holds {_described(leaf)} in {first}, and "
                f"{_described(other)} in {where}. {remedy}."
            )
        if other.classes not in ("", leaf.classes):
            raise DataError(
                f"The shards disagree: {stored!r} has other class names in {where} than in "
                f"{first}. Read them as separate sources."
            )
    return leaf


def _shape(
    name: str, leaf: Leaf, found: Sequence[Statistics], filler: np.ndarray | None, where: str
) -> tuple[Any, ...]:
    whole = Statistics()
    for seen in found:
        for level, (low, high) in enumerate(seen.ranges):
            whole.widen(level, low, high)
    lengths = [low if low == high and low else None for low, high in whole.ranges]
    shape = lengths + leaf.sizes[len(lengths) :]
    if None in shape[1:]:
        raise DataError(
            f"In {where}, {name!r} holds lists of lists of varying length, and only the outer one "
            f"may vary. Leave it out of keys, or join each row's lists with "
            f"schema={{{name!r}: ((None,), {'bytes' if leaf.dtype == 'O' else repr(leaf.dtype)})}}."
        )
    if shape and shape[0] and filler is not None and any(seen.gap for seen in found):
        shape[0] = shape[0] if len(filler) in (1, math.prod(filter(None, shape))) else None
    return (*shape[:-1], *leaf.tensor) if leaf.tensor else tuple(shape)
