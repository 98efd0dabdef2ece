"""Copies each step to all devices at once, ahead of the consumer."""

import collections
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

from towerfeed.inputs.base.threads import Threads
from towerfeed.inputs.runtime.meter import Meter

DEPTH = 2  # steps on the devices, or on their way, besides those that the consumer holds

Copy = Callable[[Any, int], Any]
Copies = list[Future[Any]] | None


class Copiers(Iterator[list[Any]]):
    """For each of `steps`, `[copy(step, 0), copy(step, 1), ...]`, each on that device's own thread.

    Threads may share it, and its first error is final. Dropping it stops its threads, and closes
    `steps`, without waiting for them.
    """

    def __init__(self, steps: Any, copy: Copy, devices: int, meter: Meter) -> None:
        self._reader, self._meter, self._lock = Threads(1, "steps"), meter, threading.Lock()
        copiers = [Threads(1, f"copier-{number}") for number in range(devices)]
        self._job = steps, copy, copiers
        self._ahead: collections.deque[Future[Copies]] = collections.deque()
        self.close = weakref.finalize(self, _close, self._reader, *copiers, steps)

    def __next__(self) -> list[Any]:
        with self._lock:
            self._top_up()
            start = time.perf_counter()
            try:  # A step leaves the queue only once it is whole, so Ctrl-C loses none.
                if (copies := self._ahead[0].result()) is None:
                    raise StopIteration
                step = [copy.result() for copy in copies]
            except Exception:
                self.close()
                raise
            self._meter.count(time.perf_counter() - start)
            self._ahead.popleft()
            self._top_up()
            return step

    def _top_up(self) -> None:
        while len(self._ahead) < DEPTH:
            self._ahead.append(self._reader.submit(_hand_out, *self._job))


def _hand_out(steps: Iterator[Any], copy: Copy, copiers: Sequence[Threads]) -> Copies:
    if (step := next(steps, None)) is None:
        return None
    return [copier.submit(copy, step, number) for number, copier in enumerate(copiers)]


def _close(*parts: Any) -> None:
    for part in parts:
        part.close()
