"""The Producer: NumPy arrays for some slices of each step, computed ahead on threads."""

import collections
import contextlib
import os
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from typing import Any

import numpy as np

from towerfeed.inputs.base.cores import cores
from towerfeed.inputs.base.seeds import row_seeds
from towerfeed.inputs.base.threads import Threads
from towerfeed.inputs.columns.schema import Batch
from towerfeed.inputs.runtime.builder import BatchBuilder
from towerfeed.inputs.runtime.meter import Meter
from towerfeed.inputs.runtime.padding import lend_bytes
from towerfeed.inputs.runtime.schedule import WHOLE, Schedule, Slices
from towerfeed.inputs.sampling.mixture_turns import is_weighted

SEEDS = "towerfeed/seeds"

_BYTES_AHEAD = 150 * 10**6  # over all the calls that run at once, unless single steps are larger
_MOST_BYTES_AHEAD = 2**30
_CALL_ROWS = 2**14
_NARROW_CALL_BYTES = 2**22  # Rows that are so narrow may be more, if all calls stay within reach.
_CALL_STEPS = 64  # A batch that someone holds keeps its whole call in memory.
_MOST_CALLS = 16
_RUN_ROWS = 32  # Each run of a call costs some Python, so many cores share several calls.
_CORE_ROWS = 32  # So does each call, and the more cores there are, the less Python they can bear.


class Producer:
    """Gives calls in order. A call is several steps, joined, which spreads the cost of Python.

    Threads may share it. After an error every later call raises it again, so no step is ever
    skipped. Dropping it, or `close`, stops its threads without waiting for them.

    Args:
        for_maps: Adds SEEDS, and lends padding a real row's bytes, as `feed.map` sees them.
        single_steps: Makes each call one step.

    Attributes:
        rows: The rows that it gives of each step.
        per_call: The steps in each call but the last.
        calls: Calls in all, or None for an endless stream.
    """

    def __init__(
        self,
        schedule: Schedule,
        slices: Slices = WHOLE,
        meter: Meter | None = None,
        *,
        for_maps: bool = False,
        single_steps: bool = False,
    ) -> None:
        places = slices.places(schedule.batch_size)
        builder = BatchBuilder(schedule, meter, spare=4 * (min(cores() + 1, _MOST_CALLS) + 2))
        self.schedule, self.rows = schedule, len(places)
        self.per_call, self._parallel = _sizes(builder, self.rows, single_steps)
        builder.threads = -(-cores() // max(1, self._parallel - 2))
        self.calls = None if schedule.steps is None else -(-schedule.steps // self.per_call)
        self._job = builder, places, self.per_call, for_maps
        self._threads, self._lock = Threads(self._parallel, "call"), threading.Lock()
        self._ahead: collections.deque[Future[Batch]] = collections.deque()
        self._given = 0
        # A failed call's traceback leads back here, so the queue is held weakly.
        self.close = weakref.finalize(
            self, _close, self._threads, builder, weakref.ref(self._ahead), os.getpid()
        )
        self.close.atexit = False

    @property
    def error(self) -> BaseException | None:
        """What the next call has raised, until `close`."""
        done = [call for call in list(self._ahead)[:1] if call.done() and not call.cancelled()]
        return done[0].exception() if done else None

    def _upcoming(self) -> Future[Batch] | None:
        """The next call, with more started behind it."""
        # The first call has the machine to itself, and one that is only looked at costs little.
        stop = self._given + (self._parallel if self._given else 1)
        for call in range(
            self._given + len(self._ahead), stop if self.calls is None else min(stop, self.calls)
        ):
            ahead = call > self._parallel
            self._ahead.append(self._threads.submit(_call, *self._job, call, ahead))
        return None if self._given == self.calls else self._ahead[0]

    def wait(self, seconds: float | None = None, call: int | None = None) -> bool:
        """Whether `take` would now return or raise at once. Ctrl-C interrupts this safely.

        With `call`, it waits only if that call is the next.
        """
        with self._lock:
            future = self._upcoming() if call in (None, self._given) else None
        if future is not None:
            with contextlib.suppress(CancelledError, TimeoutError):
                future.exception(seconds)
        return future is None or future.done()

    def failure(self, call: int | None = None) -> BaseException | None:
        """The error of the next call, if it has failed and is not later than `call`."""
        with self._lock:
            future = self._upcoming() if call is None or self._given <= call else None
            return self._error_of(future) if future and future.done() else None

    def _error_of(self, future: Future[Batch]) -> BaseException | None:
        """After an error, nothing is computed or held any more."""
        error = (
            CancelledError("The iterator was closed.") if future.cancelled() else future.exception()
        )
        if error is not None:
            self._threads.close()
            self._job[0].close()
            self._ahead.clear()
            self._ahead.append(future)
        return error

    def take(self) -> Batch | None:
        """The next call, or None after the last."""
        while True:
            with self._lock:
                if (future := self._upcoming()) is None:
                    return None
                if future.done():
                    if error := self._error_of(future):
                        raise error
                    batch = future.result()
                    self._given += 1
                    self._ahead.popleft()
                    self._upcoming()
                    return batch
            future.exception()


def _close(threads: Threads, builder: BatchBuilder, ahead: Callable[[], Any], process: int) -> None:
    if process != os.getpid():  # What a forked child inherits is still the parent's.
        return
    threads.close()
    builder.close()
    if (calls := ahead()) is not None:
        calls.clear()


def _sizes(builder: BatchBuilder, rows: int, single_steps: bool) -> tuple[int, int]:
    """Steps in a call, and how many calls to run at once."""
    schedule, stream = builder.schedule, builder.stream
    calls = min(cores() + 1, _MOST_CALLS)  # One is usually waiting for the GIL.
    reach = stream.reach // schedule.batch_size
    # Each part of a mixture costs the Python of a whole call, so those calls are larger.
    ahead = _BYTES_AHEAD * (2 if is_weighted(schedule.source) else 1)
    most_rows = max(
        _CALL_ROWS, min(reach * rows // calls, _NARROW_CALL_BYTES // schedule.row_bytes)
    )
    steps = min(ahead // calls // schedule.row_bytes, most_rows) // rows
    # Such a call is itself spread over threads. With few cores, one step keeps them busy.
    spread = schedule.chain.needs.all_cores or stream.singly or schedule.source.slow
    more_cores = max(0, cores() - 2)
    if spread:
        steps = min(_CORE_ROWS * more_cores, _MOST_BYTES_AHEAD // 4 // schedule.row_bytes) // rows
    own_shapes = any(column.padded or column.sides for column in schedule.schema.values())
    if single_steps or own_shapes or schedule.chain.needs.plans:
        steps = 1
    most = _CALL_STEPS * min(2, schedule.batch_size // rows)  # A rank's steps are small.
    steps = max(1, min(steps, most, reach))
    if spread:
        calls = min(3 + _RUN_ROWS * more_cores // (steps * rows), _MOST_CALLS)
    fit = max(2, _MOST_BYTES_AHEAD // (steps * rows * schedule.row_bytes))
    return steps, max(1, min(calls, fit, reach // steps))


def _call(
    builder: BatchBuilder, places: np.ndarray, steps: int, for_maps: bool, call: int, ahead: bool
) -> Batch:
    schedule, first = builder.schedule, call * steps
    count = steps if schedule.steps is None else min(steps, schedule.steps - first)
    positions = schedule.positions(first, count, places)
    batch = builder.compute(positions, ahead)
    if for_maps:
        if names := [n for n, c in schedule.schema.items() if c.is_text and not c.ragged]:
            lend_bytes(batch, len(places), names, builder.sample)
        batch[SEEDS] = row_seeds(positions, builder.key("map"))
    return batch
