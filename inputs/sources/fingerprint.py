"""Hashes that tell one data set from another."""

import json

import numpy as np
import xxhash

from towerfeed.inputs.columns.batches import kind_of
from towerfeed.inputs.columns.schema import Batch, Schema
from towerfeed.inputs.sources import blocks

_SAMPLED_BLOCKS = 64


def fingerprint_of(*parts: object) -> str:
    """A hash of arrays of numbers and JSON values."""
    digest = xxhash.xxh3_128()
    for part in parts:
        is_array = isinstance(part, np.ndarray)
        digest.update(np.ascontiguousarray(part).data if is_array else json.dumps(part).encode())
    return digest.hexdigest()


def schema_parts(schema: Schema) -> list[object]:
    """A schema as JSON, for `fingerprint_of`."""
    return [[name, schema[name].shape, schema[name].dtype.str] for name in sorted(schema)]


class Digest:
    """Hashes `blocks`: every block of data that fits in memory, else 64 evenly spread ones.

    The sample spares a huge source a full pass whenever a run starts.
    """

    def __init__(self, schema: Schema, length: int, row_bytes: int) -> None:
        self._schema, self._length = schema, length
        self._step = blocks.rows_per_block(row_bytes)
        count = -(-length // self._step)
        if length * row_bytes > blocks.MEMORY_LIMIT:
            spread = range(_SAMPLED_BLOCKS)
            self.blocks = sorted({i * (count - 1) // spread[-1] for i in spread})
        else:
            self.blocks = list(range(count))
        self._hashes = [fingerprint_of(schema_parts(schema), length)]

    def rows(self, block: int) -> np.ndarray:
        return np.arange(block * self._step, min((block + 1) * self._step, self._length))

    def add(self, block: Batch) -> None:
        for name, column in sorted(self._schema.items()):
            self._hashes.append(fingerprint_of(*kind_of(column).hashed(block[name], column)))

    def result(self) -> str:
        return fingerprint_of(self._hashes)
