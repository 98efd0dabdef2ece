"""Blocks: the runs of about 1 MiB in which rows of one size are read, hashed and shuffled."""

import numpy as np

from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.base.limits import MAX_BLOCKS

# These four are part of the order.
MEMORY_LIMIT = 2**31
SHUFFLE_BYTES = 2**29
BLOCK_BYTES = 2**20
MAX_BLOCK_ROWS = 4096


def rows_per_block(row_bytes: int) -> int:
    return min(max(1, BLOCK_BYTES // row_bytes), MAX_BLOCK_ROWS)


def starts(length: int, row_bytes: int) -> np.ndarray:
    """The first row of each block, then `length`."""
    step = rows_per_block(row_bytes)
    if length > step * MAX_BLOCKS:
        raise DataError(
            f"{length} rows of {row_bytes} bytes pass the limit of {MAX_BLOCKS} blocks of {step} "
            "rows. Use fewer rows."
        )
    return np.append(np.arange(0, length, step), length)
