"""NNEF tensor files as training data: a 128-byte little-endian header, then C-order items."""

import math
import os
import struct
from collections.abc import Mapping, Sequence
from typing import IO

import numpy as np
import numpy.typing as npt

from towerfeed.datasets.formats.row_file import Header, RowFile, read_exactly
from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.columns.schema import Column, check_schema
from towerfeed.inputs.files import storage
from towerfeed.inputs.files.raw_files import REPLACE, RawFile
from towerfeed.inputs.sources.concat import Concat
from towerfeed.inputs.sources.derived import SideBySide
from towerfeed.inputs.sources.source import Source

MAX_BYTES = 2**32 - 1
_HEADER = struct.Struct("<4sII8III19I")
_MAGIC = b"\x4e\xef\x01\x00"
_KINDS = {0: "f", 1: "u", 2: "u", 3: "i", 4: "i", 5: "b"}  # 2 and 3 are quantised
_CODES = {"f": 0, "u": 1, "i": 4, "b": 5}
_BITS = {"f": (16, 32, 64), "u": (8, 16, 32, 64), "i": (8, 16, 32, 64), "b": (1, 8)}
_ITEMS_A_WRITE = 2**23  # A multiple of 8, so that packed bools join.


def _read_header(stream: IO[bytes], name: str) -> tuple[Header, int]:
    """The header, and the bits in an item: bools may be packed, high bit first."""
    magic = stream.read(4)
    if magic != _MAGIC:
        raise DataError(
            f"{name} is not an NNEF 1.0 tensor: it starts with {magic.hex(' ')}. {REPLACE}"
        )
    _, length, rank, *fields = _HEADER.unpack(magic + read_exactly(stream, _HEADER.size - 4, name))
    shape, (bits, code, signed) = tuple(fields[: min(rank, 8)]), fields[8:11]
    export = "Export it again with a standard item type."
    if code >> 16:
        vendor = struct.pack(">H", code >> 16).decode("latin1")
        whose = "tract's ('TR')" if vendor == "TR" else f"vendor {vendor!a}'s"
        raise DataError(f"{name} has the vendor item type {code:#010x}, which is {whose}. {export}")
    kind = "i" if code == 1 and signed else _KINDS.get(code)  # Older files mark a sign so.
    if kind is None or bits not in _BITS[kind]:
        raise DataError(
            f"{name} has item type {code:#x} of {bits} bits, which is not read. {export}"
        )
    if rank > 8 or length != -(-math.prod(shape) * bits // 8):
        raise DataError(
            f"{name} has a damaged header: rank {rank}, shape {shape} and {bits} bits an item do "
            f"not make {length} bytes. {REPLACE}"
        )
    return Header(shape, np.dtype(f"<{kind}{max(1, bits // 8)}"), _HEADER.size), bits


def _encode_header(array: np.ndarray) -> bytes:
    kind = array.dtype.kind
    bits = 1 if kind == "b" else 8 * array.itemsize
    if bits not in _BITS.get(kind, ()) or array.ndim > 8:
        raise ValueError(
            f"NNEF holds floats, integers and bools of up to 8 axes, not {array.dtype} "
            f"{list(array.shape)}. Convert the array."
        )
    length = -(-array.size * bits // 8)
    if max(length, *array.shape, 0) > MAX_BYTES:
        raise ValueError(
            f"The array takes {length} bytes, and an NNEF file holds at most {MAX_BYTES}. Write "
            "its rows to several files, and give from_nnef the list."
        )
    extents = [*array.shape, *[0] * (8 - array.ndim)]
    return _HEADER.pack(_MAGIC, length, array.ndim, *extents, bits, _CODES[kind], *[0] * 19)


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
        header, bits = _read_header(stream, file.name)
    kind = _PackedBools if bits == 1 else _ByteBools if header.dtype == bool else RowFile
    return kind(file, header, key, layout if len(header.shape) == 4 else None)


def from_nnef(
    tensors: Mapping[str, storage.PathLike | Sequence[storage.PathLike]],
    *,
    layout: str | None = None,
    storage_options: storage.StorageOptions | None = None,
    download_dir: storage.PathLike | None = None,
    download_limit: int | None = None,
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
        listed = storage.located(listed, storage_options, download_dir, download_limit)
        parts = [_tensor(path, key, layout) for path in listed]
        more = f" and {len(parts) - 1} more" if len(parts) > 1 else ""
        columns.append(Concat(parts, parts[0].name + more))
    return SideBySide(*columns)


def write_nnef(array: npt.ArrayLike, path: storage.PathLike) -> None:
    """Writes one tensor file, atomically. The format holds at most 2**32 - 1 bytes."""
    array = np.asarray(array)
    header = _encode_header(array)
    items = array.reshape(-1) if array.flags.c_contiguous else array.flat
    with storage.write_atomically(storage.normalise(path, "path")) as file:
        file.write(header)
        for start in range(0, array.size, _ITEMS_A_WRITE):
            run = items[start : start + _ITEMS_A_WRITE]
            packed = np.packbits(run) if run.dtype == bool else run
            file.write(packed.astype(packed.dtype.newbyteorder("<"), copy=False).tobytes())
