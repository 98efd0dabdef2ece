"""Copies table rows to their places in a batch."""

import functools

import numpy as np

from towerfeed.inputs.base.jit import Compiled, Kernel, Value
from towerfeed.inputs.columns.schema import Take

_AHEAD = 6  # Rows in flight: shuffled rows miss the cache, and one miss at a time is slow.


def dense_rows(take: Take) -> Take:
    """`take` with each table row in one piece of memory, as kernels need."""
    table, rows = take
    if not table[:1].flags.c_contiguous or table.strides[0] < 0:
        table = np.ascontiguousarray(table[rows.ravel()])
        rows = np.arange(rows.size).reshape(rows.shape)
    return Take(table, np.ascontiguousarray(rows, np.int64))


@functools.cache
def _kernel(size: int, width: int) -> Compiled:
    def body(k: Kernel, *arguments: Value) -> None:
        out, slots, count, table, table_rows, stride, rows = arguments
        for i in k.range(count):
            target = out + k.load(slots + i * 8) * (size * width)
            for j in k.range(width):
                entry = i * width + j
                later = (entry + _AHEAD).at_most(count * width - 1)
                k.prefetch(table + k.load(rows + later * 8) * stride, min(size, 1024))
                row = k.load(rows + entry * 8)
                k.require_below(row, table_rows)
                k.copy(target + j * size, table + row * stride, size)

    return Compiled(body, 7)


def gather(out: np.ndarray, slots: np.ndarray, take: Take) -> None:
    """`out[slots] = table[rows]`, in one pass and without the GIL."""
    if take.table.dtype != out.dtype:
        out[slots] = take.table[take.rows].reshape(len(slots), *out.shape[1:])
        return
    table, rows = dense_rows(take)
    size, width = table[:1].nbytes, rows.size // len(slots)
    assert size * width == out[:1].nbytes and len(rows) == len(slots)
    _kernel(size, width)(out, slots, len(slots), table, len(table), table.strides[0], rows)
