"""Copies table rows to their places in a batch."""

import numpy as np

from towerfeed.inputs.columns.schema import Deferred, Take
from towerfeed.inputs.native.jit import CACHE_LINE, I16, I32, I64, U8, Kernel, Value, compiled

# Rows in flight: shuffled rows miss the cache, and one miss at a time is slow.
_AHEAD, _NARROW_AHEAD = 6, 24
# A batch of so many bytes outgrows the cache, so rows of many lines are stored straight past it.
STREAMED_BATCH, _STREAMED_ROW = 2**22, 512
_ITEMS = {2: I16, 4: I32, 8: I64}


def dense_rows(take: Take) -> Take:
    """`take` with each table row in one piece of memory, as kernels need."""
    table, rows = take
    if rows is None:
        rows = np.arange(len(table))
    if not table[:1].flags.c_contiguous or table.strides[0] < 0:
        table = np.ascontiguousarray(table[rows.ravel()])
        rows = np.arange(rows.size).reshape(rows.shape)
    return Take(table, np.ascontiguousarray(rows, np.int64))


@compiled(7)
def _kernel(size: int, width: int, streams: bool, k: Kernel, *arguments: Value) -> None:
    ahead = _AHEAD if size > CACHE_LINE else _NARROW_AHEAD
    out, slots, count, table, table_rows, stride, rows = arguments
    for i in k.range(count):
        target = out + k.load(slots + i * 8) * (size * width)
        for j in k.range(width):
            entry = i * width + j
            later = (entry + ahead).at_most(count * width - 1)
            k.prefetch(table + k.load(rows + later * 8) * stride, min(size, 1024))
            row = k.load(rows + entry * 8)
            k.require_below(row, table_rows)
            origin = table + row * stride
            if not streams:
                k.copy(target + j * size, origin, size)
                continue
            for start, length in k.runs(size, 2 * CACHE_LINE):
                for at in (start + offset for offset in range(0, length, 16)):
                    k.stream(target + j * size + at, k.load(origin + at, U8, 16))


def gather(out: np.ndarray, slots: np.ndarray, take: Take) -> None:
    """`out[slots] = table[rows]`, in one pass and without the GIL."""
    if take.table.dtype != out.dtype or not len(slots):
        out[slots] = take.values().reshape(len(slots), *out.shape[1:])
        return
    if isinstance(take.table, Deferred):
        take.table.write(out, slots)
        return
    if take.table.shape == (1,) and out.ndim == 1:  # A constant, such as a mixture's `part`
        out[slots] = take.table
        return
    table, rows = dense_rows(take)
    size, width = table[:1].nbytes, rows.size // len(slots)
    assert size * width == out[:1].nbytes and len(rows) == len(slots)
    aligned = size % 16 == out.ctypes.data % 16 == 0
    streams = aligned and size >= _STREAMED_ROW and out.nbytes >= STREAMED_BATCH
    kernel = _kernel(size, width, streams)
    kernel(out, slots, len(slots), table, len(table), table.strides[0], rows)


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The concatenation of `arange(start, start + length)`."""
    ends = np.cumsum(lengths)
    return np.repeat(starts - ends + lengths, lengths) + np.arange(ends[-1] if len(ends) else 0)


@compiled(9)
def _runs_kernel(narrow: int, wide: int, streamed: bool, k: Kernel, *arguments: Value) -> None:
    """Copies bytes, or else unsigned items of `narrow` bytes to ones of `wide` bytes."""
    out, room, targets, count, table, limit, size, firsts, lengths = arguments
    for i in k.range(count):
        at, first, length = (k.load(array + i * 8) for array in (targets, firsts, lengths))
        first = length.equals(0).choose(length, first)  # An empty run may lie anywhere.
        for start, stop in ((at, room), (first, limit)):
            k.require_below(start, stop + 1)
            k.require_below(length, stop - start + 1)
        k.prefetch(table + k.load(firsts + (i + 2).at_most(count - 1) * 8) * size, 256)
        origin, total = table + first * size, length * size
        if not narrow:
            k.copy(out + at * size, origin, total)
            continue
        target = out + at * size * (wide // narrow)
        for j, lanes, store in k.lines(target, total // narrow, wide, streamed):
            loaded = k.load(origin + j * narrow, _ITEMS[narrow], lanes)
            store(target + j * wide, loaded.to(_ITEMS[wide]))


def copy_runs(
    out: np.ndarray,
    targets: np.ndarray,
    values: np.ndarray,
    firsts: np.ndarray,
    lengths: np.ndarray,
    streamed: bool = False,
) -> None:
    """Copies each `values[first : first + length]` to `out[target:]`, if it can without the GIL.

    `streamed` writes past the CPU's cache. That suits long runs in a batch of STREAMED_BATCH.
    """
    widened = values.dtype in (np.uint16, np.uint32) and out.dtype == f"i{2 * values.itemsize}"
    plain = widened or (values.dtype == out.dtype and not out.dtype.hasobject)
    if not (plain and values.flags.c_contiguous and out.flags.c_contiguous):
        out[ranges(targets, lengths)] = values[ranges(firsts, lengths)]
        return
    assert out.shape[1:] == values.shape[1:]
    targets, firsts, lengths = (
        np.ascontiguousarray(a, np.int64) for a in (targets, firsts, lengths)
    )
    streamed = streamed and out.itemsize in _ITEMS and not out.ctypes.data % out.itemsize
    items = (values.itemsize, out.itemsize) if widened or streamed else (0, 0)
    kernel, size = _runs_kernel(*items, streamed), values[:1].nbytes
    kernel(out, len(out), targets, len(targets), values, len(values), size, firsts, lengths)


def gather_runs(values: np.ndarray, firsts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The concatenation of `values[first : first + length]`."""
    out = np.empty((int(lengths.sum()), *values.shape[1:]), values.dtype)
    copy_runs(out, np.cumsum(lengths) - lengths, values, firsts, lengths)
    return out
