"""A task that ends in an error lets go of what it used, with no help from the collector."""

import weakref
from concurrent.futures import CancelledError

import numpy as np
import pytest

from tests.inputs.adapters.feeds import ThreadWatch
from tests.support import python
from towerfeed.inputs.base.threads import Threads


@pytest.mark.parametrize("spread", [False, True])
@pytest.mark.parametrize("closes", [False, True])
def test_a_task_that_raises_holds_nothing_once_its_thread_has_ended(spread, closes):
    threads = Threads(1, "test")

    def run(rows):
        def task(*_):
            if closes:
                threads.close()
            raise CancelledError(len(rows))

        with threads, pytest.raises(CancelledError):
            threads.spread(task, 1) if spread else threads.submit(task).result()
        return weakref.ref(rows)

    with ThreadWatch() as watch:
        held = run(np.zeros(8))
        assert watch.ended()
        assert held() is None


FORK = """
import os, signal, threading
from towerfeed.inputs.base.threads import Lock, Threads
lock, threads, held = Lock(), Threads(1, "test"), threading.Event()
threads.submit(lambda: (lock.__enter__(), held.set(), threading.Event().wait(1)))
held.wait()
if not os.fork():
    signal.alarm(30)
    with lock:
        print(threads.submit(len, "ab").result(), flush=True)
    os._exit(0)
os.wait()
"""


def test_a_forked_child_can_use_locks_and_pools_that_were_busy():
    assert python("-c", FORK)[0] == "2\n"
