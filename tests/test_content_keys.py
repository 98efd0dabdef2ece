"""What every reader promises of the key under which results of its rows are stored."""

import gc
import json
import os
import pickle
import shutil

import numpy as np
import pytest

import towerfeed
from tests import builders
from tests.builders import save
from tests.keyed_sources import READERS, keys_of
from tests.support import ENVIRONMENT, python
from towerfeed import DataError
from towerfeed.inputs.base.errors import UnknownContent
from towerfeed.inputs.files.files import File
from towerfeed.inputs.sources import content

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def statuses(folder):
    return {path: path.stat() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", READERS)
def test_every_option_and_every_rewrite_changes_the_key(tmp_path, name):
    write, open_all = READERS[name]
    write(tmp_path, 0)
    sources, before = open_all(tmp_path), statuses(tmp_path)
    keys = [source.content_key() for source in sources]
    assert len(set(keys)) == len(keys)
    for source in sources:
        source.read([0])
    assert [source.content_key() for source in sources] == keys == keys_of(name, tmp_path)
    if name != "generator":  # It is a lambda.
        assert [each.content_key() for each in pickle.loads(pickle.dumps(sources))] == keys
    del source, sources
    gc.collect()  # HDF5 and LMDB keep their files open.

    for folder in ("db", "r"):
        shutil.rmtree(tmp_path / folder, ignore_errors=True)
    write(tmp_path, 1)
    after = statuses(tmp_path)
    assert sorted(s.st_size for s in after.values()) == sorted(s.st_size for s in before.values())
    assert set(keys_of(name, tmp_path)).isdisjoint(keys)
    gc.collect()
    for path in after.keys() & before.keys():  # As tar, rsync and build tools do.
        os.utime(path, ns=(before[path].st_atime_ns, before[path].st_mtime_ns))
    assert set(keys_of(name, tmp_path)).isdisjoint(keys)


def test_another_process_gets_the_same_keys(tmp_path):
    expected = {}
    for name, (write, _) in READERS.items():
        (tmp_path / name).mkdir()
        write(tmp_path / name, 0)
        expected[name] = keys_of(name, tmp_path / name)
    script = f"""
import json, os
from tests.keyed_sources import READERS, keys_of
os.chdir({str(tmp_path)!r})
print(json.dumps({{name: keys_of(name, os.path.abspath(name)) for name in READERS}}))
"""
    others = {"PYTHONHASHSEED": "7", "TOWERFEED_CACHE": str(tmp_path / "its own")}
    assert json.loads(python("-c", script, env=ENVIRONMENT | others)[0]) == expected


def test_tfds(tmp_path):
    def keys(v):
        shutil.rmtree(tmp_path / "1.0.0", ignore_errors=True)
        kinds = {"x": np.int64, "y": np.int64}
        builders.tfds_folder(tmp_path / "1.0.0", "a", lambda _: kinds, [[{"x": v, "y": v + 2}]])
        options = [None, None, {"x": "x"}, {"x": "y"}]
        return [towerfeed.from_tfds(tmp_path, "train", keys=n).content_key() for n in options]

    one, two = keys(0), keys(1)
    assert one[0] == one[1]
    assert len({*one, *two}) == 6


@pytest.mark.parametrize(
    "key", [content.paths_key, lambda p: content.files_key([*map(File.at, p)])]
)
def test_a_file_that_is_not_sampled_counts_by_its_time(tmp_path, monkeypatch, key):
    monkeypatch.setattr(content, "SAMPLED_FILES", 2)
    paths = [str(save(tmp_path / str(n), b"a")) for n in range(9)]
    before = key(paths)
    os.chmod(paths[0], 0o600)
    assert key(paths) == before != key(paths[::-1])
    os.utime(paths[7], ns=(1, 1))
    assert key(paths) != before


def test_large_files_count_by_their_samples(tmp_path, monkeypatch):
    monkeypatch.setattr(content, "_WHOLE_BYTES", 0)
    keys = set()
    for ends in (b"aa", b"ab", b"ba"):
        os.utime(path := save(tmp_path / "a", ends[:1] + bytes(10**5) + ends[1:]), ns=(1, 1))
        keys.add(content.files_key([File.at(path)]))
    assert len(keys) == 3


def test_a_photo_that_is_gone_changes_the_key(tmp_path):
    READERS["images"][0](tmp_path, 0)
    source = towerfeed.from_images(tmp_path / "images")
    before = source.content_key()
    os.remove(source.paths[1])
    assert source.content_key() != before


def test_a_file_that_changed_since_it_was_opened_gets_no_key(tmp_path):
    source = towerfeed.from_csv(save(tmp_path / "a.csv", b"x\n1\n"))
    save(tmp_path / "a.csv", b"x\n22\n")
    with pytest.raises(DataError, match=r"a\.csv"):
        source.content_key()


def test_what_cannot_be_known_says_so():
    zarr, rng = pytest.importorskip("zarr"), np.random.default_rng(0)
    sources = {
        "content of": towerfeed.from_dataset([{"x": 1}]),
        "'x' lies in no local file": towerfeed.from_arrays({"x": zarr.ones(4)}, lazy=True),
        "`rng`.*Generator": towerfeed.from_generator(lambda _: [{"x": bool(rng)}], [0], 1),
    }
    for message, source in sources.items():
        with pytest.raises(UnknownContent, match=message):
            source.content_key()
