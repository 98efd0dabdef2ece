"""Narrow columns of one type, held side by side.

A shuffled row of a table then misses the cache once, and not once for each of its columns.
"""

import collections
from collections.abc import Iterator

import numpy as np

from towerfeed.inputs.base.buffers import Allocate
from towerfeed.inputs.columns.batches import kind_of
from towerfeed.inputs.columns.kind import DENSE
from towerfeed.inputs.columns.schema import Batch, Column, Schema, Take
from towerfeed.inputs.native.jit import CACHE_LINE, U8, Kernel, Value, compiled

_NARROW_BYTES = 16
_LEAST_COLUMNS = 4
_BLOCK = 16  # Rows that are moved together, and twice as many more are in flight.
_VECTOR_BYTES = 32


def _transposed(k: Kernel, origins: list[Value], size: int) -> list[Value]:
    """The columns of a square of items of `size` bytes, given the address of each of its rows."""
    side = len(origins)
    lines = [k.load(origin, U8, side * size) for origin in origins]
    zipped = [
        (i + half * side) * size + b for i in range(side) for half in (0, 1) for b in range(size)
    ]
    for _ in range(side.bit_length() - 1):
        pairs = zip(lines, lines[side // 2 :], strict=False)
        halves = zipped[: side * size], zipped[side * size :]
        lines = [low.pick(half, high) for low, high in pairs for half in halves]
    return lines


def _tiles(k: Kernel, count: Value, side: int) -> Iterator[Value]:
    """Where runs of `side` start that cover `count`, no less than that. The last may overlap."""
    return (start.at_most(count - side) for start in k.steps(count, side))


@compiled(4)
def _put_kernel(size: int, side: int, k: Kernel, *arguments: Value) -> None:
    table, count, width, columns = arguments
    for i in _tiles(k, count, side):
        for j in _tiles(k, width, side):
            origins = [k.load(columns + (j + n) * 8) + i * size for n in range(side)]
            for n, line in enumerate(_transposed(k, origins, size)):
                k.store(table + ((i + n) * width + j) * size, line)


@compiled(7)
def _take_kernel(size: int, side: int, k: Kernel, *arguments: Value) -> None:
    """It fills up the last block with the last row."""
    out, pitch, count, table, table_rows, width, rows = arguments
    stride = width * size

    def row(i: Value) -> Value:
        return k.load(rows + i.at_most(count - 1) * 8)

    for start in k.steps(count, _BLOCK):
        for i in k.range(start + _BLOCK, start):
            k.require_below(row(i), table_rows)
            later = table + row(i + 2 * _BLOCK) * stride
            for offset in k.steps(stride.at_most(1024), CACHE_LINE):
                k.prefetch(later + offset, 1)
            k.prefetch(later + stride - 1, 1)
        for i in (start + offset for offset in k.steps(k.constant(_BLOCK), side)):
            origins = [table + row(i + n) * stride for n in range(side)]
            for j in _tiles(k, width, side):
                lines = _transposed(k, [origin + j * size for origin in origins], size)
                for n, line in enumerate(lines):
                    k.store(out + (j + n) * pitch + i * size, line)


class _Group:
    def __init__(self, names: list[str], column: Column, count: int, allocate: Allocate) -> None:
        self.names, self._column = names, column
        self.table = allocate((count, len(names), *column.shape), column.dtype)
        fit = 1 if column.nbytes.bit_count() > 1 else _VECTOR_BYTES // column.nbytes
        self._side = min(fit, 8 if len(names) >= 8 else _LEAST_COLUMNS)  # of the squares it turns

    def put(self, start: int, stop: int, batch: Batch) -> None:
        column, target = self._column, self.table[start:stop]
        arrays = [np.ascontiguousarray(batch[name], column.dtype) for name in self.names]
        assert all(array.shape == (len(target), *column.shape) for array in arrays)
        addresses = np.array([array.ctypes.data for array in arrays], np.uint64)
        side = self._side if len(target) >= self._side else 1
        _put_kernel(column.nbytes, side)(target, len(target), len(arrays), addresses)

    def take(self, rows: np.ndarray, allocate: Allocate) -> dict[str, Take]:
        column, count, width = self._column, len(rows), len(self.names)
        # An odd multiple, since columns that lie a power of two apart compete for cache sets.
        pitch = (-(-count // CACHE_LINE) | 1) * CACHE_LINE
        out = allocate((width, pitch, *column.shape), column.dtype)
        kernel, rows = _take_kernel(column.nbytes, self._side), np.ascontiguousarray(rows, np.int64)
        kernel(out, out.strides[0], count, self.table, len(self.table), width, rows)
        return {name: Take(out[j, :count], None) for j, name in enumerate(self.names)}


class InterleavedColumns(dict[str, np.ndarray]):
    """Room for `count` rows of a schema's dense columns. Narrow ones are interleaved in groups."""

    def __init__(self, schema: Schema, count: int, allocate: Allocate) -> None:
        dense = {name: column for name, column in schema.items() if kind_of(column) is DENSE}
        alike = collections.defaultdict(list)
        for name, column in dense.items():
            alike[column].append(name)
        self.groups = [
            _Group(names, column, count, allocate)
            for column, names in alike.items()
            if column.nbytes <= _NARROW_BYTES and len(names) >= _LEAST_COLUMNS
        ]
        self.update((n, g.table[:, j]) for g in self.groups for j, n in enumerate(g.names))
        self._apart = [name for name in dense if name not in self]
        self.update((n, allocate((count, *dense[n].shape), dense[n].dtype)) for n in self._apart)

    def put(self, start: int, stop: int, batch: Batch) -> None:
        for group in self.groups:
            group.put(start, stop, batch)
        for name in self._apart:
            self[name][start:stop] = batch[name]


def takes_of(columns: Batch, rows: np.ndarray, allocate: Allocate = np.empty) -> dict[str, Take]:
    """The given rows of each column. Those in groups are copied now, in one pass."""
    takes = {name: Take(values, rows) for name, values in columns.items()}
    for group in getattr(columns, "groups", ()):
        takes |= group.take(rows, allocate)
    return takes
