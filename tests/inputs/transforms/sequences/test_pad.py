import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

import towerfeed
from tests.contract import rows_of
from tests.tensors import mirrored
from towerfeed import DataError, Feed
from towerfeed.inputs.transforms.sequences.pad import PadSequences

pytestmark = pytest.mark.filterwarnings("ignore:.*lanes")


def sentences(lengths):
    rows = [np.arange(length, dtype=np.uint16) + row + 1 for row, length in enumerate(lengths)]
    return towerfeed.from_arrays({"tokens": towerfeed.Ragged.from_rows(rows)}), rows


@given(
    st.lists(st.integers(0, 20), min_size=1, max_size=15),
    st.sampled_from([1, 8]),
    st.sampled_from([1, 2, 4]),
    st.sampled_from([None, 2]),
    st.sampled_from([None, "0/1", "2/3"]),
)
def test_every_rank_pads_a_step_to_its_longest_row(lengths, multiple, world, lanes, shard):
    source, rows = sentences(lengths)
    recipe = PadSequences(multiple=multiple, value=-100)
    feed = Feed(source, 4, 0, 1, shard is not None, shard, recipe, lanes=lanes)
    ranks = [feed.numpy(shard=(rank, world)) for rank in range(world)]
    for _, *parts in zip(range(5), *ranks, strict=False):
        step = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        width, real = step["tokens"].shape[1], step["mask"] == 1
        if real.any():
            longest = max(1, *(lengths[row] for row in step["index"][real]))
            assert width == -(-longest // multiple) * multiple
        for tokens, mask, row in zip(
            step["tokens"], step["tokens_mask"], step["index"], strict=True
        ):
            right = rows[row].tolist() if row >= 0 else []
            assert tokens.tolist() == right + [-100] * (width - len(right))
            assert mask.tolist() == [place < len(right) for place in range(width)]


def test_vectors_words_and_a_value_for_each_key():
    columns = {"frames": [np.ones((2, 2)), np.ones((1, 2))], "words": [["a"], []], "y": [[], [7]]}
    recipe = PadSequences(2, value={"y": -1})
    batch = rows_of(Feed(towerfeed.from_arrays(columns), 2, evaluate=True, recipe=recipe))
    assert batch["frames"] == [[[1, 1], [1, 1]], [[1, 1], [0, 0]]]
    assert batch["words"] == [[b"a", b""], [b"", b""]] and batch["y"] == [[-1, -1], [7, -1]]


@pytest.mark.parametrize("length", [None, 2])
def test_padding_rows_hold_each_columns_value(length):
    columns = {"words": [["a"], []], "x": [[], [0.5]], "y": [[1], []]}
    recipe = PadSequences(length, 2, {"words": "<pad>", "x": -np.inf, "y": -100})
    batch = rows_of(Feed(towerfeed.from_arrays(columns), 3, evaluate=True, recipe=recipe))
    assert batch["words"] == [[b"a", b"<pad>"], [b"<pad>"] * 2, [b"<pad>"] * 2]
    assert [batch[key][2] for key in ("x", "y", "y_mask")] == [[-np.inf] * 2, [-100] * 2, [0, 0]]


@pytest.mark.parametrize(("dtype", "value"), [("u8", -1), ("i4", 0.5), ("i4", np.nan), ("f4", "")])
def test_a_value_that_no_type_of_the_columns_kind_holds_is_named(dtype, value):
    source = towerfeed.from_arrays({"t": [np.ones(n, dtype) for n in (1, 2)]})
    with pytest.raises(ValueError, match="cannot pad 't'"):
        Feed(source, 2, seed=0, recipe=PadSequences(value=value))


def test_rows_that_happen_to_have_one_length_are_padded_too():
    feed = Feed(
        towerfeed.from_arrays({"t": [[1, 2]]}), 1, evaluate=True, recipe=PadSequences(multiple=3)
    )
    assert rows_of(feed)["t"] == [[1, 2, 0]] and rows_of(feed)["t_mask"] == [[True, True, False]]


def test_a_row_longer_than_length_is_named_not_cut():
    with pytest.raises(DataError, match="row 1 of arrays has 9 'tokens', too many for length=8"):
        next(Feed(sentences([2, 9])[0], 2, seed=0, recipe=PadSequences(8)).numpy())


@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.parametrize("recipe", [None, PadSequences(multiple=1), PadSequences(12)])
def test_tensorflows_views_give_numpys_rows(recipe, mapped):
    feed = Feed(sentences([3, 0, 9, 1, 4])[0], 4, 2, evaluate=True, recipe=recipe)
    right, strategy = rows_of(feed)["tokens"], mirrored(2)
    feed = feed.map(lambda batch, _: batch) if mapped else feed
    replicas = map(strategy.experimental_local_results, feed.distribute(strategy))
    for steps in ([[step] for step in feed.dataset()], feed.towers(), replicas):
        values = [part["tokens"] for step in steps for part in step]
        assert isinstance(values[0], tf.Tensor if recipe else tf.RaggedTensor)
        assert [row.numpy().tolist() for value in values for row in value] == right
    assert rows_of(feed)["tokens"] == right
