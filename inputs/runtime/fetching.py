"""Gets a stream's rows from where they are: memory, windows, or files read row by row."""

import itertools
import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import CancelledError

import numpy as np

from towerfeed.inputs.base.buffers import Allocate, Pool
from towerfeed.inputs.base.threads import Threads, check_cancelled
from towerfeed.inputs.columns.kind import in_order
from towerfeed.inputs.columns.schema import Deferred, Take
from towerfeed.inputs.sampling.stream import Piece, Window
from towerfeed.inputs.sources.lazy import Layers, layers
from towerfeed.inputs.sources.source import Keys, Source
from towerfeed.inputs.sources.taking import (
    Asked,
    Holding,
    Means,
    Runs,
    Taker,
    Takes,
    errors_in,
    gathered,
    in_place,
    merged,
)

Fetched = tuple[dict[str, Take], Piece]


class _Reading:
    """A window on its way into memory."""

    def __init__(self, held: Layers, window: Window, threads: Threads, pool: Pool) -> None:
        self._holding, runs = Holding(pool.empty), Runs(window.firsts, window.lengths)
        self._take = held.base.taker(held.keys, runs, self._holding)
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
        self._layered: dict[object, Layers] = {}
        self._readings: dict[object, dict[int, _Reading]] = {}
        self._pools: dict[object, Pool] = {}

    def close(self) -> None:
        self._closed, self._readings, self._pools = True, {}, {}
        for threads in list(self._threads.values()):
            threads.close()

    def fetch(self, pieces: Iterable[Piece], ahead: bool, keys: Keys = None) -> list[Fetched]:
        """With `ahead`, each window's successor is read too."""
        fetched: list[Fetched] = []
        windowed: dict[object, list[Fetched]] = {}
        pieces = _without_windows_joined(list(pieces))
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
                if piece.window and self._layers(piece.source, keys).base is not piece.source:
                    windowed.setdefault(_part(piece), []).append((takes, piece))
                else:
                    fetched.append((takes, piece))
        fetched += [self._computed(group, keys) for group in windowed.values()]
        return [(takes | _constants(piece), piece) for takes, piece in fetched]

    def _layers(self, source: Source, keys: Keys) -> Layers:
        """What its windows give. A map runs afterwards, once for all the windows of a call."""
        if (name := (source, keys and tuple(keys))) not in self._layered:
            names = source.names(keys)
            whole = Layers(source, names, lambda take: take)
            self._layered[name] = layers(source, names) if source.computes() else whole
        return self._layered[name]

    def _asked(self, piece: Piece, keys: Sequence[str]) -> Asked:
        places = piece.rows if piece.places is None else piece.places
        return Asked(piece.rows, places, keys, Means(self._allocate, self._masks, self._threads_of))

    def _computed(self, group: Sequence[Fetched], keys: Keys) -> Fetched:
        piece, slots = _joined([piece for _, piece in group])
        source, parts = piece.source, [(f[0], own) for f, own in zip(group, slots, strict=True)]
        base, _, taker = self._layers(source, keys)
        take = taker(lambda asked: merged(parts, base.schema, asked, defer=True))
        takes = take(self._asked(piece, source.names(keys)))
        for name in source.names(keys):  # Steps read their columns where they lie.
            if isinstance(takes[name].table, Deferred):
                values = gathered(takes[name], source.schema[name], len(piece.rows), self._allocate)
                takes[name] = Take(values, None)
        return takes, piece

    def _takes(self, piece: Piece, ahead: bool, keys: Keys) -> Takes:
        source, window = piece.source, piece.window
        if window is None:
            if source not in self._takers:
                self._takers[source] = source.taker(list(source.schema), None, in_place)
            return self._takers[source](self._asked(piece, source.names(keys)))
        with self._lock:
            reading = self._reading(source, window)
            # Its shares queue behind those that are awaited, and take threads that would idle.
            wanted = ahead and window.stop not in self._readings.get(window.sequence, {})
            if wanted and (following := window.sequence.after(window)):
                self._reading(source, following)
        return reading.result()(self._asked(piece, self._layers(source, keys).keys))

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
            readings[window.start] = _Reading(self._layers(source, None), window, threads, pool)
        return readings[window.start]


def _part(piece: Piece) -> object:
    """One source may be several parts of a mixture."""
    return piece.source, id(piece.constants)


def _constants(piece: Piece) -> Takes:
    first = np.zeros(len(piece.slots) if piece.constants else 0, np.int64)
    return {name: Take(table, first) for name, table in (piece.constants or {}).items()}


def _joined(pieces: Sequence[Piece]) -> tuple[Piece, list[np.ndarray]]:
    """Pieces of one part as one, whose slots ascend, and where the rows of each lie in that."""
    first = pieces[0]
    if len(pieces) == 1:
        return first, [np.arange(len(first.slots))]
    columns = ((piece.slots, piece.stored, piece.rows) for piece in pieces)
    slots, stored, rows = map(np.concatenate, zip(*columns, strict=True))
    places = np.arange(len(slots))
    if not in_order(slots):  # Lanes take turns. This is quicker than a sort.
        order, near = np.empty_like(places), slots - slots.min()
        order[ranks := np.cumsum(np.bincount(near))[near] - 1] = places
        slots, stored, rows, places = slots[order], stored[order], rows[order], ranks
    ends = list(itertools.accumulate(len(piece.slots) for piece in pieces))
    each = [places[start:stop] for start, stop in itertools.pairwise([0, *ends])]
    return Piece(slots, stored, first.source, rows, constants=first.constants), each


def _without_windows_joined(pieces: list[Piece]) -> list[Piece]:
    """A lazy source's pieces that need no window become one, so that its function gets all."""
    alike: dict[object, list[Piece]] = {}
    rest: list[Piece] = []
    for piece in pieces:
        joins = piece.source.lazy and piece.window is None
        (alike.setdefault(_part(piece), []) if joins else rest).append(piece)
    return rest + [_joined(group)[0] for group in alike.values()]


def failures(fetched: Iterable[Fetched]) -> dict[int, Exception]:
    """{slot: error} for the rows that are blank, since the function of a `map` raised on them."""
    return {int(p.slots[at]): e for takes, p in fetched for at, e in errors_in(takes).items()}
