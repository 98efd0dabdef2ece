"""The options of the order, in any combination, against the code in the docs."""

import json
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import towerfeed
from tests.contract import joined_ranks, rows_of
from tests.inputs.sampling.test_lanes import Units
from tests.reference import order
from towerfeed import Feed, Part

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*(lanes|cycle pins)"),
    pytest.mark.usefixtures("short_calls"),
]
BATCH, STEPS, N = 6, 24, 47
VALUES = np.random.default_rng(0).integers(-9, 9, 2 * N)


def arrays():
    return towerfeed.from_arrays({"x": np.arange(N)})


def singly():
    return towerfeed.from_dataset([{"x": row} for row in range(N)])


def units():
    return Units([5, 9, 1, 12, 7, 3, 10])


def one_row(chunk):
    return [{"x": chunk}]


# Each source, and whether grouping sorts within each of its lanes.
SOURCES = {
    "arrays": (arrays, True),
    "units": (units, True),
    "chunks": (lambda: towerfeed.from_generator(one_row, range(N), 1), True),
    "singly": (singly, False),
    "mapped": (lambda: units().map(dict), True),
    "mixed": (lambda: towerfeed.mix([Part(units(), 2), Part(singly(), usage=0.5)]), True),
    "mixed singly": (lambda: towerfeed.mix([Part(singly()), Part(singly(), 3)]), True),
}


def listed(steps, lanes):
    return np.concatenate([order.step_positions(step, BATCH, lanes) for step in range(steps)])


def stored(stream):
    """The rows' numbers in the source. A mixture's `index` counts within each part."""
    return (np.array(stream["index"]) + N * np.maximum(stream.get("part", 0), 0)).tolist()


def by_position(feed, steps, lanes):
    return np.array(stored(rows_of(feed, steps)))[np.argsort(listed(steps, lanes))]


@settings(max_examples=60)
@given(
    st.sampled_from(list(SOURCES)),
    st.sampled_from([None, 2, 3, 6]),
    st.sampled_from([None, 200]),
    st.sampled_from(["shuffle", "stored", "weights", "balance"]),
    st.booleans(),
    st.sampled_from([1, 2, 5]),
    st.sampled_from([2, 3, 6]),
    st.integers(0, STEPS - 1),
)
def test_training(kind, lanes, window, draw, grouped, repeats, world, at):
    (make, apart), count = SOURCES[kind], lanes or 1
    options = {"lanes": lanes, "shuffle_bytes": window, "shuffle": draw != "stored"}
    if draw in ("weights", "balance") and "mixed" not in kind:
        options |= {draw: abs(VALUES[:N]) if draw == "weights" else "x", "shuffle_bytes": None}
        apart = False
    plain = Feed(make(), BATCH, seed=2, **options)
    size = plain.num_examples // BATCH
    rows = by_position(plain, -(-STEPS // size) * size, count)
    if grouped:
        options["group_by"], seed = VALUES[: len(plain.source)], 2 if options["shuffle"] else None
        pools = enumerate(rows.reshape(-1, size * BATCH))
        rows = np.ravel(
            [order.grouped_pool(seed, n, p, VALUES, size, count if apart else 1) for n, p in pools]
        )
    right = rows[order.drawn_position(listed(STEPS, count), repeats, count)].tolist()

    feed = Feed(make(), BATCH, seed=2, repeats=repeats, **options)
    stream = joined_ranks(feed, world, STEPS)
    assert stored(stream) == right and stream["x"] == stream["index"] == [row % N for row in right]
    assert feed.num_examples == plain.num_examples
    assert [row["index"] for row in feed.explain(at)] == stream["index"][at * BATCH :][:BATCH]
    state = json.loads(json.dumps(feed.state(at)))
    resumed = Feed(make(), BATCH, seed=3, repeats=repeats, **options).restore(state)
    assert stored(rows_of(pickle.loads(pickle.dumps(resumed)), STEPS - at)) == right[at * BATCH :]


@given(
    st.sampled_from(list(SOURCES)),
    st.sampled_from([1, 2, 3, 6]),
    st.integers(1, 20),
    st.sampled_from([2, 3, 6]),
)
def test_evaluation(kind, lanes, shards, world):
    make, apart = SOURCES[kind]
    options = {"lanes": lanes, "shuffle_bytes": 200, "shuffle": False, "repeats": 2}
    train, source = Feed(make(), BATCH, seed=1, **options), make()
    shard, count = (shards // 2, shards), lanes if apart else 1
    plain = train.for_evaluation(source, eval_shard=shard)
    steps = plain.steps_per_epoch
    right = by_position(plain, steps, lanes)
    padding_last = np.append(VALUES, 99)
    right = order.grouped_pool(None, 0, right, padding_last, steps, count)[listed(steps, lanes)]
    feed = train.for_evaluation(source, eval_shard=shard, group_by=VALUES[: len(source)])
    stream = joined_ranks(feed, world)
    assert stored(stream) == right.tolist() and stream["mask"] == (right >= 0).tolist()
    assert [row["index"] for row in feed.explain(steps - 1)] == stream["index"][-BATCH:]


@pytest.mark.parametrize("make", [arrays, singly, units])
def test_weights_and_balance_give_a_step_the_same_rows_with_lanes(make):
    for option in ({"weights": abs(VALUES[:N])}, {"balance": "x"}):
        plain, laned = (Feed(make(), BATCH, seed=1, lanes=n, **option) for n in (None, 3))
        assert by_position(laned, 9, 3).tolist() == rows_of(plain, 9)["index"]


@pytest.mark.parametrize("options", [{}, {"shuffle": False}, {"evaluate": True}])
def test_a_rank_of_a_grouped_feed_reads_its_own_units_once(options):
    source, values = Units([10] * 400), np.arange(4000) * 7 % 31
    feed = Feed(source, 8, seed=1, lanes=4, shuffle_bytes=4 * 160, group_by=values, **options)
    rows, opened = rows_of(feed.numpy(shard=(3, 4)), 192)["x"], list(source.opened)
    lane = order.lane_epoch_rows(1, 0, [10] * 400, 8, 4, 4 * 160)[3::4]
    lane = np.arange(3000, 4000) if options else lane
    assert sorted(rows) == sorted(lane[:384])
    assert len(opened) == len(set(opened)) and set(opened) <= set(lane // 10)


def test_a_state_tells_sorting_within_lanes_from_sorting_over_all():
    feeds = []
    for source in (units(), singly()):
        source.fingerprint = "the same rows"
        feeds.append(Feed(source, 4, seed=1, shuffle=False, lanes=2, group_by=VALUES[:N]))
    with pytest.raises(ValueError, match="grouping is over all lanes saved"):
        feeds[0].restore(feeds[1].state(1))


def test_the_recorded_streams_of_grouping_with_lanes():
    options = {"seed": 1, "lanes": 2, "group_by": VALUES[:N]}
    rows = rows_of(Feed(units(), 4, **options), 3)["x"]
    assert rows == [46, 12, 29, 21, 38, 35, 22, 15, 42, 27, 32, 31]
    rows = rows_of(Feed(singly(), 4, **options), 3)["x"]
    assert rows == [1, 10, 16, 22, 12, 18, 26, 13, 42, 27, 5, 23]
    rows = rows_of(Feed(units(), 4, shuffle=False, **options), 3)["x"]
    assert rows == [5, 7, 27, 34, 6, 8, 41, 42, 3, 20, 44, 32]
    rows = rows_of(Feed(units(), 4, balance="x", repeats=2, **options), 3)["x"]
    assert rows == [1, 1, 10, 10, 45, 45, 22, 22, 2, 2, 13, 13]
