"""subset, concat and split, alone and over each other."""

import collections

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import towerfeed
from tests.builders import png, save
from tests.contract import check_source, rows_of
from tests.inputs.sampling.test_lanes import Units
from tests.reference import order
from towerfeed import Feed, Part, concat, from_arrays, subset
from towerfeed.inputs.sources import blocks

pytestmark = pytest.mark.filterwarnings("ignore:.*lanes")


def counting(chunk):
    return ({"x": x} for x in range(5 * chunk, 5 * chunk + 5))


MAKERS = {
    "arrays": lambda: from_arrays({"x": np.arange(20, dtype=np.int32)}),
    "units": lambda: Units([7, 1, 12]),
    "generator": lambda: towerfeed.from_generator(counting, range(4), 5),
}


@settings(max_examples=8)
@given(
    st.lists(st.sampled_from(list(MAKERS)), min_size=1, max_size=3),
    st.lists(st.integers(0, 19), min_size=1, max_size=25),
    st.booleans(),
)
def test_subsets_of_any_sources_join_into_a_source(kinds, rows, ascending):
    rows = sorted(set(rows)) if ascending else rows
    check_source(concat([subset(MAKERS[kind](), rows) for kind in kinds]), {"x": rows * len(kinds)})


@pytest.mark.parametrize("kind", MAKERS)
def test_five_folds_cover_each_row_once_and_keep_index(kind):
    source, tested = MAKERS[kind](), []
    for fold in range(5):
        mask = np.arange(20) % 5 == fold
        train = Feed(subset(source, ~mask), 4, seed=fold)
        epoch = rows_of(train, 4)
        assert epoch["index"] == epoch["x"] and sorted(epoch["x"]) == list(np.flatnonzero(~mask))
        tested += rows_of(train.for_evaluation(subset(source, mask)))["index"]
    assert sorted(tested) == list(range(20))


def test_wrappers_keep_classes_and_each_rows_file(tmp_path):
    for row in range(8):
        save(tmp_path / f"{'ab'[row // 4]}/{row}.png", png(np.full((2, 2, 3), row, "u1")))
    photos = towerfeed.from_images(tmp_path)
    half, some = towerfeed.split(photos, 0.5)[0], subset(photos, [7, 0])
    for source in (half, some, concat([some, half]), towerfeed.mix([Part(some), Part(half, 3)])):
        feed = Feed(source, 8, seed=1)
        assert source.classes == ["a", "b"]
        files = [open(row["origin"], "rb").read() for row in feed.explain(2)]  # noqa: SIM115
        assert files == next(feed.numpy(2))["image"].tolist()
    with pytest.raises(ValueError, match="different classes"):
        concat([photos, towerfeed.from_images(tmp_path, classes=["b", "a"])])


@pytest.mark.parametrize("shuffle_bytes", [None, 2**21])
def test_a_split_of_a_generator_runs_each_chunk_once_and_keeps_its_order(shuffle_bytes):
    runs = collections.Counter()

    def chunk_rows(chunk):
        runs[chunk] += 1
        return ({"x": np.full(2**14, chunk, np.uint8)} for _ in range(100))

    source = towerfeed.split(towerfeed.from_generator(chunk_rows, range(16), 100), 0.1)[0]
    steps = Feed(source, 144, seed=1, shuffle_bytes=shuffle_bytes)
    seen = np.concatenate([step["index"] for step, _ in zip(steps, range(10), strict=False)])
    assert runs.total() == 16 + 2  # Two runs of the first chunk give the schema.
    kept = np.sort(order.permutation(order.key("split"), 0, 1600)[160:])
    windows = shuffle_bytes and order.windowed_epoch_rows(1, 0, 1440, 2**14, shuffle_bytes)
    np.testing.assert_array_equal(
        seen, kept[windows if shuffle_bytes else order.epoch_rows(1, 0, 1440)]
    )


def test_past_the_memory_limit_slow_orders_name_the_way_out(monkeypatch):
    monkeypatch.setattr(blocks, "MEMORY_LIMIT", 10)
    monkeypatch.setattr(blocks, "MAX_BLOCK_ROWS", 2)
    with pytest.warns(UserWarning, match=r"towerfeed\.subset"):
        Feed(towerfeed.split(MAKERS["generator"](), 0.5)[0], 2, seed=1, shuffle_bytes=16)
    with pytest.raises(ValueError, match=r"np\.unique"):
        subset(MAKERS["units"](), [9, 3, 1])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s: subset(s, [20]), "rows 0 to 19, not 20"),
        (lambda s: subset(s, [-1]), "not -1"),
        (lambda s: subset(s, [True, False]), "one bool for each of the 20"),
        (lambda s: subset(s, [0.5]), "row numbers"),
        (lambda s: subset(s, np.zeros(20, bool)), "none of the rows"),
        (lambda s: concat([]), "list of sources"),
        (lambda s: concat([s, from_arrays({"y": [1]})]), "Source 1 has the keys"),
        (lambda s: concat([s, from_arrays({"x": [0.5]})]), "same shape and kind"),
    ],
)
def test_impossible_rows_and_joins_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(MAKERS["arrays"]())


def test_sources_past_the_limits_are_refused_before_any_allocation(tmp_path):
    class Huge:
        schema = {"x": ((), "i8")}  # noqa: RUF012

        def __len__(self):
            return 2**47

        def read(self, rows):
            return {"x": rows}

    for call in (
        lambda: Feed(Huge(), seed=1),
        lambda: towerfeed.split(Huge(), 0.1),
        lambda: subset(Huge(), [0]),
        lambda: towerfeed.write_records(Huge(), tmp_path),
    ):
        with pytest.raises(towerfeed.DataError, match=str(2**47)):
            call()


def test_a_mask_of_integers_is_not_taken_for_row_numbers():
    with pytest.raises(ValueError, match=r"If it is a mask, pass np.asarray\(rows, bool\)"):
        subset(MAKERS["arrays"](), np.arange(20) % 2)


def test_classes_are_compared_by_name_however_they_are_held():
    parts = [MAKERS["arrays"]() for _ in range(3)]
    for part, held in zip(parts, (list, tuple, np.array), strict=True):
        part.classes = held(["a", "b"])
    assert concat(parts).classes == ["a", "b"]
