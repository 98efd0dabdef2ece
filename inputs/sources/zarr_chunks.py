"""Noticing that the chunks of a Zarr array in a local folder have changed."""

import itertools
import math
import os
from typing import Any

import numpy as np

from towerfeed.inputs.files.stores import changed

_AT_OPENING = 2**17  # files. With more, each is first looked at when it is first read.


class ChunkFiles:
    """A hash of the sizes and times of the files that hold each run of rows. It pickles."""

    def __init__(self, folder: str, array: Any) -> None:
        self._folder, self._metadata = folder, array.metadata
        extents = array.shards or array.chunks
        counts = [-(-size // extent) for size, extent in zip(array.shape, extents, strict=True)]
        self._rows, self._inner = extents[0], counts[1:]
        self._hashes = np.zeros(counts[0], np.int64)  # 0 until it is looked at.
        if math.prod(counts) <= _AT_OPENING:
            self.check(0, array.shape[0])

    @classmethod
    def of(cls, array: Any) -> "ChunkFiles | None":
        """None for any other array or store."""
        root = getattr(getattr(array, "store", None), "root", None)
        if not isinstance(root, os.PathLike) or not hasattr(array, "shards"):
            return None
        return cls(os.path.abspath(os.path.join(root, array.path)), array)

    def check(self, start: int, stop: int) -> None:
        """Raises if a file of these rows was written, added or removed."""
        for run in range(start // self._rows, -(-stop // self._rows)):
            places = itertools.product([run], *map(range, self._inner))
            found = hash(tuple(map(self._version, places))) | 1
            if self._hashes[run] not in (0, found):
                raise changed(self._folder)
            self._hashes[run] = found

    def _version(self, place: tuple[int, ...]) -> tuple[int, ...]:
        try:
            status = os.stat(f"{self._folder}/{self._metadata.encode_chunk_key(place)}")
        except FileNotFoundError:  # Zarr stores no chunk that holds only the fill value.
            return ()
        return status.st_size, status.st_mtime_ns
