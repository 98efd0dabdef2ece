"""The header of a NumPy .npy file, as found inside an .npz."""

import tokenize
from typing import IO

from numpy.lib import format as npy

from towerfeed.datasets.formats.row_file import Header
from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.files.raw_files import REPLACE


def read_header(stream: IO[bytes], name: str) -> Header:
    try:
        first = npy.read_magic(stream) == (1, 0)
        read = npy.read_array_header_1_0 if first else npy.read_array_header_2_0
        shape, fortran, dtype = read(stream)
    except (ValueError, TypeError, SyntaxError, tokenize.TokenError) as error:
        raise DataError(f"{name} is not a NumPy array ({error}). {REPLACE}") from error
    if dtype.kind not in "iuf":
        raise DataError(
            f"{name} holds {dtype}, not numbers. Convert it with astype, and save that."
        )
    if fortran:
        raise DataError(f"{name} is not a C-order array. Save it with np.ascontiguousarray.")
    return Header(shape, dtype, stream.tell())
