"""PadSequences' options, and the widths of steps, against plain Python."""

import collections
import dataclasses
import itertools
import json
import pickle

import numpy as np
import pyarrow as pa
import pytest

import towerfeed
from tests import builders
from tests.contract import rows_of
from tests.inputs.adapters.feeds import Given
from tests.table_files import write_parquet
from towerfeed import Column, Feed, Ragged
from towerfeed import transforms as T
from towerfeed.inputs.runtime.fetching import Fetcher

pytestmark = pytest.mark.filterwarnings("ignore:.*(lanes|mask 0|line up)")

PHOTO = builders.png(np.zeros((2, 2, 3), np.uint8))


def doubled(row, rng=None):
    return row | {"a": np.repeat(row["a"], 2)}


def chat():
    ids = Ragged.from_rows([np.array(row, "i4") for row in ([1, 2], [3])])
    schema = {"ids": Column((None,), "i4"), "labels": Column((None,), "i4", padding=-100)}
    return Given(schema, {"ids": ids, "labels": ids})


def drawn(rng):
    """A feed with options of every kind, its step, and each row's values where that step is."""

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    count, computed = int(rng.integers(9, 30)), pick(None, None, "before", "after")
    rows = {
        "a": [rng.integers(1, 99, n, "u2") for n in [1, 2, *rng.integers(0, 14, count - 2)]],
        "b": [rng.random((n, 2), "f4") for n in [2, 1, *rng.integers(0, 9, count - 2)]],
    }
    columns = {name: Ragged.from_rows(values) for name, values in rows.items()}
    rows["c"] = columns["c"] = rng.integers(1, 99, (count, 5))
    broken = (rng.random(count) < pick(0, 0.5)) & (np.arange(count) > 0)
    columns |= {"image": [b"no" if bad else PHOTO for bad in broken], "label": np.zeros(count, int)}
    keys, truncate = pick(None, ["a"], ["a", "b"], ["a", "b", "c"]), pick(None, "left", "right")
    lengths = (3, 7, {"a": 4}) if truncate else (None, None, None, 26, {"a": 27})
    value = pick(0, -1, {"a": -100})
    options = {"side": pick("left", "right"), "together": pick(False, True)}
    step = T.PadSequences(pick(*lengths), pick(1, 3, 8), value, keys, truncate, **options)
    images = [T.Resize((2, 2)), *pick([], [T.MixUp(num_classes=2)])]
    recipe = [T.MapRows(doubled)] * (computed == "after") + pick([step, *images], [*images, step])
    if computed:
        rows["a"] = [np.repeat(row, 2) for row in rows["a"]]
    evaluate = {"evaluate": True, "eval_shard": pick(None, "1/2")}
    order = pick(evaluate, {"seed": 1}, {"seed": 1, "repeats": 3}) | {"lanes": pick(None, 3)}
    source = towerfeed.from_arrays(columns)
    source = source.map(doubled, keys=["a", "b"]) if computed == "before" else source
    feed = Feed(source, pick(3, 9), recipe=recipe, on_error="mask", **order)
    return feed, step, rows, computed


def widths_of(step, names, longest):
    def own(name):
        limit = step.length.get(name) if isinstance(step.length, dict) else step.length
        return limit, limit or -(-max(1, longest[name]) // step.multiple) * step.multiple

    limits, widths = zip(*map(own, names), strict=True)
    return zip(names, limits, [max(widths)] * len(names) if step.together else widths, strict=True)


def check(batch, step, rows, counted):
    """`counted` are the rows that decide the width."""
    names = step.keys or ("a", "b")
    longest = {n: max((len(rows[n][row]) for row in counted), default=0) for n in names} | {"c": 5}
    assert isinstance(batch["b"], Ragged) == ("b" not in names)
    for name, limit, width in widths_of(step, names, longest):
        value = step.value.get(name, 0) if isinstance(step.value, dict) else step.value
        right = np.full((len(batch["mask"]), width, *rows[name][0].shape[1:]), value, float)
        mask = np.zeros(right.shape[:2], bool)
        for at in np.flatnonzero(batch["mask"]):
            row = rows[name][batch["index"][at]]
            row = row[-limit:] if step.truncate == "left" and limit else row[:limit]
            places = slice(width - len(row), None) if step.side == "left" else slice(len(row))
            right[at, places], mask[at, places] = row, True
        np.testing.assert_array_equal(batch[name].astype(float), right, strict=True)
        np.testing.assert_array_equal(batch[f"{name}_mask"], mask, strict=True)


@pytest.mark.parametrize("seed", range(80))
def test_options_in_combination_on_any_layout(seed, monkeypatch):
    for module in ("builder", "producer"):
        monkeypatch.setattr(f"towerfeed.inputs.runtime.{module}.cores", lambda: 1 + seed % 3 * 4)
    feed, step, rows, computed = drawn(np.random.default_rng(seed))
    views = feed.numpy(), *(feed.numpy(shard=(rank, 3)) for rank in range(3))
    for batches in itertools.islice(zip(*views, strict=True), 6):
        stored = [row for row in batches[0]["index"] if row >= 0] or [0]
        for batch in batches:
            check(batch, step, rows, batch["index"][batch["mask"] > 0] if computed else stored)


def test_a_computed_width_is_the_same_through_every_view():
    from tests.tensors import mirrored

    rows = [np.ones(n, "i4") for n in (1, 5, 2, 0, 0, 0, 1, 2, 3)]
    source = towerfeed.from_arrays({"a": Ragged.from_rows(rows), "label": np.arange(9)})
    recipe = [T.MapRows(doubled), T.PadSequences(multiple=3)]
    feed, strategy = Feed(source, 4, 2, evaluate=True, recipe=recipe), mirrored(2)
    whole = feed.numpy(), feed.torch(), feed.dataset(), feed.map(lambda batch, _: batch).numpy()
    for steps in whole:
        assert [tuple(step["a"].shape) for step in steps] == [(4, 12), (4, 6), (4, 6)]
    for steps in (
        feed.towers(),
        map(strategy.experimental_local_results, feed.distribute(strategy)),
    ):
        assert [part["a"].shape[1] for step in steps for part in step] == [12, 12, 6, 6, 6, 6]
    assert [x.shape[1] for x, _, _ in feed.keras(x="a")] == [12, 6, 6]
    assert [step["a"].shape[1] for step in feed.torch(shard=(1, 2))] == [6, 6, 3]


@pytest.mark.parametrize(
    ("options", "value"),
    [({}, -100), ({"value": 0}, 0), ({"value": {"ids": 0}}, -100), ({"value": {"labels": 7}}, 7)],
)
def test_a_declared_value_is_used_unless_one_is_given(options, value):
    step = pickle.loads(pickle.dumps(dataclasses.replace(T.PadSequences(**options), length=2)))
    batch = rows_of(Feed(chat(), 3, evaluate=True, recipe=step))
    assert batch["labels"] == [[1, 2], [3, value], [value, value]]
    assert batch["ids"] == [[1, 2], [3, 0], [0, 0]]


def test_a_column_that_stays_ragged_has_empty_padding_rows():
    feed = Feed(chat(), 3, evaluate=True, recipe=T.PadSequences(keys="ids"))
    assert rows_of(feed)["labels"] == [[1, 2], [3], []]


def test_packed_targets_keep_the_released_0_with_a_warning():
    packed = towerfeed.pack(towerfeed.from_arrays({"tokens": [[1, 2], [3]]}), 3, targets=True)
    with pytest.warns(UserWarning, match="Pass value={'targets': -100}"):
        released = Feed(packed, 1, evaluate=True, recipe=T.PadSequences(4))
    named = Feed(packed, 1, evaluate=True, recipe=T.PadSequences(4, keys=["targets"]))
    assert [rows_of(feed)["targets"][0][-1] for feed in (released, named)] == [0, -100]


def test_a_state_holds_only_the_options_that_were_changed():
    def state(**options):
        return json.dumps(Feed(chat(), 2, seed=1, recipe=T.PadSequences(**options)).state(0))

    assert '{"PadSequences": {}}' in state() == state(value=0)
    assert state(keys=["ids", "labels"]) == state(keys=("labels", "ids")) != state(side="left")


def test_a_compose_does_not_limit_it_and_says_what_does():
    with pytest.warns(UserWarning, match=r"PadSequences\(keys=\['ids'\]\)"):
        feed = Feed(chat(), 2, seed=1, recipe=T.Compose([T.PadSequences()], key="ids"))
    assert next(feed.numpy())["labels"].shape == (2, 8)
    Feed(chat(), 2, seed=1, recipe=T.Compose([T.PadSequences(keys=["ids"])], key="ids"))


def test_each_column_may_have_a_step_of_its_own():
    recipe = [T.PadSequences(multiple=1, keys="ids", side="left"), T.PadSequences(multiple=3)]
    batch = rows_of(Feed(chat(), 2, evaluate=True, recipe=recipe))
    assert batch["ids"] == [[1, 2], [0, 3]] and batch["labels"][1] == [3, -100, -100]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keys": ["idz"]}, "keys names 'idz'. The sequences are"),
        ({"keys": ["index"]}, "keys names 'index'"),
        ({"keys": []}, "keys must be"),
        ({"length": {"idz": 3}}, "length names 'idz'"),
        ({"length": {"ids": 0}}, r"length\['ids'\]"),
        ({"length": {"ids": 3}, "keys": "labels"}, "Add it to `keys`"),
        ({"value": {"ids": 3}, "keys": "labels"}, "value names 'ids'"),
        ({"truncate": "right"}, "Give a length"),
        ({"truncate": True, "length": 3}, "truncate must be"),
        ({"side": "top"}, "side must be"),
        ({"together": ["ids"]}, "together must be"),
    ],
)
def test_wrong_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        Feed(chat(), 2, seed=1, recipe=T.PadSequences(**options))


@pytest.mark.parametrize("options", [{"seed": 1}, {"evaluate": True}])
def test_a_grouped_rank_knows_widths_without_reading_other_lanes(tmp_path, monkeypatch, options):
    lengths = np.random.default_rng(0).integers(1, 50, (2, 400))
    table = pa.table(
        {name: [[1] * n for n in own] for name, own in zip("ab", lengths, strict=True)}
    )
    write_parquet(tmp_path / "rows.parquet", table, 25)
    source, recipe = towerfeed.from_parquet(tmp_path), T.PadSequences(multiple=1)
    feed = Feed(source, 8, lanes=2, group_by="a", shuffle_bytes=2**14, recipe=recipe, **options)
    lanes, fetch = collections.defaultdict(set), Fetcher.fetch

    def noted(fetcher, pieces, *arguments):
        pieces = list(pieces)
        lanes[fetcher].update(p.window.sequence for p in pieces if p.source is source)
        return fetch(fetcher, pieces, *arguments)

    monkeypatch.setattr(Fetcher, "fetch", noted)
    for _, step, own in zip(range(20), feed.numpy(), feed.numpy(shard=(1, 2)), strict=False):
        assert [own[name].shape[1] for name in "ab"] == lengths[:, step["index"]].max(1).tolist()
    assert sorted(map(len, lanes.values()))[-2:] == [1, 2]


@pytest.mark.parametrize("together", [False, True])
def test_a_row_that_a_map_fails_on_counts_for_stored_widths_only(together):
    def repeated(row):
        assert row["n"] != 5
        return {"made": np.ones(2 * row["n"], "i4")}

    counts = [1, 2, 5, 1, 5, 5, 3, 1]
    source = towerfeed.from_arrays({"n": counts, "kept": [[7] * n for n in counts]})
    source = source.map(repeated, keys=["n"])
    recipe = T.PadSequences(multiple=1, together=together)
    feed = Feed(source, 4, evaluate=True, recipe=recipe, on_error="mask")
    for shard, made in {None: [4, 6], (0, 2): [4, 1], (1, 2): [2, 6]}.items():
        found = [(step["kept"].shape[1], step["made"].shape[1]) for step in feed.numpy(shard=shard)]
        assert found == [(max(5, n),) * 2 if together else (5, n) for n in made]


@pytest.mark.parametrize("step", [T.MapRows, T.MapBatch])
def test_a_declared_value_outlasts_a_function(step):
    def cut(given, _):
        labels = given["labels"]
        cut = Ragged.from_rows([row[1:] for row in labels]) if step is T.MapBatch else labels[1:]
        return given | {"labels": cut}

    feed = Feed(chat(), 2, evaluate=True, recipe=[step(cut), T.PadSequences(multiple=1)])
    assert rows_of(feed)["labels"] == [[2], [-100]]


def test_a_function_after_it_sees_the_global_steps_width_despite_partners():
    lengths = np.array([1, 2, 3, 9, 4, 5, 2, 1, 7])
    columns = {"a": [[1] * n for n in lengths], "image": np.zeros((9, 5, 5, 3), "u1")}
    noting = T.MapRows(lambda row, _: row | {"seen": len(row["a"])})
    recipe = [T.PadSequences(multiple=1), noting, T.MixUp(num_classes=9)]
    feed = Feed(towerfeed.from_arrays(columns | {"label": range(9)}), 3, seed=1, recipe=recipe)
    for _, step, own in zip(range(9), feed.numpy(), feed.numpy(shard=(2, 3)), strict=False):
        assert {*step["seen"], *own["seen"], own["a"].shape[1]} == {lengths[step["index"]].max()}
