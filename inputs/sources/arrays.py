"""A source of NumPy arrays."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from towerfeed.inputs.columns.schema import Column, check_schema
from towerfeed.inputs.sources.source import Source, Table


def as_array(name: str, value: Any) -> np.ndarray:
    """`value` in native byte order, with text as fixed-width UTF-8."""
    try:
        array = value if isinstance(value, np.memmap) else np.asarray(value)
    except ValueError as error:
        raise ValueError(f"Column {name!r} has rows of several shapes. Pad them.") from error
    if array.dtype.kind in "UOT" and all(isinstance(x, (str, bytes)) for x in array.flat):
        items = [x.encode() if isinstance(x, str) else x for x in array.flat]
        if any(item.endswith(b"\0") for item in items):
            raise ValueError(
                f"Column {name!r} has text that ends in a zero byte, which fixed-width text would "
                "lose. Store it as rows of uint8."
            )
        return np.array(items, "S").reshape(array.shape)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def from_arrays(arrays: Mapping[str, Any], *, layout: str | None = None) -> Source:
    """A source whose row r is `{name: array[r]}`.

    Contiguous arrays are used in place, so leave them unchanged while they feed. `layout`, "HWC"
    or "CHW", says where the channels of images are when their shape does not.
    """
    if not isinstance(arrays, Mapping):
        raise ValueError("from_arrays takes a dict of arrays, such as {'x': x, 'label': y}.")
    columns = {name: as_array(name, value) for name, value in arrays.items()}
    lengths = {name: len(array) if array.ndim else None for name, array in columns.items()}
    if None in lengths.values() or len(set(lengths.values())) > 1:
        raise ValueError(f"Every array needs the same number of rows on axis 0, not {lengths}.")
    schema = check_schema(
        {
            name: Column(array.shape[1:], array.dtype, layout if array.ndim == 4 else None)
            for name, array in columns.items()
        }
    )
    for name, array in columns.items():
        if not isinstance(array, np.memmap):
            columns[name] = np.ascontiguousarray(array)
    return Table(columns, schema)
