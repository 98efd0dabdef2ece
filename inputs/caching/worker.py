"""One core's share of a job. Threads, processes, ranks and an executor's tasks all run this.

Workers know of each other only through the files in the entry.
"""

import collections
import contextlib
import math
import secrets
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future

from towerfeed.inputs.base.threads import Threads, check_cancelled
from towerfeed.inputs.caching.job import Job
from towerfeed.inputs.caching.tables import Damaged
from towerfeed.inputs.caching.unpacking import input_reader, is_unpacked, unpack, unpacked_runs
from towerfeed.inputs.files import claims, storage
from towerfeed.inputs.sources.source import Read

AHEAD = 8  # unpacked pieces that nobody has taken yet
_POLL_SECONDS, _LONGEST_POLL_SECONDS = 0.005, 1.0
_SWITCH_SECONDS = 0.0002


def work(
    job: Job, seconds: float = math.inf, idle_seconds: float = math.inf, ticket: str = ""
) -> None:
    """Computes pieces until all are there, or for about `seconds`, or until it has been idle.

    With a `ticket`, it also stops once that file is gone.
    """
    keys = job.conversion.keys
    with _quick_switches(), job.source.open(keys) as read, Threads(1, "unpack") as thread:
        worker, start = _Worker(job, read, thread), time.monotonic()
        busy = start
        while worker.missing and (not ticket or storage.exists(ticket)):
            check_cancelled()
            if worker.step():
                busy = time.monotonic()
                if busy - start > seconds and not worker.unpacking:
                    return
            elif (idle := time.monotonic() - busy) > idle_seconds:
                return
            elif worker.missing:
                time.sleep(min(_POLL_SECONDS + idle / 10, _LONGEST_POLL_SECONDS))


@contextlib.contextmanager
def _quick_switches() -> Iterator[None]:
    """Lets this process's other threads unpack and start processes at their own pace.

    Beside a function that holds the GIL, they would wait 5 ms whenever they gave it up.
    """
    with contextlib.ExitStack() as stack:
        if (usual := sys.getswitchinterval()) > 2 * _SWITCH_SECONDS:
            stack.callback(sys.setswitchinterval, usual)
            sys.setswitchinterval(_SWITCH_SECONDS)
        yield


class _Worker:
    """It unpacks on a thread, so that a long piece of its own keeps no other worker waiting."""

    def __init__(self, job: Job, read: Read, thread: Threads) -> None:
        self._job, self._layout, self._read, self._thread = job, job.layout, read, thread
        self._runs = unpacked_runs(job)
        self._indirect = {piece for run in self._runs for piece in run}
        self._queue, self._next_listing = collections.deque[int](), 0.0
        self._ready, self._changed = list[int](), threading.Condition()
        self.missing = job.missing()
        self.unpacking: Future[None] | None = None

    def step(self) -> bool:
        """Whether it found something to do."""
        if self.unpacking:
            return self._take_own(self.unpacking)
        if self._take_queued():
            return True
        self._look_again()
        return self._take_queued() or self._start_unpacking()

    def _look_again(self) -> None:
        if (start := time.monotonic()) > self._next_listing:
            self.missing = self._job.missing()
            self._next_listing = start + 20 * (time.monotonic() - start)
        unpacked = self._layout.inputs() if self._runs else set()
        self._queue.extend(sorted((self.missing - self._indirect) | unpacked))
        if self._layout.is_remote:  # Claims are slow there, so workers start apart.
            self._queue.rotate(secrets.randbelow(len(self._queue) + 1))

    def _take_queued(self) -> bool:
        while self._queue:
            if self._take(self._queue.popleft()):
                return True
            # Another worker has been here. Following it would mean trying each of its pieces.
            self._queue.rotate(secrets.randbelow(len(self._queue) + 1))
        return False

    def _take(self, piece: int) -> bool:
        """Whether this worker computed it."""
        path, mine = self._layout.piece(piece), False
        if not storage.exists(path):
            with claims.claim(self._layout.claim(path)) as free:
                if not free:
                    return False
                if mine := not storage.exists(path):
                    self._compute(piece)
        if storage.exists(path):
            self.missing.discard(piece)
        if piece in self._indirect:
            storage.discard(self._layout.input(piece))
        return mine

    def _compute(self, piece: int) -> None:
        if piece not in self._indirect:
            self._job.compute(piece, self._read)
            return
        with contextlib.suppress(Damaged):  # Then it is unpacked again.
            self._job.compute(piece, input_reader(self._job, piece))

    def _start_unpacking(self) -> bool:
        for run in self._runs:
            path = self._layout.claim(self._layout.input(run.start))
            if self.missing.isdisjoint(run) or claims.is_held(path):
                continue
            if not all(is_unpacked(self._job, piece) for piece in self.missing.intersection(run)):
                self.unpacking = self._thread.submit(self._unpack, run, path)
                self.unpacking.add_done_callback(self._notify)
                return True
        return False

    def _notify(self, _: object = None) -> None:
        with self._changed:
            self._changed.notify_all()

    def _unpack(self, run: range, path: str) -> None:
        with claims.claim(path) as mine:
            for piece in unpack(self._job, run) if mine else ():
                with self._changed:
                    self._ready = [*self._untaken(), piece]
                    self._changed.notify_all()
                    while len(self._ready) >= AHEAD:
                        self._changed.wait(10 * _POLL_SECONDS)
                        check_cancelled()
                        self._ready = self._untaken()

    def _untaken(self) -> list[int]:
        claimed, unpacked = self._layout.claims(), self._layout.inputs()
        return [piece for piece in self._ready if piece in unpacked and piece not in claimed]

    def _take_own(self, unpacking: Future[None]) -> bool:
        """Unpacking has this worker's core until it is far enough ahead."""
        with self._changed:
            if not self._changed.wait_for(lambda: len(self._ready) >= AHEAD or unpacking.done(), 1):
                return True
            if unpacking.done():
                unpacking.result()
                self._queue.extend(self._ready)
                self._ready, self.unpacking = [], None
                return True
            piece = self._ready.pop(0)
            self._changed.notify_all()
        self._take(piece)
        return True
