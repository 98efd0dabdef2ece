"""Sequences of windows, each of which is read whole and then gives its rows."""

from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

import numpy as np

from towerfeed.inputs.base.threads import check_cancelled
from towerfeed.inputs.native.permutation import permute
from towerfeed.inputs.native.search import search
from towerfeed.inputs.sampling.stream import Piece, Window
from towerfeed.inputs.sources.access import Access
from towerfeed.inputs.sources.source import Source

T = TypeVar("T")


class RecentCache(Generic[T]):
    """The few latest results of a costly function of an epoch's or a pool's number.

    Threads may share it. It does not keep the function, so its owner is in no cycle.
    """

    def __init__(self, within: int = 1) -> None:
        self._within = within
        self._known: dict[int, T] = {}

    def get(self, number: int, compute: Callable[[int], T]) -> T:
        if (found := self._known.get(number)) is None:
            found = compute(number)
            near = {n: v for n, v in self._known.items() if abs(n - number) <= self._within}
            self._known = near | {number: found}
        return found


def window_rows(window: Window, places: np.ndarray) -> np.ndarray:
    """The rows at `places` of a window."""
    return search(np.cumsum(window.lengths) - window.lengths, places, window.firsts)


class WindowSequence:
    """A subclass defines `window`. With a `table`, rows come from there and nothing is read."""

    def __init__(self, source: Source, table: Source | None, end: int | None = None) -> None:
        self._source, self._table, self._end = source, table, end
        self._latest: tuple[Any, ...] = 0, 0  # A whole Window would be in a cycle with this.

    def window(self, place: int) -> Window:
        """The window that holds `place`."""
        raise NotImplementedError

    def _window_at(self, place: int) -> Window:
        if not (fields := self._latest)[0] <= place < fields[1]:
            fields = self._latest = self.window(place)[1:]
        return Window(self, *fields)

    def after(self, window: Window) -> Window | None:
        return None if window.stop == self._end else self.window(window.stop)

    def pieces(self, places: np.ndarray, slots: np.ndarray) -> Iterator[Piece]:
        """The rows at ascending `places`."""
        done = 0
        while done < len(places):
            check_cancelled()
            window = self._window_at(int(places[done]))
            end = int(places.searchsorted(window.stop))
            local = places[done:end] - window.start
            if window.key is not None:
                local = permute(local, int(window.lengths.sum()), window.key)
            rows = window_rows(window, local)
            if self._table is None:
                yield Piece(slots[done:end], rows, self._source, rows, window, local)
            else:
                yield Piece(slots[done:end], rows, self._table, rows)
            done = end


def window_cuts(starts: np.ndarray, low: int, high: int, rows: int, units: int) -> np.ndarray:
    """Where the windows over [low, high) start, then `high`.

    Each takes as many whole units, which begin at `starts`, as fit in `rows`: at least one, and
    at most `units`.
    """
    inner = starts[starts.searchsorted(low, "right") : starts.searchsorted(high)]
    edges, cuts = np.concatenate([[low], inner, [high]]), [0]
    while cuts[-1] < len(edges) - 1:
        fit = int(edges.searchsorted(edges[cuts[-1]] + rows, "right")) - 1
        cuts.append(min(max(fit, cuts[-1] + 1), cuts[-1] + units))
    return edges[cuts]


def runs_between(starts: np.ndarray, low: int, high: int) -> tuple[slice, np.ndarray, np.ndarray]:
    """The units that [low, high) touches, the rows that it skips in each, and those it covers."""
    units = slice(starts.searchsorted(low, "right") - 1, starts.searchsorted(high))
    edges = starts[units.start : units.stop + 1].clip(low, high)
    return units, edges[:-1] - starts[units], np.diff(edges)


def by_lane(positions: np.ndarray, lanes: int) -> Iterator[tuple[int, np.ndarray | slice]]:
    """Each lane among `positions`, and which of them are in it."""
    if lanes == 1:
        yield 0, slice(None)
        return
    lane = positions % lanes
    order = np.argsort(lane.astype(np.min_scalar_type(lanes)), kind="stable")
    for own in np.split(order, np.flatnonzero(np.diff(lane[order])) + 1):
        yield int(lane[own[0]]), own


def before_lane(count: int, lanes: int, lane: np.ndarray | int) -> np.ndarray:
    """How many of the first `count` positions are in lanes below `lane`."""
    return count // lanes * lane + np.minimum(count % lanes, lane)


def typical_window_rows(access: Access, size: int) -> int:
    """About how many rows a window of `size` bytes holds."""
    (rows, units), mean = access.window_limits(size), access.length // (len(access.runs) - 1)
    return min(max(rows, mean), units * mean)
