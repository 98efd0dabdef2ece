"""IDX, MNIST's format: 0, 0, type, rank, then big-endian sizes and items."""

import struct
from typing import IO

import numpy as np

from towerfeed.datasets.formats.row_file import Header, read_exactly
from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.files.raw_files import REPLACE

_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def read_header(stream: IO[bytes], name: str) -> Header:
    magic = read_exactly(stream, 4, name)
    zero, code, rank = struct.unpack(">HBB", magic)
    if zero or code not in _TYPES or not 1 <= rank <= 8:
        raise DataError(f"{name} is not IDX data: it starts with {magic.hex(' ')}. {REPLACE}")
    shape = struct.unpack(f">{rank}I", read_exactly(stream, 4 * rank, name))
    return Header(shape, np.dtype(_TYPES[code]), 4 + 4 * rank)


def encode(array: np.ndarray) -> bytes:
    """The IDX file of a uint8 array."""
    return struct.pack(f">HBB{array.ndim}I", 0, 0x08, array.ndim, *array.shape) + array.tobytes()
