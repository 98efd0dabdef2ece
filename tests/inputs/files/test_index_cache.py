import dataclasses
import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from benchmarks.server import serving
from tests.support import ROOT, finish, flip_bit, start
from towerfeed.inputs.files import claims, index_cache
from towerfeed.inputs.files.files import File
from towerfeed.inputs.files.index_cache import Index
from towerfeed.inputs.files.paths import expand


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TOWERFEED_CACHE", str(tmp_path / "cache"))
    (tmp_path / "data").mkdir()
    for number in range(6):
        (tmp_path / "data" / str(number)).write_bytes(bytes([number]) * 50_000)
        os.utime(tmp_path / "data" / str(number), (0, 0))
    return tmp_path / "data"


def built(path, files=None):
    """The names of the files whose index had to be built. It checks every index."""
    names, files = [], files or expand(path)

    def total(file):
        return int(np.frombuffer(file.read(), np.uint8).sum())

    def build(file):
        names.append(file.name)
        return Index(
            {"total": total(file)}, {"some": np.arange(3, dtype=np.uint8), "b": np.ones(2)}
        )

    for file, index in zip(files, index_cache.indexes(files, "test1", build), strict=True):
        assert index.facts == {"total": total(file)}
        assert [array.tolist() for array in index.arrays.values()] == [[0, 1, 2], [1, 1]]
    return sorted(names)


def test_only_changed_files_are_indexed_again(folder):
    assert built(folder) == list("012345")
    assert built(folder) == []
    flip_bit(folder / "2", 9000)
    assert built(folder) == ["2"]
    assert sorted(os.listdir(folder)) == list("012345")


def edit_in_secret(path, offset):
    """As a reproducible build leaves a file: other bytes, of the same size and time."""
    status = path.stat()
    flip_bit(path, offset)
    os.utime(path, ns=(0, status.st_mtime_ns))


@pytest.mark.parametrize("offset", [0, 9000], ids=["sampled", "not sampled"])
def test_a_file_of_the_same_size_and_time_is_indexed_again(folder, offset):
    built(folder)
    edit_in_secret(folder / "4", offset)
    assert built(folder) == ["4"]
    assert built(folder) == []


def test_unchanged_local_files_are_not_read(folder, monkeypatch):
    built(folder)
    files = expand(folder)
    monkeypatch.delattr(File, "read")
    assert len(index_cache.indexes(files, "test1", None)) == 6


def test_a_cache_without_ctimes_is_checked_by_samples(folder):
    files = [dataclasses.replace(file, ctime=0) for file in expand(folder)]
    built(folder, files)
    edit_in_secret(folder / "1", 0)
    assert built(folder) == ["1"]
    edit_in_secret(folder / "2", 9000)  # The others now have theirs.
    assert built(folder) == ["2"]


def test_a_served_file_with_a_fixed_time_is_indexed_again(folder, monkeypatch):
    monkeypatch.setattr(index_cache, "_SPOT_CHECKS", 1)
    with serving(folder) as server:
        built(server.url + "/{0..5}")
        edit_in_secret(folder / "4", 0)
        assert built(server.url + "/{0..5}") == ["4"]


def test_only_a_few_served_files_with_times_of_their_own_are_sampled(folder, monkeypatch):
    monkeypatch.setattr(index_cache, "_SPOT_CHECKS", 2)
    for number in range(6):
        os.utime(folder / str(number), (number, number))
    with serving(folder) as server:
        built(url := server.url + "/{0..5}")
        files, server.requests = expand(url), 0
        index_cache.indexes(files, "test1", None)
        assert server.requests == 2 * 4
        for name in "01":
            edit_in_secret(folder / name, 0)
        assert built(url) == ["0", "1"]


def test_a_cut_or_damaged_index_is_built_again(folder):
    built(folder)
    entries = sorted((folder.parent / "cache/index").iterdir())
    entries[0].write_bytes(entries[0].read_bytes()[:-1])
    entries[1].write_bytes(b"")
    flip_bit(entries[2], -3)
    assert len(built(folder)) == 3


def test_builders_at_once_share_the_work(folder):
    with ThreadPoolExecutor(4) as pool:  # A file lock holds between threads as between processes.
        shares = list(pool.map(built, [folder] * 4))
    assert sorted(name for share in shares for name in share) == list("012345")
    assert len(os.listdir(folder.parent / "cache/index")) == 6


BUILDER = """
import os, sys
from towerfeed.inputs.files import index_cache
from towerfeed.inputs.files.paths import expand

def build(file):
    print(file.name, flush=True)
    return index_cache.Index({})

if sys.argv[2] == "dies":  # With its locks held and an index written, but not yet in its place.
    os.replace = lambda *_: os.kill(os.getpid(), 9)
index_cache.indexes(expand(sys.argv[1]), "test1", build)
"""


def test_processes_go_on_after_a_killed_one_and_build_each_index_once(folder):
    options = {"env": os.environ | {"PYTHONPATH": str(ROOT)}}
    assert finish(start("-c", BUILDER, folder, "dies", **options), -9)[0]
    others = [start("-c", BUILDER, folder, "lives", **options) for _ in range(2)]
    names = "".join(finish(process)[0] for process in others)
    assert sorted(names.replace("\n", "")) == list("012345")


STOPS = """
import os, signal, sys
from towerfeed.inputs.files import index_cache, paths

stop = lambda file: signal.raise_signal(signal.SIGSTOP)
index_cache.indexes(paths.expand(sys.argv[1]), "test1", stop)
"""


def test_a_stopped_indexer_is_taken_over(folder, monkeypatch, caplog):
    monkeypatch.setattr(claims, "EXPIRY_SECONDS", 0.2)
    stopped = start("-c", STOPS, folder / "0", env=os.environ | {"PYTHONPATH": str(ROOT)})
    try:
        assert os.WIFSTOPPED(os.waitpid(stopped.pid, os.WUNTRACED)[1])
        assert built(folder) == list("012345")
    finally:
        stopped.kill()
        stopped.communicate()
    assert f"indexing {folder / '0'} has stopped" in caplog.text


def test_a_slow_indexer_is_waited_for_aloud(folder, monkeypatch, caplog):
    for name, seconds in {"RENEW": 0.01, "_QUIET": 0, "EXPIRY": 1}.items():
        monkeypatch.setattr(claims, f"{name}_SECONDS", seconds)
    files, begun = expand(folder / "0"), threading.Event()

    def slowly(file):
        begun.set()
        time.sleep(1.5)
        return Index({"by": "the first"})

    with ThreadPoolExecutor(1) as pool:
        pool.submit(index_cache.indexes, files, "test1", slowly)
        begun.wait()
        assert index_cache.indexes(files, "test1", None)[0].facts == {"by": "the first"}
    assert caplog.text.count("Waiting for another process") == 1


def test_a_cache_that_cannot_be_written_costs_a_warning(folder, monkeypatch):
    monkeypatch.setenv("TOWERFEED_CACHE", str(folder / "0"))
    with pytest.warns(UserWarning, match="TOWERFEED_CACHE"):
        assert len(built(folder)) == 6


def test_an_index_beside_the_data_serves_copies_and_servers(folder, tmp_path):
    with index_cache.beside_data() as written:
        built(folder)
    assert len(written) == 6
    shutil.rmtree(tmp_path / "cache")
    copy = shutil.copytree(folder, tmp_path / "copy", copy_function=shutil.copyfile)
    flip_bit(copy / "1", 0)
    assert built(copy) == ["1"]
    with serving(folder) as server:
        assert built(server.url + "/{0..5}") == []
    for place in (folder, copy):  # An edit that no sample sees.
        flip_bit(place / "3", 9000)
        assert built(place) == ["3"]
