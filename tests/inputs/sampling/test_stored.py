"""shuffle=False."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import towerfeed
from tests import builders
from tests.contract import joined_ranks, rows_of
from tests.inputs.sampling.test_lanes import Units
from tests.reference import order
from towerfeed import Feed, Part
from towerfeed import transforms as T

pytestmark = [pytest.mark.filterwarnings("ignore:.*lanes"), pytest.mark.usefixtures("short_calls")]


def numbers(count, first=0):
    return towerfeed.from_arrays({"x": np.arange(count) + first})


def expected(n, lanes, batch_size, steps):
    epochs = range(-(-steps * batch_size // n))
    rows = np.concatenate([order.stored_epoch_rows(epoch, n, lanes) for epoch in epochs])
    places = [order.step_positions(step, batch_size, lanes) for step in range(steps)]
    return rows[np.concatenate(places)].tolist()


def test_the_recorded_streams():
    plain = rows_of(Feed(numbers(7), 4, seed=1, shuffle=False), 3)["x"]
    assert plain == [0, 1, 2, 3, 4, 5, 6, 0, 1, 2, 3, 4]
    laned = rows_of(Feed(numbers(7), 4, seed=1, shuffle=False, lanes=2), 4)["x"]
    assert laned == [0, 1, 4, 5, 2, 3, 6, 3, 0, 1, 4, 5, 2, 0, 6, 4]


@given(
    st.lists(st.integers(1, 12), min_size=1, max_size=12),
    st.sampled_from([None, 1, 2, 3, 4, 12]),
    st.integers(1, 900),
    st.sampled_from([1, 2, 3, 4, 6]),
)
def test_units_and_arrays_give_the_documented_order_on_any_ranks(lengths, lanes, window, world):
    right = expected(sum(lengths), lanes or 1, 12, 9)
    options = {"shuffle": False, "lanes": lanes, "shuffle_bytes": window}
    for source in (Units(lengths), numbers(sum(lengths))):
        stream = joined_ranks(Feed(source, 12, seed=window, **options), world, 9)
        assert stream["x"] == stream["index"] == right


def three_rows(chunk):
    return ({"x": 3 * chunk + n} for n in range(3))


@pytest.mark.parametrize("options", [{}, {"lanes": 3}, {"shuffle_bytes": 64}])
def test_every_kind_of_source_keeps_its_order_and_starts_as_its_evaluation(tmp_path, options):
    towerfeed.write_records(numbers(30), tmp_path / "records")
    documents = towerfeed.from_arrays({"x": [[n, n] for n in range(30)]})
    for source in (
        towerfeed.from_records(tmp_path / "records"),
        towerfeed.from_generator(three_rows, range(10), 3),
        towerfeed.from_dataset([{"x": n} for n in range(30)]),
        towerfeed.subset(Units([7] * 9), np.arange(30)),
        towerfeed.pack(documents, 2, seed=None),
    ):
        feed = Feed(source, 6, seed=1, shuffle=False, **options)
        rows = np.reshape(rows_of(feed, 12)["x"], (72, -1))[:, 0].tolist()
        assert rows == expected(30, options.get("lanes", 1), 6, 12)
        assert rows[:30] == rows_of(feed.for_evaluation(source))["index"]


@pytest.mark.parametrize("lanes", [1, 2])
def test_each_part_of_a_mixture_keeps_its_stored_order(lanes):
    parts = [Part(Units([3] * 4), 2), Part(numbers(8, 100), usage=0.5)]
    feed = Feed(towerfeed.mix(parts), 6, seed=1, shuffle=False, lanes=lanes, shuffle_bytes=48)
    by_lane = np.reshape(rows_of(feed, 12)["x"], (12, lanes, -1)).swapaxes(0, 1).reshape(lanes, -1)
    for lane, rows in enumerate(by_lane):
        for own, run in (
            (rows[rows < 100], np.arange(12)),
            (rows[rows >= 100], np.arange(100, 104)),
        ):
            assert own.tolist() == np.resize(np.split(run, lanes)[lane], len(own)).tolist()
        assert (rows < 100).sum() == 2 * (rows >= 100).sum()


def test_a_rank_reads_only_its_run_and_not_far_ahead():
    source = Units([10] * 400)
    feed = Feed(source, 8, seed=1, shuffle=False, lanes=4, shuffle_bytes=4 * 160)
    assert rows_of(feed.numpy(shard=(2, 4)), 100)["x"] == list(range(2000, 2200))
    assert set(range(200, 220)) <= set(source.opened) <= set(range(200, 226))


def test_a_recipe_still_draws():
    source = towerfeed.from_arrays({"image": builders.rows(4, (6, 6, 3))[0]})
    feed = Feed(source, 4, seed=1, shuffle=False, recipe=T.RandomCrop(3))
    shuffled = Feed(source, 4, seed=1, recipe=T.RandomCrop(3))
    draws = [[row["draws"] for row in feed.explain(step)] for step in range(2)]
    assert draws[0] != draws[1] == [row["draws"] for row in shuffled.explain(1)]


def test_a_state_tells_the_stored_order_from_a_shuffle():
    for source in (numbers(9), towerfeed.mix([Part(numbers(9)), Part(numbers(4))])):
        stored, shuffled = (Feed(source, 4, seed=1, shuffle=each) for each in (False, True))
        assert shuffled.state(1)["options"] == {}
        assert stored.state(1)["options"] == {"shuffle": "off"}
        with pytest.raises(ValueError, match="shuffle is off saved"):
            shuffled.restore(stored.state(1))


def test_options_that_contradict_it_are_refused():
    for name, value in (("weights", np.ones(4)), ("balance", "x")):
        with pytest.raises(ValueError, match=f"`{name}`.*shuffle=False"):
            Feed(numbers(4), 2, seed=1, shuffle=False, **{name: value})
    with pytest.raises(ValueError, match=r"True or False, not 1000.*shuffle_bytes"):
        Feed(numbers(4), 2, seed=1, shuffle=1000)


def test_load_takes_it_and_repeats(tmp_path):
    builders.mnist(tmp_path)
    feed = towerfeed.load(
        "mnist", "train", tmp_path, batch_size=6, seed=1, shuffle=False, repeats=2
    )
    assert next(iter(feed))["index"].tolist() == [0, 0, 1, 1, 2, 2]
