import gzip
import json

import numpy as np
import pytest

from tests.shard_files import all_rows, tar
from towerfeed import DataError, from_webdataset


def shard(folder, *notes, pack=bytes):
    members = [(f"{n}.json", json.dumps(note).encode()) for n, note in enumerate(notes)]
    (folder / "0.tar").write_bytes(pack(tar(members)))
    return folder


def test_a_sample_gives_the_first_alternative_that_it_has(tmp_path):
    members = [("a.png", b"P"), ("b.png", b"Q"), ("b.JPG", b"J"), ("c.txt", b"T")]
    (tmp_path / "0.tar").write_bytes(tar(members))
    keys = {"image": "JPG;webp;png"}
    with pytest.raises(DataError, match=r"0.tar, sample 2 \(c\) has no .*fill="):
        all_rows(from_webdataset(tmp_path, keys))
    assert all_rows(from_webdataset(tmp_path, keys, fill={"image": b""})) == {
        "image": [b"P", b"J", b""]
    }
    with pytest.raises(DataError, match="has no column 'gif;webp'"):
        from_webdataset(tmp_path, ["gif;webp"])


def test_a_stored_name_wins(tmp_path):
    (tmp_path / "0.tar").write_bytes(tar([("a.x", b"1"), ("a.x;y", b"2")]))
    assert all_rows(from_webdataset(tmp_path, "x;y")) == {"x;y": [b"2"]}


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_values_in_json_become_columns(tmp_path, pack):
    first = {"Text": "é", "size": {"w": 3}, "a/b": True, "boxes": [[1, 2.5]], "p": 1, "any": 1}
    second = {"Text": "", "size": {"w": 4}, "a/b": False, "boxes": [], "p": 0.5, "any": {"a": "b"}}
    names = ["Text", "size/w", "a/b", "boxes", "p", "any"]
    source = from_webdataset(
        shard(tmp_path, first, second, pack=pack), {n: f"json/{n}" for n in names}
    )
    assert all_rows(source) == {
        "Text": ["é".encode(), b""],
        "size/w": [3, 4],
        "a/b": [True, False],
        "boxes": [[[1, 2.5]], []],
        "p": [1, 0.5],
        "any": [b"1", b'{"a": "b"}'],
    }
    assert [source.schema[n].dtype for n in names[1:5]] == ["int64", "bool", "float64", "float64"]


def test_nulls_are_nan_or_filled_and_never_a_silent_zero(tmp_path):
    shard(tmp_path, {"n": 1, "p": 0.5, "t": "a"}, {"n": None})
    assert np.isnan(all_rows(from_webdataset(tmp_path, "json/p"))["json/p"][1])
    with pytest.raises(DataError, match=r"sample 1 .*'json/n'.*fill="):
        all_rows(from_webdataset(tmp_path, "json/n"))
    source = from_webdataset(tmp_path, {"n": "json/n", "t": "json/t"}, fill={"n": -1, "t": "?"})
    assert all_rows(source) == {"n": [1, -1], "t": [b"a", b"?"]}
    with pytest.raises(DataError, match=r"None of the first samples .*'json/typo'"):
        from_webdataset(tmp_path, "json/typo")


def test_a_later_value_of_another_type_gives_the_schema_that_takes_it(tmp_path):
    shard(tmp_path, *[{"x": 1}] * 70, {"x": 1.5})
    with pytest.raises(DataError, match=r"sample 70 .*schema=\{'x': \(\(\), 'float64'\)"):
        all_rows(from_webdataset(tmp_path, {"x": "json/x"}))
    source = from_webdataset(tmp_path, {"x": "json/x"}, schema={"x": ((), "float64")})
    assert all_rows(source)["x"][-2:] == [1, 1.5]


def test_a_member_that_is_not_json_is_named(tmp_path):
    (tmp_path / "0.tar").write_bytes(tar([("a.json", b"{")]))
    with pytest.raises(DataError, match=r"0.tar, sample 0 holds a.json, which is not JSON"):
        from_webdataset(tmp_path, "json/x")
