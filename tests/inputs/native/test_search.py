import numpy as np
import pytest

from towerfeed.inputs.native.search import search


@pytest.mark.parametrize("count", [1, 2, 3, 64, 1001])
def test_places_are_found_as_numpy_finds_them_also_among_empty_runs(count):
    rng = np.random.default_rng(count)
    starts = np.cumsum(rng.integers(0, 4, count)) + 2**40
    places, firsts = rng.integers(starts[0], starts[-1] + 5, 500), rng.integers(0, 10**6, count)
    runs = starts.searchsorted(places, "right") - 1
    np.testing.assert_array_equal(search(starts, places), runs)
    np.testing.assert_array_equal(
        search(starts, places, firsts), places - starts[runs] + firsts[runs]
    )
