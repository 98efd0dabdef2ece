"""Lanes: each epoch's units, shuffled or as stored, are cut into runs that workers read apart."""

import bisect
from collections.abc import Iterator

import numpy as np

from towerfeed.inputs.base.seeds import derive_key
from towerfeed.inputs.columns.ragged import offsets_of
from towerfeed.inputs.native.permutation import permute, permute_each
from towerfeed.inputs.native.search import search
from towerfeed.inputs.sampling.stream import Order, Piece, Stream, Window
from towerfeed.inputs.sampling.windows import (
    RecentCache,
    WindowSequence,
    before_lane,
    by_lane,
    runs_between,
    typical_window_rows,
    window_cuts,
)
from towerfeed.inputs.sources.fingerprint import fingerprint_of
from towerfeed.inputs.sources.source import Source

_ENOUGH_UNITS = 8  # a lane; then the two that it shares with its neighbours add at most a quarter


class _Epochs:
    """Each epoch's order of units. The latest few are kept."""

    def __init__(self, units: np.ndarray, order: Order) -> None:
        self._firsts, self._lengths = units[:-1], np.diff(units)
        self._key = derive_key(order.seed, "units")
        self._stored = None if order.shuffle else (self._firsts, units)
        self._known: RecentCache[tuple[np.ndarray, np.ndarray]] = RecentCache()

    def __getitem__(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """Each unit's first row, and where it starts in the epoch's sequence of rows."""
        return self._stored or self._known.get(epoch, self._shuffled)

    def _shuffled(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        count = len(self._firsts)
        order = permute(np.arange(count) + epoch * count, count, self._key)
        return self._firsts[order], offsets_of(self._lengths[order])


class _Lane(WindowSequence):
    """Place q of this sequence is position `q * lanes + lane`."""

    def __init__(
        self, source: Source, table: Source | None, order: Order, epochs: _Epochs, lane: int
    ) -> None:
        super().__init__(source, table)
        self._seed, self._epochs, self._lane = order.seed, epochs, lane
        self._shuffle = order.shuffle
        self._lanes, self._length = order.lanes or 1, order.epoch_length or len(source)
        self._size = source.access.window_limits(order.window_bytes)
        self._cuts: RecentCache[np.ndarray] = RecentCache()

    def _cut(self, epoch: int) -> np.ndarray:
        """Where this lane's windows start in an epoch's sequence of rows."""
        edges, first = self._lane + np.arange(2), epoch * self._length
        before, after = (before_lane(n, self._lanes, edges) for n in (first, first + self._length))
        low, high = (after - before).tolist()
        return window_cuts(self._epochs[epoch][1], low, high, *self._size)

    def window(self, place: int) -> Window:
        lanes, lane = self._lanes, self._lane
        epoch = (place * lanes + lane) // self._length
        (firsts, starts), cuts = self._epochs[epoch], self._cuts.get(epoch, self._cut)
        shift = -((lane - epoch * self._length) // lanes) - int(cuts[0])  # from offsets to places
        number = int(cuts.searchsorted(place - shift, "right")) - 1
        low, high = cuts[number : number + 2].tolist()
        units, skipped, lengths = runs_between(starts, low, high)
        ascending = np.argsort(firsts[units])
        key = derive_key(self._seed, "lane", epoch, lane, number) if self._shuffle else None
        return Window(
            self,
            low + shift,
            high + shift,
            (firsts[units] + skipped)[ascending],
            lengths[ascending],
            key,
        )


def stored_rows(positions: np.ndarray, length: int, lanes: int) -> np.ndarray:
    """The rows that an unshuffled LaneStream gives, for a source that needs no windows."""
    offsets = positions % length
    if lanes == 1:
        return offsets
    first, lane = positions - offsets, positions % lanes
    run = before_lane(first + length, lanes, lane) - before_lane(first, lanes, lane)
    return run + offsets // lanes


def _rows_in(windows: list[Window], counts: list[int], places: np.ndarray) -> np.ndarray:
    """The rows at `places`, of which each shuffled window in turn has its count."""
    own = np.repeat(np.arange(len(windows)), counts)
    starts, stops = np.array([(window.start, window.stop) for window in windows]).T
    keys, sizes = np.array([window.key for window in windows], np.uint64), stops - starts
    places = permute_each(places - starts[own], sizes[own], keys[own]) + offsets_of(sizes)[own]
    firsts = np.concatenate([window.firsts for window in windows])
    lengths = np.concatenate([window.lengths for window in windows])
    return search(offsets_of(lengths)[:-1], places, firsts)


class LaneStream(Stream):
    def __init__(self, source: Source, order: Order) -> None:
        access, self._lanes = source.access, order.lanes or 1
        units = source.access.runs
        self.epoch_length = order.epoch_length or len(source)
        if order.shuffle:
            self.identity = {"units": fingerprint_of(np.diff(units), source.row_bytes)[:16]}
        size = order.window_bytes
        one_window = self._lanes == 1 and access.window_limits(size)[0] >= len(source)
        table = source.in_memory() if access.windows_are_held(one_window) else None
        self._parts = source, table, order, _Epochs(units, order)
        self._mapped = table if access.mapped and order.shuffle else None
        self._latest: dict[int, Window] = {}
        self._sequences: dict[int, _Lane] = {}
        if table is None:
            window = typical_window_rows(access, size) * self._lanes
            self.reach = max(1, min(window, self.epoch_length) // 2)
        if table is None and len(units) - 1 < _ENOUGH_UNITS * self._lanes and self._lanes > 1:
            self.advice = (
                f"{source.name} has {len(units) - 1} units that must be read whole, for "
                f"lanes={self._lanes}. A lane reads up to two more than its share, so workers "
                f"will read much of the same data. Use fewer lanes, or smaller shards or row "
                f"groups: {_ENOUGH_UNITS} or more a lane.",
            )

    def _lane(self, lane: int) -> _Lane:
        if lane not in self._sequences:
            self._sequences.setdefault(lane, _Lane(*self._parts, lane))
        return self._sequences[lane]

    def pieces(self, positions: np.ndarray, slots: np.ndarray) -> Iterator[Piece]:
        if self._mapped is not None:
            rows = self._rows(positions)
            yield Piece(slots, rows, self._mapped, rows)
            return
        for lane, own in by_lane(positions, self._lanes):
            places = positions[own] // self._lanes if self._lanes > 1 else positions
            yield from self._lane(lane).pieces(places, slots[own])

    def _rows(self, positions: np.ndarray) -> np.ndarray:
        """Those of all lanes at once, since each piece of a mapped source costs much Python."""
        lanes, windows, counts = positions % self._lanes, list[Window](), list[int]()
        order = np.argsort(lanes.astype(np.min_scalar_type(self._lanes)), kind="stable")
        places, done = positions[order] // self._lanes, 0
        listed, ends = places.tolist(), np.bincount(lanes).cumsum()
        for lane in np.flatnonzero(np.diff(ends, prepend=0)).tolist():
            while done < (end := ends.item(lane)):
                window = self._latest.get(lane)
                if window is None or not window.start <= listed[done] < window.stop:
                    window = self._latest[lane] = self._lane(lane).window(listed[done])
                windows.append(window)
                counts.append(bisect.bisect_left(listed, window.stop, done, end) - done)
                done += counts[-1]
        rows = np.empty_like(places)
        rows[order] = _rows_in(windows, counts, places)
        return rows
