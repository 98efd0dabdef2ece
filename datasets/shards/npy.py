"""The `.npy` files that shards hold as bytes. Only arrays of numbers are read, never pickles."""

import functools
import io
import math
import tokenize

import numpy as np
from numpy.lib import format as npy_format

MAGIC = npy_format.MAGIC_PREFIX


@functools.lru_cache(4096)
def _header(head: bytes) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Parsing it takes far longer than all else, and most members have the same."""
    stream = io.BytesIO(head)
    if npy_format.read_magic(stream) == (1, 0):
        return npy_format.read_array_header_1_0(stream)
    return npy_format.read_array_header_2_0(stream)


def array_in(data: bytes) -> np.ndarray:
    """Raises ValueError, in words that follow the bytes' name."""
    start = data.find(b"\n", 12) + 1
    try:
        shape, transposed, dtype = _header(data[:start])
    except (ValueError, TypeError, SyntaxError, tokenize.TokenError):
        raise ValueError("is a .npy file whose header is cut short or damaged") from None
    if dtype.kind not in "biufc":
        raise ValueError(f"is a .npy file of {dtype}, not of numbers")
    if min(shape, default=0) < 0 or len(data) - start != math.prod(shape) * dtype.itemsize:
        raise ValueError(f"is a .npy file of {dtype} {list(shape)} in {len(data) - start} bytes")
    return np.frombuffer(data, dtype, offset=start).reshape(shape, order="F" if transposed else "C")
