"""Gets a stream's rows from where they are: memory, windows, or files read row by row."""

import itertools
import threading
from collections.abc import Iterable
from concurrent.futures import CancelledError

import numpy as np

from towerfeed.inputs.base.buffers import Allocate, Pool
from towerfeed.inputs.base.threads import Threads, check_cancelled
from towerfeed.inputs.columns.schema import Take
from towerfeed.inputs.sampling.stream import Piece, Window
from towerfeed.inputs.sources.source import Keys, Source
from towerfeed.inputs.sources.taking import (
    Asked,
    Holding,
    Means,
    Runs,
    Taker,
    Takes,
    errors_in,
    in_place,
)

Fetched = tuple[dict[str, Take], Piece]


class _Reading:
    """A window on its way into memory."""

    def __init__(self, source: Source, window: Window, threads: Threads, pool: Pool) -> None:
        self._holding, runs = Holding(pool.empty), Runs(window.firsts, window.lengths)
        self._take = source.taker(list(source.schema), runs, self._holding)
        self._tasks = [threads.submit(share) for share in self._holding.shares]
        self._lock = threading.Lock()

    def result(self) -> Taker:
        for task in self._tasks:
            task.result()
        with self._lock:
            self._holding.finish()
        return self._take


class Fetcher:
    """One iterator's windows and reading threads.

    With `masks`, rows on which the function of a `map` raises are blank: see `failures`.
    """

    def __init__(self, windows_kept: int, allocate: Allocate, masks: bool = False) -> None:
        self._allocate, self._masks = allocate, masks
        self._kept, self._closed, self._lock = windows_kept, False, threading.Lock()
        self._threads: dict[object, Threads] = {}
        self._takers: dict[Source, Taker] = {}
        self._readings: dict[object, dict[int, _Reading]] = {}
        self._pools: dict[object, Pool] = {}

    def close(self) -> None:
        self._closed, self._readings, self._pools = True, {}, {}
        for threads in list(self._threads.values()):
            threads.close()

    def fetch(self, pieces: Iterable[Piece], ahead: bool, keys: Keys = None) -> list[Fetched]:
        """With `ahead`, reading each window's successor starts once the window has come."""
        fetched: list[Fetched] = []
        pieces = _joined(list(pieces))
        firsts = {p.window.sequence: (p.source, p.window) for p in reversed(pieces) if p.window}
        with self._lock:  # All lanes start before any is waited for.
            for source, window in reversed(firsts.values()):
                self._reading(source, window)
        for _, group in itertools.groupby(pieces, lambda p: p.window and p.window.sequence):
            same = list(group)
            for piece in same:
                check_cancelled()
                takes = self._takes(piece, ahead, keys)
                if piece.window and len(same) > 2:  # So many windows must go as they are used.
                    takes = {name: Take(take.values(), None) for name, take in takes.items()}
                first = np.zeros(len(piece.slots) if piece.constants else 0, np.int64)
                takes |= {name: Take(t, first) for name, t in (piece.constants or {}).items()}
                fetched.append((takes, piece))
        return fetched

    def _takes(self, piece: Piece, ahead: bool, keys: Keys) -> Takes:
        source, window = piece.source, piece.window
        places = piece.rows if piece.places is None else piece.places
        means = Means(self._allocate, self._masks, self._threads_of)
        asked = Asked(piece.rows, places, source.names(keys), means)
        if window is None:
            if source not in self._takers:
                self._takers[source] = source.taker(list(source.schema), None, in_place)
            return self._takers[source](asked)
        with self._lock:
            reading = self._reading(source, window)
        take = reading.result()
        # Reading ahead starts only now, so that it never competes with rows that are awaited.
        with self._lock:
            wanted = ahead and window.stop not in self._readings.get(window.sequence, {})
            if wanted and (following := window.sequence.after(window)):
                self._reading(source, following)
        return take(asked)

    def _threads_of(self, owner: object, count: int) -> Threads:
        if owner not in self._threads:
            self._threads.setdefault(owner, Threads(count, "read"))
        if self._closed:
            self._threads[owner].close()
            raise CancelledError
        return self._threads[owner]

    def _reading(self, source: Source, window: Window) -> _Reading:
        threads = self._threads_of(source, source.access.threads)
        readings = self._readings.setdefault(window.sequence, {})
        if window.start not in readings:
            if len(readings) == self._kept:  # Not cancelled: another call may be waiting for it.
                del readings[min(readings)]
            pool = self._pools.setdefault(window.sequence, Pool(spare=len(source.schema)))
            readings[window.start] = _Reading(source, window, threads, pool)
        return readings[window.start]


def _joined(pieces: list[Piece]) -> list[Piece]:
    """A lazy source's pieces that need no window become one, so that its function gets all."""
    alike: dict[Source, list[Piece]] = {}
    rest: list[Piece] = []
    for piece in pieces:
        joins = piece.source.lazy and piece.window is None and not piece.constants
        (alike.setdefault(piece.source, []) if joins else rest).append(piece)
    for first, *others in alike.values():
        if others:
            joined = np.hstack([(p.slots, p.stored, p.rows) for p in (first, *others)])
            slots, stored, rows = joined.take(np.argsort(joined[0], kind="stable"), 1)
            first = Piece(slots, stored, first.source, rows)
        rest.append(first)
    return rest


def failures(fetched: Iterable[Fetched]) -> dict[int, Exception]:
    """{slot: error} for the rows that are blank, since the function of a `map` raised on them."""
    return {int(p.slots[at]): e for takes, p in fetched for at, e in errors_in(takes).items()}
