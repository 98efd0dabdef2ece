"""smallNORB's binary matrices. They are named .mat, but are not MATLAB files."""

import struct
from typing import IO

import numpy as np

from towerfeed.datasets.formats.header import REPLACE, Header, read_exactly
from towerfeed.inputs.base.errors import DataError

_TYPES = {
    0x1E3D4C51: "<f4",
    0x1E3D4C53: "<f8",
    0x1E3D4C54: "<i4",
    0x1E3D4C55: "u1",
    0x1E3D4C56: "<i2",
}


def read_header(stream: IO[bytes], name: str) -> Header:
    start = read_exactly(stream, 8, name)
    magic, rank = struct.unpack("<II", start)
    if magic not in _TYPES or not 1 <= rank <= 8:
        raise DataError(f"{name} is not a NORB matrix: it starts with {start.hex(' ')}. {REPLACE}")
    stored = max(3, rank)  # At least three sizes are written, whatever the rank.
    sizes = struct.unpack(f"<{stored}I", read_exactly(stream, 4 * stored, name))
    return Header(sizes[:rank], np.dtype(_TYPES[magic]), 8 + 4 * stored)
