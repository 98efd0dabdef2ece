"""Features whose size differs between records. They follow a record's fixed part."""

import functools
import itertools
import math
from typing import Any

import numpy as np

from towerfeed.inputs.columns.gather import gather_runs
from towerfeed.inputs.columns.ragged import Ragged
from towerfeed.inputs.columns.schema import Column
from towerfeed.inputs.columns.text import objects
from towerfeed.inputs.files import bulk
from towerfeed.inputs.records import fields

_WORTH_A_KERNEL = 2**13  # bytes a row
_WEIGHTS = 128 ** np.arange(fields.PADDED)
_item_head = functools.lru_cache(4096)(functools.partial(fields.field, 1))


def windows(raw: np.ndarray, starts: np.ndarray, size: int) -> np.ndarray:
    """A copy of `size` bytes from each start, as rows."""
    return np.ndarray((len(raw) - size + 1, size), np.uint8, raw, 0, (1, 1))[starts]


class Tail:
    """One feature. Its head has one length in all records, and ends with the content's size."""

    def __init__(self, key: str, column: Column) -> None:
        self.key, self.column = key, column
        self._head_bytes = len(self._head(0))

    def _head(self, size: int) -> bytes:
        return fields.entry_head(self.key, fields.BYTES, size, fields.PADDED)

    def _contents(self, values: Any) -> list[bytes]:
        raise NotImplementedError

    def decode(self, raw: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> Any:
        """The column, given where each row's content lies. Raises ValueError or IndexError."""
        raise NotImplementedError

    def encode(self, values: Any) -> tuple[list[bytes], list[bytes]]:
        """Each row's head, and its content."""
        contents = self._contents(values)
        heads = {size: self._head(size) for size in set(map(len, contents))}
        return [heads[len(content)] for content in contents], contents

    def find(self, raw: np.ndarray, heads: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where the contents start and stop, given where their heads start."""
        starts = heads + self._head_bytes
        sizes = (windows(raw, starts - fields.PADDED, fields.PADDED) & 127) @ _WEIGHTS
        return starts, starts + sizes


class Value(Tail):
    """One bytes value a row."""

    def _contents(self, values: Any) -> list[bytes]:
        return values.tolist()

    def decode(self, raw: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        if len(raw) > _WORTH_A_KERNEL * len(starts):
            return objects(bulk.cut(raw, starts.tolist(), stops.tolist()))
        data, spans = raw.data, zip(starts.tolist(), stops.tolist(), strict=True)
        return objects([data[start:stop].tobytes() for start, stop in spans])


class Numbers(Tail):
    """A ragged row's numbers as they lie in memory, which is also how protobuf packs floats."""

    def __init__(self, key: str, column: Column, kind: int = fields.BYTES) -> None:
        self._kind = kind
        super().__init__(key, column)

    def _head(self, size: int) -> bytes:
        return fields.entry_head(self.key, self._kind, size, fields.PADDED)

    def _contents(self, values: Any) -> list[bytes]:
        numbers = values.values.astype(self.column.dtype, copy=False)
        return [row.tobytes() for row in Ragged(numbers, values.offsets)]

    def decode(self, raw: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> Ragged:
        item, dtype, sizes = self.column.shape[1:], self.column.dtype, stops - starts
        lengths, rest = np.divmod(sizes, math.prod(item) * dtype.itemsize)
        if rest.any():
            raise ValueError("a row ends inside a number")
        values = gather_runs(raw, starts, sizes).view(dtype).reshape(-1, *item)
        return Ragged.from_lengths(lengths, values)


class Values(Tail):
    """A list of bytes values a row."""

    def _head(self, size: int) -> bytes:
        return fields.list_head(self.key, fields.BYTES, size, fields.PADDED)

    def _contents(self, values: Any) -> list[bytes]:
        rows = (row.ravel().tolist() for row in values)
        return [b"".join([_item_head(len(item)) + item for item in row]) for row in rows]

    def decode(self, raw: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> Any:
        spans = zip(starts.tolist(), stops.tolist(), strict=True)
        rows = [_items(raw[start:stop].tobytes()) for start, stop in spans]
        values = objects(list(itertools.chain.from_iterable(rows)))
        shape = self.column.shape[self.column.ragged :]
        lengths, rest = np.divmod(list(map(len, rows)), math.prod(shape))
        if rest.any() or not (self.column.ragged or (lengths == 1).all()):
            raise ValueError("a row has another number of values")
        values = values.reshape(-1, *shape)
        return Ragged.from_lengths(lengths, values) if self.column.ragged else values


def _items(data: bytes) -> list[bytes]:
    items, at = [], 0
    while at < len(data):
        size, at, shift = data[at + 1], at + 2, 7
        while size >> shift and shift < 7 * fields.PADDED:  # The last byte's high bit was set.
            size, at, shift = size ^ 1 << shift | data[at] << shift, at + 1, shift + 7
        items.append(data[at : at + size])
        at += size
    if at > len(data):
        raise ValueError("a value passes its list's end")
    return items


def tail_of(name: str, column: Column) -> Tail:
    """For a column of bytes, or a ragged one."""
    if column.is_text:
        return Values(name, column) if column.shape else Value(name, column)
    return Numbers(name, column, fields.FLOATS if column.dtype == np.float32 else fields.BYTES)
