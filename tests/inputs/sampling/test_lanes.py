import contextlib
import json
import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import towerfeed
from tests.contract import joined_ranks, rows_of
from tests.reference import order
from towerfeed import Column, Feed, Part
from towerfeed.inputs.sources.access import Access, How
from towerfeed.inputs.sources.parted import PartedSource, part_in_memory

pytestmark = pytest.mark.filterwarnings("ignore:.*lanes")


class Units(PartedSource):
    """`x` is the row's number. `opened` lists the units that were read."""

    def __init__(self, lengths):
        access = Access(How.UNITS, units=np.cumsum([0, *lengths]))
        super().__init__("units", {"x": Column((), np.int64)}, lengths, access)
        self.opened, self.fingerprint = [], "units"

    def open_part(self, part, keys):
        self.opened.append(part)
        return part_in_memory({"x": np.arange(*self.part_starts[part : part + 2])})


def expected(seed, lengths, lanes, window, batch_size, steps):
    epochs = range(-(-steps * batch_size // sum(lengths)))
    rows = np.concatenate(
        [order.lane_epoch_rows(seed, e, lengths, 8, lanes, window) for e in epochs]
    )
    return rows[np.concatenate([order.step_positions(t, batch_size, lanes) for t in range(steps)])]


@pytest.mark.usefixtures("short_calls")
@given(
    st.lists(st.integers(1, 12), min_size=1, max_size=12),
    st.sampled_from([None, 1, 2, 3, 4, 12]),
    st.integers(1, 900),
    st.sampled_from([1, 2, 3, 4, 6]),
)
def test_any_number_of_workers_gives_the_documented_order(lengths, lanes, window, world):
    feed = Feed(Units(lengths), 12, seed=3, lanes=lanes, shuffle_bytes=window)
    stream = joined_ranks(feed, world, 9)
    assert (
        stream["x"] == stream["index"] == expected(3, lengths, lanes or 1, window, 12, 9).tolist()
    )
    resumed = Feed(Units(lengths), 12, lanes=lanes, shuffle_bytes=window).restore(feed.state(4))
    assert rows_of(resumed, 5)["x"] == stream["x"][48:]


@given(
    st.lists(st.integers(1, 12), min_size=1, max_size=12),
    st.sampled_from([1, 2, 3, 6]),
    st.integers(1, 3),
    st.booleans(),
)
def test_an_evaluations_lanes_are_runs_of_the_stored_order(lengths, lanes, shards, mixed):
    source, seen = Units(lengths), []
    if mixed:
        source = towerfeed.mix([Part(source), Part(towerfeed.from_arrays({"x": [-2, -3]}), 5)])
    for k in range(shards):
        feed = Feed(source, 6, evaluate=True, eval_shard=(k, shards), lanes=lanes, shuffle_bytes=99)
        batch = joined_ranks(feed, 3)
        x, mask = (
            np.reshape(batch[n], (-1, lanes, 6 // lanes)).swapaxes(0, 1) for n in ("x", "mask")
        )
        assert not x[mask == 0].any() and np.ptp(mask.sum((1, 2))) <= 1
        seen += x[mask == 1].tolist()
    assert seen == [*range(sum(lengths)), *[-2, -3] * mixed]


@pytest.mark.parametrize("evaluate", [False, True])
@pytest.mark.parametrize(("world", "lanes"), [(1, 8), (2, 8), (4, 8), (8, 8), (256, 256)])
def test_each_worker_reads_about_its_share(world, lanes, evaluate):
    for rank in {0, world // 3, world - 1}:
        source = Units([50] * 16 * lanes)
        feed = Feed(
            source, 4 * lanes, seed=1, evaluate=evaluate, lanes=lanes, shuffle_bytes=400 * lanes
        )
        rows_of(feed.numpy(shard=(rank, world)), feed.steps_per_epoch)
        assert 1 / world <= len(source.opened) / (16 * lanes) <= 1.25 / world


def test_resuming_far_on_reads_one_window_a_lane():
    source = Units([64] * 64)
    feed = Feed(source, 16, seed=1, lanes=4, shuffle_bytes=4 * 8 * 256)
    with contextlib.closing(feed.numpy(10**6 + 8)) as steps:
        rows = next(steps)["x"]
    epoch, step = divmod(10**6 + 8, 256)
    right = order.lane_epoch_rows(1, epoch, [64] * 64, 8, 4, 4 * 8 * 256)
    assert rows.tolist() == right[order.step_positions(step, 16, 4)].tolist()
    assert len(source.opened) == 4 * 4


def test_a_mixture_keeps_its_ratios_in_every_lane_and_each_worker_reads_its_own():
    parts = Units([20] * 64), Units([30] * 64)
    mixture = towerfeed.mix([Part(parts[0], 3), Part(parts[1], 1)])
    feed = Feed(mixture, 16, seed=2, lanes=4, shuffle_bytes=4 * 8 * 30)
    own = rows_of(feed.numpy(shard=(1, 4)), 100)
    assert own["part"] == [0, 0, 1, 0] * 100
    assert len(parts[0].opened) <= 300 / 20 + 4 and len(parts[1].opened) <= 100 / 30 + 4
    lane = order.lane_epoch_rows("2/part/0", 0, [20] * 64, 8, 4, 4 * 8 * 30)[1::4]
    assert [x for x, part in zip(own["x"], own["part"], strict=True) if not part] == list(
        lane[:300]
    )
    assert joined_ranks(feed, 8, 9) == rows_of(feed, 9)


def test_a_state_holds_the_lanes_and_the_units_but_not_the_batch_size():
    state = json.loads(json.dumps(Feed(Units([4, 6]), 4, seed=1, lanes=2).state(3)))
    assert Feed(Units([4, 6]), 6, lanes=2).restore(state).state(0)["position"] == 12
    for lengths, lanes, cause in (([4, 6], 4, "lanes is 2"), ([6, 4], 2, "units is")):
        with pytest.raises(ValueError, match=cause):
            Feed(Units(lengths), 4, lanes=lanes).restore(state)


def test_a_windowed_feed_that_is_split_without_lanes_warns_once():
    feed = Feed(Units([10] * 20), 4, seed=1, shuffle_bytes=200)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        feed.numpy()
        Feed(Units([10] * 20), 4, seed=1, shuffle_bytes=200, lanes=2).numpy(shard=(0, 2))
        assert not caught
        feed.numpy(shard=(0, 2)), feed.numpy(shard=(1, 2))
    assert len(caught) == 1 and "`lanes`" in str(caught[0].message)


def test_too_few_units_warn_and_impossible_lanes_are_named():
    with pytest.warns(UserWarning, match="15 units .* lanes=2"):
        Feed(Units([10] * 15), 4, seed=1, lanes=2)
    with pytest.raises(ValueError, match="lanes=3 must divide batch_size=4"):
        Feed(Units([10]), 4, seed=1, lanes=3)
