"""Copying table rows to their places."""

import numpy as np
import pytest

from towerfeed.inputs.base.buffers import Pool
from towerfeed.inputs.columns.gather import gather
from towerfeed.inputs.columns.schema import Take


@pytest.mark.parametrize(
    ("size", "width", "skip"), [(784, 1, 0), (784, 1, 3), (520, 1, 0), (512, 2, 0)]
)
def test_large_batches_get_their_rows_however_they_are_aligned(size, width, skip):
    rng, count = np.random.default_rng(0), 9000
    table = rng.integers(0, 256, (50, size + 1), np.uint8)[:, 1:]
    rows, slots = rng.integers(0, 50, (count, width)), rng.permutation(count)
    out = Pool(0).empty((skip + count * size * width,), np.uint8)[skip:].reshape(count, -1)
    gather(out, slots, Take(table, rows))
    assert np.array_equal(out[slots], table[rows].reshape(count, -1))
