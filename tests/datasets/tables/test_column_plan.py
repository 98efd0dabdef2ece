"""Arrow's types as columns, which Parquet files, Arrow files and open tables share."""

import datetime
import decimal
import functools

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.contract import check_source
from tests.table_files import mixed, open_as, right, rows
from towerfeed import Column, DataError, from_arrow, from_parquet, from_path

NAN = float("nan")
FILES = ["parquet", "arrow"]
JOINED = (None,), "int64"


@pytest.fixture(params=[*FILES, "table"])
def opened(request, tmp_path):
    def open_columns(columns, *arguments, **options):
        return open_as(request.param, tmp_path, [pa.table(columns)], *arguments, **options)

    return open_columns


@pytest.fixture(params=FILES)
def sharded(request, tmp_path):
    return functools.partial(open_as, request.param, tmp_path)


@pytest.mark.parametrize("form", [*FILES, "table"])
def test_the_contract_holds_with_an_empty_shard(form, tmp_path):
    tables = [mixed(20), mixed(0), mixed(17, 20)]
    source = open_as(form, tmp_path, tables)
    assert source.schema["pair"] == Column((2,), np.int32)
    assert source.schema["tokens"] == Column((None,), np.int16)
    assert source.schema["tag"] == Column((), bytes)
    check_source(source, right(pa.concat_tables(tables)))
    assert source.origin(20) == (None if form == "table" else str(tmp_path / f"2.{form}"))


def test_times_are_counts_and_decimals_are_numbers(opened):
    source = opened(
        {
            "at": pa.array([datetime.datetime(1970, 1, 2)], pa.timestamp("ms", "UTC")),
            "day": [datetime.date(1969, 12, 30)],
            "took": pa.array([5], pa.duration("us")),
            "price": [decimal.Decimal("4.35")],
            "id": pa.array([2**60 + 1], pa.decimal128(38, 0)),
            "half": np.array([1.5], np.float16),
            "code": pa.array([b"a\0"], pa.binary(2)),
        }
    )
    values = [86_400_000, -2, 5, 4.35, 2**60 + 1, 1.5, b"a\0"]
    assert list(rows(source).values()) == [[value] for value in values]


def test_a_whole_decimal_past_int64_is_named(opened):
    source = opened({"id": pa.array([1, 2**70], pa.decimal128(38, 0))})
    with pytest.raises(DataError, match=f"row 1 of 'id' holds {2**70}.*'float64'"):
        rows(source)
    ids = {"id": pa.array([1, 2**64 - 1], pa.decimal128(38, 0))}
    assert rows(opened(ids, schema={"id": "float64"})) == {"id": [1, 2**64]}
    assert rows(opened(ids, schema={"id": "uint64"})) == {"id": [1, 2**64 - 1]}


def test_structs_maps_and_tensors_become_columns(opened):
    boxes = [[{"box": [1, 2], "name": "a"}, {"box": [3, 4], "name": "b"}], [], []]
    tensors = np.arange(18, dtype=np.float32).reshape(3, 2, 3)
    source = opened(
        {
            "meta": [{"size": {"w": n}, "a.b": "x"} for n in range(3)],
            "objects": boxes,
            "map": pa.array([[("k", 1)], [], []], pa.map_(pa.string(), pa.int8())),
            "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(tensors),
            "grid": tensors.tolist(),
            "one": [[7], [8], [9]],
            "view": pa.array(["a", "b" * 20, "c"], pa.string_view()),
        }
    )
    assert source.schema["objects/box"] == Column((None, 2), np.int64)
    expected = {
        "meta/size/w": [0, 1, 2],
        "meta/a.b": [b"x"] * 3,
        "objects/box": [[[1, 2], [3, 4]], [], []],
        "objects/name": [[b"a", b"b"], [], []],
        "map/key": [[b"k"], [], []],
        "map/value": [[1], [], []],
        "tensor": tensors.tolist(),
        "grid": tensors.tolist(),
        "one": [[7], [8], [9]],
        "view": [b"a", b"b" * 20, b"c"],
    }
    assert rows(source) == expected
    for name, values in expected.items():
        with source.open([name]) as read:
            (column,) = read(np.array([0, 2])).values()
        assert [np.array(row).tolist() for row in column] == values[::2]


@pytest.mark.parametrize(
    ("values", "options", "expected"),
    [
        ([1.5, None], {}, [1.5, NAN]),
        ([None, None], {}, [NAN, NAN]),
        ([None, None], {"fill": {"a": ""}}, [b"", b""]),
        ([1, None], {"schema": {"a": "float32"}}, [1, NAN]),
        ([2**60 + 1, None], {"fill": {"a": -1}}, [2**60 + 1, -1]),
        ([True, None], {"fill": {"a": False}}, [True, False]),
        (["x", None], {"fill": {"a": "?"}}, [b"x", b"?"]),
        ([[1.0, None], None], {}, [[1, NAN], [NAN, NAN]]),
        ([[1, None], None], {"fill": {"a": 0}}, [[1, 0], [0, 0]]),
        ([[1, 2], None], {"fill": {"a": [8, 9]}}, [[1, 2], [8, 9]]),
        ([None, [1, 2], None], {"fill": {"a": []}}, [[], [1, 2], []]),
        ([["a"], None, []], {"fill": {"a": []}}, [[b"a"], [], []]),
        ([[1.0, None, 3], None, [4]], {"fill": {"a": []}}, [[1, NAN, 3], [], [4]]),
        ([[1, None], None, []], {"fill": {"a": []}, "schema": {"a": "f8"}}, [[1, NAN], [], []]),
        ([[[1.0, 2], None], []], {}, [[[1, 2], [NAN, NAN]], []]),
        ([[None, [1.0, None]], None], {"fill": {"a": []}}, [[[NAN, NAN], [1, NAN]], []]),
        ([[[1, 2], None], None, []], {"fill": {"a": 0}}, [[[1, 2], [0, 0]], [[0, 0]], []]),
        ([[[1], None], None], {"fill": {"a": 0}}, [[[1], [0]], [[0], [0]]]),
        ([[[1], None, [2, 3]]], {"fill": {"a": []}, "schema": {"a": JOINED}}, [[1, 2, 3]]),
        ([[[]], []], {}, [[], []]),
        ([None, None], {"fill": {"a": []}}, [[], []]),
        ([b"\1\2", None], {"schema": {"a": ((None,), "u1")}, "fill": {"a": []}}, [[1, 2], []]),
        ([[1], [2]], {"schema": {"a": ((), "uint8")}}, [1, 2]),
        ([[1, 2, 3, 4]], {"schema": {"a": ((None, 2), "int8")}}, [[[1, 2], [3, 4]]]),
        ([[[1], [2, 3]]], {"schema": {"a": ((None,), "int64")}}, [[1, 2, 3]]),
        ([b"\1\2", None], {"schema": {"a": ((2,), "uint8")}, "fill": {"a": 0}}, [[1, 2], [0, 0]]),
    ],
)
def test_nulls_fill_and_schema(opened, values, options, expected):
    np.testing.assert_equal(rows(opened({"a": values}, **options))["a"], expected)


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        ([1, None], {}, r"null in 'a'. Pass fill={'a': value}"),
        (["x", None], {}, r"fill={'a': ''}"),
        ([[1], [], None], {}, r"null.*fill={'a': \[\]}"),
        ([[1.0], [], None], {}, r"null.*fill={'a': \[\]}"),
        ([[1], [], [None]], {}, r"null.*fill="),
        (
            [[1, None], None],
            {"fill": {"a": []}},
            "row 0 .*inside a list.*fill={'a': value}.*float64",
        ),
        ([[["x"]], [None]], {}, r"null.*fill={'a': ''}"),
        ([1, None], {"fill": {"a": []}}, "row 1 of 'a' is null.*Give one value"),
        ([[[1], [2, 3]]], {}, "only the outer one may vary"),
        ([1, 300], {"schema": {"a": "uint8"}}, "row 1 of 'a' holds 300"),
        ([[1], [2, 3]], {"schema": {"a": ((1,), "int64")}}, "row 1 of 'a' has 2 values"),
    ],
)
def test_what_does_not_fit_is_named(opened, values, options, message):
    with pytest.raises(DataError, match=message):
        rows(opened({"a": values}, **options))


def test_keys_rename_reserved_names_and_leave_out_bad_columns(opened):
    columns = {"index": [4, 5], "mask": [1, 0], "holes": [1, None], "deep": [[[1], []], []]}
    with pytest.raises(DataError, match=r"'index'.*Rename it"):
        opened(columns)
    assert rows(opened(columns, {"at": "index", "m": "mask"})) == {"at": [4, 5], "m": [1, 0]}


def test_one_odd_list_in_the_last_shard_makes_a_column_ragged(sharded):
    lists = [[1, 2]] * 98 + [[1], [1, 2, 3]]  # Every row group has two items a row.
    source = sharded([pa.table({"a": [[1, 2]] * 9}), pa.table({"a": lists})])
    assert source.schema["a"].shape == (None,)
    assert rows(source)["a"][9:] == lists


def test_shards_that_disagree_are_named_with_the_way_out(sharded):
    tables = [pa.table({"a": [1], "b": ["x"]}), pa.table({"a": [0.5], "c": [3]})]
    with pytest.raises(DataError, match=r"int64 in .*/0\..*float64 in .*/1\..*schema="):
        sharded(tables, ["a"])
    with pytest.raises(DataError, match=r"/1\.\w+ has no column 'b'"):
        sharded(tables, ["b"])
    source = sharded(tables, schema={"a": "float32"}, fill={"b": "", "c": 0})
    assert rows(source) == {"a": [1, 0.5], "b": [b"x", b""], "c": [0, 3]}
    assert rows(sharded(tables, ["c"], fill={"c": 0})) == {"c": [0, 3]}
    times = [pa.table({"a": pa.array([1], pa.timestamp(unit))}) for unit in ("ms", "us")]
    with pytest.raises(DataError, match=r"timestamp\[ms\].*timestamp\[us\]"):
        sharded(times, schema={"a": "int64"})


def test_shards_may_differ_in_order_width_of_offsets_and_columns_of_nulls(sharded):
    first = pa.table({"a": ["x"], "b": pa.nulls(1), "c": pa.nulls(1)})
    second = pa.table({"c": [[1, 2]], "b": [3], "a": pa.array(["y"], pa.large_string())})
    source = sharded([first, second], fill={"b": 0, "c": 9})
    assert rows(source) == {"a": [b"x", b"y"], "b": [0, 3], "c": [[9, 9], [1, 2]]}


@given(
    st.lists(st.none() | st.lists(st.none() | st.integers(0, 9), max_size=3), min_size=1),
    st.sampled_from([*FILES, "table"]),
    st.randoms(),
)
def test_any_rows_of_lists_with_nulls_are_read_in_any_order(tmp_path_factory, lists, form, random):
    table = pa.table({"a": pa.array(lists, pa.large_list(pa.int8()))})
    cut = random.randint(0, len(lists))
    source = open_as(form, tmp_path_factory.mktemp("t"), [table[:cut], table[cut:]], fill={"a": -1})
    lengths = {len(row) for row in lists if row is not None}
    width = lengths.pop() if len(lengths) == 1 else 0
    assert source.schema["a"].shape == (width or None,)
    filled = [[None] * (width or 1) if row is None else row for row in lists]
    wanted = random.choices(range(len(lists)), k=6)
    found = [row.tolist() for row in source.read(wanted)["a"]]
    assert found == [[-1 if item is None else item for item in filled[row]] for row in wanted]


@st.composite
def nested(draw, sizes):
    """A value in lists of those sizes, where None varies. Any of them may be null."""
    if not draw(st.integers(0, 3)):
        return None
    if not sizes:
        return draw(st.integers(0, 9))
    count = sizes[0] or draw(st.integers(0, 3))
    return [draw(nested(sizes[1:])) for _ in range(count)]


@given(st.data(), st.sampled_from([*FILES, "table"]), st.sampled_from([None, 3]), st.booleans())
def test_nulls_at_any_level_are_filled(tmp_path_factory, data, form, outer, in_struct):
    def filled(value, sizes):
        if not sizes:
            return -1 if value is None else value
        return [filled(item, sizes[1:]) for item in ([None] * sizes[0] if value is None else value)]

    full = [[[1, 2]] * 2] * 3
    values = [*data.draw(st.lists(nested([outer, 2, 2]))), full, *([] if outer else [[]])]
    column = [value and {"b": value} for value in values] if in_struct and outer else values
    source = open_as(
        form,
        tmp_path_factory.mktemp("t"),
        [pa.table({"a": column})],
        fill={"a/b" if in_struct and outer else "a": -1},
    )
    assert list(rows(source).values()) == [[filled(v, [outer or 1, 2, 2]) for v in values]]


EMPTY = {
    "untyped nulls": pa.nulls(2),
    "nulls as pandas types them": pa.nulls(2, pa.float64()),
    "nulls of text": pa.nulls(2, pa.string()),
    "untyped lists": pa.array([[], []]),
    "lists of another type": pa.array([[], None], pa.list_(pa.bool_())),
}


@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize("empty", EMPTY)
@pytest.mark.parametrize("values", [[[1, 2], [3, 4]], [["x"], []], [[[0.5, 1]], []]], ids=str)
def test_lists_may_be_empty_in_a_whole_shard(sharded, values, empty, first):
    tables = [pa.table({"a": EMPTY[empty]}), pa.table({"a": values})][:: 1 if first else -1]
    found = rows(sharded(tables, fill={"a": []}))["a"]
    assert found == right({"a": [[], [], *values] if first else [*values, [], []]})["a"]


@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize("empty", list(EMPTY)[:3])
@pytest.mark.parametrize(("value", "fill"), [(7, -1), (b"x", b""), (True, False)])
def test_values_may_be_null_in_a_whole_shard(sharded, value, fill, empty, first):
    step = 1 if first else -1
    tables = [pa.table({"a": EMPTY[empty]}), pa.table({"a": [value]})][::step]
    assert rows(sharded(tables, fill={"a": fill}))["a"] == [fill, fill, value][::step]
    with pytest.raises(DataError, match=r"has a null in 'a'. Pass fill="):
        sharded(tables)


@pytest.mark.parametrize("step", [1, -1])
def test_structs_may_be_empty_in_a_whole_shard(sharded, step):
    empty = {"meta": [None], "objects": [[]], "image": [None]}
    full = {
        "meta": [{"size": {"w": 0.5}}],
        "objects": [[{"box": [1, 2], "name": "a"}]],
        "image": [{"bytes": b"png", "path": "a.png"}],
    }
    tables = [pa.table(empty), pa.table(full)][::step]
    expected = {
        "meta/size/w": [NAN, 0.5],
        "objects/box": [[], [[1, 2]]],
        "objects/name": [[], [b"a"]],
        "image": [b"", b"png"],
    }
    found = rows(sharded(tables, fill={"image": ""}))
    np.testing.assert_equal(found, {name: values[::step] for name, values in expected.items()})
    assert rows(sharded(tables, "image/path", fill={"image/path": ""})) == {
        "image/path": [b"", b"a.png"][::step]
    }


def test_a_shard_that_lacks_a_column_of_pairs_may_have_empty_rows_for_it(sharded):
    tables = [pa.table({"n": [0], "a": [[1, 2]]}), pa.table({"n": [1]})]
    assert rows(sharded(tables, fill={"a": []}))["a"] == [[1, 2], []]


@pytest.mark.parametrize("form", ["file", "stream", "parquet", "table"])
def test_what_polars_writes_is_read(tmp_path, form):
    pl = pytest.importorskip("polars")
    words = ["owl", None, "a text too long to lie in its view", ""] * 3
    lists = [[word, "x"] if word != "" else None for word in words]
    frame = pl.DataFrame(
        {
            "text": words,
            "kind": pl.Series(words, dtype=pl.Categorical),
            "enum": pl.Series(words, dtype=pl.Enum(sorted(set(words) - {None}))),
            "texts": lists,
            "kinds": pl.Series(lists, dtype=pl.List(pl.Categorical)),
            "pairs": pl.Series(lists, dtype=pl.Array(pl.String, 2)),
            "in": [{"text": word} for word in words],
        }
    )
    writers = {"file": frame.write_ipc, "stream": frame.write_ipc_stream}
    writers.get(form, frame.write_parquet)(tmp_path / "a")
    flat, deep = ["text", "kind", "enum", "in/text"], ["texts", "kinds", "pairs"]
    read = from_parquet if form == "parquet" else from_arrow
    source = read(
        frame if form == "table" else tmp_path / "a", fill=dict.fromkeys(flat + deep, "?")
    )
    words = ["?" if word is None else word for word in words]
    lists = [[word, "x"] if word else ["?", "?"] for word in words]
    check_source(source, right(dict.fromkeys(flat, words) | dict.fromkeys(deep, lists)))


def test_from_path_knows_a_stream_that_polars_wrote(tmp_path):
    pytest.importorskip("polars").DataFrame({"x": [3, 4]}).write_ipc_stream(tmp_path / "a")
    assert rows(from_path(tmp_path / "a"))["x"] == [3, 4]


def test_views_are_read_inside_dictionaries_and_runs(tmp_path):
    words = pa.array(["a", None, "b" * 20], pa.string_view())
    lists, picks = pa.ListArray.from_arrays([0, 2, 3], words), pa.array([1, None, 0, 1])
    table = pa.table(
        {
            "lists": pa.DictionaryArray.from_arrays(picks, lists),
            "runs": pa.RunEndEncodedArray.from_arrays([1, 2, 4], words),
        }
    )
    expected = {
        "lists": [["b" * 20], [""], ["a", ""], ["b" * 20]],
        "runs": ["a", "", *["b" * 20] * 2],
    }
    for form in ("arrow", "table"):
        source = open_as(form, tmp_path, [table], fill=dict.fromkeys(expected, ""))
        check_source(source, right(expected))
