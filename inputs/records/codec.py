"""Blocks of rows to and from framed tf.train.Examples.

Protobuf lets a varint be longer than it needs to be. Padding them gives every dense value a
fixed place in its record, so a block decodes as strided views of its bytes, with no parsing.
"""

import dataclasses
import functools
import math
import struct

import numpy as np

from towerfeed.inputs.columns.ragged import Ragged
from towerfeed.inputs.columns.roles import stored_layout
from towerfeed.inputs.columns.schema import Batch, Column, Schema
from towerfeed.inputs.columns.sparse import SparseRows
from towerfeed.inputs.files import tfrecord
from towerfeed.inputs.records import fields, tails
from towerfeed.inputs.sources.source import Keys

_MAX_LISTED_INTEGERS = 16  # Longer rows are raw bytes: a padded varint takes ten.
_SHIFTS = np.arange(0, 64, 7, dtype=np.uint64)
_WEIGHTS = np.uint64(1) << _SHIFTS
_CONTINUES = np.array([128] * 9 + [0], np.uint8)
_LENGTH = struct.Struct("<I")
_example_head = functools.lru_cache(4096)(lambda size: fields.field(1, size, fields.PADDED))


@dataclasses.dataclass(frozen=True)
class _Slot:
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
        keys, self._slots = {name: name for name in dense}, []
        fixed = bytearray(tfrecord.HEADER) + _example_head(0)
        for key, size in self._image_sizes().items():
            keys["image"], value = "image_raw", fields.varint(size)
            fixed += fields.entry_head(key, fields.INTEGERS, len(value)) + value
        for name, column in dense.items():
            items = math.prod(column.shape)
            listed = column.dtype.kind in "biu" and items <= _MAX_LISTED_INTEGERS
            listed = listed and keys[name] != "image_raw"
            kind = fields.FLOATS if column.dtype == np.float32 else fields.BYTES
            size = 10 * items if listed else column.nbytes
            fixed += fields.entry_head(keys[name], fields.INTEGERS if listed else kind, size)
            self._slots.append(_Slot(name, column, listed, len(fixed), len(fixed) + size))
            fixed += bytes(size)
        self._fixed, self.fixed_bytes = np.frombuffer(fixed, np.uint8), len(fixed)
        self.record_bytes = None if self.varying else len(fixed) + 4
        self._tails: list[tuple[str, tails.Tail]] = []
        for name in self.varying:
            self._tails += [(name, tail) for tail in _tails(name, schema[name])]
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

    def records(self, batch: Batch, count: int) -> list[bytes]:
        """Each row's framed record. In version 1, text must have its schema's width."""
        batch = dict(batch)
        for name in self._sparse:
            rows = batch.pop(name)
            batch[f"{name}/length"] = rows.lengths
            batch[f"{name}/indices"] = Ragged(rows.columns, rows.starts)
            batch[f"{name}/values"] = Ragged(rows.values, rows.starts)
        records = np.empty((count, self.fixed_bytes), np.uint8)
        records[:] = self._fixed
        for slot in self._slots:
            slot.write(records, batch[slot.name])
        start = tfrecord.HEADER + len(_example_head(0))
        parts = [[record.tobytes() for record in records[:, start:]]]
        for _, tail in self._tails:
            parts += tail.encode(batch[tail.key])
        bodies = map(b"".join, zip(*parts, strict=True))
        return [tfrecord.frame(_example_head(len(body)) + body) for body in bodies]

    def encode(self, batch: Batch, count: int) -> bytes:
        return b"".join(self.records(batch, count))

    def decode(self, data: bytes | memoryview, count: int, keys: Keys = None) -> Batch:
        """Decodes what `encode` gave, or at least its `keys`. The caller has checked its hash.

        Raises:
            ValueError, IndexError: The bytes are not `count` records of this schema.
        """
        raw = np.frombuffer(data, np.uint8)
        if self.record_bytes:
            return self.decode_fixed(raw.reshape(count, self.record_bytes))
        bounds, at, last = [0], 0, len(raw) - tfrecord.OVERHEAD
        while at <= last:
            at += _LENGTH.unpack_from(data, at)[0] + tfrecord.OVERHEAD
            bounds.append(at)
        if len(bounds) != count + 1 or at != len(raw):
            raise ValueError("another number of records")
        return self.decode_at(raw, np.array(bounds), keys)

    def decode_fixed(self, records: np.ndarray) -> Batch:
        """The columns that are not `varying`, from rows of at least `fixed_bytes`."""
        return {slot.name: slot.read(records) for slot in self._slots if slot.name in self._schema}

    def decode_at(self, raw: np.ndarray, bounds: np.ndarray, keys: Keys = None) -> Batch:
        """As `decode`, given where each record starts and the last one ends. It keeps no view."""
        batch = self.decode_fixed(tails.windows(raw, bounds[:-1], self.fixed_bytes))
        at, spans = bounds[:-1] + self.fixed_bytes, []
        for _, tail in self._tails:
            starts, at = tail.find(raw, at)
            spans.append((starts, at))
        if (at + 4 != bounds[1:]).any():
            raise ValueError("the features do not fill the records")
        for (name, tail), span in zip(self._tails, spans, strict=True):
            if keys is None or name in keys:
                batch[tail.key] = tail.decode(raw, *span)
        for name, column in self._sparse.items():
            if keys is None or name in keys:
                indices, values = batch.pop(f"{name}/indices"), batch.pop(f"{name}/values")
                if not np.array_equal(indices.offsets, values.offsets):
                    raise ValueError("indices without values")
                if indices.values.view(np.uint64).max(initial=0) >= column.shape[0]:
                    raise ValueError("an index past the width")
                batch[name] = SparseRows(indices.offsets, indices.values, values.values)
        return {name: batch[name] for name in self._schema if name in batch}


def _tails(name: str, column: Column) -> list[tails.Tail]:
    if not column.sparse:
        return [tails.tail_of(name, column)]
    parts = {"indices": np.int64, "values": column.dtype}
    return [tails.Numbers(f"{name}/{p}", Column((None,), dtype)) for p, dtype in parts.items()]
