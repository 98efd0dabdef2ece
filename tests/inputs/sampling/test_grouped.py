import numpy as np
import pytest

import towerfeed
from tests.contract import joined_ranks, rows_of
from tests.reference import order
from towerfeed import Feed
from towerfeed.inputs.transforms.sequences.pad import PadSequences

LENGTHS = np.random.default_rng(0).integers(0, 30, 300)
ROWS = [np.full(length, row, np.int32) for row, length in enumerate(LENGTHS)]


def chunk_rows(chunk):
    return ({"tokens": row} for row in ROWS[10 * chunk :][:10])


def arrays():
    return towerfeed.from_arrays({"tokens": ROWS})


def generator():
    return towerfeed.from_generator(chunk_rows, range(30), 10)


@pytest.mark.filterwarnings("ignore:.*lanes")
@pytest.mark.parametrize(
    ("make", "options"), [(arrays, {}), (generator, {}), (arrays, {"weights": LENGTHS})]
)
def test_each_pool_holds_the_plain_streams_rows_by_length_on_any_ranks(make, options):
    plain = np.array(rows_of(Feed(make(), 4, seed=1, **options), 128)["index"]).reshape(2, -1)
    right = np.concatenate([order.grouped_pool(1, n, plain[n], LENGTHS) for n in range(2)])
    feed = Feed(make(), 4, seed=1, group_by_length="tokens", **options)
    stream = joined_ranks(feed, 2, 128)
    assert stream["index"] == right.tolist()
    assert stream["tokens"] == [ROWS[row].tolist() for row in right]
    assert rows_of(feed.restore(feed.state(70)), 9)["index"] == right[280:316].tolist()
    with pytest.raises(ValueError, match="batch_size is 4 saved"):
        Feed(make(), 8, group_by_length="tokens", **options).restore(feed.state(70))


@pytest.mark.parametrize("make", [arrays, generator])
def test_a_grouped_evaluation_counts_each_row_once(make):
    train = Feed(make(), 4, seed=1, group_by_length="tokens")
    shards = [rows_of(train.for_evaluation(make(), eval_shard=(k, 7))) for k in range(7)]
    assert sorted(row for s in shards for row in s["index"] if row >= 0) == list(range(300))
    assert LENGTHS[shards[0]["index"][:42]].tolist() == sorted(LENGTHS[:42])


def test_a_pool_is_no_longer_than_an_epoch_so_steps_do_not_fill_with_copies():
    plain = np.array(rows_of(Feed(arrays(), 20, seed=1), 30)["index"]).reshape(2, -1)
    rows = rows_of(Feed(arrays(), 20, seed=1, group_by_length="tokens"), 30)["index"]
    assert sorted(rows[:300]) == list(range(300))
    assert rows[300:] == order.grouped_pool(1, 1, plain[1], LENGTHS, 15).tolist()


def test_an_evaluation_whose_rows_happen_to_have_one_length_is_grouped_too():
    train = Feed(arrays(), 2, seed=1, group_by_length="tokens")
    test = train.for_evaluation(towerfeed.from_arrays({"tokens": [[1, 2], [3, 4]]}))
    assert rows_of(test)["tokens"] == [[1, 2], [3, 4]]


def test_nine_tenths_of_the_ted_sentences_places_are_real(shared):
    lines = (shared / "tokens/iwslt_dev2012").read_text().splitlines()
    ends = [n for n, line in enumerate(lines, 1) if line.endswith(("PERIOD", "QUESTION"))]
    source = towerfeed.from_arrays({"tokens": np.split(np.arange(ends[-1]), ends[:-1])})
    assert len(source) == 20_427
    feed = Feed(source, 64, seed=1, group_by_length="tokens", recipe=PadSequences(multiple=1))
    masks = [step["tokens_mask"] for step, _ in zip(feed, range(320), strict=False)]
    assert sum(mask.sum() for mask in masks) >= 0.9 * sum(mask.size for mask in masks)


def test_a_column_of_one_length_is_named():
    with pytest.raises(ValueError, match="vary in length, not 'x'"):
        Feed(towerfeed.from_arrays({"x": np.arange(4)}), 2, seed=0, group_by_length="x")
