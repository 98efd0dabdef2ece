"""A task that ends in an error lets go of what it used, with no help from the collector."""

import gc
import threading
import weakref
from concurrent.futures import CancelledError

import numpy as np
import pytest

from towerfeed.inputs.base.threads import Threads


@pytest.fixture(autouse=True)
def no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("spread", [False, True])
@pytest.mark.parametrize("closes", [False, True])
def test_a_task_that_raises_holds_nothing_once_its_thread_has_ended(spread, closes):
    threads, workers = Threads(1, "test"), []

    def run(rows):
        def task(*_):
            workers.append(threading.current_thread())
            if closes:
                threads.close()
            raise CancelledError(len(rows))

        with threads, pytest.raises(CancelledError):
            threads.spread(task, 1) if spread else threads.submit(task).result()
        return weakref.ref(rows)

    held = run(np.zeros(8))
    workers[0].join(60)
    assert held() is None
