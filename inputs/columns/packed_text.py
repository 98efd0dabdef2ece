"""Text that stays in the buffers it was decoded into, until someone asks for its rows."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np

from towerfeed.inputs.base.buffers import Allocate
from towerfeed.inputs.columns.gather import gather
from towerfeed.inputs.columns.schema import Placed, Take
from towerfeed.inputs.native.jit import CACHE_LINE, Kernel, Value, compiled

_AHEAD, _AHEAD_BYTES = 2, 4096  # Rows in flight, and the most of each.
_HEADER = bytes.__basicsize__ - 1  # A bytes object's content follows this many bytes.


def _python(name: str) -> int:
    return ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value or 0


@compiled(3, brief=True)
def _allocate_kernel(k: Kernel, out: Value, spans: Value, count: Value) -> None:
    for i in k.range(count):
        made = k.call(_python("PyBytes_FromStringAndSize"), 0, k.load(spans + i * 16 + 8))
        k.leave_if(made.equals(0))  # ctypes raises the MemoryError.
        k.call(_python("Py_DecRef"), k.load(out + i * 8))
        k.store(out + i * 8, made)


@compiled(3)
def _fill_kernel(k: Kernel, out: Value, spans: Value, count: Value) -> None:
    for i in k.range(count):
        later = (i + _AHEAD).at_most(count - 1)
        (start, length), target = k.fields(spans + later * 16, 2), k.load(out + later * 8)
        for offset in k.steps(length.at_most(_AHEAD_BYTES), CACHE_LINE):
            k.prefetch(start + offset, 1)
            k.prefetch(target + offset, 1)
        k.copy(k.load(out + i * 8) + _HEADER, *k.fields(spans + i * 16, 2))


class PackedText:
    """Stands for a one-dimensional array of bytes objects, which `[rows]` makes.

    Only windows and loaded tables hold one, so `Hash` can read strings where they lie.

    Attributes:
        spans: int64 [rows, 2]: each value's address and length.
        owners: What keeps that memory alive and unchanged.
    """

    dtype = np.dtype(object)

    def __init__(self, spans: np.ndarray, owners: object) -> None:
        self.spans, self.owners, self.shape = spans, owners, (len(spans),)

    @classmethod
    def of(cls, data: Any, offsets: np.ndarray) -> PackedText:
        """Value r is `data[offsets[r] : offsets[r + 1]]`, of a buffer that never changes."""
        spans = np.empty((len(offsets) - 1, 2), np.int64)
        np.add(offsets[:-1], np.int64(np.frombuffer(data, np.uint8).ctypes.data), out=spans[:, 0])
        np.subtract(offsets[1:], offsets[:-1], out=spans[:, 1])
        return cls(spans, data)

    @classmethod
    def joined(cls, parts: Sequence[PackedText], allocate: Allocate) -> PackedText:
        spans = allocate((sum(map(len, parts)), 2), np.int64)
        np.concatenate([part.spans for part in parts], out=spans)
        return cls(spans, [part.owners for part in parts])

    @classmethod
    def assembled(cls, parts: Sequence[Placed]) -> PackedText:
        """Rows of several, each part in its slots."""
        spans = np.empty((sum(len(slots) for _, slots in parts), 2), np.int64)
        for (table, rows), slots in parts:
            gather(spans, slots, Take(table.spans, rows))
        return cls(spans, [take.table.owners for take, _ in parts])

    def replace(self, rows: np.ndarray, value: bytes) -> None:
        other = PackedText.of(value, np.array([0, len(value)]))
        self.spans.view("V16")[rows, 0] = other.spans.view("V16")[0, 0]  # Pairs are slow to assign.
        self.owners = self.owners, value

    def __len__(self) -> int:
        return len(self.spans)

    def __getitem__(self, rows: Any) -> Any:
        spans = np.ascontiguousarray(self.spans[rows])
        out = np.empty(spans.shape[:-1], object)
        _allocate_kernel()(out, spans, out.size)
        _fill_kernel()(out, spans, out.size)  # This, the slow part, needs no GIL.
        return out[()]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return self[:]

    def __reduce__(self) -> tuple[Any, ...]:
        return np.asarray, (self[:],)  # Addresses mean nothing in another process.
