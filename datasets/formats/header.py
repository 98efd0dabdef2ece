"""What the formats that are a header and then an array have in common."""

import math
from typing import IO, NamedTuple

import numpy as np

from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.files.raw_files import REPLACE


class Header(NamedTuple):
    """A C-order array that starts at byte `offset`."""

    shape: tuple[int, ...]
    dtype: np.dtype
    offset: int

    @property
    def file_size(self) -> int:
        return self.offset + math.prod(self.shape) * self.dtype.itemsize


def read_exactly(stream: IO[bytes], size: int, name: str) -> bytes:
    data = stream.read(size)
    if len(data) < size:
        raise DataError(f"{name} is cut short (an interrupted download or copy?). {REPLACE}")
    return data
