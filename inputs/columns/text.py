"""Columns of bytes. Text is UTF-8 bytes.

Whatever its schema says, such a column may be held at a fixed width or as an array of `bytes`
objects. A fixed width cannot hold a value that ends in zero, and gives every row the size of
the longest. Windows and loaded tables may also hold a PackedText. Batches always have objects.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from towerfeed.inputs.base.buffers import Allocate
from towerfeed.inputs.columns.kind import Dense
from towerfeed.inputs.columns.packed_text import PackedText
from towerfeed.inputs.columns.schema import Column, Placed


def objects(items: Sequence[bytes], shape: tuple[int, ...] = (-1,)) -> np.ndarray:
    """`items` as an array of objects."""
    return np.fromiter(items, object, len(items)).reshape(shape)


def encoded(value: Any) -> np.ndarray | None:
    """Strings or bytes, alone or nested evenly, as an array of bytes objects; else None."""
    first = value
    while isinstance(first, (list, tuple)) and first:
        first = first[0]
    if isinstance(first, np.ndarray):
        if first.dtype.kind not in "SUOT":
            return None
    elif not isinstance(first, (str, bytes)):
        return None
    array = np.array(value, object)
    items = array.ravel().tolist()
    if not all(isinstance(item, (str, bytes)) for item in items):
        return None
    return objects([x.encode() if isinstance(x, str) else bytes(x) for x in items], array.shape)


def narrowest(values: np.ndarray) -> np.dtype:
    """The least fixed width that holds `values`, or `object` if none does."""
    if not values.dtype.hasobject:
        return values.dtype
    items = values.ravel().tolist()
    if any(item[-1:] == b"\0" for item in items):
        return values.dtype
    return np.dtype(f"S{max(1, max(map(len, items), default=0))}")


def lengths(values: np.ndarray) -> np.ndarray:
    return np.fromiter(map(len, values.ravel().tolist()), np.int64, values.size)


class Text(Dense):
    def blank(self, column: Column, count: int) -> np.ndarray:
        return np.full((count, *column.shape), b"", object)

    def join(self, parts: Sequence[Any], allocate: Allocate = np.empty) -> Any:
        packed = all(isinstance(part, PackedText) for part in parts)
        return (PackedText.joined if packed else super().join)(parts, allocate)

    def size(self, values: Any) -> int:
        if isinstance(values, PackedText):
            return int(values.spans[:, 1].sum())
        return int(lengths(values).sum()) if values.dtype.hasobject else values.nbytes

    def conform(self, values: Any, column: Column) -> Any:
        array = encoded(values)
        return array if array is not None and array.shape[1:] == column.shape else None

    def hashed(self, values: Any, column: Column) -> tuple[np.ndarray, ...]:
        values = self.declared(values, column)
        if not values.dtype.hasobject:
            return (values,)
        return lengths(values), np.frombuffer(b"".join(values.ravel().tolist()), np.uint8)

    def declared(self, values: Any, column: Column) -> np.ndarray:
        """Objects stay objects where the column's width would change one."""
        fits = column.dtype.hasobject or np.can_cast(narrowest(values), column.dtype)
        return values.astype(column.dtype, copy=False) if fits else values.astype(object)

    def assemble(self, column: Column, parts: Sequence[Placed], allocate: Allocate) -> np.ndarray:
        if all(isinstance(take.table, PackedText) for take, _ in parts):
            return PackedText.assembled(parts)[:]
        out = np.empty((sum(len(slots) for _, slots in parts), *column.shape), object)
        for take, slots in parts:
            out[slots] = take.values()
        return out


TEXT = Text()
