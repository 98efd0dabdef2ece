import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import towerfeed
from tests.builders import png, save
from tests.contract import joined_ranks, rows_of
from tests.reference import order
from towerfeed import Feed, Part
from towerfeed.inputs.sources import blocks


def labelled(labels):
    return towerfeed.from_arrays({"label": np.array(labels), "x": np.arange(len(labels))})


@given(st.lists(st.sampled_from([0, 0, 1e-9, 0.5, 3, 1e12]), min_size=1, max_size=40).filter(any))
def test_weights_draw_the_documented_rows_from_any_step(weights):
    feed = Feed(labelled([0] * len(weights)), 8, seed=4, weights=weights)
    for step in (0, 10**12):
        rows = next(feed.numpy(step))["index"].tolist()
        assert rows == [order.weighted_row(4, step * 8 + p, weights) for p in range(8)]
        assert all(weights[row] for row in rows)


def test_rows_come_in_proportion_and_weight_zero_never():
    weights = np.array([0, 1, 0, 3, 6, 0])
    feed = Feed(labelled([0] * 6), 1000, seed=1, weights=weights)
    counts = np.bincount(joined_ranks(feed, 4, 100)["x"], minlength=6)
    np.testing.assert_allclose(counts / 1e5, weights / 10, rtol=0.03)
    assert feed.num_examples == 6


@given(st.lists(st.sampled_from([-5, 0, 1, 7]), min_size=1, max_size=30), st.integers(0, 10**12))
def test_balance_draws_the_documented_rows(labels, step):
    rows = next(Feed(labelled(labels), 9, seed=4, balance="label").numpy(step))["index"]
    assert rows.tolist() == [
        order.balanced_row(4, step * 9 + p, np.array(labels)) for p in range(9)
    ]


@pytest.mark.parametrize("world", [1, 2, 5])
def test_classes_of_90_and_10_rows_fill_half_of_each_batch_and_repeat_last(world):
    feed = Feed(labelled([0] * 90 + [1] * 10), 10, seed=1, balance="label")
    stream = {name: np.array(rows) for name, rows in joined_ranks(feed, world, 36).items()}
    assert (stream["label"].reshape(-1, 10).sum(1) == 5).all()
    for label, rows in ((0, range(90)), (1, range(90, 100))):
        epochs = stream["index"][stream["label"] == label].reshape(-1, len(rows))
        assert (np.sort(epochs) == rows).all() and len(np.unique(epochs, axis=0)) > 1


def test_a_class_past_4096_rows_is_shuffled_as_documented():
    labels = np.arange(5000) % 50 == 0
    rows = rows_of(Feed(labelled(labels), 6, seed=2, balance="label"), 1)["index"]
    assert rows == [order.balanced_row(2, p, labels) for p in range(6)]


@pytest.mark.parametrize("option", [{"balance": "label"}, {"weights": np.arange(8) % 3}])
def test_on_photos_and_subsets_index_stays_the_row_and_states_resume(tmp_path, option):
    for row in range(10):
        save(tmp_path / f"{int(row > 6)}/{row}.png", png(np.full((2, 2, 3), row, "u1")))
    source = towerfeed.subset(towerfeed.from_images(tmp_path), range(2, 10))
    feed = Feed(source, 4, seed=1, **option)
    stream = rows_of(feed, 6)
    assert stream["image"] == [png(np.full((2, 2, 3), row, "u1")) for row in stream["index"]]
    resumed = pickle.loads(pickle.dumps(Feed(source, 6, **option).restore(feed.state(3))))
    assert rows_of(resumed, 2)["index"] == stream["index"][12:]
    with pytest.raises(ValueError, match=f"{next(iter(option))} is"):
        Feed(source, 4).restore(feed.state(3))
    assert rows_of(feed.for_evaluation(source))["index"] == list(range(2, 10))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": [1, -1, 1]}, "row 1 has -1"),
        ({"weights": [1, 1, np.nan]}, "row 2 has nan"),
        ({"weights": [np.inf, 1, 1]}, "row 0 has inf"),
        ({"weights": [0, 0, 0]}, "all 0"),
        ({"weights": [1, 2]}, "each of the 3 rows"),
        ({"weights": [1, 1, 1], "balance": "label"}, "only one"),
        ({"weights": [1, 1, 1], "evaluate": True}, "each row once"),
        ({"balance": "lable"}, "must name a column"),
        ({"balance": "label"}, "row 2 has the 'label' 0.5"),
        ({"balance": "x", "shuffle_bytes": 99}, "windows cannot serve.*towerfeed.mix"),
    ],
)
def test_what_cannot_be_drawn_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        Feed(labelled([0, 1, 0.5]), 2, seed=0, **options)


def test_windows_and_mixtures_name_the_way_out(tmp_path, monkeypatch):
    towerfeed.write_records(labelled([0, 1, 1]), tmp_path)
    monkeypatch.setattr(blocks, "MEMORY_LIMIT", 10)
    for source in (towerfeed.from_records(tmp_path), towerfeed.mix([Part(labelled([0, 1]))])):
        with pytest.raises(ValueError, match=r"towerfeed\.subset"):
            Feed(source, 2, seed=0, balance="label")
