"""NumPy steps, each turned into a framework's own arrays: on demand, or ahead on a thread."""

import collections
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

from towerfeed.inputs.adapters.numpy import Steps, open_steps
from towerfeed.inputs.adapters.outlet import Outlet
from towerfeed.inputs.base.threads import Threads
from towerfeed.inputs.columns.schema import Batch
from towerfeed.inputs.runtime.meter import Meter
from towerfeed.inputs.runtime.schedule import Slices

STEPS_AHEAD = 2


class _Uncounted(Meter):
    def count(self, waited: float = 0.0, steps: int = 1) -> None:
        pass


def unmetered_steps(outlet: Outlet, slices: Slices, meter: Meter) -> Steps:
    """Steps that tell `meter` what they are busy with, but leave the counting to `Converted`."""
    own = _Uncounted()
    own.busy = meter.busy
    return open_steps(outlet, slices, own)


class Converted(Iterator[Any]):
    """`convert(step)` for each step. Threads may share it, and its first error is final.

    Args:
        ahead: Converts STEPS_AHEAD steps beyond the consumer's, in order, on one thread. That
            pays where converting copies, and only costs where it does not.
    """

    def __init__(
        self, steps: Steps, convert: Callable[[Batch], Any], meter: Meter, ahead: bool
    ) -> None:
        self._steps, self._convert, self._meter = steps, convert, meter
        self._threads, self._lock = Threads(1, "copy"), threading.Lock()
        self._futures: collections.deque[Future[Any]] = collections.deque()
        self._ahead, self._ended = ahead, False
        self._step: Batch | None = None
        self.close = weakref.finalize(self, _close, self._threads, steps, self._futures)
        self.close.atexit = False

    def __next__(self) -> Any:
        with self._lock:
            if self._ended:
                raise StopIteration
            start = time.perf_counter()
            result = self._from_thread() if self._ahead else self._on_demand()
            if result is None:
                self._ended = True
                self.close()
                raise StopIteration
            self._meter.count(time.perf_counter() - start)
            return result

    def _on_demand(self) -> Any:
        if self._step is None:  # Otherwise its conversion failed or was interrupted.
            self._step = next(self._steps, None)
        result, self._step = self._step and self._convert(self._step), None
        return result

    def _from_thread(self) -> Any:
        while len(self._futures) <= STEPS_AHEAD:
            self._futures.append(self._threads.submit(_convert_next, self._steps, self._convert))
        result = self._futures[0].result()
        self._futures.popleft()
        return result


def _convert_next(steps: Steps, convert: Callable[[Batch], Any]) -> Any:
    step = next(steps, None)
    return step and convert(step)


def _close(threads: Threads, steps: Steps, futures: collections.deque[Future[Any]]) -> None:
    threads.close()
    steps.close()
    futures.clear()
