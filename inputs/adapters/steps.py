"""The iterator that every view hands out, around a plain one that computes its steps."""

import collections
import dataclasses
import itertools
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future
from typing import Any, TypeVar

from towerfeed.inputs.adapters.resolved import ResolvedFeed
from towerfeed.inputs.base.threads import Threads
from towerfeed.inputs.columns.schema import Batch
from towerfeed.inputs.runtime.meter import Meter
from towerfeed.inputs.runtime.producer import Producer
from towerfeed.inputs.runtime.schedule import WHOLE, Slices

T = TypeVar("T")

STEPS_AHEAD = 2  # on the devices, or on their way, besides those that the consumer holds
FORKED = (
    "This iterator runs in TensorFlow, which cannot be used after a fork. Start processes with "
    "multiprocessing's 'spawn' method, and make the iterator there."
)


class Resources:
    """What one run of steps has opened.

    Attributes:
        meter: For noting what the run is busy with. `Steps` counts the steps.
    """

    def __init__(self, meter: Meter) -> None:
        self.meter, self._parts = meter, list[Any]()

    def add(self, part: T) -> T:
        """`part` has a `close`, and may have an `error`, once that is final."""
        self._parts.append(part)
        return part

    def raised(self, error: BaseException) -> bool:
        return any(getattr(part, "error", None) is error for part in self._parts)

    def close(self) -> None:
        parts, self._parts = self._parts, []
        for part in reversed(parts):
            part.close()


class Steps(Iterator[T]):
    """The steps of `start(feed, resources)`, a plain iterator that is dropped at any exception.

    Threads may share it; each step goes to one of them. An error in the data is final. After any
    other exception, such as Ctrl-C, and in a forked child, it starts again at the first step that
    it has not handed out. Dropping it stops its threads without waiting for them.
    """

    def __init__(
        self,
        feed: ResolvedFeed,
        start: Callable[[ResolvedFeed, Resources], Iterator[T]],
        meter: Meter | None = None,
    ) -> None:
        self._feed, self._start = feed, start
        self._meter = meter or feed.new_meter()
        self._resources = Resources(self._meter)
        self._lock, self._process, self._taken = threading.Lock(), os.getpid(), 0
        self._error: BaseException | type[StopIteration] | None = None
        weakref.finalize(self, self._resources.close).atexit = False
        self._steps: Iterator[T] | None = start(feed, self._resources)

    def __next__(self) -> T:
        if self._process != os.getpid():
            self._after_fork()
        with self._lock:
            began = time.perf_counter()
            try:
                step = next(self._steps or self._restart())
                self._meter.count(time.perf_counter() - began)
            except BaseException as error:
                self._steps = None
                if isinstance(error, StopIteration):
                    self._error = StopIteration
                elif self._resources.raised(error):
                    self._error = error
                self._resources.close()
                raise
            self._taken += 1
            return step

    def _restart(self) -> Iterator[T]:
        self._resources.close()
        if self._error is not None:
            raise self._error
        feed = dataclasses.replace(self._feed, schedule=self._feed.schedule.after(self._taken))
        self._steps = steps = self._start(feed, self._resources)
        return steps

    def _after_fork(self) -> None:
        if self._feed.maps:
            raise RuntimeError(FORKED)
        self._steps, self._lock, self._process = None, threading.Lock(), os.getpid()

    def close(self) -> None:
        """Stops reading ahead, as dropping the iterator does."""
        self._error, self._steps = self._error or CancelledError("The iterator was closed."), None
        self._resources.close()


def producer_steps(
    feed: ResolvedFeed, resources: Resources, slices: Slices = WHOLE
) -> Iterator[Batch]:
    """A new Producer's calls, cut into steps. `feed.map` is not applied."""
    producer = resources.add(Producer(feed.schedule, slices, resources.meter))
    rows, aliases = producer.rows, feed.schedule.chain.aliases.items()

    def cut(call: Batch) -> Iterator[Batch]:
        for first in range(0, len(call["mask"]), rows):
            step = {name: values[first : first + rows] for name, values in call.items()}
            for alias, name in aliases:
                step[alias] = step[name]
            yield step

    return itertools.chain.from_iterable(map(cut, iter(producer.take, None)))


def ahead(steps: Iterator[T], resources: Resources) -> Iterator[T]:
    """`steps`, taken on a thread, STEPS_AHEAD beyond the consumer's. That pays where they copy."""
    thread, futures = resources.add(Threads(1, "copy")), collections.deque[Future[Any]]()
    end, forever = object(), itertools.repeat(())  # A step may be None, or fail to compare.

    def take() -> Any:
        while len(futures) <= STEPS_AHEAD:
            futures.append(thread.submit(next, steps, end))
        return futures.popleft().result()

    return itertools.takewhile(lambda step: step is not end, itertools.starmap(take, forever))
