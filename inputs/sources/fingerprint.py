"""Hashes that tell one data set from another."""

import json

import numpy as np
import xxhash

from towerfeed.inputs.columns.schema import Batch, Schema, SparseRows
from towerfeed.inputs.sources import blocks

_SAMPLED_BLOCKS = 64


def fingerprint_of(*parts: object) -> str:
    """A hash of arrays and JSON values."""
    digest = xxhash.xxh3_128()
    for part in parts:
        is_array = isinstance(part, np.ndarray)
        digest.update(np.ascontiguousarray(part).data if is_array else json.dumps(part).encode())
    return digest.hexdigest()


class Digest:
    """Hashes `blocks`: every block of data that fits in memory, else 64 evenly spread ones.

    The sample spares a huge source a full pass whenever a run starts.
    """

    def __init__(self, schema: Schema, length: int, row_bytes: int) -> None:
        self.starts = blocks.starts(length, row_bytes)
        count = len(self.starts) - 1
        self.blocks = list(range(count))
        if length * row_bytes > blocks.MEMORY_LIMIT:
            spread = range(_SAMPLED_BLOCKS)
            self.blocks = sorted({i * (count - 1) // spread[-1] for i in spread})
        self._names = sorted(schema)
        columns = [[n, schema[n].shape, schema[n].dtype.str] for n in self._names]
        self._hashes = [fingerprint_of(columns, length)]

    def add(self, block: Batch) -> None:
        for column in (block[name] for name in self._names):
            sparse = isinstance(column, SparseRows)
            parts = (column.starts, column.columns, column.values) if sparse else (column,)
            self._hashes.append(fingerprint_of(*parts))

    def result(self) -> str:
        return fingerprint_of(self._hashes)
