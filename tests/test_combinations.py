"""Sources, wrappers, orders and steps in any combination keep the one stream."""

import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import towerfeed
from tests import builders
from tests.contract import joined_ranks, rows_of
from towerfeed import Feed, Part
from towerfeed import transforms as T

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
N, BAD = 21, 13
COLUMNS = {
    "image": [
        b"no picture" if n == BAD else builders.png(np.full((5 + n % 3, 6, 3), 9 * n, "u1"))
        for n in range(N)
    ],
    "label": np.arange(N) % 3,
    "tokens": [[n] * (n % 5) for n in range(N)],
    "id": np.arange(N),
}
SCHEMA = {"image": ((), bytes), "label": ((), int), "tokens": ((None,), int), "id": ((), int)}


def seven_rows(chunk):
    return ({name: values[7 * chunk + n] for name, values in COLUMNS.items()} for n in range(7))


def noisy(row, rng):
    return row | {"noise": rng.random()}


WRAPPERS = {
    "none": lambda s: s,
    "split": lambda s: towerfeed.split(s, 0.2)[0],
    "concat": lambda s: towerfeed.concat([towerfeed.subset(s, [20, BAD, 3]), s]),
    "mix": lambda s: towerfeed.mix([Part(s, 2, usage=0.5), Part(towerfeed.subset(s, range(4)))]),
    "mix, filtered": lambda s: towerfeed.subset(towerfeed.mix([Part(s, 2), Part(s)]), range(5, 30)),
}
CROP = T.RandomResizedCrop(4)
RECIPES = {
    "crop": [CROP, T.PadSequences(multiple=1)],
    "mixing": [
        CROP,
        T.RandAugment(),
        T.Normalize(),
        T.RandomChoice([T.MixUp(1, 3), T.CutMix(1, 3)]),
    ],
    "python": [T.MapRows(noisy), T.PadSequences(4), T.Views(one=[CROP], two=[CROP])],
}
ORDERS = {
    "plain": {},
    "windows": {"shuffle_bytes": 900},
    "lanes": {"lanes": 3, "shuffle_bytes": 2000},
    "grouped": {"group_by_length": "tokens"},
    "balanced": {"balance": "label", "group_by_length": "tokens"},
    "stored": {"shuffle": False, "lanes": 2, "shuffle_bytes": 2000},
    "repeated": {"repeats": 3, "lanes": 2, "group_by": "tokens"},
    "by aspect": {"group_by": "image", "lanes": 3, "shuffle_bytes": 2000},
}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder, arrays = tmp_path_factory.mktemp("combined"), towerfeed.from_arrays(COLUMNS)
    pq.write_table(pa.table(COLUMNS), folder / "a.parquet", row_group_size=4)
    towerfeed.write_records(arrays, folder / "records")
    return {
        "arrays": lambda: arrays,
        "parquet": lambda: towerfeed.from_parquet(folder / "a.parquet"),
        "records": lambda: towerfeed.from_records(folder / "records"),
        "generator": lambda: towerfeed.from_generator(seven_rows, range(3), 7, schema=SCHEMA),
        "dataset": lambda: towerfeed.from_dataset([r for c in range(3) for r in seven_rows(c)]),
    }


@pytest.mark.usefixtures("short_calls")
@settings(max_examples=40)
@given(
    st.sampled_from(["arrays", "parquet", "records", "generator", "dataset"]),
    st.sampled_from(list(WRAPPERS)),
    st.sampled_from(list(RECIPES)),
    st.sampled_from(list(ORDERS)),
    st.sampled_from([2, 3, 6]),
)
def test_ranks_states_and_evaluations_agree(sources, kind, wrapper, recipe, order, world):
    source = WRAPPERS[wrapper](sources[kind]())
    order = "grouped" if order == "balanced" and "mix" in wrapper else order
    options = {"recipe": RECIPES[recipe], "on_error": "mask", **ORDERS[order]}
    feed = Feed(source, 6, seed=1, **options)
    stream = rows_of(feed, 6)
    assert joined_ranks(feed, world, 6) == stream
    resumed = pickle.loads(pickle.dumps(Feed(source, 6, **options).restore(feed.state(2))))
    assert rows_of(resumed, 4) == {name: rows[12:] for name, rows in stream.items()}
    seen = []
    for k in range(2):
        batch = joined_ranks(feed.for_evaluation(source, eval_shard=(k, 2), on_error="mask"), world)
        for at in np.flatnonzero(batch["mask"]):
            row = batch["id"][at]
            assert batch["tokens"][at][: row % 5] == COLUMNS["tokens"][row]
            pixel = np.ravel(batch.get("image", batch.get("one"))[at])[0]
            assert pixel == pytest.approx(9 * row / (255 if recipe == "mixing" else 1))
            seen.append(row)
    stored = source.read(np.arange(len(source)))["id"]
    assert sorted(seen) == sorted(stored[stored != BAD])
