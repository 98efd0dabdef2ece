"""A source of NumPy arrays, or of lists."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from towerfeed.inputs.base.messages import warn
from towerfeed.inputs.columns import text
from towerfeed.inputs.columns.ragged import Ragged, valid_offsets
from towerfeed.inputs.columns.schema import Column, check_schema
from towerfeed.inputs.sources import blocks, chunked
from towerfeed.inputs.sources.access import How
from towerfeed.inputs.sources.source import Source
from towerfeed.inputs.sources.table import Table


def as_array(name: str, value: Any) -> np.ndarray:
    """`value` as an array, in place if it is one. Text that is not in one becomes bytes objects."""
    if isinstance(value, np.ndarray) and value.dtype.kind not in "UOT":
        return value if isinstance(value, np.memmap) else np.asarray(value)
    try:
        array = text.encoded(value)
        if array is None and (array := np.asarray(value)).dtype.kind in "UOT":
            array = text.encoded(array)
    except ValueError as error:
        raise ValueError(f"Column {name!r} has rows of several shapes. Pad them.") from error
    if array is None:
        raise ValueError(f"Column {name!r} holds objects. Convert them to numbers or to bytes.")
    return array


def as_column(name: str, value: Any) -> np.ndarray | Ragged:
    """`as_array`, or a Ragged if the rows of `value` differ in length."""
    if isinstance(value, Ragged):
        values, offsets = as_array(name, value.values), np.asarray(value.offsets)
        if not values.ndim or not valid_offsets(offsets, len(values)):
            raise ValueError(
                f"The offsets of column {name!r} must be integers that rise from 0 to the number "
                "of its values."
            )
        return Ragged(values, offsets.astype(np.int64, copy=False))
    try:
        return as_array(name, value)
    except ValueError as error:
        try:
            rows = Ragged.from_rows(list(value))
        except (ValueError, TypeError):
            raise error from None
        return Ragged(as_array(name, rows.values), rows.offsets)


def column_of(values: np.ndarray | Ragged, layout: str | None = None) -> Column:
    """The column that `values` are rows of. Text gets a fixed width if one can hold it."""
    if isinstance(values, Ragged):
        dtype = object if values.values.dtype.kind == "S" else values.values.dtype
        return Column((None, *values.values.shape[1:]), dtype)
    return Column(values.shape[1:], text.narrowest(values), layout if values.ndim == 4 else None)


def _needs_loading(values: np.ndarray | Ragged) -> bool:
    """Whether a feed should read these as it does files, and not pick rows where they lie."""
    array = values.values if isinstance(values, Ragged) else values
    if isinstance(array, np.memmap):
        return True
    if not array.size or array.dtype.hasobject:
        return False
    low, high = np.lib.array_utils.byte_bounds(array)
    overlapping = array.nbytes > high - low  # Loading sliding windows would multiply them.
    return not overlapping and not (array.dtype.isnative and array[:1].flags.c_contiguous)


def from_arrays(
    arrays: Mapping[str, Any], *, layout: str | None = None, lazy: bool = False
) -> Source:
    """A source whose row r is `{name: array[r]}`. A list's rows may differ in length.

    NumPy arrays are used in place, so leave them unchanged while they feed. HDF5 and Zarr arrays
    are copied into memory, unless `lazy` has them read in place too, chunk by chunk. `layout`,
    "HWC" or "CHW", says where the channels of images are when their shape does not.
    """
    if lazy and callable(getattr(arrays, "arrays", None)):  # a Zarr group
        arrays = dict(sorted(arrays.arrays()))  # type: ignore[attr-defined]
    if not isinstance(arrays, Mapping):
        raise ValueError("from_arrays takes a dict of arrays, such as {'x': x, 'label': y}.")
    stored = {name: value for name, value in arrays.items() if chunked.is_stored(value)}
    size = sum(math.prod(a.shape) * np.dtype(a.dtype).itemsize for a in stored.values())
    if not lazy and size > blocks.MEMORY_LIMIT:
        warn(
            f"from_arrays is about to copy {size / 2**30:.1f} GiB of {', '.join(stored)} into "
            "memory. To read them in place, pass lazy=True."
        )
    columns: dict[str, Any] = {
        name: chunked.Stored(name, value) if lazy and name in stored else as_column(name, value)
        for name, value in arrays.items()
    }
    lengths = {name: len(v) if getattr(v, "ndim", 1) else None for name, v in columns.items()}
    if None in lengths.values() or len(set(lengths.values())) > 1:
        raise ValueError(f"Every array needs the same number of rows on axis 0, not {lengths}.")
    schema = check_schema(
        {
            name: v.column(layout) if isinstance(v, chunked.Stored) else column_of(v, layout)
            for name, v in columns.items()
        }
    )
    if lazy and stored:
        return chunked.Chunked(columns, schema)
    how = How.BLOCKS if any(map(_needs_loading, columns.values())) else How.MEMORY
    return Table(columns, schema, how=how)
