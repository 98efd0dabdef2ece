import contextlib
import gc
import multiprocessing
import os
import pathlib
import pickle
import signal
import threading
import time

import numpy as np
import psutil
import pytest

from tests.contract import rows_of
from tests.indexed_data import Squares
from tests.inputs.rows import programs
from tests.support import finish, python, start
from towerfeed import Feed, GeneratorError, from_arrays, from_dataset
from towerfeed import transforms as T
from towerfeed.inputs.base.seeds import derive_key, hash64
from towerfeed.inputs.rows.pickling import Portable, pickled
from towerfeed.inputs.rows.processes import Hold, ProcessPool, result_array


def children():
    return {child.pid for child in multiprocessing.active_children()}


def script(tmp_path, text):
    (tmp_path / "main.py").write_text(programs.HEAD + text)
    return tmp_path / "main.py"


def test_a_pool_has_processes_while_it_is_held():
    pool = ProcessPool(lambda die=False: os._exit(7) if die else os.getpid(), 1, "It")
    assert pool() == os.getpid()
    with Hold([pool]):
        with Hold([pool]):
            first = pool()
        assert pool() == first != os.getpid()
        with pytest.raises(GeneratorError, match="exit code 7"):
            pool(True)
        second = pool()
    assert second not in (first, os.getpid()) and not psutil.pid_exists(second)


def test_arrays_of_any_size_come_and_go():
    def echo(value):
        own = result_array(value.shape, value.dtype)
        own[...] = value
        return own, value.T, [value[1:], b"x" * value.size]

    pool, rng = ProcessPool(echo, 1, "It"), np.random.default_rng(0)
    values = [rng.random((rows, 3)) for rows in (5, 0, 10**5, 1, 10**3, 10**6, 7)]
    with Hold([pool]):
        answers = [pool(value) for value in values]
    for value, answer in zip(values, answers, strict=True):
        np.testing.assert_equal(answer, (value, value.T, [value[1:], b"x" * value.size]))


def test_a_wrapped_closure_pickles_and_a_mapped_file_is_not_copied(tmp_path):
    table = np.memmap(tmp_path / "table", np.int32, "w+", shape=(1000, 100))
    table[7] = 3
    sent = pickle.dumps(Portable(lambda row: table[row].sum()))
    assert len(sent) < 10**4 and pickle.loads(sent)(7) == 300
    lock = threading.Lock()
    with pytest.raises(ValueError, match=r"It cannot be sent .*lock.* pass processes=0"):
        pickled(lambda: lock, "It")


def test_a_function_goes_by_name_where_that_works_and_else_by_value(tmp_path):
    out, err = python(script(tmp_path, programs.GUARDED))
    assert out.replace("imported", "").split() == ["5", "6", "40", "8", "-4", "8"] and not err


def test_processes_get_what_the_guarded_code_has_changed_or_there_is_a_warning(tmp_path):
    out, err = python(script(tmp_path, programs.CHANGED))
    assert out.replace("imported", "").split() == ["2", "3", "4", "5", "True", "1"]
    assert err.count("Warning") == 1 and "locked of MapRows finds another ARGS" in err


@pytest.mark.parametrize("as_file", [True, False])
def test_a_program_with_no_guard_runs_once(tmp_path, as_file):
    file = script(tmp_path, programs.UNGUARDED)
    assert python(*([file] if as_file else ["-c", file.read_text()])) == ("imported\n8\n", "")


def test_a_dataset_that_cannot_be_sent_says_so_on_every_thread():
    data = Squares()
    data.lock = threading.Lock()
    with pytest.raises((ValueError, GeneratorError), match="Squares cannot be sent to processes"):
        rows_of(Feed(from_dataset(data, processes=1), 2, evaluate=True))


def test_a_feed_outside_a_guard_is_told_the_fix(tmp_path):
    out, err = python(script(tmp_path, programs.HALF_GUARDED), code=1)
    assert out.count("imported") == 2 and "program's work under `if __name__" in err


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_no_process_outlives_its_program(tmp_path, ending):
    text = "signal.signal(signal.SIGINT, signal.default_int_handler)" + programs.WAITING
    program = start(script(tmp_path, text), start_new_session=True)
    program.stdout.readline()
    worker = psutil.Process(int(program.stdout.readline()))
    # A terminal sends Ctrl-C to the whole group.
    (os.killpg if ending == signal.SIGINT else os.kill)(program.pid, ending)
    if ending == signal.SIGINT:
        assert finish(program, 3) == ("4\n", "")
    else:
        finish(program, -ending)
    deadline = time.monotonic() + 60
    with contextlib.suppress(psutil.NoSuchProcess):
        while worker.status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.01)


def test_torch_is_seeded_if_the_function_is_the_first_to_import_it(tmp_path):
    import torch

    seed = int(hash64(derive_key(1, "MapRows", 0), np.zeros(1, np.uint64))[0])
    right = torch.rand((), generator=torch.Generator().manual_seed(seed)).item()
    assert python(script(tmp_path, programs.FIRST_TO_IMPORT)) == (f"imported\n5 {right} 1\n", "")


@pytest.mark.parametrize("evaluate", [True, False])
@pytest.mark.parametrize("call", ["from_dataset", "MapRows"])
def test_processes_outlive_a_pass_and_end_with_the_loader(call, evaluate):
    source, recipe = from_arrays({"n": np.arange(12)}), None
    if call == "MapRows":
        recipe = T.MapRows(lambda row, _: {"pid": os.getpid() * (row["n"] > 7)}, 1)
    else:
        source = from_dataset(Squares(), processes=1)
    others = children()
    loader = Feed(source, 4, seed=1, evaluate=evaluate, recipe=recipe).torch()
    assert children() <= others
    state, [pid] = loader.state_dict(), set(rows_of(loader)["pid"]) - {0}
    next(iter(loader))
    loader.load_state_dict(state)
    assert set(rows_of(loader)["pid"]) - {0} == {pid} == children() - others
    if evaluate:
        loader.close()
    else:
        del loader
        gc.collect()
    assert not psutil.pid_exists(pid)


@pytest.mark.parametrize("call", ["from_dataset", "MapRows"])
def test_a_fork_has_processes_of_its_own_and_all_end_at_exit(call):
    out, err = python(pathlib.Path(__file__).with_name("forking.py"), call)
    child, workers = (line.split()[1:] for line in out.splitlines())
    assert child == ["0"] and len(workers) == 1 and not psutil.pid_exists(int(workers[0]))
    assert err.count("Traceback") == 1 and "Iterate over the feed in the main process" in err
