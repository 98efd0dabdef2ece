import collections
import itertools
import json
import warnings

import numpy as np
import pytest

import towerfeed
from tests.inputs.sampling.mixtures import (
    SIZES,
    by_position,
    documented,
    mixture,
    names_in,
    own_order,
    part,
    steps,
    text,
)
from tests.reference import stream_rows
from towerfeed import Feed, Part, mix
from towerfeed.inputs.sampling.mixture_cycles import by_tijdeman

ANNEALED = {
    0: {"b": 0.9, "a": 0.1, "c": 0},
    37: {"b": 1, "a": 1, "c": 2},
    90: {"b": 0, "a": 3, "c": 2},
}


def many(count):
    one = towerfeed.from_arrays({"x": np.arange(5)})
    return {f"part {number}": one for number in range(count)}


def whole_weights(source):
    return [each.phases[0][1] for each in source.mixture_parts]


@pytest.mark.parametrize(
    ("weights", "expected"),
    [
        ([0.9, 0.1], [9000, 1000]),
        ([np.float32(0.7), np.int8(0), 0.3], [7000, 0, 3000]),
        ([1, 1, 1], [3334, 3333, 3333]),
        ([1e300, 1e-300, 5e-324], [9998, 1, 1]),
        ([10**400, 3 * 10**400], [2500, 7500]),
    ],
)
def test_weights_are_rounded_to_ten_thousand_and_never_to_0(weights, expected):
    parts = many(len(weights))
    assert whole_weights(mix(parts, dict(zip(parts, weights, strict=True)))) == expected


@pytest.mark.parametrize("seed", range(4))
def test_rounding_and_the_cycle_are_as_documented(seed):
    rng = np.random.default_rng(seed)
    parts = many(int(rng.integers(2, 10)))
    weights = dict(zip(parts, rng.random(len(parts)) ** 9, strict=True))
    whole = documented.rounded(weights)
    assert whole_weights(mix(parts, weights)) == list(whole.values())
    owners = by_tijdeman(tuple(whole.values())).owners
    assert [list(whole)[number] for number in owners] == documented.cycle(whole)


@pytest.mark.parametrize("lanes", [1, 4])
@pytest.mark.parametrize("options", [{}, {"shuffle": False}, {"shuffle_bytes": 200}])
def test_the_stream_is_as_documented(lanes, options):
    schedule = ANNEALED | {
        38: {"b": 2, "a": 2, "c": 4},
        91: {"b": 1, "a": 0, "c": 0},
        95: ANNEALED[0],
    }
    options = options | ({"lanes": lanes} if lanes > 1 else {})
    feed = Feed(mixture(schedule), 8, seed=5, **options)
    x = by_position(feed, 30, lanes)
    own = {name: own_order(name, f"5/name/{name}", 240, **options) for name in "abc"}
    for lane in range(lanes):
        rows = {name: iter(order[lane::lanes]) for name, order in own.items()}
        names = itertools.islice(documented.turns(5, schedule, lane, lanes), 240 // lanes)
        assert x[lane::lanes].tolist() == [next(rows[name]) for name in names]
    assert by_position(feed, 30, lanes, "part").tolist() == ["bac".index(n) for n in names_in(x)]
    assert by_position(feed, 30, lanes, "index").tolist() == (x % 1000).tolist()
    assert by_position(feed, 9, lanes, start_step=21).tolist() == x[168:].tolist()
    assert feed.num_examples == 70


def test_the_recorded_streams():
    feed = Feed(mixture(ANNEALED), 6, seed=1)
    recorded = "b30 b34 b24 a3 b14 b26 b23 b29 c2 c5 a2 c3 c0 a4 b7 c1 a5 b35"
    assert text(by_position(feed, 3, start_step=5)) == recorded
    feed = Feed(mixture({"a": 1, "b": 1, "d": 1}), 8, seed=2, lanes=2, repeats=2)
    recorded = "a3 a14 a3 a14 b2 b34 b2 b34 d12 d52 d12 d52 a4 a12 a4 a12"
    assert text(by_position(feed, 2, 2, start_step=10**12 // 8)) == recorded


def test_a_parts_order_follows_from_its_name_alone():
    for weights in ({"a": 1, "b": 3}, {"d": 5, "c": 1, "a": 2}):
        x = by_position(Feed(mixture(weights), 100, seed=3), 3)
        assert (x[x // 1000 == ord("a")][:60] % 1000 == stream_rows("3/name/a", 23, 60)).all()


@pytest.mark.parametrize(("count", "lanes"), [(2, 1), (51, 2), (1000, 1)])
def test_each_part_stays_within_2_rows_a_lane_of_its_share(count, lanes):
    parts, rng = many(count), np.random.default_rng(count)
    weights = dict(zip(parts, [*rng.random(count - 1), count], strict=True))
    source = mix(parts, {0: dict.fromkeys(parts, 1), 1001: weights})
    feed = Feed(source, 12_000 * lanes, seed=0, lanes=lanes)
    first, found = np.split(by_position(feed, 2, lanes, "part"), [1001])
    shares = [each.phases[1][1] / 10_000 for each in source.mixture_parts]
    for own in (found[lane::lanes] for lane in range(lanes)):
        for number in {*range(0, count, 1 + count // 60), count - 1}:
            ideal = np.arange(1, len(own) + 1) * shares[number]
            assert np.abs(np.cumsum(own == number) - ideal).max() < 2
    far = 10**12 // feed.batch_size
    rows = np.array([*feed.consumed(far).values()]) - np.bincount(first, minlength=count)
    assert np.abs(rows - (far * feed.batch_size - 1001) * np.array(shares)).max() < 2 * lanes
    assert len(json.dumps(feed.state(10**6))) < 400 + 100 * count


def test_no_part_sticks_to_a_rank():
    feed = Feed(mixture({"a": 1, "b": 7}), 8, seed=0)
    with warnings.catch_warnings(action="error"):
        for rank in range(8):
            assert 25 < (by_position(feed, 400, key="part", shard=(rank, 8)) == 0).sum() < 80


@pytest.mark.parametrize("seed", range(40))
def test_a_fixed_cycle_warns_exactly_if_a_rank_never_gets_a_part(seed):
    rng = np.random.default_rng(seed)
    ratios = [[1, 1], [1, 3], [1, 7], [1, 2, 3], [2, 3]][seed % 5]
    world, rows, repeats = (int(rng.choice(each)) for each in ([2, 4], [1, 2, 3], [1, 1, 2]))
    source = mix([Part(part("a"), ratio) for ratio in ratios])
    feed = Feed(source, world * rows, seed=0, lanes=[None, 2][seed % 3 // 2], repeats=repeats)
    with warnings.catch_warnings(record=True, action="always") as caught:
        seen = [set(by_position(feed, 16, key="part", shard=(r, world))) for r in range(world)]
    warned = [each for each in caught if "mix({name: source}, weights)" in str(each.message)]
    assert bool(warned) == any(len(parts) < len(ratios) for parts in seen)


def test_with_repeats_boundaries_count_the_feeds_positions():
    schedule = {0: {"a": 1, "b": 0}, 25: {"a": 0, "b": 1}, 40: {"a": 1, "b": 0}}
    names = names_in(by_position(Feed(mixture(schedule), 6, seed=0, lanes=2, repeats=3), 8, 2))
    assert "".join(names[0::2]) == "a" * 15 + "b" * 6 + "a" * 3
    assert "".join(names[1::2]) == "a" * 12 + "b" * 9 + "a" * 3


@pytest.mark.parametrize("fixed", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"lanes": 2, "repeats": 3},
        {"group_by": "size", "repeats": 2},
        {"evaluate": True, "lanes": 4},
        {"evaluate": True, "eval_shard": (1, 2), "group_by": "size", "lanes": 2},
    ],
)
def test_consumed_counts_the_rows_in_the_batches(fixed, options):
    source = mix([Part(part(n), ord(n) - 96) for n in "bac"]) if fixed else mixture(ANNEALED)
    feed, counts = Feed(source, 8, seed=1, **options), collections.Counter()
    for done, batch in enumerate(steps(feed, 35), 1):
        counts.update(batch["part"][batch["mask"] == 1].tolist())
        names = range(3) if fixed else "bac"
        assert feed.consumed(done) == {name: counts[number] for number, name in enumerate(names)}


def test_only_a_mixture_has_consumed():
    with pytest.raises(ValueError, match="parts of a mixture"):
        Feed(part("a"), seed=0).consumed(1)


def test_evaluation_reads_each_part_once_whatever_the_weights():
    feed = Feed(mixture({"c": 0, "a": 1}), 10, evaluate=True)
    expected = [ord(name) * 1000 + row for name in "ca" for row in range(SIZES[name])]
    assert by_position(feed, 9).tolist() == expected
    other = Feed(mixture({"c": 5, "a": 1}), 10, evaluate=True).restore(feed.state(1))
    assert by_position(other, 9).tolist() == expected[10:]


def test_a_subset_keeps_the_weights_and_an_emptied_part_gives_up_its_turns():
    source = mixture({"a": 1, "b": 3, "c": 4})
    x = by_position(Feed(towerfeed.subset(source, np.arange(0, 70, 2)), 80, seed=0), 1)
    assert collections.Counter(names_in(x)) == {"a": 10, "b": 30, "c": 40}
    with pytest.warns(UserWarning, match="No row of part 'c'"):
        feed = Feed(towerfeed.subset(source, np.arange(63)), 80, seed=0)
    assert feed.restore(feed.state(1)).consumed(0) == {"a": 20, "b": 60, "c": 0}
    with pytest.raises(ValueError, match="No row is left of any part that has a weight"):
        Feed(towerfeed.subset(mixture({"a": 0, "b": 1}), np.arange(23)), seed=0)


def test_mixtures_of_other_weights_do_not_join():
    same = towerfeed.concat([mixture({"a": 1, "b": 3})] * 2)
    assert Feed(same, 8, seed=0).consumed(1) == {"a": 2, "b": 6}
    with pytest.raises(ValueError, match="would lose a mixture's ratios"):
        towerfeed.concat([mixture({"a": 1, "b": 3}), mixture({"a": 1, "b": 1})])


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (None, "weights must be"),
        ([1, 2], "weights must be"),
        ({"a": 1}, "lack 'b'"),
        ({"a": 1, "b": 1, "z": 1}, "name 'z', which is not a part"),
        ({"a": 1, "b": -1}, "give 'b' -1"),
        ({"a": 1, "b": float("nan")}, "give 'b' nan"),
        ({"a": 1, "b": "2"}, "give 'b' '2'"),
        ({0: {"a": 1, "b": 1}, 9: {"a": 0, "b": 0}}, "from position 9 are all 0"),
        ({5: {"a": 1, "b": 1}}, "Give some for position 0"),
        ({0: {"a": 1, "b": 1}, 1e6: {"a": 1, "b": 2}}, "first position must be an integer"),
        ({start: {} for start in range(10_001)}, "The limits are"),
    ],
)
def test_bad_weights_are_refused(weights, message):
    with pytest.raises(ValueError, match=message):
        mix({"a": part("a"), "b": part("b")}, weights)


def test_bad_parts_are_refused():
    for parts, message in (
        ({1: part("a")}, "Name each part with a string"),
        ({"a": Part(part("a"))}, "'a' is a Part"),
        ({"a": mixture({"b": 1}).select(["x"])}, "List its parts here"),
        ([Part(part("a"))], "or only a list of parts"),
    ):
        with pytest.raises(ValueError, match=message):
            mix(parts, {"a": 1})
