"""From the row dicts that users' Python makes, to columns."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from towerfeed.inputs.base.threads import check_cancelled
from towerfeed.inputs.columns import text
from towerfeed.inputs.columns.ragged import Ragged
from towerfeed.inputs.columns.schema import Batch, Column, Schema
from towerfeed.inputs.columns.sparse import SPARSE, SparseRows
from towerfeed.inputs.rows.failures import Misfit

Convert = Callable[[str, Any, Column], Any]  # (name, value, column) to an array or SparseRows


def converted(row: int, convert: Callable[..., Any], name: str, *arguments: Any) -> Any:
    """`convert(name, *arguments)`, for row number `row`. Raises Misfit."""
    try:
        return convert(name, *arguments)
    except OSError as error:  # Pillow decodes only now.
        raise Misfit(row, f"gave a {name!r} that cannot be decoded ({error}).") from error
    except ValueError as error:
        raise Misfit(row, f"gave what no batch can hold. {error}") from error


def collect(
    rows: Iterable[Mapping[str, Any]], count: int, schema: Schema, convert: Convert, hint: str = ""
) -> Batch:
    """`count` rows as columns. Each is copied as it comes. Raises Misfit.

    `hint` says how the caller takes pictures of any size, for the message of one that differs.
    A column that varies past its first axis is an object array of arrays.
    """
    columns = {name: _ColumnBuilder(column, count) for name, column in schema.items()}
    for at, row in enumerate(rows):
        check_cancelled()
        if row.keys() != schema.keys():
            raise Misfit(at, f"gave the keys {list(row)}, not {list(schema)}. Make them alike.")
        for name, builder in columns.items():
            value = converted(at, convert, name, row[name], builder.column)
            if problem := builder.put(at, value):
                remedy = _remedy(name, value, builder.column, hint)
                raise Misfit(at, f"gave a {name!r} {problem}. {remedy}")
    return {name: builder.values() for name, builder in columns.items()}


def _remedy(name: str, value: Any, column: Column, hint: str) -> str:
    """The `schema=` that takes both this value and those of `column`, if there is one."""
    alike = "Make the rows alike."
    if column.sparse or isinstance(value, SparseRows):
        return alike
    if value.ndim != len(column.shape) or (value.dtype.kind in "SO") != column.is_text:
        return alike
    pairs = zip(column.shape, value.shape, strict=True)
    shape = tuple(side if side == found else None for side, found in pairs)
    picture = f" {hint}" if hint and value.ndim in (2, 3) and shape != column.shape else ""
    if shape[1:] != column.shape[1:]:
        return alike + picture
    dtype = "bytes" if column.is_text else np.result_type(column.dtype, value.dtype).name
    return f"To take both, pass schema={{{name!r}: {shape, dtype}}}.{picture}"


class _ColumnBuilder:
    """One column's rows so far."""

    def __init__(self, column: Column, count: int) -> None:
        self.column, self._even, self._is_text = column, column.even, column.is_text
        self._dtype = np.dtype(object) if column.is_text else column.dtype
        self._ragged = column.ragged and None not in column.shape[1:]
        even = (count, *column.shape), self._dtype
        self._rows = np.empty(*even) if column.even else np.empty(count, object)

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
        if (value.dtype.kind in "SO") == self._is_text:
            target[...] = value
            # Floats may round. Nothing else may change.
            exact = value.dtype == column.dtype or column.dtype.kind in "fcSO"
            if exact or np.array_equal(target, value):
                return ""
        return f"of {text.narrowest(value)} that {column.dtype} cannot hold"

    def values(self) -> Any:
        if self.column.sparse:
            return SPARSE.declared(SPARSE.join(self._rows.tolist()), self.column)
        if self._ragged:
            rows = self._rows.tolist()
            return Ragged.from_lengths(list(map(len, rows)), np.concatenate(rows))
        return self._rows


def _is_sparse_row(value: Any, column: Column) -> bool:
    if not (column.sparse and isinstance(value, SparseRows) and len(value) == 1):
        return False
    return bool(((value.columns >= 0) & (value.columns < column.shape[0])).all())
