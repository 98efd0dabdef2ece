"""Copies table rows to their places in a batch."""

import numpy as np

from towerfeed.inputs.base.jit import U8, Compiled, Kernel, Value, Variable, once
from towerfeed.inputs.columns.schema import Take

_AHEAD = 6  # Rows in flight: shuffled rows miss the cache, and one miss at a time is slow.


def dense_rows(take: Take) -> Take:
    """`take` with each table row in one piece of memory, as kernels need."""
    table, rows = take
    if rows is None:
        rows = np.arange(len(table))
    if not table[:1].flags.c_contiguous or table.strides[0] < 0:
        table = np.ascontiguousarray(table[rows.ravel()])
        rows = np.arange(rows.size).reshape(rows.shape)
    return Take(table, np.ascontiguousarray(rows, np.int64))


@once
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
    if take.table.dtype != out.dtype or not len(slots):
        out[slots] = take.values().reshape(len(slots), *out.shape[1:])
        return
    table, rows = dense_rows(take)
    size, width = table[:1].nbytes, rows.size // len(slots)
    assert size * width == out[:1].nbytes and len(rows) == len(slots)
    _kernel(size, width)(out, slots, len(slots), table, len(table), table.strides[0], rows)


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The concatenation of `arange(start, start + length)`."""
    ends = np.cumsum(lengths)
    return np.repeat(starts - ends + lengths, lengths) + np.arange(ends[-1] if len(ends) else 0)


@once
def _runs_kernel() -> Compiled:
    def body(k: Kernel, *arguments: Value) -> None:
        out, count, table, limit, size, firsts, lengths = arguments
        target = Variable(out)
        for i in k.range(count):
            first, length = k.load(firsts + i * 8), k.load(lengths + i * 8)
            k.require_below(first, limit + 1)
            k.require_below(length, limit - first + 1)
            k.prefetch(table + k.load(firsts + (i + _AHEAD).at_most(count - 1) * 8) * size, 128)
            origin, total, at = table + first * size, length * size, target.get()
            for j in k.range(total >> 5):
                k.store(at + j * 32, k.load(origin + j * 32, U8, 32))
            for j in k.range(total, (total >> 5) << 5):
                k.store(at + j, k.load(origin + j, U8))
            target.set(at + total)

    return Compiled(body, 7)


def gather_runs(values: np.ndarray, firsts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The concatenation of `values[first : first + length]`, without the GIL where possible."""
    firsts, lengths = (np.ascontiguousarray(array, np.int64) for array in (firsts, lengths))
    if values.dtype.hasobject or not values.flags.c_contiguous or lengths.min(initial=0) < 0:
        return values[ranges(firsts, lengths)]
    out = np.empty((int(lengths.sum()), *values.shape[1:]), values.dtype)
    _runs_kernel()(out, len(firsts), values, len(values), values[:1].nbytes, firsts, lengths)
    return out
