import gzip
import os
import pickle
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import fsspec
import numpy as np
import psutil
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from fsspec.registry import _registry

from benchmarks.server import serving
from towerfeed.inputs.base.errors import DataError, MissingDataError
from towerfeed.inputs.files import retries, storage, stores
from towerfeed.inputs.files.files import File, read_joined, read_ranges

CONTENT = np.random.default_rng(0).bytes(100_000)


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(retries, "FIRST_PAUSE", 1e-5)
    monkeypatch.setattr(stores, "_CHECK_EVERY", 0)


@pytest.fixture
def server(tmp_path):
    (tmp_path / "a").write_bytes(CONTENT)
    with serving(tmp_path) as running:
        yield running


@pytest.fixture(params=["local", "http", "memory"])
def place(request, tmp_path, server):
    """A file's path, and a function that writes it."""
    if request.param == "memory":
        path = f"memory:/{tmp_path}/a"
        fsspec.filesystem("memory").pipe_file(path, CONTENT)
        return path, lambda content: fsspec.filesystem("memory").pipe_file(path, content)
    os.utime(tmp_path / "a", (0, 0))
    path = f"{server.url}/a?token=1" if request.param == "http" else tmp_path / "a"
    return path, (tmp_path / "a").write_bytes


def test_every_way_of_reading_gives_the_bytes(place):
    file = pickle.loads(pickle.dumps(File.at(place[0])))
    assert (file.name, file.size, file.read()) == ("a", len(CONTENT), CONTENT)
    ranges = [(0, 1), (99_999, 1), (5, 0), (1234, 50_000), (100_000, 0)]
    assert read_ranges([(file, *r) for r in ranges]) == [CONTENT[a : a + n] for a, n in ranges]
    joined = read_joined([(file, *r) for r in ranges * 9]).tobytes()
    assert joined == b"".join(CONTENT[a : a + n] for a, n in ranges * 9)
    buffer = np.empty((10, 10), np.uint16)
    file.read_into(7, buffer)
    assert buffer.tobytes() == CONTENT[7:207]
    for stream in (file.open(), file.open(ahead=4096)):
        assert stream.seek(-10, os.SEEK_END) == 99_990
        assert (stream.read(4), stream.read(40), stream.read(1)) == (
            CONTENT[-10:-6],
            CONTENT[-6:],
            b"",
        )
    with pytest.raises(DataError, match="cut short"):
        file.read(99_999, 2)


@pytest.mark.parametrize("content", [CONTENT[::-1], CONTENT[:10], CONTENT + b"x"], ids=len)
def test_a_changed_file_is_an_error(place, content):
    file = File.at(place[0])
    place[1](content)
    for look in (lambda: file.read(1000, 10), lambda: read_joined([(file, 0, 5)] * 2), file.check):
        with pytest.raises(DataError, match=r"/a\S* has changed"):
            look()


def test_missing_and_empty_files(tmp_path, server):
    (tmp_path / "empty").touch()
    for folder in (str(tmp_path), server.url):
        assert File.at(f"{folder}/empty").read() == b""
        with pytest.raises(MissingDataError, match="nothing does not exist"):
            File.at(f"{folder}/nothing")
    files = [File.at(tmp_path / "a"), File.at(f"{server.url}/a")]
    (tmp_path / "a").unlink()
    for file in files:
        with pytest.raises(MissingDataError, match="/a was removed"):
            file.read()


@pytest.mark.skipif(sys.platform != "linux", reason="statx is Linux's")
def test_a_run_of_local_ranges_is_one_native_call(tmp_path, monkeypatch):
    (tmp_path / "é").write_bytes(CONTENT)
    file, before = File.at(tmp_path / "é"), psutil.Process().num_fds()
    monkeypatch.delattr(File, "read_into")
    assert read_joined([(file, at, 1) for at in range(70)]).tobytes() == CONTENT[:70]
    assert psutil.Process().num_fds() <= before


def test_no_descriptor_is_held(tmp_path):
    (tmp_path / "a").write_bytes(gzip.compress(CONTENT))
    before = psutil.Process().num_fds()
    streams = [gzip.open(File.at(tmp_path / "a").open(1000)) for _ in range(50)]  # noqa: SIM115
    assert all(stream.read(10) == CONTENT[:10] for stream in streams)
    assert psutil.Process().num_fds() <= before


def test_ranges_are_fetched_together_and_survive_faults(server):
    server.latency, server.faults = 0.03, 0.25
    file = File.at(f"{server.url}/a")
    parts = read_ranges([(file, at, 1000) for at in range(0, 100_000, 1000)])
    assert b"".join(parts) == CONTENT
    assert server.requests > 110 and server.most_at_once > 4
    assert server.sent < 1.3 * len(CONTENT)


def test_a_server_that_ignores_ranges_is_named(server):
    server.ranges = False
    with pytest.raises(DataError, match="does not serve ranges"):
        File.at(f"{server.url}/a").read(10, 10)


def test_gs_goes_through_fsspec_where_it_can_and_is_retried(monkeypatch):
    asked = []

    class Bucket(MemoryFileSystem):
        @classmethod
        def _strip_protocol(cls, path):
            return "/" + path.removeprefix("gs://").lstrip("/")

        def cat_file(self, path, start=None, end=None):
            asked.append((start, end))
            if len(asked) == 1:
                raise RuntimeError("busy")
            return super().cat_file(path, start, end - (len(asked) == 2))

    monkeypatch.setitem(_registry, "gs", Bucket)
    Bucket().pipe_file("gs://bucket/a", CONTENT)
    assert File.at("gs://bucket/a").read(10, 20) == CONTENT[10:30]
    assert asked == [(10, 30)] * 3


def test_gfile_urls_are_read_in_ranges():
    import tests.tensors  # noqa: F401

    with storage.write_atomically("ram://ranges/a") as stream:
        stream.write(CONTENT)
    assert File.at("ram://ranges/a").read(70_000, 5) == CONTENT[70_000:70_005]


@pytest.mark.parametrize("scheme", ["", "memory:/"])
def test_a_write_that_fails_leaves_the_old_file(tmp_path, scheme):
    folder = f"{scheme}{tmp_path}/new"
    assert not storage.exists(folder) and storage.names(folder) == []
    with storage.write_atomically(f"{folder}/a") as stream:
        stream.write(b"old")
    with pytest.raises(KeyError), storage.write_atomically(f"{folder}/a") as stream:
        stream.write(b"newer")
        raise KeyError
    assert File.at(f"{folder}/a").read() == b"old"
    assert storage.exists(folder) and storage.names(folder) == ["a"]


def test_without_tensorflow_its_urls_say_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    with pytest.raises(ImportError, match=r"`tensorflow` extra.*pip install"):
        File.at("ram://a")
    with pytest.raises(DataError, match="install gcsfs"):
        File.at("gs://bucket/a")


def test_a_second_writer_says_what_it_waits_for(tmp_path, caplog):
    def write():
        with storage.sole_writer(str(tmp_path)):
            return True

    with ThreadPoolExecutor(1) as pool:
        with storage.sole_writer(str(tmp_path)):
            second, deadline = pool.submit(write), time.monotonic() + 30
            while not caplog.text and time.monotonic() < deadline:
                time.sleep(0.01)
            assert f"writing to {tmp_path}" in caplog.text and not second.done()
        assert second.result()
