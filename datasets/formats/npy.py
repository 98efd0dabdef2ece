"""NumPy's .npy files: loose, in an .npz or in shards. Only numbers are read, never pickles."""

import functools
import io
import math
import tokenize
from typing import IO

import numpy as np
from numpy.lib import format as npy

from towerfeed.datasets.formats.row_file import Header
from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.files.raw_files import REPLACE

MAGIC = npy.MAGIC_PREFIX
_BAD_HEADER = (ValueError, TypeError, SyntaxError, tokenize.TokenError)


def _parse(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    first = npy.read_magic(stream) == (1, 0)
    return (npy.read_array_header_1_0 if first else npy.read_array_header_2_0)(stream)


# Parsing takes far longer than all else, and most members of a shard have the same header.
_parse_bytes = functools.lru_cache(4096)(lambda head: _parse(io.BytesIO(head)))


def read_header(stream: IO[bytes], name: str) -> Header:
    try:
        shape, fortran, dtype = _parse(stream)
    except _BAD_HEADER as error:
        raise DataError(f"{name} is not a NumPy array ({error}). {REPLACE}") from error
    if dtype.kind not in "iuf":
        raise DataError(
            f"{name} holds {dtype}, not numbers. Convert it with astype, and save that."
        )
    if fortran:
        raise DataError(f"{name} is not a C-order array. Save it with np.ascontiguousarray.")
    return Header(shape, dtype, stream.tell())


def array_in(data: bytes) -> np.ndarray:
    """Raises ValueError, in words that follow the bytes' name."""
    start = data.find(b"\n", 12) + 1
    try:
        shape, fortran, dtype = _parse_bytes(data[:start])
    except _BAD_HEADER:
        raise ValueError("is a .npy file whose header is cut short or damaged") from None
    if dtype.kind not in "biufc":
        raise ValueError(f"is a .npy file of {dtype}, not of numbers")
    if min(shape, default=0) < 0 or len(data) - start != math.prod(shape) * dtype.itemsize:
        raise ValueError(f"is a .npy file of {dtype} {list(shape)} in {len(data) - start} bytes")
    return np.frombuffer(data, dtype, offset=start).reshape(shape, order="F" if fortran else "C")
