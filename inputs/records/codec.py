"""Blocks of rows to and from framed tf.train.Examples.

Protobuf lets a varint be longer than it needs to be. Padding them gives every dense value a
fixed place in its record, so a block decodes as strided views of its bytes, with no parsing.
"""

import dataclasses
import itertools
import math

import numpy as np

from towerfeed.inputs.columns.gather import ranges
from towerfeed.inputs.columns.layouts import stored_layout
from towerfeed.inputs.columns.schema import Batch, Column, Schema
from towerfeed.inputs.columns.sparse import SparseRows
from towerfeed.inputs.records import framing

_BYTES, _FLOATS, _INTEGERS = 1, 2, 3  # tf.train.Feature's fields
_MAX_LISTED_INTEGERS = 16  # Longer rows are raw bytes: a padded varint takes ten.
_SHIFTS = np.arange(0, 64, 7, dtype=np.uint64)
_CONTINUES = np.array([128] * 9 + [0], np.uint8)


def _varint(number: int, width: int = 0) -> bytes:
    width = width or max(1, -(-number.bit_length() // 7))
    return bytes((number >> 7 * i) & 127 | 128 * (i < width - 1) for i in range(width))


def _field(number: int, size: int, width: int = 0) -> bytes:
    return bytes([number << 3 | 2]) + _varint(size, width)


def _entry_head(key: str, kind: int, size: int, width: int = 0) -> bytes:
    """What comes before the `size` bytes of a feature's value."""
    head = _field(1, size, width)
    head = _field(kind, len(head) + size, width) + head
    head = _field(1, len(key.encode())) + key.encode() + _field(2, len(head) + size, width) + head
    return _field(1, len(head) + size, width) + head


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
        values = groups @ (np.uint64(1) << _SHIFTS[:needed])
        return values.astype(dtype).reshape(len(raw), *self.column.shape)


class Codec:
    """The record layout for one schema."""

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._sparse = {name: column for name, column in schema.items() if column.sparse}
        dense = {name: column for name, column in schema.items() if not column.sparse}
        dense |= {f"{name}/length": Column((), np.int64) for name in self._sparse}
        keys, self._slots = {name: name for name in dense}, []
        fixed = bytearray(framing.HEADER_BYTES) + _field(1, 0, 5)
        for key, size in self._image_sizes().items():
            keys["image"] = "image_raw"
            fixed += _entry_head(key, _INTEGERS, len(_varint(size))) + _varint(size)
        for name, column in dense.items():
            items = math.prod(column.shape)
            listed = column.dtype.kind in "biu" and items <= _MAX_LISTED_INTEGERS
            listed = listed and keys[name] != "image_raw"
            kind = _INTEGERS if listed else _FLOATS if column.dtype == np.float32 else _BYTES
            size = 10 * items if listed else column.nbytes
            fixed += _entry_head(keys[name], kind, size)
            self._slots.append(_Slot(name, column, listed, len(fixed), len(fixed) + size))
            fixed += bytes(size)
        self._fixed = np.frombuffer(fixed, np.uint8)
        self.record_bytes = None if self._sparse else len(fixed) + 4
        added = [f"{n}/{part}" for n in self._sparse for part in ("length", "indices", "values")]
        if clash := set(added) & set(schema):
            raise ValueError(f"Records need the key {clash.pop()!r} themselves. Rename the column.")

    def _image_sizes(self) -> dict[str, int]:
        """The 2017 keys that go with `image_raw`, if the schema has such an image."""
        image, keys = self._schema.get("image"), ("height", "width", "depth")
        if not image or len(image.shape) != 3 or image.dtype != np.uint8:
            return {}
        if {"image_raw", *keys} & set(self._schema):
            return {}
        shape = (*image.shape[1:], image.shape[0]) if stored_layout(image) == "CHW" else image.shape
        return dict(zip(keys, shape, strict=True))

    def encode(self, batch: Batch, count: int) -> bytes:
        batch = batch | {f"{name}/length": batch[name].lengths for name in self._sparse}
        records = np.empty((count, len(self._fixed)), np.uint8)
        records[:] = self._fixed
        for slot in self._slots:
            slot.write(records, batch[slot.name])
        start = framing.HEADER_BYTES + len(_field(1, 0, 5))
        bodies = [record.tobytes() for record in records[:, start:]]
        for name, column in self._sparse.items():
            sparse = batch[name]
            arrays = sparse.columns.astype(np.int64), sparse.values.astype(column.dtype)
            for row, (first, last) in enumerate(itertools.pairwise(sparse.starts)):
                for part, array in zip(("indices", "values"), arrays, strict=True):
                    data = array[first:last].tobytes()
                    bodies[row] += _entry_head(f"{name}/{part}", _BYTES, len(data), 5) + data
        heads = {size: _field(1, size, 5) for size in set(map(len, bodies))}
        return b"".join([framing.frame(heads[len(body)] + body) for body in bodies])

    def decode(self, data: bytes | memoryview, count: int) -> Batch:
        """Decodes what `encode` gave. The caller has checked its hash.

        Raises:
            ValueError, IndexError: The bytes are not `count` records of this schema.
        """
        raw, size = np.frombuffer(data, np.uint8), len(self._fixed)
        if not self._sparse:
            records = raw.reshape(count, self.record_bytes or 0)
            return {slot.name: slot.read(records) for slot in self._slots}
        starts = [0]
        while starts[-1] < len(data):
            length = int.from_bytes(data[starts[-1] : starts[-1] + 4], "little")
            starts.append(starts[-1] + length + framing.OVERHEAD)
        if len(starts) != count + 1:
            raise ValueError("another number of records")
        records = np.lib.stride_tricks.sliding_window_view(raw, size)[starts[:-1]]
        batch: Batch = {slot.name: slot.read(records) for slot in self._slots}
        at = np.array(starts[:-1]) + size
        for name, column in self._sparse.items():
            lengths, arrays = batch.pop(f"{name}/length"), []
            if lengths.min() < 0 or lengths.sum(dtype=float) > len(data):
                raise ValueError("impossible row lengths")
            for part, dtype in (("indices", np.dtype(np.int64)), ("values", column.dtype)):
                at = at + len(_entry_head(f"{name}/{part}", _BYTES, 0, 5))
                arrays.append(raw[ranges(at, lengths * dtype.itemsize)].view(dtype))
                at = at + lengths * dtype.itemsize
            if arrays[0].view(np.uint64).max(initial=0) >= column.shape[0]:
                raise ValueError("an index past the width")
            batch[name] = SparseRows.from_lengths(lengths, *arrays)
        return batch
