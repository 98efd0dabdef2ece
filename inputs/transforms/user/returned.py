"""Between columns and the rows that a function of MapRows takes and returns."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from towerfeed.inputs.base.buffers import Allocate
from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.columns.schema import Batch, Column, Schema, check_schema
from towerfeed.inputs.columns.sparse import SPARSE, SparseRows
from towerfeed.inputs.rows import items
from towerfeed.inputs.rows.collecting import Collector
from towerfeed.inputs.transforms.sizes import any_size


def split(values: Any, column: Column) -> list[Any]:
    """A column's rows. That of a sparse column is a SparseRows of one row."""
    if column.sparse:
        return [values[row : row + 1] for row in range(len(values))]
    return list(values)


def copied(row: Any) -> Batch:
    """Arrays of their own, without `index`. Raises ValueError, in words that follow "it"."""
    if not isinstance(row, Mapping):
        raise ValueError(f"returned a {type(row).__name__}. Return the row, as a dict.")
    arrays: Batch = {}
    for name, value in row.items():
        if isinstance(value, SparseRows):
            arrays[name] = value[np.arange(len(value))]
        elif name != "index":
            try:
                arrays[name] = np.array(items.array_of(name, value))
            except ValueError as error:
                raise ValueError(f"returned what no batch can hold. {error}") from None
    return arrays


def schema_of(
    sample: Sequence[Batch], shapes: Sequence[Batch], before: Schema, given: Mapping[str, Any]
) -> Schema:
    """The columns of `sample`, whose rows were made of rows with these `shapes`."""
    chosen, special = dict(given), Schema()
    for name, first in sample[0].items():
        values: list[Any] = [row.get(name, first) for row in sample]
        old = before.get(name)
        if isinstance(choice := given.get(name), (tuple, list)):
            choice = Column(*choice)
        if isinstance(choice, Column) and any_size(choice):
            special[name] = choice
        elif choice is not None:
            continue
        elif isinstance(first, SparseRows):
            if old is None or not old.sparse:
                raise ValueError(
                    f"MapRows cannot know the width of the sparse {name!r}. Pass "
                    "schema={name: towerfeed.Column((width,), dtype, sparse=True)}."
                )
            special[name] = dataclasses.replace(old, dtype=first.values.dtype)
        elif images := _images(name, values, old):
            special[name] = images
        elif first.dtype.name == "bfloat16":  # Steps make it, though no source may hold it.
            same = old and old.shape == first.shape
            special[name] = Column(first.shape, first.dtype, old.layout if old and same else None)
        elif old and not old.sparse and [v.shape for v in values] == [s[name] for s in shapes]:
            # Rows that keep their shapes keep their column: its layout, and a length that varies.
            dtype = np.result_type(*(value for value in values if value.size), first)
            dtype = np.dtype(object) if dtype.kind in "SO" else dtype
            chosen[name] = dataclasses.replace(old, dtype=dtype)
    plain = [{name: v for name, v in row.items() if name not in special} for row in sample]
    chosen = {name: choice for name, choice in chosen.items() if name not in special}
    check_schema(dict.fromkeys(sample[0], Column((), np.uint8)))
    columns = special | (items.schema_of(plain, chosen, "MapRows") if plain[0] or chosen else {})
    return {name: columns[name] for name in sample[0]}


def _images(name: str, values: list[np.ndarray], old: Column | None) -> Column | None:
    """The column of images that may differ in size, if these are such."""
    first, were = values[0], old is not None and any_size(old)
    axes = {value.ndim for value in values}
    if axes == {2, 3} and all(value.size for value in values):
        flat, deep = (next(v.shape for v in values if v.ndim == ndim) for ndim in (2, 3))
        raise DataError(
            f"MapRows returned a {name!r} of shape {deep}, and one of {flat}. Give every row the "
            "same axes: for a PIL image, call convert('RGB')."
        )
    if axes not in ({2}, {3}) or first.dtype.kind in "SO":
        return None
    if not were and len({value.shape[1:] for value in values}) == 1:
        return None
    if first.ndim == 2:
        return Column((None, None), first.dtype)
    lasts = sorted({value.shape[2] for value in values})
    if len(lasts) > 1 and (lasts[-1] <= 4 or len({value.shape[0] for value in values}) > 1):
        raise DataError(
            f"MapRows returned a {name!r} whose last axis has {lasts[0]} values, and one with "
            f"{lasts[-1]}. Give every row the same channels: for a PIL image, call convert('RGB')."
        )
    widths_differ = len(lasts) > 1
    if widths_differ or first.shape[0] <= 4 < first.shape[2]:
        return Column((first.shape[0], None, None), first.dtype, "CHW")
    return Column((None, None, first.shape[2]), first.dtype, "HWC")


class Columns:
    """A Collector that also takes sparse rows, and images of any size."""

    def __init__(self, schema: Schema, count: int, allocate: Allocate) -> None:
        self._schema = schema
        self._held = {n: np.empty(count, object) for n, c in schema.items() if _is_special(c)}
        plain = {name: column for name, column in schema.items() if name not in self._held}
        self._collector = Collector(plain, count, allocate)

    def put(self, at: int, row: Batch) -> str:
        """Stores a row, or says why it does not fit, in words that follow "the row"."""
        if row.keys() != self._schema.keys():
            return f"has the keys {list(row)}, not {list(self._schema)}"
        for name, held in self._held.items():
            value, column = row[name], self._schema[name]
            is_array = isinstance(value, np.ndarray)
            held[at] = _as_type(value, column.dtype) if is_array else value
            if not _fits(held[at], column):
                found = f" of {value.dtype} {list(value.shape)}" if is_array else ""
                return f"has a {name!r}{found} that is not one row of {column}"
        return self._collector.put(at, {n: v for n, v in row.items() if n not in self._held})

    def batch(self) -> Batch:
        return self._collector.batch() | {
            name: SPARSE.declared(SPARSE.join(held.tolist()), column) if column.sparse else held
            for name, held in self._held.items()
            for column in [self._schema[name]]
        }


def _is_special(column: Column) -> bool:
    return column.sparse or any_size(column)


def _as_type(value: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """`value` as `dtype`, if that changes no number but by rounding floats."""
    if value.dtype == dtype or value.dtype.kind not in "biuf":
        return value
    with np.errstate(invalid="ignore"):
        cast = value.astype(dtype)
    return cast if dtype.kind == "f" or np.array_equal(cast, value) else value


def _fits(value: Any, column: Column) -> bool:
    if isinstance(value, SparseRows):
        within = (value.columns >= 0) & (value.columns < (column.shape[0] or 0))
        return column.sparse and len(value) == 1 and bool(within.all())
    if column.sparse or value.dtype != column.dtype or value.ndim != len(column.shape):
        return False
    return all(side in (None, found) for side, found in zip(column.shape, value.shape, strict=True))
