"""Feeds end cleanly: when dropped, at exit, and on Ctrl-C."""

import gc
import signal
import threading
import time
import weakref
from concurrent.futures import CancelledError

import numpy as np
import psutil
import pytest

import towerfeed
from tests import support, tensors, warm
from towerfeed.inputs.columns import kind
from towerfeed.inputs.runtime.fetching import Fetcher
from towerfeed.inputs.sampling import windows


def usage():
    gc.collect()
    for thread in threading.enumerate():
        if thread.name.startswith("towerfeed"):
            thread.join(30)
    time.sleep(0.3)
    process = psutil.Process()
    return np.array([process.memory_info().rss >> 20, process.num_threads(), process.num_fds()])


def test_fifty_dropped_feeds_leave_memory_threads_and_files_as_they_were(tmp_path):
    rows = {"image": np.ones((20_000, 28, 28), np.uint8)}
    towerfeed.write_records(towerfeed.from_arrays(rows), tmp_path)

    def use(number):
        source, window = towerfeed.from_records(tmp_path), [None, 2**22][number % 2]
        feed = towerfeed.Feed(
            source, 256, 2, number, recipe=towerfeed.Recipe(shift=2), shuffle_bytes=window
        )
        next(feed.towers() if number % 3 else iter(feed.dataset()))
        return weakref.ref(source)

    for number in range(10):
        use(number)
    before = usage()
    sources = [use(number) for number in range(50)]
    megabytes, threads, files = usage() - before
    assert not any(source() is not None for source in sources)
    assert megabytes < 150  # Each feed takes over 50.
    assert threads <= 0
    assert files <= 0


@pytest.mark.filterwarnings("ignore:.*lane")
@pytest.mark.parametrize(
    ("owner", "name"), [(windows, "window_rows"), (Fetcher, "_takes"), (kind, "gather")]
)
def test_a_call_of_many_pieces_stops_at_the_next_once_closed(monkeypatch, owner, name):
    """A step of 100 epochs in lanes is planned, fetched and gathered in as many pieces."""
    source = towerfeed.from_arrays({"x": np.arange(20)})
    steps = towerfeed.Feed(source, 2000, seed=0, lanes=2).numpy()
    stage, callers = getattr(owner, name), []

    def closing(*arguments):
        callers.append(threading.current_thread())
        steps.close()
        return stage(*arguments)

    monkeypatch.setattr(owner, name, closing)
    with pytest.raises(CancelledError):
        next(steps)
    callers[0].join(60)
    assert len(callers) == 1


PROGRAM = """
import os, signal, sys, threading, time, numpy, towerfeed
def fn(chunk):
    for row in range(20_000):
        if float(sys.argv[1]):
            time.sleep(float(sys.argv[1]))
        yield {"x": numpy.ones(100)}
feed = towerfeed.Feed(towerfeed.from_generator(fn, range(32), 20_000), 64, seed=0)
steps = iter(getattr(feed, sys.argv[2])())
if float(sys.argv[1]):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()
for _ in zip(range(int(sys.argv[3])), steps):
    pass
"""


def run(view, pause, steps, code=0):
    python = support.python if view == "numpy" else warm.python
    return python("-c", PROGRAM, pause, view, steps, code=code)[1]


@pytest.mark.parametrize("view", ["towers", "dataset", "numpy"])
def test_ctrl_c_ends_a_run_that_waits_for_slow_data(view):
    # A chunk would take over half an hour, so only an interrupted wait can pass.
    assert "KeyboardInterrupt" in run(view, 0.1, 10, code=-signal.SIGINT)


@pytest.mark.parametrize("view", ["dataset", "numpy"])
def test_a_program_may_exit_while_its_feed_reads_ahead(view):
    assert "Traceback" not in run(view, 0, 1)


@pytest.mark.parametrize("view", ["dataset", "towers", "distribute", "keras"])
def test_an_iterator_outlives_its_feed_and_a_garbage_collection(view):
    feed = towerfeed.Feed(towerfeed.from_arrays({"x": np.arange(10)}), 2**16, 2, seed=0)
    arguments = {"distribute": [tensors.mirrored(2)], "keras": ["x", "x"]}.get(view, [])
    steps = iter(getattr(feed, view)(*arguments))
    del feed
    gc.collect()
    assert len([next(steps) for _ in range(20)]) == 20


BUSY = """
import sys, threading, time, towerfeed, torch
from towerfeed.inputs.base import threads
threads._EXIT_SECONDS, busy, started = 0, threading.Event(), False
class Rows:
    def __len__(self):
        return 64
    def __getitem__(self, row):
        while started and row >= 32:
            busy.set()
            eval(sys.argv[1])
        return {"x": row}
steps = towerfeed.Feed(towerfeed.from_dataset(Rows()), 32, evaluate=True).numpy()
started = True
next(steps)
busy.wait()
sys.exit(3)
"""


@pytest.mark.parametrize("work", ["torch.ones(64, 64) @ torch.ones(64, 64)", "time.sleep(3600)"])
def test_a_program_ends_with_its_own_status_while_a_read_is_in_cpp_or_hangs(work):
    support.python("-c", BUSY, work, code=3)
