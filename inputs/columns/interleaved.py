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
from towerfeed.inputs.native.jit import CACHE_LINE, Kernel, Value, compiled

_NARROW_BYTES = 16
_LEAST_COLUMNS = 4
_BLOCK = 16  # Rows that are moved together, and that many more are in flight.


def _blocks(k: Kernel, count: Value) -> Iterator[tuple[Value, Value]]:
    for start in k.steps(count, _BLOCK):
        yield start, (start + _BLOCK).at_most(count)


@compiled(4)
def _put_kernel(
    size: int, k: Kernel, table: Value, count: Value, width: Value, columns: Value
) -> None:
    for start, stop in _blocks(k, count):
        for j in k.range(width):
            column = k.load(columns + j * 8)
            for i in k.range(stop, start):
                k.copy(table + (i * width + j) * size, column + i * size, size)


@compiled(7)
def _take_kernel(size: int, k: Kernel, *arguments: Value) -> None:
    out, pitch, count, table, table_rows, width, rows = arguments
    stride = width * size
    for start, stop in _blocks(k, count):
        for i in k.range(stop, start):
            k.require_below(k.load(rows + i * 8), table_rows)
            later = table + k.load(rows + (i + _BLOCK).at_most(count - 1) * 8) * stride
            for offset in k.steps(stride.at_most(1024), CACHE_LINE):
                k.prefetch(later + offset, 1)
            k.prefetch(later + stride - 1, 1)
        for j in k.range(width):
            target, origin = out + j * pitch, table + j * size
            for i in k.range(stop, start):
                k.copy(target + i * size, origin + k.load(rows + i * 8) * stride, size)


class _Group:
    def __init__(self, names: list[str], column: Column, count: int, allocate: Allocate) -> None:
        self.names, self._column = names, column
        self.table = allocate((count, len(names), *column.shape), column.dtype)

    def put(self, start: int, stop: int, batch: Batch) -> None:
        column, target = self._column, self.table[start:stop]
        arrays = [np.ascontiguousarray(batch[name], column.dtype) for name in self.names]
        assert all(array.shape == (len(target), *column.shape) for array in arrays)
        addresses = np.array([array.ctypes.data for array in arrays], np.uint64)
        _put_kernel(column.nbytes)(target, len(target), len(arrays), addresses)

    def take(self, rows: np.ndarray, allocate: Allocate) -> dict[str, Take]:
        column, count, width = self._column, len(rows), len(self.names)
        out = allocate((width, count + -count % CACHE_LINE, *column.shape), column.dtype)
        kernel, rows = _take_kernel(column.nbytes), np.ascontiguousarray(rows, np.int64)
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
