"""from_json against the standard library's parser."""

import gzip
import json
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.table_files import rows
from towerfeed import DataError
from towerfeed.datasets.tables import json_runs
from towerfeed.datasets.tables.json import _index, from_json
from towerfeed.datasets.tables.json_fields import Survey
from towerfeed.inputs.columns.schema import Role
from towerfeed.inputs.files.files import File

TEXT = st.text('"\\{}[],:\n\r\0 aé😀', max_size=5)
SCALARS = [TEXT, st.booleans(), st.integers(-9, 9), st.integers(), st.floats(allow_nan=False)]
KEYS = st.sampled_from(["a", "b", 'é"'])
ANY = st.recursive(
    st.one_of(st.none(), *SCALARS),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner),
    max_leaves=5,
)
# Strategies of values that mostly agree, as a column's do.
KINDS = st.recursive(
    st.sampled_from([*SCALARS, st.none(), st.integers(-9, 9) | st.floats(-9, 9), ANY]),
    lambda inner: st.one_of(
        inner.map(lambda kind: kind | st.none()),
        inner.map(lambda kind: st.lists(kind, max_size=2)),
        st.dictionaries(KEYS, inner, min_size=1).map(st.fixed_dictionaries),
        st.dictionaries(KEYS, inner).map(lambda kinds: st.fixed_dictionaries({}, optional=kinds)),
    ),
    max_leaves=4,
)
TABLES = KINDS.flatmap(
    lambda kind: st.lists(st.fixed_dictionaries({"v": kind}), min_size=2, max_size=8)
)


def saved(items, in_array):
    text = json.dumps(items, indent=1) if in_array else "\n".join(map(json.dumps, items))
    return text.encode()


def runs_of(size):
    return mock.patch.multiple(json_runs, RUN_BYTES=size, _FIRST_BYTES=max(size, 4))


def agrees(found, value, path, is_json):
    """Whether a column's row is what lies at `path` in a parsed value."""
    if isinstance(found, list):
        while path and isinstance(value, dict):
            value, path = value.get(path[0]), path[1:]
        if value is None:  # An empty list, or one of NaN
            return all(agrees(item, None, [], is_json) for item in found)
        pairs = zip(found, value, strict=True)
        return all(agrees(item, inner, path, is_json) for item, inner in pairs)
    for key in path:
        value = (value or {}).get(key)
    if is_json:
        return found == json.dumps(value, ensure_ascii=False).encode()
    if isinstance(found, bytes):
        return found == ("" if value is None else value).encode()
    return found != found if value is None else found == value


def paths_in(value, path=""):
    if isinstance(value, dict):
        return {p for key, inner in value.items() for p in paths_in(inner, f"{path}{key}/")}
    if isinstance(value, list):
        return {p for inner in value for p in paths_in(inner, path)}
    return {path}


def assert_holds(source, items):
    for name, found in rows(source).items():
        is_json = source.schema[name].role is Role.JSON
        assert all(
            agrees(*pair, name.split("/"), is_json) for pair in zip(found, items, strict=True)
        )
    names = [f"{name}/" for name in source.schema]
    for path in paths_in(items):  # Each lies in a column, or is a null where an object may be.
        assert any(path.startswith(name) or name.startswith(path) for name in names)


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=80)
@given(TABLES, st.booleans(), st.sampled_from([5, 40, 9999]), st.integers(0, 8))
def test_columns_hold_what_python_parses_however_files_are_cut(items, in_array, size, cut):
    with tempfile.TemporaryDirectory() as folder, runs_of(size):
        paths = [Path(folder, name) for name in "abc"]
        for path, part in zip(paths, (items, items[:cut], items[cut:]), strict=True):
            path.write_bytes(saved(part, in_array))
        whole, parts = from_json(paths[0]), from_json(paths[1:])
        assert (whole.schema, whole.row_bytes) == (parts.schema, parts.row_bytes)
        assert_holds(whole, items)
        assert_holds(parts, items)


def indexed(content):
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(content)
        try:
            return _index(File.at(file.name)).facts
        except DataError as error:
            return str(error).replace(file.name, "")


def python_rows(content):
    """None if it is no JSON Lines, or array of objects."""
    try:
        text = content.decode()
        if text.lstrip(" \t\r\n").startswith("["):
            items = json.loads(text)
        else:
            items = [json.loads(line) for line in text.split("\n") if line.strip(" \t\r")]
    except ValueError:
        return None
    return items if all(isinstance(item, dict) for item in items) else None


EDITS = [b"", *(bytes([byte]) for byte in b'"\\{}[],:\n\r\t\0 -0.e\xff'), b"null", b"NaN", b"{}"]


@settings(max_examples=120)
@given(TABLES, st.booleans(), st.integers(0, 999), st.integers(0, 1), st.sampled_from(EDITS))
def test_arrow_and_python_judge_an_edited_file_alike(items, in_array, at, removed, added):
    content = saved(items * 2, in_array)
    at = len(content) - at % len(content)
    content = content[:at] + added + content[at + removed :]
    with runs_of(30):
        found = indexed(content)
        with mock.patch.object(Survey, "_add_by_arrow", return_value=False):
            assert indexed(content) == found
    expected = python_rows(content)
    assert isinstance(found, str) if expected is None else found["rows"] == len(expected)


def test_arrow_takes_all_runs_that_show_nothing_new():
    row = {"s": "a", "n": [1, 2], "m": [{"x": 0.5, "b": True}, {"x": None}], "z": None}
    for in_array in (False, True):
        with runs_of(500), mock.patch.object(Survey, "_limit_keys") as after_python:
            assert indexed(saved([row] * 99, in_array))["rows"] == 99
        assert after_python.call_count == 1


def test_real_files_hold_what_python_parses(shared):
    paths = sorted((shared / "text").glob("*.json*"))
    assert paths
    for path in paths:
        content = path.read_bytes()
        if path.suffix == ".zst":
            content = pa.CompressedInputStream(pa.BufferReader(content), "zstd").read()
        with warnings.catch_warnings(action="error"):
            source = from_json(path)
        assert_holds(
            source, python_rows(gzip.decompress(content) if path.suffix == ".gz" else content)
        )
