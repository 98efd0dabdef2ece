"""Sharing the work: processes, ranks, executors, kills and a full disk."""

import collections
import errno
import gzip
import itertools
import json
import multiprocessing
import os
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import example as with_example
from hypothesis import given, settings
from hypothesis import strategies as st

import towerfeed
from tests import support
from tests.inputs.caching import job
from tests.shard_files import example, framed
from tests.support import everything, finish, flip_bit
from towerfeed.inputs.base.errors import GeneratorError
from towerfeed.inputs.caching import running, unpacking, worker
from towerfeed.inputs.caching.job import Job
from towerfeed.inputs.files import claims, stores
from towerfeed.inputs.files.files import File
from towerfeed.inputs.sources import content

SPAWN = multiprocessing.get_context("spawn")
LIMIT, MODEL = 0, None


@pytest.fixture(autouse=True)
def _one_core(monkeypatch):
    monkeypatch.setenv("TOWERFEED_THREADS", "1")
    monkeypatch.setattr(claims, "EXPIRY_SECONDS", 600)


@pytest.fixture
def two_cores(monkeypatch):
    monkeypatch.setenv("TOWERFEED_THREADS", "2")
    monkeypatch.setattr(running, "PATIENCE_SECONDS", 0)
    monkeypatch.setattr(running, "WORTH_PROCESSES_SECONDS", 0)


def start(how, folder, *file, cores=1):
    own = {"TOWERFEED_THREADS": str(cores), "TOWERFEED_CACHE": os.environ["TOWERFEED_CACHE"]}
    return support.start(job.__file__, how, folder, *file, env=support.ENVIRONMENT | own)


def stored(folder):
    files = [*Path(folder).glob("*/pieces/*"), *Path(folder).glob("*/summary")]
    return {path.name: path.read_bytes() for path in files}


def assert_as_computed_alone(folder, *file):
    job.source(str(folder / "alone"), *file).cache(folder / "other")
    assert stored(folder / "cache") == stored(folder / "other") != {}


def rows_logged(folder):
    return collections.Counter(row for _, row in job.log(folder))


def packed_json(folder):
    pad = np.random.default_rng(0).bytes(5 * 2**20).hex()  # So that it is a large file of gzip.
    lines = [json.dumps({"x": x, "pad": pad[x * 2**14 :][: 2**14]}) for x in range(job.ROWS)]
    (path := folder / "a.jsonl.gz").write_bytes(gzip.compress("\n".join(lines).encode(), 1))
    return str(path)


def test_four_ranks_each_do_about_a_quarter_of_one_gzip_file_and_nothing_twice(tmp_path):
    file = [packed_json(tmp_path)]
    (tmp_path / "together-4").touch()
    ranks = [start("rank", tmp_path, *file) for _ in range(4)]
    job.wait_until(lambda: len(list(tmp_path.glob("ready-*"))) == 4)
    (tmp_path / "go").touch()
    assert [finish(rank)[0] for rank in ranks] == ["640\n"] * 4
    assert rows_logged(tmp_path) == dict.fromkeys(range(5, 640, 10), 1)
    assert min(collections.Counter(process for process, _ in job.log(tmp_path)).values()) >= 12
    assert not list(tmp_path.glob("cache/*/work/*"))
    assert_as_computed_alone(tmp_path, *file)


def test_one_call_uses_processes(tmp_path):
    (tmp_path / "together-2").touch()
    assert "threads" not in finish(start("alone", tmp_path, cores=2))[1]
    assert len(dict(job.log(tmp_path))) == 2
    assert_as_computed_alone(tmp_path)


SCRIPT = """
import os, sys, time, numpy, towerfeed

def function(row):
    if os.path.isdir(sys.argv[1]):
        open(f"{sys.argv[1]}/by-{os.getpid()}", "a").close()
        while sum(name.startswith("by-") for name in os.listdir(sys.argv[1])) < 2:
            time.sleep(0.01)
    return row

print("run")
towerfeed.from_arrays({"x": numpy.arange(9)}).map(function).cache(sys.argv[1])
if __name__ == "__main__":
    pass
"""


def test_processes_do_not_run_the_script_again(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT.replace("sys.argv[1]", repr(f"{tmp_path}/cache")))
    environment = support.ENVIRONMENT | {"TOWERFEED_THREADS": "2"}
    assert support.python(tmp_path / "train.py", env=environment)[0] == "run\n"


def test_after_a_kill_only_the_piece_under_way_is_repeated(tmp_path):
    file = [packed_json(tmp_path)]
    (tmp_path / "SIGKILL-305").touch()
    mapped = job.source(str(tmp_path), *file)
    finish(start("alone", tmp_path, *file), -9)
    assert len(stored(tmp_path / "cache")) == 30 and list(tmp_path.glob("cache/*/work/*.partial"))
    assert len(mapped.cache(tmp_path / "cache")) == 640
    assert rows_logged(tmp_path) == dict.fromkeys(range(5, 640, 10), 1) | {305: 2}
    assert not list(tmp_path.glob("cache/*/work/*"))
    assert_as_computed_alone(tmp_path, *file)


def test_a_stopped_rank_is_taken_over_aloud_and_may_go_on_later(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(claims, "EXPIRY_SECONDS", 0.3)
    (tmp_path / "SIGSTOP-305").touch()
    mapped, stopped = job.source(str(tmp_path)), start("alone", tmp_path)
    try:
        assert os.WIFSTOPPED(os.waitpid(stopped.pid, os.WUNTRACED)[1])
        assert len(mapped.cache(tmp_path / "cache")) == 640 and "has stopped" in caplog.text
    finally:
        stopped.send_signal(job.signal.SIGCONT)
    assert finish(stopped)[0] == "640\n"
    assert_as_computed_alone(tmp_path)


def test_a_claim_lasts_while_it_is_renewed_and_another_machines_only_expires(tmp_path, monkeypatch):
    monkeypatch.setattr(claims, "RENEW_SECONDS", 0.01)
    monkeypatch.setattr(claims, "EXPIRY_SECONDS", -1)
    path = str(tmp_path / "claim")
    with claims.claim(path) as mine:
        first = os.stat(path).st_mtime_ns
        job.wait_until(lambda: os.stat(path).st_mtime_ns > first)
    assert mine and not os.path.exists(path)
    Path(path).write_text("another machine\n")
    monkeypatch.setattr(claims, "EXPIRY_SECONDS", 0)
    assert claims.is_held(path)
    os.utime(path, (1, 1))  # Its clock does not matter, only that the time changed.
    assert claims.is_held(path) and not claims.is_held(path)


def test_waiting_for_others_is_not_silent(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(running, "_QUIET_SECONDS", 0)
    source = towerfeed.from_arrays({"x": np.arange(3)})
    layout = Job(source, str(tmp_path)).layout
    with ThreadPoolExecutor(1) as pool:
        with claims.claim(layout.claim(layout.piece(1))):
            call = pool.submit(source.cache, tmp_path)
            job.wait_until(lambda: "Waiting for" in caplog.text and layout.pieces() == {0, 2})
        assert len(call.result()) == 3


def test_a_full_disk_is_a_clear_error_that_loses_nothing(tmp_path, monkeypatch):
    def full(self, path, sync):
        return open("/dev/full", "wb") if "00000020.piece" in path else create(self, path, sync)

    if not os.path.exists("/dev/full"):
        pytest.skip("needs /dev/full")
    mapped, create = job.source(str(tmp_path)), stores.Local.create
    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"No space.*kept") as caught:
        patch.setattr(stores.Local, "create", full)
        mapped.cache(tmp_path / "cache")
    assert caught.value.errno == errno.ENOSPC and len(stored(tmp_path / "cache")) == 20
    mapped.cache(tmp_path / "cache")
    assert rows_logged(tmp_path) == dict.fromkeys(range(5, 640, 10), 1) | {205: 2}


def test_a_read_only_cache_opens_or_says_that_it_cannot_be_mended(tmp_path, monkeypatch):
    def refuse(self, path, *_, **options):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS), path)

    source = towerfeed.from_arrays({"x": np.arange(3)})
    source.cache(tmp_path)
    for name in ("create", "remove"):
        monkeypatch.setattr(stores.Local, name, refuse)
    assert everything(source.cache(tmp_path))["x"].tolist() == [0, 1, 2]
    next(tmp_path.glob("*/pieces/*")).write_bytes(b"")
    with pytest.raises(OSError, match=r"Read-only.*pass a `folder`"):
        source.cache(tmp_path)


def test_an_unseekable_file_is_read_once_and_only_a_few_pieces_ahead(tmp_path, monkeypatch):
    def function(row):
        waiting.append(len(list(tmp_path.glob("cache/*/work/*.input"))))
        return {"x": row["x"]}

    monkeypatch.setattr(content, "_WHOLE_BYTES", 0)  # Keys take samples, as of a large file.
    rng, waiting, sizes, read = np.random.default_rng(0), [], [], File.read
    records = [example({"x": x, "pad": rng.bytes(20_000)}) for x in range(300)]
    (path := tmp_path / "a.tfrecord.gz").write_bytes(gzip.compress(framed(records), 1))
    source = towerfeed.from_tfrecords(path).filter(lambda row: row["x"] % 3 > 0, keys=["x"])
    mapped = source.map(function, version=1)
    work = Job(mapped, str(tmp_path / "cache"))

    def counted(file, *arguments):
        data = read(file, *arguments)
        sizes.append(len(data) * (file.path == str(path)))
        return data

    monkeypatch.setattr(Job, "key", lambda _: os.path.basename(work.layout.path))
    next(unpacking.unpack(work, range(3, 9)))
    flip_bit(Path(work.layout.input(3)), 30)  # What a power cut left is unpacked again.
    monkeypatch.setattr(File, "read", counted)
    cached = mapped.cache(tmp_path / "cache")
    assert everything(cached)["x"].tolist() == [x for x in range(300) if x % 3]
    assert 1 <= sum(sizes) / path.stat().st_size < 1.5
    assert worker.AHEAD <= max(waiting) <= worker.AHEAD + 2


@settings(max_examples=12)
@given(st.lists(st.sampled_from(["map", "subset", "concat", "beside", "select"]), max_size=4))
@with_example(["subset", "map", "concat", "subset"])
@with_example(["map", "subset", "beside", "concat"])
def test_unpacked_rows_pass_through_any_derived_source(tmp_path_factory, steps):
    folder = tmp_path_factory.mktemp("unpacked")
    for name, values in (("a", range(20)), ("b", range(20, 33))):
        text = "x\n" + "".join(f"{x}\n" for x in values)
        (folder / f"{name}.csv.gz").write_bytes(gzip.compress(text.encode()))
    source, right = towerfeed.from_csv(f"{folder}/*.gz"), np.arange(33)
    for step in steps:
        if step == "map":
            source, right = source.map(lambda r: {"x": r["x"] * 2}, keys=["x"]), right * 2
        elif step == "subset":
            kept = np.arange(len(right)) % 4 != 0
            source, right = towerfeed.subset(source, kept), right[kept]
        elif step == "concat" and len(right) < 40:
            source, right = towerfeed.concat([source, source]), np.tile(right, 2)
        elif step == "beside":
            source = source.with_columns({"y": np.arange(len(right))})
        elif step == "select":
            source = source.select({"z": "x"}).select({"x": "z"})
    with mock.patch.object(unpacking, "_REREAD_BYTES", 0):
        assert unpacking.unpacked_runs(Job(source, str(folder)))
        cached = source.cache(folder / "cache")
    assert everything(cached)["x"].tolist() == right.tolist()
    support.assert_same(everything(cached), everything(source))


def test_a_generators_chunk_is_run_once(tmp_path):
    def generate(chunk):
        with open(tmp_path / "runs", "a") as stream:
            stream.write(str(chunk))
        return ({"x": 100 * chunk + n} for n in range(100))

    source = towerfeed.from_generator(generate, [0, 1], 100).map(lambda row: row, version=1)
    source.stream_fingerprint  # noqa: B018
    (tmp_path / "runs").unlink()
    with ThreadPoolExecutor(3) as pool:
        cached = source.cache(tmp_path, executor=pool)
    assert everything(cached)["x"].tolist() == list(range(200))
    assert sorted((tmp_path / "runs").read_text()) == ["0", "1"]


@pytest.fixture(scope="module")
def processes():
    with ProcessPoolExecutor(1, SPAWN) as pool:
        yield pool


def test_an_executor_maps_large_arrays_and_names_a_functions_error(tmp_path, processes):
    source = towerfeed.from_arrays({"x": np.arange(100 * 2**11).reshape(100, -1)})
    mapped = source.map(lambda row: {"sum": row["x"].sum(), "by": os.getpid()})
    rows = everything(mapped.cache(tmp_path, executor=processes))
    assert rows["sum"].tolist() == everything(source)["x"].sum(1).tolist()
    assert os.getpid() not in rows["by"] and not list(tmp_path.glob("*/work/*"))
    failing = source.map(lambda row: {"y": 1 // int(row["x"][0] - 2**11)})
    with pytest.raises(GeneratorError, match=r"row 1\b.*ZeroDivisionError"):
        failing.cache(tmp_path, executor=processes)


def above_limit(row):
    return {"y": row["x"] > LIMIT}


def test_a_worker_that_would_get_other_results_is_refused(tmp_path, monkeypatch, processes):
    monkeypatch.setattr(sys.modules[__name__], "LIMIT", 5)
    with pytest.raises(ValueError, match="other code, values or files"):
        towerfeed.from_arrays({"x": np.arange(9)}).map(above_limit).cache(
            tmp_path, executor=processes
        )
    assert not stored(tmp_path)


def test_a_worker_that_cannot_see_the_folder_says_so(tmp_path):
    class Elsewhere(ThreadPoolExecutor):
        def submit(self, function, parcel, ticket):
            return super().submit(function, parcel, ticket.replace("shared", "local"))

    with Elsewhere(1) as pool, pytest.raises(ValueError, match="all machines share"):
        towerfeed.from_arrays({"x": np.arange(3)}).cache(tmp_path / "shared", executor=pool)


def loads_a_model(row):
    global MODEL
    MODEL = MODEL or {"factor": 3}
    return {"y": row["x"] * MODEL["factor"]}


def test_a_function_may_load_its_model_at_its_first_call(tmp_path, processes):
    mapped = towerfeed.from_arrays({"x": np.arange(4)}).map(loads_a_model)
    assert everything(mapped.cache(tmp_path, executor=processes))["y"].tolist() == [0, 3, 6, 9]


def test_a_process_that_dies_is_named_with_its_rows_and_leaves_nothing(tmp_path, two_cores):
    def function(row):
        if os.getpid() != caller:
            Path(tmp_path, "row").write_text(str(row["x"]))
            os._exit(3)
        if threading.current_thread() is not threading.main_thread():
            job.wait_until((tmp_path / "over").exists)
        return row

    caller = os.getpid()
    with pytest.raises(GeneratorError, match="process died") as caught:
        towerfeed.from_arrays({"x": np.arange(9)}).map(function).cache(tmp_path)
    row = int((tmp_path / "row").read_text())
    assert caught.value.__notes__ == [f"A worker died on row {row} of arrays."]
    assert not list(tmp_path.glob(f"*/work/{row:08}*"))
    (tmp_path / "over").touch()
    job.wait_until(lambda: not list(tmp_path.glob("*/work/*")))


def test_an_executor_that_retries_for_ever_is_stopped_by_a_row_that_kills(tmp_path):
    class Retrying(ThreadPoolExecutor):
        def submit(self, function, *arguments):
            def retried():
                try:
                    return function(*arguments)
                except SystemExit:  # What a killed worker leaves, and a rerun that finds no work.
                    Path(layout.path, f"work/00000040.piece.{next(deaths):016}.partial").touch()
                    return function(lambda *_: None, *arguments[1:])

            return super().submit(retried)

    def function(row):
        if row["x"] == 81 and threading.current_thread() is not threading.main_thread():
            raise SystemExit
        return row

    mapped = towerfeed.from_arrays({"x": np.arange(128)}).map(function)
    layout, deaths = Job(mapped, str(tmp_path)).layout, itertools.count()
    said = "workers died on a row between row 80 of arrays and row 81"
    with Retrying(1) as pool, pytest.raises(GeneratorError, match=said):
        mapped.cache(tmp_path, executor=pool)


def test_an_executors_tasks_stop_when_the_call_does(tmp_path, monkeypatch):
    def function(row):
        if threading.current_thread() is not threading.main_thread():
            begun.set()
            job.wait_until(over.is_set)
        return row

    def interrupt():
        if begun.is_set():
            raise KeyboardInterrupt

    begun, over = threading.Event(), threading.Event()
    monkeypatch.setattr(running, "check_cancelled", interrupt)
    mapped = towerfeed.from_arrays({"x": np.arange(50)}).map(function, version=1)
    with ThreadPoolExecutor(1) as pool:
        with pytest.raises(KeyboardInterrupt):
            mapped.cache(tmp_path, executor=pool)
        over.set()
    assert len(stored(tmp_path)) == 1 and not list(tmp_path.glob("*/work/*"))


def test_other_threads_get_the_gil_sooner_only_during_the_work(tmp_path):
    job.wait_until(lambda: sys.getswitchinterval() > 0.001)  # An earlier test's thread has ended.
    usual = sys.getswitchinterval()
    source = towerfeed.from_arrays({"x": np.arange(1)})
    with ThreadPoolExecutor(1) as pool:
        cached = source.map(lambda _: {"y": sys.getswitchinterval()}).cache(tmp_path, executor=pool)
    assert cached.read([0])["y"] < usual / 10 and sys.getswitchinterval() == pytest.approx(usual)


def test_what_does_not_pickle_runs_on_threads(tmp_path, two_cores, processes):
    def function(row):
        if threading.current_thread() is not threading.main_thread():
            with lock:
                threads.add(threading.get_ident())
            job.wait_until(lambda: len(threads) == 2)
        return row

    lock, threads = threading.Lock(), set()
    mapped = towerfeed.from_arrays({"x": np.arange(9)}).map(function, version=1)
    with pytest.raises(ValueError, match="cannot be sent"):
        mapped.cache(tmp_path, executor=processes)
    with pytest.warns(UserWarning, match="on threads"):
        assert everything(mapped.cache(tmp_path))["x"].tolist() == list(range(9))


def test_a_dask_cluster_that_loses_a_worker_stores_what_a_local_run_does(tmp_path):
    pytest.importorskip("distributed")
    (tmp_path / "SIGKILL-305").touch()
    assert support.cluster([job.__file__, "dask", tmp_path]) == ["640\n"]
    assert rows_logged(tmp_path) == dict.fromkeys(range(5, 640, 10), 1) | {305: 2}
    assert len(dict(job.log(tmp_path))) >= 2
    assert_as_computed_alone(tmp_path)
