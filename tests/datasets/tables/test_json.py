import gzip
import itertools
import json
import pickle
import re
import shutil
import warnings

import numpy as np
import pyarrow as pa
import pytest

from benchmarks.server import serving
from tests.builders import save
from tests.contract import check_source, rows_of
from tests.memory import peak_below
from tests.support import ROOT
from tests.table_files import right, rows, write_parquet
from towerfeed import DataError, Feed, from_json, from_parquet
from towerfeed.datasets.tables import json as json_files
from towerfeed.datasets.tables import json_runs, unpacking

ROWS = [
    {"text": 'é "a" \\', "n": 1, "x": 1, "m": [{"role": "user", "to": {"id": 3}}]},
    {"text": "2020-01-01", "n": -(2**63), "x": 0.5, "m": []},
    {"text": "}, {\n]\u2028😀", "n": 2**53 + 1, "x": -2, "m": [{"role": "", "to": {"id": 4}}] * 2},
]
CLEAN = right(
    {
        "text": [row["text"] for row in ROWS],
        "n": [1, -(2**63), 2**53 + 1],
        "x": [1.0, 0.5, -2.0],
        "m/role": [["user"], [], ["", ""]],
        "m/to/id": [[3], [], [4, 4]],
    }
)


def lines(items, end="\n", **options):
    return "".join(json.dumps(item, **options) + end for item in items).encode()


def zstd(data):
    return pa.compress(data, "zstd", asbytes=True)


SAVED = {
    "lines": lines,
    "utf-8": lambda items: lines(items, ensure_ascii=False),
    "windows": lambda items: json_runs.BOM + lines(items, "\r\n"),
    "blank lines": lambda items: b"\n \n" + lines(items, "\n\t\r\n\n"),
    "no last newline": lambda items: lines(items)[:-1],
    "other order": lambda items: lines(items[:1]) + lines(items[1:], sort_keys=True),
    "joined": lambda items: json_runs.BOM + lines(items[:1]) + json_runs.BOM + lines(items[1:]),
    "array": lambda items: json.dumps(items).encode(),
    "indented": lambda items: b"\n" + lines([items], indent=4).replace(b"\n", b"\r\n"),
    "gzip members": lambda items: gzip.compress(lines(items)[:9]) + gzip.compress(lines(items)[9:]),
    "zstd frames": lambda items: zstd(lines(items)[:9]) + zstd(lines(items)[9:]),
    "pzstd": lambda items: b"P*M\x18\4\0\0\0" + bytes(4) + zstd(lines(items)),
    "zstd array": lambda items: zstd(json_runs.BOM + lines([items], indent=1)),
}


def documents(count):
    return [{"id": n, "text": "word " * (n * 7 % 400)} for n in range(count)]


@pytest.fixture
def opened(tmp_path):
    def open_content(content, *arguments, warns=None, **options):
        path = save(tmp_path / "t.json", content if isinstance(content, bytes) else lines(content))
        with pytest.warns(match=warns) if warns else warnings.catch_warnings(action="error"):
            (source := from_json(path, *arguments, **options)).read([0])
        return source

    return open_content


@pytest.fixture(params=[None, 7])
def any_runs(request, monkeypatch):
    """With tiny runs, Arrow judges every row but the first."""
    if request.param:
        monkeypatch.setattr(json_runs, "RUN_BYTES", request.param)
        monkeypatch.setattr(json_runs, "_FIRST_BYTES", request.param)


@pytest.mark.parametrize("way", SAVED)
def test_however_rows_are_saved_they_give_the_clean_result(opened, any_runs, way):
    assert rows(opened(SAVED[way](ROWS))) == CLEAN


@pytest.mark.filterwarnings("ignore:.*lanes")
def test_however_rows_are_saved_they_give_the_recorded_stream(opened):
    for saved in SAVED.values():
        source = opened(saved(documents(300)))
        assert source.access.units.tolist() == [0, 60, 120, 180, 240, 300]
        assert source.row_bytes == 1021 and not source.access.sequential
        feed = Feed(source, 4, seed=1, lanes=2, shuffle_bytes=2**17)
        assert rows_of(feed, 3)["id"] == [80, 88, 168, 159, 91, 72, 151, 172, 100, 106, 160, 179]


def test_the_units_are_those_of_the_docs(tmp_path):
    page = (ROOT / "docs/reference/json.md").read_text()
    exec(re.findall(r"(?s)```python\n(def size.*?)```", page)[0], names := {})
    files = [documents(4500), documents(300) + ROWS, documents(4500), [{"text": "a" * 2**18}] * 2]
    packed = [False, True, True, False]
    for number, (items, pack) in enumerate(zip(files, packed, strict=True)):
        save(tmp_path / f"{number}.jsonl", (zstd if pack else bytes)(lines(items)))
    assert from_json(tmp_path, "text").access.units.tolist() == names["units"](files, packed)
    assert json_files._PACKED_UNIT_BYTES == 2**26


def test_the_columns_are_those_of_parquet(opened, tmp_path):
    items = [
        {"a": {"b": n, "c": [n, 1.5]}, "l": [[n, n]] * n, "s": ["x"] * n, "f": None, "t": n > 1}
        | ({"g": 0.5, "k": 7, "r": [1] * n} if n else {"g": None, "k": None, "r": None})
        for n in range(4)
    ]
    path = write_parquet(tmp_path / "t.parquet", pa.Table.from_pylist(items))
    short = [
        {key: value for key, value in item.items() if key == "f" or value is not None}
        for item in items
    ]
    for options in (
        {"fill": {"k": -1, "r": []}},
        {"keys": {"z": "a/c", "l": "l"}, "schema": {"z": "float32", "l": ((None,), "int8")}},
        {"keys": ["f", "r"], "fill": {"f": "", "r": 9}},
    ):
        ours, theirs = opened(short, **options), from_parquet(path, **options)
        assert ours.schema == theirs.schema
        np.testing.assert_equal(rows(ours), rows(theirs))


def test_all_files_decide_a_column_and_a_missing_key_names_its_line(tmp_path, any_runs):
    save(tmp_path / "0.jsonl", lines([{"x": 1, "s": "a", "l": [1]}] * 3))
    save(tmp_path / "1.jsonl", lines([{"x": 1, "s": "b", "l": []}] * 3 + [{"x": 0.5, "l": [2]}]))
    save(tmp_path / "2.json", b" [ ] ")
    with pytest.raises(DataError, match=r"1\.jsonl, line 4 has a null in 's'.*fill=\{'s': ''\}"):
        from_json(tmp_path, keys="s")
    assert rows(from_json(tmp_path, fill={"s": ""})) == right(
        {"x": [1] * 6 + [0.5], "s": [*"aaabbb", ""], "l": [[1]] * 3 + [[]] * 3 + [[2]]}
    )


@pytest.mark.parametrize(
    ("values", "expected", "advised"),
    [
        (["a", None], [b"a", b""], [b"a", b""]),
        ([3, None], [3.0, np.nan], [3, 0]),
        ([True, None], [1.0, np.nan], [True, False]),
        ([2**53 + 1, None], [b"9007199254740993", b"null"], [2**53 + 1, 0]),
        ([[1, 2], None], [[1, 2], []], [[1, 2], []]),
        ([[0.5], [], None], [[0.5], [], []], [[0.5], [], []]),
        ([["a", None]], [[b'"a"', b"null"]], [[b"a", b""]]),
        ([1, "a", None], [b"1", b'"a"', b"null"], [b"1", b"a", b""]),
        ([2**64, 1], [b"18446744073709551616", b"1"], [2.0**64, 1]),
    ],
)
def test_a_null_warns_when_it_is_read_and_the_advice_works(tmp_path, values, expected, advised):
    items = [{"id": 7} | ({} if value is None else {"v": value}) for value in values]
    path = save(tmp_path / "t.jsonl", lines(items))
    with warnings.catch_warnings(action="error"):
        source = from_json(path)
        assert next(iter(Feed(source.select("id"), 1, seed=1)))["id"] == [7]
    with pytest.warns(match=r"t\.jsonl, line \d: 'v'") as said:
        np.testing.assert_equal(rows(source)["v"], expected)
    options = eval(f"dict({str(said[0].message).rpartition('pass ')[2][:-1].replace(' and', ',')})")
    with warnings.catch_warnings(action="error"):
        assert rows(from_json(path, **options))["v"] == advised


def test_keys_that_arrow_would_lose_are_read(opened, any_runs):
    assert rows(opened([{"o": {"a\0": 2}}] * 2)) == {"o/a\0": [2, 2]}
    assert rows(opened(b'{"\\udc00": 0.5}\n' * 2, warns="surrogate")) == {"\ufffd": [0.5, 0.5]}


def test_keys_that_batches_have_themselves_are_renamed(opened):
    found = rows(opened([{"index": 1, "stored_index": 2, "mask": 3}]))
    assert found == {"stored_stored_index": [1], "stored_index": [2], "stored_mask": [3]}


@pytest.mark.parametrize("indent", [None, 2])
def test_a_file_that_describes_its_folder_is_skipped(tmp_path, indent):
    save(tmp_path / "train.json", lines([{"id": 1, "text": "a"}] * 2))
    save(tmp_path / "last.json", lines([{"id": 2, "text": "b"}]))
    save(tmp_path / "info.json", json.dumps({"id": 0, "rows": 3}, indent=indent).encode())
    with pytest.warns(match="Skipped 1 .* info.json"):
        assert rows(from_json(tmp_path)) == {"id": [2, 1, 1], "text": [b"b", b"a", b"a"]}


@pytest.mark.parametrize(
    ("values", "warns"),
    [
        (["a", "b", 1, None], "line 3: 'v' changes its type from string to int"),
        ([1, 1.5, True], "line 3: .* from int to bool"),
        ([[1], {"a": 1}], "from list to object"),
        ([1, 2**64], "too large"),
        ([-1, 2**63], "too large"),
        ([0.5, 0.5, 2**53 + 1], "too large"),
        ([{}, {}], None),
        ([[{"a": 1}], None], None),
        ([dict.fromkeys(map(str, range(n, 1001, 3)), n) for n in range(3)], None),
    ],
)
def test_what_fits_no_column_stays_json_text(opened, any_runs, values, warns):
    source = opened([{"v": value} for value in values], warns=warns)
    assert rows(source) == {"v": [json.dumps(value).encode() for value in values]}


def test_the_advice_for_mixed_types_works(opened):
    items = [{"v": "1"}, {"v": 2}, {}]
    opened(items, warns=re.escape("pass schema={'v': bytes} and fill={'v': ''}"))
    assert rows(opened(items, schema={"v": bytes}, fill={"v": ""})) == {"v": [b"1", b"2", b""]}
    assert rows(opened(items, schema={"v": "int8"}, fill={"v": 0})) == {"v": [1, 2, 0]}
    quoted, plain = opened(items[:2], warns="JSON"), opened(items[:2], schema={"v": bytes})
    assert quoted.fingerprint != plain.fingerprint


def test_every_option_enters_the_content_key(tmp_path):
    path = save(tmp_path / "t.jsonl", lines([{"v": "1", "x": 0.5}, {"v": 2}]))
    choices = [{}, {}, {"keys": ["v"]}, {"schema": {"v": bytes}}, {"fill": {"x": 0}}]
    with pytest.warns(match="JSON text"):  # of the column that `keys` names
        keys = [from_json(path, **options).content_key() for options in choices]
    assert keys[0] == keys[1] and len(set(keys)) == 4


@pytest.mark.parametrize(
    ("values", "options", "expected"),
    [
        ([2**64, 0.5], {"schema": {"v": "float64"}}, {"v": [2.0**64, 0.5]}),
        ([[[1], [2, 3]], []], {}, {"v": [[b"[1]", b"[2, 3]"], []]}),
        ([[[1], [2, 3]], []], {"schema": {"v": ((None,), "int8")}}, {"v": [[1, 2, 3], []]}),
        ([[{"a": 1}], None], {"fill": {"v/a": []}}, {"v/a": [[1], []]}),
        ([[{"a": 1}], None], {"fill": {"v": "[]"}}, {"v": [b'[{"a": 1}]', b"[]"]}),
        ([[{"o": {"a": 1, "b": 2}}, {"o": {"a": 3}}]], {"keys": "v/o/a"}, {"v/o/a": [[1, 3]]}),
    ],
)
def test_options_make_plain_columns_of_json_text(opened, values, options, expected):
    assert rows(opened([{"v": value} for value in values], **options)) == expected


def test_a_chat_with_tools_loses_nothing(opened):
    call = [{"function": {"name": "f", "arguments": {"b": 1, "a": 2}}}]
    parts = [{"type": "text", "text": "Hi"}]
    chats = [
        {"messages": [{"role": "user", "content": parts}]},
        {"messages": [{"role": "user", "content": "?"}, {"role": "assistant", "tool_calls": call}]}
        | {"tools": [{"name": "f", "parameters": {"b": {}, "a": {}}}]},
    ]
    found = rows(opened(chats, warns="'messages/content' changes its type"))
    assert found == right(
        {
            "messages/role": [["user"], ["user", "assistant"]],
            "messages/content": [[json.dumps(parts)], ['"?"', "null"]],
            "messages/tool_calls": [["null"], ["null", json.dumps(call)]],
            "tools": ["null", json.dumps(chats[1]["tools"])],
        }
    )
    whole = rows(opened(chats, ["messages"]))["messages"]
    assert list(map(json.loads, whole)) == [chat["messages"] for chat in chats]


def test_a_key_that_some_items_of_a_list_lack_is_json_text_or_filled(opened):
    items = [{"m": [{"name": "a"}, {}]}]
    assert rows(opened(items, warns="null or missing")) == {"m/name": [[b'"a"', b"null"]]}
    assert rows(opened(items, fill={"m/name": ""})) == {"m/name": [[b"a", b""]]}


def test_odd_values_are_read_as_python_reads_them(opened, any_runs):
    numbers = b"0.5 NaN -Infinity 1e400 1e300 -0 0.1234567890123456789012".split()
    found = rows(opened(b"".join(b'{"x":%s,"u":%d}\n' % (x, 2**64 - 1) for x in numbers)))
    np.testing.assert_equal(found["x"][:5], [0.5, np.nan, -np.inf, np.inf, 1e300])
    assert found["x"][5:] == [0, 0.1234567890123456789012] and found["u"] == [2**64 - 1] * 7
    content = b'{"s":"\\\\ud800\\u0000"}\n{"s":"\\ud83d\\ude00"}\n{"s":"\\udc00a\\ud800"}\n'
    source = opened(content, warns="line 3: .* surrogate")
    assert rows(source) == right({"s": ["\\ud800\0", "😀", "\ufffda\ufffd"]})
    source = opened(b'{"s":"a"}\n{"s":"b","s":"c"}\n', warns="line 2: .* key twice")
    assert rows(source) == {"s": [b"a", b"c"]}


@pytest.mark.parametrize(
    ("third", "message"),
    [
        (b'{"a": 1', "not JSON"),
        (b'{"a": 1} {"a": 1}', "Extra data"),
        (b'{"a": 1},', "no comma after it"),
        (b'{\n"a": 1}', "jq -c"),
        (b'{"a": 1}\r{"a": 1}', "CR alone"),
        (b'{"a": 01}', "not JSON"),
        (b'{"a": 1, "x": Inf}', "not JSON"),
        (b'{"s": "a\tb"}', "control character"),
        (b'{"s": "\xe9"}', "0xe9 is not UTF-8"),
        (b'{"s": "\xed\xa0\x80"}', "not UTF-8"),
        (b"null", "not an object"),
        (b"[1]", "not an object"),
        (b'{"a": ' + bytes(600), "zeros follow"),
        (b'{"a": %s}' % (b"1" * 5000), "too many digits"),
        (b'{"d": %s}' % (b"[" * 64 + b"]" * 64), "over 64 levels"),
        (b'{"d": %s}' % (b"[" * 5000 + b"]" * 5000), "over 64 levels"),
        (lines([dict.fromkeys(range(5000), 0)]), "over 4,096 keys"),
    ],
)
def test_a_broken_line_is_named(opened, any_runs, third, message):
    good = b'{"a": 1, "s": "", "x": 0.5}\n{}\n'
    with pytest.raises(DataError, match=rf"t\.json, line 3: .*{message}"):
        opened(good + third + b"\n" + good)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'[{"a": 1},\n{"a":\n x}]', "line 3: this is not JSON"),
        (b'[{"a": 1},\n{"a": 1}\n{"a": 1}]', "line 3: .*Extra data"),
        (b'[{"a": 1},\n\n,{"a": 1}]', "line 3: .*comma too many"),
        (b'[{"a": 1},\n]', "line 2: .*comma too many"),
        (b'[,{"a": 1}]', "line 1: .*comma too many"),
        (b'[{"a": 1},\n{"a": 1}', "line 2: .*cut short"),
        (b'[{"a": 1}}', "line 1: more follows"),
        (b'[{"a": 1}]\n\n[{"a": 1}]', "line 3: more follows"),
        (b'[{"a": 1}]\n' + bytes(99), "line 2: zeros follow"),
        (b'[{"s": "a\nb"}]', "line 1: .*control character"),
        (b"[1, 2]", "line 1: '1' is not an object"),
        ('{"a": 1}'.encode("utf-16"), "UTF-16"),
        (b"[]", "no rows"),
        (b"{}", "no columns"),
        (b'{"a/b": 1, "a": {"b": 2}}', "two columns of that name"),
        (b"PAR1....", "from_parquet"),
        (b"\x28\xb5\x2f\xfd\x00\xa8\x09\x00\x00{", "zstd -d --long=31"),
    ],
)
def test_a_broken_file_is_named(opened, any_runs, content, message):
    with pytest.raises(DataError, match=message) as raised:
        opened(content)
    assert "t.json" in str(raised.value)


@pytest.mark.parametrize("way", ["lines", "array", "gzip members", "zstd frames"])
def test_a_cut_or_zero_filled_file_is_an_error(opened, way):
    content = SAVED[way](ROWS)
    for kept in (len(content) // 2, len(content) - 3):
        for rest in (b"", bytes(len(content) - kept), bytes(4096)):
            if (content[:kept] + rest).startswith(content) and len(rest) < 4096:
                continue  # gzip ends in zeros itself.
            with pytest.raises(DataError, match=r"t\.json.*(cut|zeros|not JSON)"):
                opened(content[:kept] + rest)


def test_a_row_may_span_runs_up_to_the_limit(opened, monkeypatch):
    items = [{"s": "a"}, {"s": "b" * 2**21}, {"s": "c"}]
    for way in ("lines", "array"):
        assert list(map(len, rows(opened(SAVED[way](items)))["s"])) == [1, 2**21, 1]
    monkeypatch.setattr(json_runs, "MAX_ROW_BYTES", 2**20)
    with pytest.raises(DataError, match="line 2: a row is over"):
        opened(items)


def test_the_contract_holds_locally_and_remotely(tmp_path, monkeypatch):
    monkeypatch.setattr(json_runs, "RUN_BYTES", 2**14)
    items = documents(90)
    for number, way in enumerate(("lines", "indented", "gzip members", "zstd array")):
        save(tmp_path / f"{number}.json", SAVED[way](items))
    source = from_json(tmp_path)
    with serving(tmp_path) as server:
        remote = from_json(server.url + "/{0..3}.json")
        assert remote.fingerprint == source.fingerprint and rows(remote) == rows(source)
    check_source(source, right({key: [item[key] for item in items] * 4 for key in items[0]}))
    assert source.origin(90) == str(tmp_path / "1.json")
    source = from_json(tmp_path)  # A feed has loaded the other.
    save(tmp_path / "0.json", lines(items[::-1]))
    with pytest.raises(DataError, match=r"0\.json.* changed"):
        source.read([0])


@pytest.mark.parametrize("way", ["gzip members", "zstd array"])
def test_a_compressed_file_is_read_forward_once_in_little_memory(tmp_path, monkeypatch, way):
    monkeypatch.setattr(json_files, "_PACKED_UNIT_BYTES", 2**20)
    path = save(tmp_path / "t", SAVED[way]([{"s": f"{n:05}" * 1000} for n in range(5000)]))
    opens, unpacked = [], unpacking.unpacked
    monkeypatch.setattr(unpacking, "unpacked", lambda *a: opens.append(a) or unpacked(*a))
    from_json(save(tmp_path / "first", lines(ROWS))).read([0])  # so that all has been imported
    with peak_below(10 * 2**20):
        source = from_json(path)
        units = source.access.units
        for first, stop in itertools.pairwise(units):
            assert source.read(range(first, stop))["s"][-1] == b"%05d" % (stop - 1) * 1000
    assert len(opens) == 1 and len(units) == 25 and source.access.sequential
    assert len(pickle.dumps(source)) < 8000
    monkeypatch.setattr(unpacking, "_FAR_BYTES", 2**20)
    with pytest.warns(match="out of order"):
        assert source.read([2000])["s"][0][:5] == b"02000"


def test_a_stored_index_keeps_opening(tmp_path, monkeypatch):
    folder = shutil.copytree(
        ROOT / "tests/fixtures/json_1", tmp_path / "a", copy_function=shutil.copy
    )
    monkeypatch.setattr(json_files, "_index", None)
    source = from_json(folder)
    assert rows(source) == {name: values * 3 for name, values in CLEAN.items()}
    assert source.fingerprint == "c6930f717f1575681b7f884c68a00f8d"
