"""The `.towerfeed-index` folders of release 09bda0f are used, and give what a first pass gives.

An index that is built again gives the same rows, so the tests add a mark to each stored one.
Whatever then reaches an empty cache without the mark was built again.
"""

import json
import os

import pytest
import xxhash

from tests.release import observe
from tests.release.r09bda0f.files import INDEX, copy
from tests.release.r09bda0f.sources import INDEXED
from tests.release.recordings import recorded
from towerfeed import Feed

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
RECORDED = recorded("09bda0f", "cases")
SIGNATURE, MARK = b"towerfeed index 1\n", b"stored by the release"
# There the command stopped at the first null, before it had looked at a list column.
WHOLLY_INDEXED = [name for name in INDEXED if name != "parquet_gaps"]


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TOWERFEED_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def built_again(cache):
    return [path.name for path, content in contents(cache).items() if MARK not in content]


def parts(index):
    """[facts, the arrays' layout, sample, the file's size and time, its own time], and arrays."""
    line, arrays = index.read_bytes()[len(SIGNATURE) + 16 :].split(b"\n", 1)
    return json.loads(line), arrays


def mark(index):
    head, arrays = parts(index)
    if "rows" in head[0]:
        head[0]["mark"] = MARK.decode()
    else:  # That of a Parquet column takes no further fact.
        head[1].append(["mark", "|u1", len(MARK)])
        arrays += MARK
    body = json.dumps(head).encode() + b"\n" + arrays
    index.write_bytes(SIGNATURE + xxhash.xxh3_128_digest(body) + body)


def restore_times(index):
    """As `cp -a` or `rsync -a` leaves them, which git does not."""
    *_, file_time, own_time = parts(index)[0]
    os.utime(index.parents[1] / index.name.rpartition(".")[0], ns=(int(file_time),) * 2)
    os.utime(index, ns=(own_time,) * 2)


@pytest.mark.parametrize("name", INDEXED)
def test_a_stored_index_gives_the_released_stream_and_is_left_alone(files, cache, name):
    root, was = files.with_name("indexed"), RECORDED[name]["training"]
    before = contents(root / name / INDEX)
    observe.assert_as_recorded(
        observe.stream(Feed(INDEXED[name](root), 8, seed=7), was["state"]), was
    )
    assert before and contents(root / name / INDEX) == before


@pytest.mark.parametrize("times", ["new", "kept"])
@pytest.mark.parametrize("name", WHOLLY_INDEXED)
def test_a_copys_index_is_not_built_again(files, cache, tmp_path, name, times):
    folder = copy(files.with_name("indexed") / name, tmp_path / name)
    for index in (folder / INDEX).iterdir():
        mark(index)
        if times == "kept":
            restore_times(index)
    assert len(INDEXED[name](tmp_path)) == RECORDED[name]["rows"]
    assert not built_again(cache)


@pytest.mark.parametrize("name", INDEXED)
def test_building_an_index_is_noticed(files, cache, name):
    INDEXED[name](files)
    assert built_again(cache)
