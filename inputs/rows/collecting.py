"""From the row dicts that users' Python makes, to columns."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from towerfeed.inputs.base.buffers import Allocate
from towerfeed.inputs.base.threads import check_cancelled
from towerfeed.inputs.columns import text
from towerfeed.inputs.columns.batches import kind_of
from towerfeed.inputs.columns.ragged import Ragged
from towerfeed.inputs.columns.schema import Batch, Column, Schema
from towerfeed.inputs.columns.sparse import SPARSE, SparseRows
from towerfeed.inputs.rows.failures import Misfit, Undecodable

Convert = Callable[[str, Any, Column], Any]  # (name, value, column) to an array or SparseRows
Hint = str | Callable[[str, Column, tuple[int, ...]], str]  # (name, column, a row's shape)


def rows_of(batch: Batch, count: int) -> Iterator[dict[str, Any]]:
    """Each row as a dict. The row of a sparse column is a SparseRows of one row."""
    columns = [
        [values[at : at + 1] for at in range(count)] if isinstance(values, SparseRows) else values
        for values in batch.values()
    ]
    rows = zip(*columns, strict=True) if columns else [()] * count
    return (dict(zip(batch, row, strict=True)) for row in rows)


def converted(row: int, convert: Callable[..., Any], name: str, *arguments: Any) -> Any:
    """`convert(name, *arguments)`, for row number `row`. Raises Misfit."""
    try:
        return convert(name, *arguments)
    except OSError as error:  # Pillow decodes only now.
        raise Undecodable(row, f"gave a {name!r} that cannot be decoded ({error}).") from error
    except ValueError as error:
        raise Misfit(row, f"gave what no batch can hold. {error}") from error


def collect(
    rows: Iterable[Mapping[str, Any] | None],
    count: int,
    schema: Schema,
    convert: Convert | None,
    hint: Hint = "",
    allocate: Allocate = np.empty,
) -> Batch:
    """Up to `count` rows as columns, without those that are None. Raises Misfit.

    Each is copied as it comes. Without `convert`, its values are arrays already. `hint` says how
    the caller takes pictures of any size, for the message of one that differs.
    A column that varies past its first axis is an object array of arrays.
    """
    columns = {name: _ColumnBuilder(c, count, allocate) for name, c in schema.items()}
    kept = 0
    for at, row in enumerate(rows):
        check_cancelled()
        if row is None:
            continue
        if row.keys() != schema.keys():
            raise Misfit(at, f"gave the keys {list(row)}, not {list(schema)}. Make them alike.")
        for name, builder in columns.items():
            value = (
                converted(at, convert, name, row[name], builder.column) if convert else row[name]
            )
            if problem := builder.put(kept, value):
                remedy = _remedy(name, value, builder.column, hint)
                raise Misfit(at, f"gave a {name!r} {problem}. {remedy}")
        kept += 1
    return {name: builder.values(kept) for name, builder in columns.items()}


def _remedy(name: str, value: Any, column: Column, hint: Hint) -> str:
    """The `schema=` that takes both this value and those of `column`, if there is one."""
    alike = "Make the rows alike."
    if column.sparse or isinstance(value, SparseRows):
        return alike
    if _channels_differ(column, value):
        return f"{alike} For a PIL image, call convert('RGB')."
    if value.ndim != len(column.shape) or (value.dtype.kind in "SO") != column.is_text:
        return alike
    pairs = zip(column.shape, value.shape, strict=True)
    shape = tuple(side if side == found else None for side, found in pairs)
    resized = value.ndim in (2, 3) and shape != column.shape
    picture = f" {hint}" if hint and resized and isinstance(hint, str) else ""
    if shape[1:] != column.shape[1:]:
        if callable(hint) and not column.is_text:
            return hint(name, column, value.shape)
        return alike + picture
    dtype = "bytes" if column.is_text else np.result_type(column.dtype, value.dtype).name
    return f"To take both, pass schema={{{name!r}: {shape, dtype}}}.{picture}"


def _channels_differ(column: Column, value: np.ndarray) -> bool:
    """Whether both look like pictures, and one is grey, or has an alpha channel, but not both."""

    def channels(shape: tuple[Any, ...]) -> float | None:
        *sides, least = sorted((side or math.inf for side in shape), reverse=True) or [0]
        if len(shape) == 2:
            return 1 if least > 4 else None
        return least if len(shape) == 3 and least <= 4 < min(sides) else None

    found = {channels(column.shape), channels(value.shape)}
    return None not in found and len(found) > 1


class _ColumnBuilder:
    """One column's rows so far."""

    def __init__(self, column: Column, count: int, allocate: Allocate) -> None:
        self.column, self._even, self._is_text = column, column.even, column.is_text
        self._dtype = np.dtype(object) if column.is_text else column.dtype
        self._ragged = column.ragged and None not in column.shape[1:]
        self._last_shape: tuple[int, ...] | None = None
        even = (count, *column.shape), self._dtype
        self._rows = allocate(*even) if column.even else np.empty(count, object)

    def put(self, at: int, value: Any) -> str:
        """Stores a row, or says why it does not fit, in words that follow the column's name."""
        column, shape = self.column, self.column.shape
        if column.sparse or isinstance(value, SparseRows):
            if not _is_sparse_row(value, column):
                return f"that is not one row of {column}"
            self._rows[at] = value[np.arange(1)]
            return ""
        if value.shape == shape and value.dtype == column.dtype and not self._is_text:
            self._rows[at] = value  # Most values need none of what follows.
            return ""
        if value.shape == self._last_shape and value.dtype == column.dtype and not self._is_text:
            self._rows[at] = value.copy()  # Nor do pictures of any size, which often have one.
            return ""
        if self._ragged and value.ndim:
            shape = (len(value), *shape[1:])
            value = value if len(value) else np.empty(shape, self._dtype)
        elif not self._even and value.ndim == len(shape):
            shape = tuple(side or found for side, found in zip(shape, value.shape, strict=True))
        if value.shape != shape:
            return f"of shape {value.shape}, not {column.shape}"
        if self._even:
            target = self._rows[at, ...]
        else:
            target = self._rows[at] = np.empty(shape, self._dtype)
            self._last_shape = shape
        if (value.dtype.kind in "SO") == self._is_text:
            target[...] = value
            # Floats may round. Nothing else may change.
            exact = value.dtype == column.dtype or column.dtype.kind in "fcSO"
            if exact or np.array_equal(target, value):
                return ""
        return f"of {text.narrowest(value)} that {column.dtype} cannot hold"

    def values(self, count: int) -> Any:
        """The first `count` rows."""
        if not count and (self.column.sparse or self._ragged):
            return kind_of(self.column).blank(self.column, 0)
        if self.column.sparse:
            return SPARSE.declared(SPARSE.join(self._rows[:count].tolist()), self.column)
        if self._ragged:
            rows = self._rows[:count].tolist()
            return Ragged.from_lengths(list(map(len, rows)), np.concatenate(rows))
        return self._rows if count == len(self._rows) else self._rows[:count]


def _is_sparse_row(value: Any, column: Column) -> bool:
    if not (column.sparse and isinstance(value, SparseRows) and len(value) == 1):
        return False
    return bool(((value.columns >= 0) & (value.columns < column.shape[0])).all())
