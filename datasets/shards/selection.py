"""The `keys`, `schema` and `fill` arguments, which mean the same for every kind of shard."""

import copy
import dataclasses
import difflib
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from towerfeed.datasets.formats import npy
from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.columns import text
from towerfeed.inputs.columns.patterns import matching
from towerfeed.inputs.columns.ragged import Ragged, offsets_of
from towerfeed.inputs.columns.schema import RESERVED, Column
from towerfeed.inputs.rows.failures import Misfit
from towerfeed.inputs.rows.schemas import Declared, parse_schema

Names = str | Sequence[str] | Mapping[str, str] | None


class Selection:
    """A user's choices among the `stored` column names of the files that `where` names.

    `keys` is a list of stored names, or {new name: stored name}; None takes them all. `schema`
    and `fill` are dicts by new or stored name. A `fill` value stands in where a row has none.
    Its key may be a pattern: a name wins over those, and the first of them over others. It pickles.

    Attributes:
        names: {new name: stored name}, in the order of the source's schema.
        fill: {new name: value}.
    """

    def __init__(
        self,
        stored: Collection[str],
        where: str,
        keys: Names = None,
        schema: Declared | None = None,
        fill: Mapping[str, Any] | None = None,
    ) -> None:
        listed = stored if keys is None else [keys] if isinstance(keys, str) else keys
        self.names = dict(keys) if isinstance(keys, Mapping) else {name: name for name in listed}
        if not self.names:
            raise ValueError("keys is empty. Name at least one column, or leave it out for all.")
        for new, name in self.names.items():
            if name not in stored:
                raise DataError(f"{where} has no column {name!r}. {_choices(name, stored)}")
            if new in RESERVED or new == "":
                raise DataError(
                    f"{where} has a column {new!r}, a name that batches cannot take. Rename it, "
                    f"as in keys={{'stored_{new}': {name!r}, ...}}, or leave it out of keys."
                )
        self._schema = self._by_name("schema", parse_schema(schema))
        self.fill: dict[str, Any] = {}
        if isinstance(fill, Mapping):
            fill = {k: v for k, v in fill.items() if k in stored or not self._fill_by_pattern(k, v)}
        self.fill |= self._by_name("fill", fill)

    def _fill_by_pattern(self, key: Any, value: Any) -> bool:
        """Gives `value` to the columns that `key` matches and that have none. Whether any match."""
        if not isinstance(key, str) or key in self.names:
            return False
        found = [new for new, name in self.names.items() if matching(key, (new, name))]
        self.fill = dict.fromkeys(found, value) | self.fill
        return bool(found)

    def _by_name(self, argument: str, given: Mapping[str, Any] | None) -> dict[str, Any]:
        if not isinstance(given, Mapping | None):
            raise ValueError(f"{argument} must be a dict by column name, not {given!r}.")
        found: dict[str, Any] = {}
        for name, value in (given or {}).items():
            renamed = [new for new, stored in self.names.items() if stored == name]
            if name not in self.names and not renamed:
                choices = _choices(name, self.names)
                raise ValueError(f"{argument} names {name!r}, which is not a column. {choices}")
            found |= dict.fromkeys([name] if name in self.names else renamed, value)
        return found

    def only(self, names: Sequence[str]) -> "Selection":
        other = copy.copy(self)
        other.names = {name: self.names[name] for name in names}
        other.fill = {name: self.fill[name] for name in names if name in self.fill}
        return other

    def is_overridden(self, name: str) -> bool:
        return name in self._schema

    def column(self, name: str, found: Column) -> Column:
        """The column under a new name: `found`, unless `schema` overrides it. See `convert`."""
        if name not in self._schema:
            return found
        if not isinstance(given := self._schema[name], Column):
            given = dataclasses.replace(found, dtype=given)
        if given.sparse or (given.is_text and not found.is_text):
            raise ValueError(f"{name!r} is stored as {found}, and cannot be read as {given}.")
        return dataclasses.replace(given, dtype=object) if given.is_text else given

    def filler(self, name: str, dtype: Any) -> np.ndarray | None:
        """`fill`'s value for a new name, as a flat array of `dtype`. None if there is none."""
        if name not in self.fill:
            return None
        value, dtype = self.fill[name], np.dtype(dtype)
        if isinstance(value, (list, tuple, np.ndarray)) and not np.size(value):  # of any type
            return np.empty(0, dtype)
        words = text.encoded(value)
        try:
            if (words is not None) != dtype.hasobject or value is None:
                raise Misfit(0, "")
            return _cast(np.ravel(value), dtype) if words is None else words.ravel()
        except Misfit:
            kind = "bytes" if dtype.hasobject else dtype
            other = "" if words is not None or value is None else ", or another type with schema="
            raise ValueError(
                f"fill gives {value!r} for {name!r}, which holds {kind}. Give such a value{other}."
            ) from None

    def as_bytes(self, name: str, column: Column) -> bytes:
        """The bytes of which `convert` makes `fill`'s value. Numbers repeat to fill a row."""
        filler: Any = self.filler(name, column.dtype)
        if column.shape and not column.is_text:
            size = math.prod(column.shape[column.ragged :])
            return np.tile(filler, max(1, size // max(1, len(filler)))).tobytes()
        if len(filler) != 1:
            raise ValueError(f"fill must give one value for {name!r}.")
        return filler[0] if column.is_text else repr(filler.item() + 0).encode()

    def parts(self) -> list[Any]:
        """What a fingerprint needs besides the source's schema, as JSON."""
        fill = {name: repr(np.asarray(value).tolist()) for name, value in self.fill.items()}
        return [sorted(self.names.items()), sorted(fill.items())]


def _choices(name: Any, names: Collection[str]) -> str:
    close = difflib.get_close_matches(str(name), list(names), 1)
    listed = ", ".join(list(names)[:40]) + (", ..." if len(names) > 40 else "")
    return (f"Did you mean {close[0]!r}? " if close else "") + f"The columns are: {listed}."


def _cast(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Floats may round, but no other change of a value passes. A Misfit's row is the item's."""
    if values.dtype == dtype:
        return values
    if values.dtype.hasobject:
        parse = float if dtype.kind in "fc" else int
        numbers = np.empty(len(values), dtype if dtype.kind != "b" else np.int64)
        for item, value in enumerate(values.tolist()):
            try:
                numbers[item] = parse(value.removeprefix(b"\xef\xbb\xbf"))
            except (ValueError, OverflowError):
                cause = f"holds {value[:40]!r}, not text for {dtype} (raw numbers need a shape)"
                raise Misfit(item, cause) from None
        return _cast(numbers, dtype)
    with np.errstate(all="ignore"):
        cast = values.astype(dtype)
    lost = np.isinf(cast) & np.isfinite(values) if dtype.kind in "fc" else cast != values
    if lost.any():
        raise Misfit(lost.argmax(), f"holds {values[lost.argmax()]}, which {dtype} cannot")
    return cast


def _raw(item: bytes, column: Column, is_raw: bool) -> bytes:
    """The little-endian bytes of the numbers in a .npy file, in text or in raw bytes."""
    if not item.startswith(npy.MAGIC):
        return item if is_raw else _cast(text.objects([item]), column.dtype).tobytes()
    try:
        array = npy.array_in(item)
    except ValueError as error:
        raise Misfit(0, str(error)) from None
    # It may be flattened or unflattened, but other axes would scramble it.
    stored, wanted = ([s for s in shape[::-1] if s != 1] for shape in (array.shape, column.shape))
    scrambled = min(len(wanted), len(stored)) > 1 and any(
        side not in (None, found) for side, found in zip(wanted, stored, strict=False)
    )
    unfit = scrambled or (array.size > 1 and not column.shape)
    if unfit or (array.dtype.kind == "c" and column.dtype.kind != "c"):
        pair = f"({array.shape}, {array.dtype.name!r})"
        raise Misfit(0, f"is a .npy file for which schema= must give {pair}, not {column}")
    return _cast(array.ravel(), column.dtype).tobytes()


def _joined(parts: list[bytes]) -> tuple[np.ndarray, np.ndarray]:
    lengths = np.fromiter(map(len, parts), np.int64, len(parts))
    return np.frombuffer(bytearray().join(parts), np.uint8), offsets_of(lengths)


def _numbers(
    items: np.ndarray, counts: np.ndarray, column: Column, is_raw: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The numbers in rows of `counts` bytes objects, and each row's count of them."""
    parts, ends = items.tolist(), offsets_of(counts)
    raw, offsets = _joined(parts)
    # First bytes rule out nearly all parts, at once.
    firsts = raw.take(offsets[:-1], mode="clip") if len(raw) else raw
    if any(parts[at].startswith(npy.MAGIC) for at in np.flatnonzero(firsts == npy.MAGIC[0])):
        for at, part in enumerate(parts):
            try:
                parts[at] = _raw(part, column, is_raw)
            except Misfit as error:
                raise Misfit(ends.searchsorted(at, "right") - 1, error.cause) from None
        raw, offsets = _joined(parts)
    elif not is_raw:
        return items, counts
    sizes = np.diff(offsets[ends])
    counts, rest = np.divmod(sizes, column.dtype.itemsize)
    if rest.any():
        raise Misfit(rest.argmax(), f"has {sizes[rest.argmax()]} bytes, not items of {column}")
    return raw.view(column.dtype.newbyteorder("<")), counts


def convert(values: Any, column: Column) -> Any:
    """An array or Ragged of rows, as `column` describes them. Raises Misfit.

    A row is reshaped, so it must have the right number of items. Bytes become numbers
    by being read as text, and where the shape changes, by being taken as raw little-endian items.
    Those of a .npy file give its array.
    """
    is_ragged = isinstance(values, Ragged)
    items = values.values if is_ragged else values
    if (items.dtype, is_ragged) == (column.dtype, column.ragged) and (
        items.shape[1:] == column.shape[is_ragged:]
    ):
        return values
    rows = values.lengths if is_ragged else np.ones(len(values), np.int64)
    counts, flat = rows * math.prod(items.shape[1:]), items.reshape(-1)
    if flat.dtype.hasobject and not column.is_text:
        reshaped = column.shape not in ((), (None,) * is_ragged + items.shape[1:])
        flat, counts = _numbers(flat, counts, column, reshaped)
    try:
        flat = _cast(flat, column.dtype)
    except Misfit as error:
        raise Misfit(counts.cumsum().searchsorted(error.row, "right"), error.cause) from None
    inner = column.shape[column.ragged :]
    size = math.prod(inner)
    wrong = counts % size != 0 if column.ragged else counts != size
    if wrong.any():
        raise Misfit(wrong.argmax(), f"has {counts[wrong.argmax()]} values, not {column}")
    shaped = flat.reshape(-1, *inner)
    return Ragged.from_lengths(counts // size, shaped) if column.ragged else shaped


def fill_empty(rows: Ragged, filler: np.ndarray) -> Ragged:
    """One-dimensional `rows`, with `filler` in place of each empty one."""
    empty = rows.lengths == 0
    if not empty.any():
        return rows
    places = np.repeat(rows.offsets[:-1][empty], len(filler))
    values = np.insert(rows.values, places, np.tile(filler, empty.sum()))
    return Ragged.from_lengths(np.where(empty, len(filler), rows.lengths), values)
