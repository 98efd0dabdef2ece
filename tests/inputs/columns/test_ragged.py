import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from towerfeed import Ragged
from towerfeed.inputs.columns.gather import copy_runs


@given(st.lists(st.integers(0, 40), min_size=1, max_size=9), st.data())
def test_indexing_equals_a_lists(lengths, data):
    rows = [np.arange(2 * n, dtype=np.int16).reshape(n, 2) + row for row, n in enumerate(lengths)]
    ragged, count = Ragged.from_rows(rows), len(rows)
    picks = data.draw(st.lists(st.integers(-count, count - 1)))
    cut = data.draw(st.slices(count))
    for found, right in (
        (ragged[np.array(picks, int)], [rows[n] for n in picks]),
        (ragged[cut], rows[cut]),
    ):
        assert [row.tolist() for row in found] == [row.tolist() for row in right]
        assert found.offsets[0] == 0 and found.offsets[-1] == len(found.values)
    np.testing.assert_array_equal(ragged[-1], rows[-1])
    with pytest.raises(IndexError):
        ragged[count]


@pytest.mark.parametrize("types", ["u2 i4", "u4 i8", "i4 i4", "f2 f2", "u1 u1", "c8 c8"])
@pytest.mark.parametrize("shape", [(), (3,)])
def test_streamed_runs_may_start_and_end_anywhere(types, shape):
    stored, wanted = types.split()
    rng = np.random.default_rng(0)
    values, lengths = rng.integers(1, 60000, (200, *shape)).astype(stored), rng.permutation(90)
    targets, firsts = np.cumsum(lengths + 1) - lengths, rng.integers(0, 100, 90)
    out, right = np.zeros((2, 4200, *shape), wanted)
    copy_runs(out, targets, values, firsts, lengths, streamed=True)
    for target, first, length in zip(targets, firsts, lengths, strict=True):
        right[target : target + length] = values[first : first + length]
    np.testing.assert_array_equal(out, right)


@pytest.mark.parametrize(
    ("target", "first", "length"), [(0, 2, 3), (2, 0, 3), (0, -1, 1), (0, 0, -1)]
)
def test_the_kernel_copies_no_run_that_leaves_its_arrays(target, first, length):
    with pytest.raises(IndexError):
        copy_runs(
            np.zeros(4), np.array([target]), np.ones(4), np.array([first]), np.array([length])
        )
