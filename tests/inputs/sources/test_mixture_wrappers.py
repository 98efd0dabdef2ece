"""A weighted mixture inside other sources, read in units, and through each view."""

import pickle

import numpy as np
import pytest

import towerfeed
from tests.inputs.sampling.mixtures import SIZES, by_position, mixture, part, saved, steps
from towerfeed import Feed, Part, mix


def as_documents(row):
    return {"x": np.full(4, row["x"])}


def packed(source):
    lists = {"x": towerfeed.Column((None,), np.int64)}
    return towerfeed.pack(source.map(as_documents, keys=["x"], schema=lists), 4)


WRAPPERS = {
    "subset": lambda s: towerfeed.subset(s, s.read_columns(["size"])["size"] > 2),
    "select": lambda s: s.select(["x", "part"]),
    "map": lambda s: s.map(lambda row: row | {"size": row["size"] + 1}),
    "filter": lambda s: s.filter(lambda row: row["size"] > 2),
    "select, filter": lambda s: s.select(["x", "part"]).filter(lambda row: row["x"] % 2 == 0),
    "select, subset": lambda s: WRAPPERS["subset"](s.select(["x", "size", "part"])),
    "with_columns": lambda s: s.with_columns({"twice": 2 * s.read_columns(["x"])["x"]}),
    "cache": lambda s: s.cache(),
    "map, cache": lambda s: WRAPPERS["map"](s).cache(),
    "concat": lambda s: towerfeed.concat([s, s]),
    "pack": packed,
}


@pytest.mark.parametrize("kind", WRAPPERS)
def test_a_wrapped_part_goes_on_where_it_was_when_others_come_and_go(kind):
    def feed(weights):
        return Feed(WRAPPERS[kind](mixture(weights)), 8, seed=2)

    def column(feed, count, key="x"):
        return np.concatenate([batch[key].reshape(8, -1)[:, 0] for batch in steps(feed, count)])

    first = feed({"a": 3, "b": 1})
    changed = feed({"b": 3, "d": 1, "c": 0}).restore(saved(first, 3), "mixture")
    assert changed.consumed(2) == {"b": 18, "d": 4, "c": 0}
    x, unbroken = column(changed, 2), column(first, 9)
    assert (column(changed, 2, "part") == (x // 1000 == ord("d"))).all()
    assert (x[x // 1000 == ord("b")] == unbroken[unbroken // 1000 == ord("b")][6:]).all()


def test_another_function_over_a_mixture_is_other_data():
    def feed(weights, by):
        return Feed(mixture(weights).map(lambda row: {"y": row["x"] + by}, keys=["x"]), 8, seed=2)

    with pytest.raises(ValueError, match="The data differs: part 'b'"):
        feed({"b": 1, "c": 1}, 2).restore(feed({"a": 1, "b": 1}, 1).state(1), "mixture")


def test_a_content_key_follows_the_rows_and_not_the_weights():
    keys = [
        mixture(w).content_key() for w in ({"a": 1, "b": 1}, {"a": 1, "b": 5}, {"a": 1, "c": 1})
    ]
    assert keys[0] == keys[1] != keys[2]
    one, two = (mix([Part(part("a"), constants={"w": value})]) for value in (1, 2))
    assert one.content_key() != two.content_key()


@pytest.mark.filterwarnings("ignore:.*units that must be read whole")
def test_parts_in_units_give_each_row_once_an_epoch_across_changes(tmp_path):
    parquet, arrow = pytest.importorskip("pyarrow.parquet"), pytest.importorskip("pyarrow")
    parts = {}
    for name in "bd":
        table = arrow.table({"x": ord(name) * 1000 + np.arange(120)})
        parquet.write_table(table, tmp_path / f"{name}.parquet", row_group_size=7)
        parts[name] = towerfeed.from_parquet(tmp_path / f"{name}.parquet")
    state, found = None, []
    for size, count, share in ((8, 5, 0.3), (12, 7, 0.77), (4, 60, 0.45)):
        source = mix(parts, {"b": share, "d": 1 - share})
        feed = Feed(source, size, seed=1, lanes=4, shuffle_bytes=500)
        feed = feed.restore(state, "mixture") if state else feed
        state = saved(feed, count)
        found.append(by_position(feed, count, 4))
    lanes = np.concatenate(found).reshape(-1, 4).T
    for name in parts:
        epoch = np.concatenate([x[x // 1000 == ord(name)][:30] for x in lanes])
        assert sorted(epoch % 1000) == list(range(120))


def test_every_view_gives_a_changed_mixtures_rows():
    state = Feed(mixture({"a": 1, "b": 2}), 8, seed=1, lanes=2).state(3)
    weights = {0: {"b": 1, "c": 1}, 35: {"b": 1, "c": 4}}
    feed = Feed(mixture(weights), 8, 2, seed=1, lanes=2).restore(state, "mixture")
    expected = [batch["x"].tolist() for batch in steps(feed, 3)]
    views = {
        "pickled": pickle.loads(pickle.dumps(feed)),
        "torch": feed.torch("cpu"),
        "jax": feed.jax(),
        "dataset": feed.dataset(),
        "towers": ({"x": np.concatenate([t["x"] for t in step])} for step in feed.towers()),
        "keras": ({"x": step[0]} for step in feed.keras("x", "size")),
    }
    for name, view in views.items():
        found = [np.asarray(batch["x"]).tolist() for _, batch in zip(expected, view, strict=False)]
        assert found == expected, name
    rows = [ord(row["part"]) * 1000 + row["index"] for row in feed.explain(2)]
    assert (rows, feed.num_examples) == (expected[2], SIZES["b"] + SIZES["c"])


def test_large_batches_of_packed_parts_hold_the_parts_own_rows():
    """Only such batches are written past the CPU's cache."""
    rng = np.random.default_rng(0)
    parts = {}
    for name, dtype in (("a", np.uint16), ("b", np.int32)):
        documents = [rng.integers(0, 60000, n).astype(dtype) for n in rng.integers(0, 2000, 40)]
        parts[name] = towerfeed.pack(
            towerfeed.from_arrays({"tokens": documents}), 2047, False, True
        )
    batch = next(iter(towerfeed.Feed(towerfeed.mix(parts, {"a": 2, "b": 1}), 600, seed=1)))
    for number, source in enumerate(parts.values()):
        own = batch["part"] == number
        for key, values in source.read(np.arange(len(source))).items():
            np.testing.assert_array_equal(batch[key][own], values[batch["index"][own]])
