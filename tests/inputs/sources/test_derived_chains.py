"""Random chains of select, with_columns, map and filter, against lists of dicts.

Each source has a twin with none of those calls, whose feed gives the order to expect.
"""

import itertools
import pickle
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import towerfeed
from tests.shard_files import all_rows, as_lists
from tests.table_files import write_parquet
from towerfeed import Feed, Part
from towerfeed.inputs.sources import blocks

pytestmark = [pytest.mark.usefixtures("short_calls"), pytest.mark.filterwarnings("ignore")]

QUICK = settings(max_examples=12, phases=[Phase.generate])  # Shrinking would take minutes.
ROWS = 60
KINDS = ["memory", "blocks", "units", "chunks", "singly"]
ORDERS = [
    {},
    {"shuffle_bytes": 500},
    {"lanes": 2},
    {"lanes": 3, "shuffle_bytes": 1500},
    {"shuffle": False},
    {"repeats": 2, "shuffle_bytes": 700},
    {"evaluate": True},
    {"evaluate": True, "lanes": 2, "shuffle_bytes": 900},
]


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "MAX_BLOCK_ROWS", 4)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("chains")


class Chain(NamedTuple):
    source: towerfeed.Source
    twin: towerfeed.Source
    rows: list


class Stored:
    def __init__(self, columns):
        self.columns, self.schema = columns, {n: ((), v.dtype) for n, v in columns.items()}

    def __len__(self):
        return ROWS

    def read(self, rows):
        return {name: values[rows] for name, values in self.columns.items()}


def chunk_of(rows):
    yield from map(dict, rows)


def stored(kind, first, folder):
    ids = np.arange(first, first + ROWS)
    columns = {"id": ids, "x": ids * 7 % 11, "y": ids / 2}
    rows = [{name: values[row].item() for name, values in columns.items()} for row in range(ROWS)]
    if kind == "units" and not (path := folder / f"{first}.parquet").exists():
        write_parquet(path, pa.table(columns), 5)
    make = {
        "memory": lambda: towerfeed.from_arrays(columns),
        "blocks": lambda: towerfeed.as_source(Stored(columns)),
        "units": lambda: towerfeed.from_parquet(path),
        "chunks": lambda: towerfeed.from_generator(
            chunk_of, [rows[at : at + 5] for at in range(0, ROWS, 5)], lengths=5
        ),
        "singly": lambda: towerfeed.from_dataset(rows),
    }[kind]
    return Chain(make(), make(), rows)


def changed(chain, source, change):
    return Chain(source, chain.twin, [change(row) for row in chain.rows])


def mapped(chain, k):
    def fn(row):
        return {"x": row["x"] + k, "tokens": list(range(row["x"] % 4)), "name": f"n{row['x']}"}

    source = chain.source.map(fn, keys=["x"], schema={"tokens": ((None,), "int64")})
    return changed(chain, source, lambda row: row | fn(row) | {"name": b"n%d" % row["x"]})


def batched(chain, k):
    def fn(batch):
        batch["x"] *= k + 2  # in place
        return batch

    source = chain.source.map(fn, batched=True, keys=["x", "y"] if k % 2 else ["x"])
    return changed(chain, source, lambda row: row | {"x": row["x"] * (k + 2)})


def selected(chain, k):
    source = chain.source.select({"id": "id", "y": "y", "x": "id", "was": "x"})
    return changed(
        chain, source, lambda r: {"id": r["id"], "y": r["y"], "x": r["id"], "was": r["x"]}
    )


def beside(chain, k):
    extra = [{"z": at * 3 + k, "y": at / 4} for at in range(len(chain.rows))]
    lists = {name: [row[name] for row in extra] for name in extra[0]}
    other = [
        lists,
        towerfeed.from_dataset(extra),
        towerfeed.from_arrays(lists).map(lambda row: row),
    ][k % 3]
    rows = [row | more for row, more in zip(chain.rows, extra, strict=True)]
    return Chain(chain.source.with_columns(other), chain.twin, rows)


def picked(chain, source, rows):
    return Chain(source, towerfeed.subset(chain.twin, rows), [chain.rows[row] for row in rows])


def filtered(chain, k):

    def keep(row):
        return (row["id"] % 2 == 0) | ((row["x"] + row["id"]) % 3 != k)

    source = chain.source.filter(keep, keys=["x", "id"], batched=k % 2)
    return picked(chain, source, [at for at, row in enumerate(chain.rows) if keep(row)])


def thinned(chain, k):
    rows = np.random.default_rng(k).permutation(len(chain.rows))[: len(chain.rows) * 4 // 5 + 1]
    rows = np.append(rows, rows[:2]) if k == 3 else np.sort(rows)
    return picked(chain, towerfeed.subset(chain.source, rows), rows)


STEPS = st.lists(
    st.sampled_from([mapped, batched, selected, beside, filtered, thinned]), max_size=3
)
NUMBERS = st.integers(0, 3)


@st.composite
def chains(draw, folder, joins=("concat", "mix", "weights", None)):
    join, steps, parts = draw(st.sampled_from(joins)), draw(STEPS), []
    for number in range(2 if join else 1):
        parts.append(stored(draw(st.sampled_from(KINDS)), number * 100, folder))
        for step in steps:
            parts[-1] = step(parts[-1], draw(NUMBERS))
    chain, both = parts[0], list(zip(*parts, strict=True))
    if join == "concat":
        chain = Chain(*map(towerfeed.concat, both[:2]), parts[0].rows + parts[1].rows)
    if mixes := join in ("mix", "weights"):
        mixed = [
            towerfeed.mix([Part(a, 1), Part(b, 3)])
            if join == "mix"
            else towerfeed.mix({"a": a, "b": b}, {"a": 0.3, "b": 0.7})
            for a, b in both[:2]
        ]
        chain = Chain(*mixed, [row | {"part": n} for n in (0, 1) for row in parts[n].rows])
    for step in draw(STEPS):
        number = draw(NUMBERS)
        chain = step(chain, number % 3 if mixes and step is thinned else number)
    return chain


def as_columns(rows):
    return {name: [row[name] for row in rows] for name in rows[0]}


def numbered(chain):
    """The twin's feed names each row by its number, which subsets with repeats would hide."""
    return chain.twin.with_columns({"number": np.arange(len(chain.twin))})


@given(st.data())
@settings(QUICK, max_examples=30)
def test_rows_and_order_are_those_of_the_twin(folder, data):
    chain, options = data.draw(chains(folder)), data.draw(st.sampled_from(ORDERS))
    source = pickle.loads(pickle.dumps(chain.source)) if data.draw(st.booleans()) else chain.source
    assert all_rows(source) == as_columns(chain.rows)
    assert [source.origin(row) for row in (0, 5)] == [chain.twin.origin(row) for row in (0, 5)]
    feed, plain, by_number = (
        Feed(each, 6, seed=3, **options) for each in (source, chain.twin, numbered(chain))
    )
    steps = [list(itertools.islice(each.numpy(), 24)) for each in (feed, plain, by_number)]
    for batch, twin, numbers in zip(*steps, strict=True):
        assert batch["index"].tolist() == twin["index"].tolist() == numbers["index"].tolist()
        real = np.flatnonzero(twin["mask"])
        assert np.flatnonzero(batch["mask"]).tolist() == real.tolist()
        got = as_lists({name: batch[name][real] for name in source.schema})
        assert got == as_columns([chain.rows[row] for row in numbers["number"][real]])
    resumed = Feed(chain.source, 6, seed=9, **options).restore(feed.state(1))
    assert as_lists(next(resumed.numpy())) == as_lists(steps[0][1])


@given(st.data())
@QUICK
def test_rows_on_which_a_function_raises_are_masked_and_no_other_changes(folder, data):
    chain, options = data.draw(chains(folder)), data.draw(st.sampled_from(ORDERS))
    bad = {row["id"] for row in chain.rows[3::4]} - {chain.rows[0]["id"]}

    def fragile(row):
        if np.isin(row["id"], list(bad)).any():
            raise KeyError("bad")
        return {"id": row["id"], "twice": row["id"] * 2}

    source = chain.source.map(fragile, keys="id", batched=data.draw(st.booleans()))
    source = source.map(lambda row: {"less": row["twice"] - 1}, keys="twice")
    feeds = (Feed(s, 6, seed=3, on_error="mask", **options) for s in (source, chain.source))
    for batch, whole in itertools.islice(zip(*(f.numpy() for f in feeds), strict=True), 12):
        kept = (whole["mask"] == 1) & ~np.isin(whole["id"], list(bad))
        assert batch["mask"].tolist() == kept.tolist()
        assert batch["index"].tolist() == whole["index"].tolist()
        assert batch["less"].tolist() == np.where(kept, whole["id"] * 2 - 1, 0).tolist()
        assert batch["y"].tolist() == np.where(kept, whole["y"], 0).tolist()


@given(st.data())
@QUICK
def test_packing_a_derived_column_gives_each_token_once(folder, data):
    chain = data.draw(chains(folder, ("concat", None)))
    source = chain.source.map(
        lambda row: {"tokens": np.arange(row["id"] % 5 + 1) + row["id"] * 10},
        keys="id",
        schema={"tokens": ((None,), "int64")},
    )
    packed = towerfeed.pack(source, 7, whole=data.draw(st.booleans()))
    packed = packed.map(lambda b: {"tokens": b["tokens"] + 1}, keys="tokens", batched=True)
    options = data.draw(st.sampled_from([order for order in ORDERS if "evaluate" in order]))
    batches = list(Feed(packed, 6, **options).numpy())
    got = np.concatenate([batch["tokens"][batch["segment_ids"] > 0] for batch in batches])
    right = [row["id"] * 10 + n + 1 for row in chain.rows for n in range(row["id"] % 5 + 1)]
    assert sorted(got.tolist()) == sorted(right)
