"""Blocks of rows to and from framed tf.train.Examples.

Protobuf lets a varint be longer than it needs to be. Padding them gives every dense value a
fixed place in its record, so a block decodes as strided views of its bytes, with no parsing.
"""

import dataclasses
import functools
import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from towerfeed.inputs.columns.gather import copy_runs, gather_runs
from towerfeed.inputs.columns.ragged import Ragged, offsets_of
from towerfeed.inputs.columns.roles import stored_layout
from towerfeed.inputs.columns.schema import Batch, Column, Schema
from towerfeed.inputs.columns.sparse import SparseRows
from towerfeed.inputs.columns.text import objects
from towerfeed.inputs.files import bulk, tfrecord
from towerfeed.inputs.sources.source import Keys

_BYTES, _FLOATS, _INTEGERS = 1, 2, 3  # tf.train.Feature's fields
_PADDED = 5  # bytes in the varint of a length that differs between records
_WORTH_A_KERNEL = 2**13  # bytes a row
_MAX_LISTED_INTEGERS = 16  # Longer rows are raw bytes: a padded varint takes ten.
_SHIFTS = np.arange(0, 64, 7, dtype=np.uint64)
_WEIGHTS = np.uint64(1) << _SHIFTS
_CONTINUES = np.array([128] * 9 + [0], np.uint8)
_LENGTH_WEIGHTS = 128 ** np.arange(_PADDED)
_item_head = functools.lru_cache(4096)(lambda size: _field(1, size))


class Records(NamedTuple):
    """Framed records end to end, as uint8; 0 and where each ends; and each one's CRC-32C."""

    data: np.ndarray
    bounds: np.ndarray
    crcs: np.ndarray

    def each(self) -> list[bytes]:
        return [record.tobytes() for record in Ragged(self.data, self.bounds)]


def _varint(number: int, width: int = 0) -> bytes:
    width = width or max(1, -(-number.bit_length() // 7))
    return bytes((number >> 7 * i) & 127 | 128 * (i < width - 1) for i in range(width))


def _padded(numbers: np.ndarray) -> np.ndarray:
    """Each number's varint of `_PADDED` bytes, as rows."""
    groups = numbers.astype(np.uint64)[:, None] >> _SHIFTS[:_PADDED]
    return groups.astype(np.uint8) & 127 | _CONTINUES[-_PADDED:]


def _even(rows: np.ndarray) -> Ragged:
    """A view of rows of bytes."""
    return Ragged(rows.reshape(-1), np.arange(len(rows) + 1) * rows.shape[1])


def _joined(rows: list[bytes]) -> Ragged:
    return Ragged.from_lengths(list(map(len, rows)), np.frombuffer(b"".join(rows), np.uint8))


def _field(number: int, size: int, width: int = 0) -> bytes:
    """What comes before a field of `size` bytes."""
    return bytes([number << 3 | 2]) + _varint(size, width)


def _list_head(key: str, kind: int, size: int, width: int = 0) -> bytes:
    """What comes before a feature's list, whose fields take `size` bytes."""
    head = _field(kind, size, width)
    head = _field(1, len(key.encode())) + key.encode() + _field(2, len(head) + size, width) + head
    return _field(1, len(head) + size, width) + head


def _entry_head(key: str, kind: int, size: int, width: int = 0) -> bytes:
    """What comes before the `size` bytes of a feature's one value, or of its packed numbers."""
    head = _field(1, size, width)
    return _list_head(key, kind, len(head) + size, width) + head


def _runs_at(raw: np.ndarray, starts: np.ndarray, size: int) -> np.ndarray:
    """A copy of `size` bytes from each start, as rows."""
    return np.ndarray((len(raw) - size + 1, size), np.uint8, raw, 0, (1, 1))[starts]


class _Varying:
    """A feature whose size differs between records, and which follows their fixed part.

    Its head has one length in all records, and ends with the content's size.
    """

    def __init__(self, key: str, column: Column, kind: int = _BYTES) -> None:
        self.key, self.column, self._kind = key, column, kind
        self._empty = np.frombuffer(self._head(0), np.uint8)
        self.head_bytes = len(self._empty)
        # Each length in the head grows with the content. Their last bytes show where they lie.
        large = np.frombuffer(self._head(_LENGTH_WEIGHTS.item(-1)), np.uint8)
        self._length_ends = (np.flatnonzero(large != self._empty) + 1).tolist()

    def _head(self, size: int) -> bytes:
        return _entry_head(self.key, self._kind, size, _PADDED)

    def _contents(self, values: Any) -> Ragged:
        raise NotImplementedError

    def decode(self, raw: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> Any:
        """The column, given where each row's content lies. Raises ValueError or IndexError."""
        raise NotImplementedError

    def encode(self, values: Any) -> tuple[Ragged, Ragged]:
        """The bytes of each row's head, and of its content."""
        contents = self._contents(values)
        heads = np.tile(self._empty, (len(contents), 1))
        for end in self._length_ends:
            heads[:, end - _PADDED : end] = _padded(contents.lengths + self.head_bytes - end)
        return _even(heads), contents

    def find(self, raw: np.ndarray, heads: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where the contents start and stop, given where their heads start."""
        starts = heads + self.head_bytes
        sizes = (_runs_at(raw, starts - _PADDED, _PADDED) & 127) @ _LENGTH_WEIGHTS
        return starts, starts + sizes


class _Bytes(_Varying):
    """One bytes value a row."""

    def _contents(self, values: Any) -> Ragged:
        return _joined(values.tolist())

    def decode(self, raw: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        if len(raw) > _WORTH_A_KERNEL * len(starts):
            return objects(bulk.cut(raw, starts.tolist(), stops.tolist()))
        data, spans = raw.data, zip(starts.tolist(), stops.tolist(), strict=True)
        return objects([data[start:stop].tobytes() for start, stop in spans])


class _Numbers(_Varying):
    """A ragged row's numbers as they lie in memory, which is also how protobuf packs floats."""

    def _contents(self, values: Any) -> Ragged:
        numbers = np.ascontiguousarray(values.values, self.column.dtype)
        item = math.prod(numbers.shape[1:]) * numbers.itemsize
        return Ragged(numbers.reshape(-1).view(np.uint8), values.offsets.astype(np.int64) * item)

    def decode(self, raw: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> Ragged:
        item, dtype, sizes = self.column.shape[1:], self.column.dtype, stops - starts
        lengths, rest = np.divmod(sizes, math.prod(item) * dtype.itemsize)
        if rest.any():
            raise ValueError("a row ends inside a number")
        values = gather_runs(raw, starts, sizes).view(dtype).reshape(-1, *item)
        return Ragged.from_lengths(lengths, values)


class _BytesList(_Varying):
    """A list of bytes values a row."""

    def _head(self, size: int) -> bytes:
        return _list_head(self.key, _BYTES, size, _PADDED)

    def _contents(self, values: Any) -> Ragged:
        rows = (row.ravel().tolist() for row in values)
        return _joined([b"".join([_item_head(len(item)) + item for item in row]) for row in rows])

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
        while size >> shift and shift < 7 * _PADDED:  # The last byte's high bit was set.
            size, at, shift = size ^ 1 << shift | data[at] << shift, at + 1, shift + 7
        items.append(data[at : at + size])
        at += size
    if at > len(data):
        raise ValueError("a value passes its list's end")
    return items


@dataclasses.dataclass(frozen=True)
class _Fixed:
    """Where a dense column lies in a record."""

    name: str
    column: Column
    listed: bool
    start: int
    stop: int

    def write(self, records: np.ndarray, values: np.ndarray) -> None:
        values = np.ascontiguousarray(values).reshape(len(records), -1)
        if self.listed:
            groups = values.astype(np.int64).view(np.uint64)[..., None] >> _SHIFTS
            values = (groups.astype(np.uint8) & 127 | _CONTINUES).reshape(len(records), -1)
        records[:, self.start : self.stop] = values.view(np.uint8)

    def read(self, records: np.ndarray) -> np.ndarray:
        raw, dtype = records[:, self.start : self.stop], self.column.dtype
        if not self.listed:
            return raw.view(dtype).reshape(len(raw), *self.column.shape)
        needed = -(-8 * dtype.itemsize // 7)
        groups = (raw.reshape(len(raw), -1, 10)[..., :needed] & 127).astype(np.uint64)
        return (groups @ _WEIGHTS[:needed]).astype(dtype).reshape(len(raw), *self.column.shape)


class Codec:
    """The record layout for one schema in one format version.

    Attributes:
        fixed_bytes: How much of a record's start has the same layout in all of them.
        varying: The columns that lie behind that.
        record_bytes: A record's size, if nothing does.
    """

    def __init__(self, schema: Schema, version: int = 1) -> None:
        self._schema = schema
        self._sparse = {name: column for name, column in schema.items() if column.sparse}
        self.varying = [n for n, c in schema.items() if not c.nbytes or (c.is_text and version > 1)]
        dense = {name: column for name, column in schema.items() if name not in self.varying}
        dense |= {f"{name}/length": Column((), np.int64) for name in self._sparse}
        keys, self._fixed_features = {name: name for name in dense}, []
        fixed = bytearray(tfrecord.HEADER) + _field(1, 0, _PADDED)
        for key, size in self._image_sizes().items():
            keys["image"], value = "image_raw", _varint(size)
            fixed += _entry_head(key, _INTEGERS, len(value)) + value
        for name, column in dense.items():
            items = math.prod(column.shape)
            listed = column.dtype.kind in "biu" and items <= _MAX_LISTED_INTEGERS
            listed = listed and keys[name] != "image_raw"
            kind = _FLOATS if column.dtype == np.float32 else _BYTES
            size = 10 * items if listed else column.nbytes
            fixed += _entry_head(keys[name], _INTEGERS if listed else kind, size)
            self._fixed_features.append(_Fixed(name, column, listed, len(fixed), len(fixed) + size))
            fixed += bytes(size)
        self._fixed, self.fixed_bytes = np.frombuffer(fixed, np.uint8), len(fixed)
        self.record_bytes = None if self.varying else len(fixed) + 4
        self._features = [(n, f) for n in self.varying for f in _varying_features(n, schema[n])]
        added = [f"{n}/{part}" for n in self._sparse for part in ("length", "indices", "values")]
        if clash := set(added) & set(schema):
            raise ValueError(f"Records need the key {clash.pop()!r} themselves. Rename the column.")

    def _image_sizes(self) -> dict[str, int]:
        """The 2017 keys that go with `image_raw`, if the schema has such an image."""
        image, keys = self._schema.get("image"), ("height", "width", "depth")
        if not image or len(image.shape) != 3 or image.dtype != np.uint8 or not image.nbytes:
            return {}
        if {"image_raw", *keys} & set(self._schema):
            return {}
        shape = (*image.shape[1:], image.shape[0]) if stored_layout(image) == "CHW" else image.shape
        return dict(zip(keys, shape, strict=True))

    def head_bytes(self, key: str) -> int:
        """What lies before a varying column's content in a record, after the one before it."""
        return next(feature.head_bytes for _, feature in self._features if feature.key == key)

    def records(self, batch: Batch, count: int) -> Records:
        """One or more rows. In version 1, text must have its schema's width."""
        batch = dict(batch)
        for name in self._sparse:
            rows = batch.pop(name)
            batch[f"{name}/length"] = rows.lengths
            batch[f"{name}/indices"] = Ragged(rows.columns, rows.starts)
            batch[f"{name}/values"] = Ragged(rows.values, rows.starts)
        fixed = np.empty((count, self.fixed_bytes), np.uint8)
        fixed[:] = self._fixed
        for feature in self._fixed_features:
            feature.write(fixed, batch[feature.name])
        parts = [_even(fixed)]
        for _, varying in self._features:
            parts += varying.encode(batch[varying.key])
        sizes = np.sum([part.lengths for part in parts], 0) + 4
        # The example's length is the last field before the features.
        at = tfrecord.HEADER + 1
        fixed[:, at : at + _PADDED] = _padded(sizes - (at + _PADDED + 4))
        bounds = offsets_of(sizes)
        data, targets = np.empty(bounds[-1], np.uint8), bounds[:-1]
        for part in parts:
            copy_runs(data, targets, part.values, part.offsets[:-1], part.lengths)
            targets = targets + part.lengths
        return Records(data, bounds, tfrecord.frame_in_place(data, bounds))

    def encode(self, batch: Batch, count: int) -> bytes:
        return self.records(batch, count).data.tobytes()

    def decode(self, data: bytes | memoryview, count: int, keys: Keys = None) -> Batch:
        """Decodes what `encode` gave, or at least its `keys`. The caller has checked its hash.

        Raises:
            ValueError, IndexError: The bytes are not `count` records of this schema.
        """
        raw = np.frombuffer(data, np.uint8)
        if self.record_bytes:
            return self.decode_fixed(raw.reshape(count, self.record_bytes))
        payloads, used, _ = tfrecord.split(raw, count, check_payloads=False)
        if len(payloads.starts) != count or used != len(raw):
            raise ValueError("another number of records")
        return self.decode_at(raw, np.append(payloads.starts - tfrecord.HEADER, used), keys)

    def decode_fixed(self, records: np.ndarray) -> Batch:
        """The columns that are not `varying`, from rows of at least `fixed_bytes`."""
        return {f.name: f.read(records) for f in self._fixed_features if f.name in self._schema}

    def contents(
        self, raw: np.ndarray, bounds: np.ndarray
    ) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """Where the content of each varying feature starts and stops, in each record."""
        at, found = bounds[:-1] + self.fixed_bytes, {}
        for _, feature in self._features:
            found[feature.key] = _, at = feature.find(raw, at)
        if (at + 4 != bounds[1:]).any():
            raise ValueError("the features do not fill the records")
        return found

    def decode_at(self, raw: np.ndarray, bounds: np.ndarray, keys: Keys = None) -> Batch:
        """As `decode`, given where each record starts and the last one ends. It keeps no view."""
        batch = self.decode_fixed(_runs_at(raw, bounds[:-1], self.fixed_bytes))
        contents = self.contents(raw, bounds)
        for name, feature in self._features:
            if keys is None or name in keys:
                batch[feature.key] = feature.decode(raw, *contents[feature.key])
        for name, column in self._sparse.items():
            if keys is None or name in keys:
                indices, values = batch.pop(f"{name}/indices"), batch.pop(f"{name}/values")
                if not np.array_equal(indices.offsets, values.offsets):
                    raise ValueError("indices without values")
                if indices.values.view(np.uint64).max(initial=0) >= column.shape[0]:
                    raise ValueError("an index past the width")
                batch[name] = SparseRows(indices.offsets, indices.values, values.values)
        return {name: batch[name] for name in self._schema if name in batch}


def _varying_features(name: str, column: Column) -> list[_Varying]:
    if column.sparse:
        parts = {"indices": np.int64, "values": column.dtype}
        return [_Numbers(f"{name}/{p}", Column((None,), dtype)) for p, dtype in parts.items()]
    if column.is_text:
        return [(_BytesList if column.shape else _Bytes)(name, column)]
    return [_Numbers(name, column, _FLOATS if column.dtype == np.float32 else _BYTES)]
