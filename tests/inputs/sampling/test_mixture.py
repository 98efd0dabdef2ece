import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import towerfeed
from tests.support import real_rows
from tests.tensors import take
from towerfeed import Feed, Part, mix
from towerfeed.inputs.catalog import registry
from towerfeed.inputs.sources import blocks


def numbers(count, start=0, dtype="i8"):
    return towerfeed.from_arrays({"x": np.arange(start, start + count, dtype=dtype)})


def test_every_batch_of_100_holds_exactly_10_and_90():
    batch = take(Feed(mix([Part(numbers(7)), Part(numbers(50, 100), ratio=9)]), 100, seed=0), 30)
    assert (batch["part"].reshape(30, 100).sum(1) == 90).all()
    np.testing.assert_array_equal(batch["x"], batch["index"] + 100 * batch["part"])
    small = batch["x"][batch["part"] == 0][:294].reshape(-1, 7)
    assert (np.sort(small) == np.arange(7)).all()
    assert len(set(map(bytes, small))) > 30


@given(st.lists(st.integers(1, 12), min_size=1, max_size=4), st.integers(1, 37))
def test_no_ratio_drifts_at_any_batch_size(ratios, batch_size):
    source = mix([Part(numbers(5), ratio) for ratio in ratios])
    parts = take(Feed(source, batch_size, seed=0), 40, start_step=10**7 * sum(ratios))["part"]
    for number, ratio in enumerate(ratios):
        error = np.cumsum(parts == number) - np.arange(1, len(parts) + 1) * ratio / sum(ratios)
        assert np.abs(error).max() < 1.5
        assert np.abs(error[sum(ratios) - 1 :: sum(ratios)]).max(initial=0) < 1e-9


def test_equal_parts_do_not_share_an_order():
    batch = take(Feed(mix([Part(numbers(40))] * 2), 80, seed=0), 1)
    assert batch["x"][0::2].tolist() != batch["x"][1::2].tolist()


@pytest.mark.parametrize(("mains", "part", "rows"), [((True, True), 1, 12), ((True, False), 0, 10)])
def test_the_epoch_ends_with_the_first_main_part_to_end(mains, part, rows):
    feed = Feed(mix([Part(numbers(10), 1, mains[0]), Part(numbers(12), 3, mains[1])]), 1, seed=0)
    parts = take(feed, feed.steps_per_epoch)["part"]
    assert (parts[-1], (parts == part).sum()) == (part, rows)


@pytest.mark.parametrize("shuffle_bytes", [None, 1])
def test_usage_draws_a_new_subset_each_epoch(tmp_path, shuffle_bytes):
    towerfeed.write_records(numbers(10_000), tmp_path)
    source = mix([Part(towerfeed.from_records(tmp_path), usage=0.57)])  # 10000 * 0.57 < 5700
    feed = Feed(source, 5700, seed=0, shuffle_bytes=shuffle_bytes)
    assert feed.num_examples == 5700
    epochs = [frozenset(epoch) for epoch in take(feed, 4)["x"].reshape(4, -1)]
    assert [len(epoch) for epoch in set(epochs)] == [5700] * 4


def test_evaluation_reads_each_part_once_with_its_constants():
    parts = [
        Part(numbers(3, dtype="i4"), 5, usage=0.5, constants={"weight": 0.5, "name": "a"}),
        Part(numbers(4, 2**40), main=False, constants={"weight": 2.0, "name": "long"}),
    ]
    batch = take(Feed(mix(parts), 4, evaluate=True))
    assert batch["part"].tolist() == [0, 0, 0, 1, 1, 1, 1, -1]
    batch = real_rows(batch)
    assert batch["x"].tolist() == [0, 1, 2, *range(2**40, 2**40 + 4)]
    assert batch["weight"].dtype == np.float32
    assert batch["weight"].tolist() == [0.5] * 3 + [2] * 4
    assert batch["name"].tolist() == [b"a"] * 3 + [b"long"] * 4


def test_other_ratios_are_another_stream():
    one, two = (Feed(mix([Part(numbers(5)), Part(numbers(6), r)]), 4, seed=0) for r in (1, 2))
    with pytest.raises(ValueError, match="fingerprint"):
        two.restore(one.state(1))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: [Part(numbers(4), 0.1)], "use 1 and 9"),
        (lambda: [Part(numbers(4), usage=0.1)], "leaves none"),
        (lambda: [Part(numbers(4), main=False)], "No part is main"),
        (lambda: [Part(numbers(4)), Part(numbers(4), constants={"c": 1})], "same keys"),
        (lambda: [Part(numbers(4)), Part(numbers(4, dtype="f4"))], "'x' is float32"),
        (lambda: [Part(numbers(4), constants={"x": 1})], "two columns called 'x'"),
        (lambda: [Part(numbers(4), constants={"mask": 1})], "Rename"),
        (lambda: [Part(mix([Part(numbers(4))]))], "list its parts"),
        (lambda: [numbers(4)], "list of parts"),
    ],
)
def test_an_impossible_mixture_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        mix(make())


def test_split_is_fixed_and_disjoint():
    rest, part = (
        real_rows(take(Feed(s, evaluate=True))) for s in towerfeed.split(numbers(100), 0.29)
    )
    assert len(part["x"]) == 29
    assert sorted([*rest["x"], *part["x"]]) == list(range(100))
    assert part["x"].tolist() == part["index"].tolist() != list(range(71, 100))
    assert (
        towerfeed.split(numbers(100), 0.29)[1].read(range(29))["x"].tolist() == part["x"].tolist()
    )
    for fraction in (0, 1.0, 0.001, 20):
        with pytest.raises(ValueError, match="fraction"):
            towerfeed.split(numbers(100), fraction)


@pytest.fixture
def registered(monkeypatch):
    """Loads a mixture of 9 to 1, whose image column is renamed on the way."""
    monkeypatch.setattr(registry, "_datasets", dict(registry._datasets))

    def load(sizes, split="train", **options):
        def open_split(*_):
            columns = [
                {"pixels": np.ones((n, 2, 2), "u1"), "label": np.arange(n) % 2} for n in sizes
            ]
            return mix(
                [Part(towerfeed.from_arrays(c), r) for c, r in zip(columns, (9, 1), strict=True)]
            )

        towerfeed.register("mixed", open_split, takes=["shuffled"])
        return towerfeed.load("mixed", split, batch_size=10, seed=1, **options)

    return load


@pytest.mark.filterwarnings("ignore:shuffled")
@pytest.mark.parametrize("sizes", [(60, 60), (12, 120)])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"where": lambda c: c["label"] == 1},
        {"validate": True},
        {"shuffled": True},
        {"validate": True, "where": lambda c: c["label"] == 1, "shuffle_bytes": 99, "lanes": 1},
    ],
)
def test_a_filtered_mixture_keeps_its_ratios(registered, sizes, options):
    batch = take(registered(sizes, **options), 120)
    assert (batch["part"].reshape(-1, 10).sum(1) == 1).all()
    assert batch["recons_label"].all() == ("where" in options)
    if "validate" in options:
        held_out = real_rows(take(registered(sizes, "test", **options)))
        trained, tested = (set(zip(b["part"], b["index"], strict=True)) for b in (batch, held_out))
        assert not trained & tested
        assert len(trained | tested) == sum(sizes) // (2 if "where" in options else 1)


def test_a_filter_that_empties_a_part_warns(registered):
    with pytest.warns(UserWarning, match="No row of part 0"):
        feed = registered((6, 6), where=lambda c: c["part"] == 1)
    assert take(feed, 2)["part"].all()


def test_parts_that_would_together_pass_the_memory_limit_name_shuffle_bytes(tmp_path, monkeypatch):
    towerfeed.write_records(numbers(100), tmp_path)
    monkeypatch.setattr(blocks, "MEMORY_LIMIT", 3000)
    source = mix([Part(towerfeed.from_records(tmp_path)) for _ in range(5)])
    with warnings.catch_warnings(action="error"):
        Feed(source, 5, evaluate=True)
        assert not any(part.source.loaded for part in source.mixture_parts)
        Feed(source, 5, seed=1, shuffle_bytes=100)
    with pytest.warns(UserWarning, match="5 parts .* pass shuffle_bytes"):
        Feed(source, 5, seed=1)
