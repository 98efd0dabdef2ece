"""A source of NumPy arrays, or of lists."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, Protocol

import numpy as np

from towerfeed.inputs.base.messages import warn
from towerfeed.inputs.columns.ragged import Ragged
from towerfeed.inputs.columns.schema import check_schema
from towerfeed.inputs.columns.values import as_column, column_of
from towerfeed.inputs.sources import blocks, hdf5
from towerfeed.inputs.sources.access import How
from towerfeed.inputs.sources.chunked import ChunkedArray, ChunkedSource, copied, is_chunked
from towerfeed.inputs.sources.source import Source, Table


class ZarrGroup(Protocol):
    def arrays(self) -> Iterable[tuple[str, object]]: ...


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
    arrays: Mapping[str, object] | ZarrGroup, *, layout: str | None = None, lazy: bool = False
) -> Source:
    """A source whose row r is `{name: array[r]}`. A list's rows may differ in length.

    NumPy arrays are used in place, so leave them unchanged while they feed. HDF5 and Zarr arrays
    are copied into memory, unless `lazy` has them read in place too, chunk by chunk. `layout`,
    "HWC" or "CHW", says where the channels of images are when their shape does not.
    """
    if callable(getattr(arrays, "arrays", None)):
        arrays = dict(sorted(arrays.arrays()))  # type: ignore[union-attr]
    if not isinstance(arrays, Mapping):
        raise ValueError("from_arrays takes a dict of arrays, such as {'x': x, 'label': y}.")
    arrays = hdf5.checked_members(arrays)
    stored: dict[str, Any] = {name: value for name, value in arrays.items() if is_chunked(value)}
    size = sum(math.prod(a.shape) * np.dtype(a.dtype).itemsize for a in stored.values())
    if not lazy and size > blocks.MEMORY_LIMIT:
        warn(
            f"from_arrays is about to copy {size / 2**30:.1f} GiB of {', '.join(stored)} into "
            "memory. To read them in place, pass lazy=True."
        )
    opened = ChunkedArray if lazy else copied
    columns: dict[str, Any] = {
        name: opened(name, value) if name in stored else as_column(name, value)
        for name, value in arrays.items()
    }
    lengths = {name: len(v) if getattr(v, "ndim", 1) else None for name, v in columns.items()}
    if None in lengths.values() or len(set(lengths.values())) > 1:
        raise ValueError(f"Every array needs the same number of rows on axis 0, not {lengths}.")
    schema = check_schema(
        {
            name: v.column(layout) if isinstance(v, ChunkedArray) else column_of(v, layout)
            for name, v in columns.items()
        }
    )
    if lazy and stored:
        return ChunkedSource(columns, schema)
    how = How.BLOCKS if any(map(_needs_loading, columns.values())) else How.MEMORY
    return Table(columns, schema, how=how)
