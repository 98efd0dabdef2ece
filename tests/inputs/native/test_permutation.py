import collections

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import towerfeed
from tests.reference import order as documented
from tests.reference import stream_rows
from tests.tensors import take
from towerfeed.inputs.base import seeds
from towerfeed.inputs.native.permutation import permute


@given(st.integers(1, 9000), st.integers(), st.integers(0, 2**45))
def test_each_epoch_is_the_documented_permutation(n, seed, epoch):
    rows = permute(np.arange(n) + epoch * n, n, seeds.derive_key(seed, "rows"))
    np.testing.assert_array_equal(rows, documented.epoch_rows(seed, epoch, n))
    assert sorted(rows) == list(range(n))


def test_golden_values_of_order_version_1():
    # The first outputs of SplitMix64 for seed 1234567, as its reference implementation gives.
    expected = [6457827717110365317, 3203168211198807973, 9817491932198370423]
    assert seeds.hash64(1234567, np.arange(3, dtype=np.uint64)).tolist() == expected
    key = seeds.derive_key(1, "rows")
    assert permute(np.arange(10), 10, key).tolist() == [0, 6, 1, 8, 9, 7, 5, 4, 2, 3]
    assert permute(np.arange(4) + 10**12, 60_000, key).tolist() == [
        25066,
        50998,
        52935,
        49129,
    ]
    assert seeds.row_seeds(np.array([5]), seeds.derive_key(1, "map")).tolist() == [
        [221048307030543022, -9040397041685858090]
    ]


@pytest.mark.parametrize(("n", "orders"), [(2, 2), (3, 6), (5, 120)])
def test_every_order_of_a_tiny_source_is_equally_likely(n, orders):
    epochs = permute(np.arange(n * 30_000), n, seeds.derive_key(0)).reshape(-1, n)
    counts = collections.Counter(map(bytes, epochs))
    assert len(counts) == orders
    assert stats.chisquare(list(counts.values())).pvalue > 1e-3


@pytest.mark.parametrize("n", [100, 4097, 60_000_000])
def test_neighbouring_positions_get_independent_uniform_rows(n):
    firsts = np.arange(50_000) * n
    one, two = (permute(firsts + k, n, seeds.derive_key(3)) for k in (0, 1))
    cells = np.bincount(one * 10 // n * 10 + (two - one - 1) % n * 9 // (n - 1))
    assert np.count_nonzero(cells) == 90
    assert stats.chisquare(cells[cells > 0]).pvalue > 1e-3


def test_the_next_seed_is_not_the_next_epoch():
    source = towerfeed.from_arrays({"x": np.arange(50)})
    epochs = [take(towerfeed.Feed(source, 50, seed=seed), 3)["x"].reshape(3, 50) for seed in (1, 2)]
    assert len({bytes(epoch) for epoch in np.concatenate(epochs)}) == 6


@pytest.mark.parametrize("seed", [0, -5, 2**80])
def test_a_far_start_step_gives_that_step_directly(seed):
    feed = towerfeed.Feed(towerfeed.from_arrays({"x": np.arange(37)}), 8, seed=seed)
    got = take(feed, 6, start_step=10**9)["x"]
    np.testing.assert_array_equal(got, stream_rows(seed, 37, 48, start=8 * 10**9))
