"""Hive folders, patterns in `fill`, and the recommender's job that needs them."""

import itertools
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import towerfeed
from tests import warm
from tests.support import ROOT, assert_same, cut, everything
from towerfeed import DataError, Feed, from_parquet
from towerfeed import transforms as T
from towerfeed.inputs.files.files import File

exec(
    re.search(r"(?s)```python\n(.*?)```", (ROOT / "docs/reference/tables.md").read_text())[1],
    PAGE := {},
)
pytestmark = pytest.mark.filterwarnings("ignore:.*pass partitions=True")
FILL = {"I*": 0, "C*": "", "history": []}


def write(folder, **columns):
    folder.mkdir(parents=True)
    pq.write_table(pa.table(columns or {"x": [1, 2]}), folder / "0.parquet")


def test_pyarrows_own_folders_give_pyarrows_rows(tmp_path):
    table = pa.table(
        {"x": range(12), "day": [-1, 3, 10] * 4, "place": ["a/b", "é =", "7", "%"] * 3}
    )
    pq.write_to_dataset(table, tmp_path, ["day", "place"])
    rows = everything(from_parquet(tmp_path, partitions=True))
    order = rows["x"].argsort()
    assert rows["day"].dtype == np.int64 and rows["day"][order].tolist() == table["day"].to_pylist()
    assert [text.decode() for text in rows["place"][order]] == table["place"].to_pylist()
    assert list(from_parquet(tmp_path).schema) == ["x"]


def test_nulls_need_fill_and_a_schema_keeps_the_text(tmp_path):
    for name in ("03", "__HIVE_DEFAULT_PARTITION__"):
        write(tmp_path / f"day={name}")
    with pytest.raises(DataError, match="fill"):
        everything(from_parquet(tmp_path, partitions=True))
    filled = from_parquet(tmp_path, partitions=True, fill={"day": -1})
    assert everything(filled)["day"].tolist() == [3, 3, -1, -1]
    text = from_parquet(tmp_path, partitions=True, schema={"day": bytes}, fill={"day": ""})
    assert everything(text)["day"].tolist() == [b"03", b"03", b"", b""]


def test_folders_that_are_missing_are_named(tmp_path):
    write(tmp_path / "plain")
    with pytest.raises(DataError, match="no folder named like day=3"):
        from_parquet(tmp_path, partitions=True)
    write(tmp_path / "day=1")
    with pytest.raises(DataError, match=r"plain/0\.parquet in none"):
        from_parquet(tmp_path, partitions=True)
    assert len(from_parquet(tmp_path, ["x"], partitions=True)) == 4


def test_a_filter_on_folders_reads_no_rows(tmp_path, monkeypatch):
    for day in range(3):
        write(tmp_path / f"day={day}", x=[day] * 5)
    source = from_parquet(tmp_path, partitions=True)
    with monkeypatch.context() as patch:
        patch.setattr(File, "descriptor", None)
        kept = source.filter(lambda row: row["day"] != 1, keys="day")
        with pytest.raises(Exception, match="NoneType"):
            everything(source)
    assert everything(kept)["x"].tolist() == [0] * 5 + [2] * 5


def test_a_state_knows_the_folders_values(tmp_path):
    for name in ("a/day=1", "b/day=2", "c/day=1"):
        write(tmp_path / name)
    a, b, c = (Feed(from_parquet(tmp_path / n, partitions=True), 2, seed=1) for n in "abc")
    assert next(c.restore(a.state(1)).numpy())["day"].tolist() == [1, 1]
    with pytest.raises(ValueError):
        b.restore(a.state(1))


def test_a_name_wins_over_patterns_and_the_first_pattern_over_others(tmp_path):
    write(tmp_path / "a", **{name: pa.array([None, 5]) for name in ("I1", "I2", "I*", "J1")})
    rows = everything(from_parquet(tmp_path, fill={"I?": 1, "*1": 2, "I*": 3, "I2": 4}))
    assert {name: values[0] for name, values in rows.items()} == {
        "I1": 1,
        "I2": 4,
        "I*": 3,
        "J1": 2,
    }
    with pytest.raises(ValueError, match=r"K\*"):
        from_parquet(tmp_path, fill={"K*": 0})


def clicks(rng, count):
    def nulls(values):
        return [None if rng.random() < 0.2 else value for value in values]

    words = ["", "é", "68fd1e64", *("x" * n + "y" for n in range(20))]
    columns = {"label": rng.integers(0, 2, count)}
    columns |= {f"I{n}": nulls(rng.integers(0, 99, count).tolist()) for n in range(1, 14)}
    columns |= {f"C{n}": nulls(rng.choice(words, count).tolist()) for n in range(1, 27)}
    columns["history"] = nulls([list(range(1, n)) for n in rng.integers(1, 30, count)])
    return pa.table(columns | {"C2": ["yes" if y else "no" for y in columns["label"]]})


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    """The folder, and its rows. The days differ in how their strings are stored."""
    folder, rng, rows = tmp_path_factory.mktemp("logs"), np.random.default_rng(0), []
    for day in range(4):
        (folder / f"day={day}").mkdir()
        table, options = clicks(rng, 150), {"row_group_size": 32, "use_dictionary": day % 2 == 0}
        pq.write_table(table, folder / f"day={day}/0.parquet", **options)
        rows += table.to_pylist()
    return folder, rows


@given(
    shuffle=st.booleans(),
    window=st.sampled_from([None, 30_000]),
    lanes=st.sampled_from([None, 2]),
    buckets=st.sampled_from([1, 1000, 2**63 - 1]),
    step=st.integers(0, 40),
)
@pytest.mark.filterwarnings("ignore:.*lane")
def test_the_job_gives_plain_pythons_rows(logs, short_calls, shuffle, window, lanes, buckets, step):
    source = from_parquet(logs[0], partitions=True, fill=FILL)
    days = source.filter(lambda row: row["day"] != 1, keys="day")
    cutting = T.PadSequences(5, truncate="left")
    recipe = [T.Stack("I*", "dense"), T.Hash(["C2", "C*"], buckets, "sparse"), cutting]
    options = {"shuffle": shuffle, "shuffle_bytes": window, "lanes": lanes}
    feed = Feed(days, 16, seed=1, recipe=recipe, **options)
    batch = next(feed.numpy(step))
    assert (batch["dense"].dtype, batch["sparse"].dtype) == (np.float32, np.int64)
    assert batch["day"].tolist() == (batch["index"] // 150).tolist() and 1 not in batch["day"]
    for at, row in enumerate(logs[1][n] for n in batch["index"]):
        assert batch["dense"][at].tolist() == [row[f"I{n}"] or 0 for n in range(1, 14)]
        words = [row[f"C{n}"] or "" for n in (2, 1, *range(3, 27))]
        assert batch["sparse"][at].tolist() == [PAGE["bucket"](word, buckets) for word in words]
        assert (
            batch["history"][at][batch["history_mask"][at]].tolist() == (row["history"] or [])[-5:]
        )
    assert_same(next(feed.numpy(step, (1, 2))), cut(batch, 8))


def test_strings_that_are_not_hashed_are_bytes_in_every_window(logs):
    source = from_parquet(logs[0], ["C1", "C3"], fill={"C*": "none"})
    for batch in itertools.islice(Feed(source, 64, seed=1, shuffle_bytes=4000), 12):
        right = [logs[1][n]["C3"] for n in batch["index"]]
        assert batch["C3"].tolist() == [b"none" if t is None else t.encode() for t in right]


def test_hash_takes_integers_and_text_from_any_source():
    numbers, words = np.array([-1, 0, 7], np.int8), [b"", b"\0", b"a" * 9]
    source = towerfeed.from_arrays({"n": numbers, "w": words, "big": np.uint64([2**64 - 1, 0, 7])})
    (batch,) = Feed(source, 3, evaluate=True, recipe=T.Hash(["w", "n", "big"], 997, "h"))
    right = zip(words, numbers.tolist(), numbers.tolist(), strict=True)
    assert batch["h"].tolist() == [[PAGE["bucket"](value, 997) for value in row] for row in right]


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (T.Stack("C*", "x"), "Text goes to Hash"),
        (T.Stack("K*", "x"), "finds no column"),
        (T.Stack("history", "x"), "PadSequences"),
        (T.Stack("I*", "label"), "would overwrite"),
    ],
)
def test_mistakes_are_named(logs, step, message):
    with pytest.raises(ValueError, match=message):
        Feed(from_parquet(logs[0], fill=FILL), 4, recipe=step)


def test_the_example_learns_from_a_string(logs):
    flags = [f"--data_dir={logs[0]}", "--days=4", "--batch_size=8"]
    found = re.search(r"accuracy (.*) on 150", warm.python("examples/criteo.py", *flags)[0])
    assert float(found[1]) > 0.75
