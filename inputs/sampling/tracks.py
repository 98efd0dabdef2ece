"""Tracks: sequences of windows, each of which is read whole and then gives its rows."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from towerfeed.inputs.base.threads import check_cancelled
from towerfeed.inputs.native.jit import Compiled, Kernel, Value, Variable, once
from towerfeed.inputs.native.permutation import permute
from towerfeed.inputs.sampling.stream import Piece, Window
from towerfeed.inputs.sources.source import Source


class Stretch(NamedTuple):
    """A window's places in its track, its ascending runs, and the key that shuffles it, if any."""

    start: int
    stop: int
    firsts: np.ndarray
    lengths: np.ndarray
    key: int | None


@once
def _rows_kernel() -> Compiled:
    """A binary search without branches, which shuffled places would mostly mispredict."""

    def body(k: Kernel, *arguments: Value) -> None:
        out, places, count, starts, firsts, runs = arguments
        for i in k.range(count):
            place, low, left = k.load(places + i * 8), k.variable(), Variable(runs)
            with k.loop_while(lambda left=left: left.get() > 1):  # type: ignore[misc]
                half = left.get() >> 1
                beyond = (place - k.load(starts + (low.get() + half) * 8)).shift_signed(63)
                low.set(low.get() + (half & ~beyond))
                left.set(left.get() - half)
            at = low.get() * 8
            k.store(out + i * 8, place - k.load(starts + at) + k.load(firsts + at))

    return Compiled(body, 6)


def _rows_at(places: np.ndarray, starts: np.ndarray, firsts: np.ndarray) -> np.ndarray:
    """The rows at `places` of a window, whose runs begin there at `starts`."""
    places, starts, firsts = (np.ascontiguousarray(a, np.int64) for a in (places, starts, firsts))
    rows = np.empty_like(places)
    _rows_kernel()(rows, places, len(places), starts, firsts, len(starts))
    return rows


class Track:
    """A subclass defines `stretch`. With a `table`, rows come from there and nothing is read."""

    def __init__(self, source: Source, table: Source | None, end: int | None = None) -> None:
        self._source, self._table, self._end = source, table, end

    def stretch(self, place: int) -> Stretch:
        """The window that holds `place`."""
        raise NotImplementedError

    def _window(self, stretch: Stretch) -> Window:
        return Window(self, *stretch[:4], functools.partial(self._window_at, stretch.stop))

    def _window_at(self, place: int) -> Window | None:
        return None if place == self._end else self._window(self.stretch(place))

    def pieces(self, places: np.ndarray, slots: np.ndarray) -> Iterator[Piece]:
        """The rows at ascending `places`."""
        done = 0
        while done < len(places):
            check_cancelled()
            stretch = self.stretch(int(places[done]))
            end, lengths = int(places.searchsorted(stretch.stop)), stretch.lengths
            local, ends = places[done:end] - stretch.start, np.cumsum(lengths)
            if stretch.key is not None:
                local = permute(local, int(ends[-1]), stretch.key)
            rows = _rows_at(local, ends - lengths, stretch.firsts)
            if self._table is None:
                yield Piece(slots[done:end], rows, self._source, local, self._window(stretch))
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
