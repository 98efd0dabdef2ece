"""NNEF tensor files as training data."""

import math
import os
from collections.abc import Mapping, Sequence
from typing import IO, Any

import numpy as np

from towerfeed.datasets.formats import nnef
from towerfeed.datasets.formats.row_file import RowFile
from towerfeed.inputs.columns.schema import Column, check_schema
from towerfeed.inputs.files import storage
from towerfeed.inputs.files.raw_files import RawFile
from towerfeed.inputs.sources.concat import Concat
from towerfeed.inputs.sources.derived import Beside
from towerfeed.inputs.sources.source import Source

_ITEMS_A_WRITE = 2**23  # A multiple of 8, so that packed bools join.


class _PackedBools(RowFile):
    """One bit an item, with no padding between rows."""

    def file_size(self) -> int:
        return self._header.offset + -(-math.prod(self._header.shape) // 8)

    def read_run(self, stream: IO[bytes], first: int, count: int) -> np.ndarray:
        start, skip = divmod(first * self.row_bytes, 8)
        bits = count * self.row_bytes
        data = self.read_bytes(stream, start, -(-(skip + bits) // 8))
        return np.unpackbits(data)[skip : skip + bits].view(bool)


class _ByteBools(RowFile):
    def read_run(self, stream: IO[bytes], first: int, count: int) -> np.ndarray:
        return super().read_run(stream, first, count).view(np.uint8) != 0


def _tensor(path: storage.PathLike, key: str, layout: str | None) -> Source:
    file = RawFile.at(path)
    with file.open() as stream:
        header, bits = nnef.read_header(stream, file.name)
    kind = _PackedBools if bits == 1 else _ByteBools if header.dtype == bool else RowFile
    return kind(file, header, key, layout if len(header.shape) == 4 else None)


def from_nnef(
    tensors: Mapping[str, storage.PathLike | Sequence[storage.PathLike]],
    *,
    layout: str | None = None,
) -> Source:
    """A source with a column for each tensor, read in place. Axis 0 is rows.

    A list of files is joined along that axis. Quantised tensors give their stored integers.
    `layout` is as in `from_arrays`.
    """
    if not isinstance(tensors, Mapping) or not all(tensors.values()):
        raise ValueError("from_nnef takes a dict, such as {'x': ['0.dat', '1.dat'], 'y': 'y.dat'}.")
    check_schema(dict.fromkeys(tensors, Column((), bool, layout)))
    columns = []
    for key, paths in tensors.items():
        listed = [paths] if isinstance(paths, (str, os.PathLike)) else paths
        parts = [_tensor(path, key, layout) for path in listed]
        more = f" and {len(parts) - 1} more" if len(parts) > 1 else ""
        columns.append(Concat(parts, parts[0].name + more))
    return Beside(*columns)


def write_nnef(array: Any, path: storage.PathLike) -> None:
    """Writes one tensor file, atomically. The format holds at most 2**32 - 1 bytes."""
    array = np.asarray(array)
    header = nnef.encode_header(array)
    items = array.reshape(-1) if array.flags.c_contiguous else array.flat
    with storage.write_atomically(storage.normalise(path, "path")) as file:
        file.write(header)
        for start in range(0, array.size, _ITEMS_A_WRITE):
            run = items[start : start + _ITEMS_A_WRITE]
            packed = np.packbits(run) if run.dtype == bool else run
            file.write(packed.astype(packed.dtype.newbyteorder("<"), copy=False).tobytes())
