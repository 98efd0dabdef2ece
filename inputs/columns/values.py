"""From the arrays and lists that users give to columns."""

from typing import Any

import numpy as np

from towerfeed.inputs.columns import text
from towerfeed.inputs.columns.ragged import Ragged, valid_offsets
from towerfeed.inputs.columns.schema import Column


def as_array(name: str, value: Any) -> np.ndarray:
    """`value` as an array, in place if it is one. Text that is not in one becomes bytes objects."""
    if isinstance(value, np.ndarray) and value.dtype.kind not in "UOT":
        return value if isinstance(value, np.memmap) else np.asarray(value)
    try:
        array = text.encoded(value)
        if array is None and (array := np.asarray(value)).dtype.kind in "UOT":
            array = text.encoded(array)
    except UnicodeEncodeError as error:
        raise ValueError(
            f"Column {name!r} holds {error.object[:80]!r}, which has no UTF-8 form. Pass it as "
            "bytes, which os.fsencode gives for a file's name."
        ) from None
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
