import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import towerfeed
from tests.contract import joined_ranks, rows_of
from tests.inputs.sampling.test_lanes import Units
from tests.reference import order
from towerfeed import Feed
from towerfeed import transforms as T

pytestmark = [pytest.mark.filterwarnings("ignore:.*lanes"), pytest.mark.usefixtures("short_calls")]
LEVELS = towerfeed.from_arrays(
    {"image": np.arange(40, dtype="u1").repeat(75).reshape(40, 5, 5, 3), "label": np.arange(40)}
)


def test_the_recorded_streams():
    rows = rows_of(Feed(LEVELS, 4, seed=1, repeats=3), 3)["index"]
    assert rows == [28, 28, 28, 15, 15, 15, 1, 1, 1, 25, 25, 25]
    rows = rows_of(Feed(LEVELS, 4, seed=1, repeats=3, lanes=2), 3)["index"]
    assert rows == [19, 19, 32, 32, 19, 16, 32, 22, 16, 16, 22, 22]


def test_each_repeat_has_the_draws_of_its_own_position():
    plain, thrice = (Feed(LEVELS, 12, seed=1, repeats=r, recipe=T.RandomCrop(2)) for r in (1, 3))
    assert [row["draws"] for row in thrice.explain(2)] == [row["draws"] for row in plain.explain(2)]
    assert (thrice.num_examples, thrice.steps_per_epoch) == (40, 4)


@given(
    st.sampled_from([T.MixUp, T.CutMix]),
    st.integers(2, 5),
    st.sampled_from([1, 2, 3, 6]),
    st.sampled_from([2, 3, 6]),
)
def test_a_row_mixes_with_the_same_repeat_of_its_neighbour(step, repeats, lanes, world):
    options = {"seed": 1, "lanes": lanes, "shuffle_bytes": 900}
    places = np.concatenate([order.step_positions(t, 6, lanes) for t in range(6)])
    drawn = np.array(rows_of(Feed(LEVELS, 6, **options), 6)["index"])[np.argsort(places)]
    places = places[:24]
    own = drawn[order.drawn_position(places, repeats, lanes)]
    other = drawn[
        order.drawn_position(order.repeated_partner(places, repeats, lanes), repeats, lanes)
    ]
    recipe = [T.Normalize(), step(1, 40)]
    feed = Feed(LEVELS, 6, repeats=repeats, recipe=recipe, **options)
    stream = joined_ranks(feed, world, 4)
    assert stream == rows_of(feed, 4)
    assert stream["index"] == own.tolist()
    labels, rows = np.array(stream["label"]), np.arange(24)
    np.testing.assert_allclose(labels[rows, own] + labels[rows, other], 1, atol=1e-6)
    assert (labels[rows, other] > 0).any()
    means = np.reshape(stream["image"], (24, -1)).mean(1) * 255
    np.testing.assert_allclose(means, labels @ np.arange(40), atol=1e-3)
    for row, right in zip(feed.explain(3), other[18:], strict=True):
        assert row["draws"].get("partner", right) == right


def test_a_rank_reads_each_unit_of_its_lane_once():
    source = Units([10] * 400)
    feed = Feed(source, 8, seed=1, repeats=3, lanes=4, shuffle_bytes=4 * 160)
    rows = rows_of(feed.numpy(shard=(1, 4)), 300)["x"]
    opened = list(source.opened)
    lane = order.lane_epoch_rows(1, 0, [10] * 400, 8, 4, 4 * 160)[1::4]
    assert rows == lane[:200].repeat(3).tolist()
    assert len(opened) == len(set(opened)) and set(opened) <= set(lane[:260] // 10)


def test_states_hold_it_and_evaluation_does_not():
    feed = Feed(LEVELS, 4, seed=1, repeats=3)
    with pytest.raises(ValueError, match="repeats is 3 saved but 2 here"):
        Feed(LEVELS, 4, repeats=2).restore(feed.state(1))
    wider = Feed(LEVELS, 5, repeats=3).restore(feed.state(1))
    assert rows_of(wider, 4)["index"] == rows_of(feed, 6)["index"][4:]
    assert rows_of(feed.for_evaluation(LEVELS))["index"] == list(range(40))
    with pytest.raises(ValueError, match=r"each row once.*`repeats`"):
        Feed(LEVELS, 4, evaluate=True, repeats=3)
    for wrong in (0, 1.5, True, None):
        with pytest.raises(ValueError, match="repeats must be an integer"):
            Feed(LEVELS, 4, seed=1, repeats=wrong)
