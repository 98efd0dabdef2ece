"""Gets a stream's rows from where they are: memory, windows, or files read row by row."""

import itertools
import threading
from collections.abc import Iterable
from concurrent.futures import CancelledError

import numpy as np

from towerfeed.inputs.base.buffers import Allocate, Pool
from towerfeed.inputs.base.threads import Threads, check_cancelled
from towerfeed.inputs.columns.batches import join
from towerfeed.inputs.columns.interleaved import takes_of
from towerfeed.inputs.columns.schema import Batch, Take
from towerfeed.inputs.sampling.stream import Piece, Window
from towerfeed.inputs.sources.source import Keys, Source

Fetched = tuple[dict[str, Take], Piece]


class _Reading:
    """A window on its way into memory."""

    def __init__(self, source: Source, window: Window, threads: Threads, pool: Pool) -> None:
        self._builder = source.table_builder(window.firsts, window.lengths, pool.empty)
        self._tasks = [threads.submit(share) for share in self._builder.shares]
        self._lock, self._columns = threading.Lock(), Batch()

    def result(self) -> Batch:
        for task in self._tasks:
            task.result()
        with self._lock:
            if not self._columns:
                self._columns = self._builder.finish()
                del self._builder
        return self._columns


class Fetcher:
    """One iterator's windows and reading threads."""

    def __init__(self, windows_kept: int, allocate: Allocate) -> None:
        self._allocate = allocate
        self._kept, self._closed, self._lock = windows_kept, False, threading.Lock()
        self._threads: dict[Source, Threads] = {}
        self._readings: dict[object, dict[int, _Reading]] = {}
        self._pools: dict[object, Pool] = {}

    def close(self) -> None:
        self._closed, self._readings, self._pools = True, {}, {}
        for threads in list(self._threads.values()):
            threads.close()

    def fetch(self, pieces: Iterable[Piece], ahead: bool, keys: Keys = None) -> list[Fetched]:
        """With `ahead`, reading each window's successor starts once the window has come."""
        fetched: list[Fetched] = []
        pieces = list(pieces)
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

    def _takes(self, piece: Piece, ahead: bool, keys: Keys) -> dict[str, Take]:
        source, window = piece.source, piece.window
        if window is None:
            if source.access.resident:
                return source.take(piece.rows)
            return self._singly(source, piece.rows, keys)
        with self._lock:
            reading = self._reading(source, window)
        columns = reading.result()
        # Reading ahead starts only now, so that it never competes with rows that are awaited.
        with self._lock:
            wanted = ahead and window.stop not in self._readings.get(window.sequence, {})
            if wanted and (following := window.sequence.after(window)):
                self._reading(source, following)
        return takes_of(columns, piece.rows, self._allocate)

    def _readers(self, source: Source) -> Threads:
        if source not in self._threads:
            self._threads.setdefault(source, Threads(source.access.threads, "read"))
        if self._closed:
            self._threads[source].close()
            raise CancelledError
        return self._threads[source]

    def _reading(self, source: Source, window: Window) -> _Reading:
        threads, readings = self._readers(source), self._readings.setdefault(window.sequence, {})
        if window.start not in readings:
            if len(readings) == self._kept:  # Not cancelled: another call may be waiting for it.
                del readings[min(readings)]
            pool = self._pools.setdefault(window.sequence, Pool(spare=len(source.schema)))
            readings[window.start] = _Reading(source, window, threads, pool)
        return readings[window.start]

    def _singly(self, source: Source, rows: np.ndarray, keys: Keys) -> dict[str, Take]:
        wanted, places = np.unique(rows, return_inverse=True)
        threads, parts = self._readers(source), dict[int, Batch]()

        def read_run(start: int, stop: int) -> None:
            with source.open(keys) as read:
                parts[start] = read(wanted[start:stop])

        threads.spread(
            read_run, len(wanted), max(source.access.grain, -(-len(wanted) // threads.count))
        )
        batch = join([parts[start] for start in sorted(parts)])
        return {name: Take(column, places) for name, column in batch.items()}
