"""NNEF tensor files: a 128-byte little-endian header, then C-order items."""

import math
import struct
from typing import IO

import numpy as np

from towerfeed.datasets.formats.header import REPLACE, Header, read_exactly
from towerfeed.inputs.base.errors import DataError

MAX_BYTES = 2**32 - 1
_HEADER = struct.Struct("<4sII8III19I")
_MAGIC = b"\x4e\xef\x01\x00"
_KINDS = {0: "f", 1: "u", 2: "u", 3: "i", 4: "i", 5: "b"}  # 2 and 3 are quantised
_CODES = {"f": 0, "u": 1, "i": 4, "b": 5}
_BITS = {"f": (16, 32, 64), "u": (8, 16, 32, 64), "i": (8, 16, 32, 64), "b": (1, 8)}


def read_header(stream: IO[bytes], name: str) -> tuple[Header, int]:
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


def encode_header(array: np.ndarray) -> bytes:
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
