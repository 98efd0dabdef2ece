"""The samples of MDS shards as columns.

A sample is a uint32 size for each column whose size varies, and then each column's bytes.
"""

import io
import math
import re
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image

from towerfeed.inputs.columns import text
from towerfeed.inputs.columns.schema import Column, Role
from towerfeed.inputs.rows.failures import Misfit

# An array that has no type in the index starts with its place here.
_TYPES = {8: "u1", 9: "i1", 16: "<u2", 17: "<i2", 18: "<f2", 32: "<u4", 33: "<i4", 34: "<f4"}
_TYPES |= {64: "<u8", 65: "<i8", 66: "<f8"}
_NAMED = {np.dtype(code).name: code for code in _TYPES.values()}
_ARRAY = re.compile(rf"ndarray(?::({'|'.join(_NAMED)})(?::([1-9]\d*(?:,[1-9]\d*)*))?)?")
_BYTES, _FILES = Column((), object), Column((None,), object)


class Encoding(NamedTuple):
    """How a column is stored.

    Attributes:
        column: None if only the samples tell.
        size: Its bytes in every sample, or 0 if they vary.
        parse: Makes an array of one sample's bytes. Without it, they are the column's already.
    """

    column: Column | None
    size: int = 0
    parse: Callable[[bytes], Any] | None = None


def _array(data: bytes, dtype: str | None) -> np.ndarray:
    at = int(dtype is None)
    axes, width = data[at] >> 2, 1 << (data[at] & 3)
    shape = np.frombuffer(data, f"<u{width}", axes, at + 1).tolist()
    return np.frombuffer(data, dtype or _TYPES[data[0]], -1, at + 1 + axes * width).reshape(shape)


def _picture(data: bytes) -> bytes:
    """Pillow's raw pixels as a TIFF file, which only adds a header, for image steps to take."""
    width, height, letters = struct.unpack_from("<3I", data)
    mode, pixels = data[12 : 12 + letters].decode(), data[12 + letters :]
    if width * height > 8 * len(pixels) or mode.startswith("P"):
        raise ValueError(f"{len(pixels)} bytes do not give {height} x {width} pixels of {mode}")
    Image.frombytes(mode, (width, height), pixels).save(file := io.BytesIO(), "TIFF")
    return file.getvalue()


def _files(data: bytes, at: int) -> list[bytes]:
    """From `at`: their count, their sizes, and then the files."""
    sizes = np.frombuffer(data, "<u4", struct.unpack_from("<I", data, at)[0], at + 4).tolist()
    stream = io.BytesIO(data[at + 4 + 4 * len(sizes) :])
    if sum(sizes) != len(stream.getbuffer()):
        raise ValueError("the sizes of its files do not add up")
    return list(map(stream.read, sizes))


def _as_is(data: bytes, at: int = 4) -> np.ndarray:
    return text.objects(_files(data, at))


_ENCODINGS = {
    **dict.fromkeys(["bytes", "str", "jpeg", "png"], Encoding(_BYTES)),
    **dict.fromkeys(["str_float", "str_decimal"], Encoding(Column((), np.float64), 0, float)),
    **dict.fromkeys(["list[jpeg]", "list[png]"], Encoding(_FILES, 0, _as_is)),
    **dict.fromkeys(["jpeg_array", "jpegarray"], Encoding(_FILES, 0, lambda x: _as_is(x, 0))),
    **{name: Encoding(Column((), code), int(code[-1])) for name, code in _NAMED.items()},
    "int": Encoding(Column((), np.int64), 8),
    "str_int": Encoding(Column((), np.int64), 0, lambda data: np.int64(int(data))),
    "json": Encoding(Column((), object, role=Role.JSON)),
    "pil": Encoding(_BYTES, 0, lambda data: text.encoded(_picture(data))),
    "list[pil]": Encoding(_FILES, 0, lambda x: text.objects(list(map(_picture, _files(x, 4))))),
}


def encoding_of(name: str) -> Encoding | None:
    """None for one that is not read, such as "pkl"."""
    if not (array := _ARRAY.fullmatch(name)):
        return _ENCODINGS.get(name)
    dtype = _NAMED.get(array[1])
    if not array[2]:
        return Encoding(None, 0, lambda data: _array(data, dtype))
    column = Column(map(int, array[2].split(",")), dtype)
    return Encoding(column, math.prod(column.shape) * column.dtype.itemsize)


def _fixed(raw: np.ndarray, starts: np.ndarray, size: int, dtype: Any) -> np.ndarray:
    return sliding_window_view(raw, size)[starts].view(np.dtype(dtype).newbyteorder("<"))


def bounds_of(
    raw: np.ndarray, starts: np.ndarray, stops: np.ndarray, sizes: Sequence[int]
) -> np.ndarray:
    """[samples, columns + 1]: where each column starts in `raw`, and where the last ends."""
    varying = [at + 1 for at, size in enumerate(sizes) if not size]
    table = np.tile(np.array([4 * len(varying), *sizes], np.int64), (len(starts), 1))
    wrong = stops - starts < table[0].sum()
    if varying and not wrong.any():
        table[:, varying] = _fixed(raw, starts, 4 * len(varying), np.uint32)
    bounds = starts[:, None] + table.cumsum(1)
    if wrong.any() or (wrong := bounds[:, -1] != stops).any():
        raise Misfit(wrong.argmax(), "is damaged: its sizes do not add up. Restore the file")
    return bounds


def values_of(raw: np.ndarray, bounds: np.ndarray, encoding: Encoding) -> Any:
    """One column, from its [samples, 2] `bounds`. With a `parse`, it is a list of arrays."""
    if encoding.size and (column := encoding.column):
        return _fixed(raw, bounds[:, 0], encoding.size, column.dtype).reshape(-1, *column.shape)
    view = raw.data
    values: list[Any] = [bytes(view[start:stop]) for start, stop in bounds.tolist()]
    if not encoding.parse:
        return text.objects(values)
    for row, data in enumerate(values):
        try:
            values[row] = np.asarray(encoding.parse(data))
        except (ValueError, LookupError, OverflowError, OSError, struct.error) as error:
            raise Misfit(row, f"holds what its encoding cannot give ({error})") from None
    return values
