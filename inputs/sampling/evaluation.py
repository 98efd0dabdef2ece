"""Evaluation: rows in stored order. Lane l is the l-th run of them."""

from collections.abc import Iterator

import numpy as np

from towerfeed.inputs.base.seeds import MAX_POSITION
from towerfeed.inputs.sampling.stream import Order, Piece, Stream, Window
from towerfeed.inputs.sampling.windows import (
    WindowSequence,
    before_lane,
    by_lane,
    runs_between,
    typical_window_rows,
    window_cuts,
)
from towerfeed.inputs.sources import blocks
from towerfeed.inputs.sources.access import find_rows, rows_below
from towerfeed.inputs.sources.source import Source


class _RunWindows(WindowSequence):
    """Rows [low, high) of a source. A place is a row."""

    def __init__(self, source: Source, starts: np.ndarray, low: int, high: int, size: int) -> None:
        super().__init__(source, None, high)
        self._starts = starts
        self._cuts = window_cuts(starts, low, high, *source.access.window_limits(size))

    def window(self, place: int) -> Window:
        number = int(self._cuts.searchsorted(place, "right")) - 1
        low, high = self._cuts[number : number + 2].tolist()
        units, skipped, lengths = runs_between(self._starts, low, high)
        return Window(self, low, high, self._starts[units] + skipped, lengths, None)


class _Rows:
    """A source, or one part of a mixture, and whether its rows come in windows."""

    def __init__(self, source: Source, order: Order, may_load: bool) -> None:
        access, lanes, self._source = source.access, order.lanes or 1, source
        self._size = order.window_bytes
        self._runs: dict[int, _RunWindows] = {}
        self._starts, self.reach = None, MAX_POSITION
        if access.singly:
            return
        if source.loaded or (may_load and access.loads_whole(order.shuffle_bytes, order.lanes)):
            self._source = source.in_memory()
        else:
            self._starts = access.runs
            self.reach = max(1, typical_window_rows(access, self._size) * lanes // 2)

    def pieces(self, rows: np.ndarray, slots: np.ndarray, low: int, high: int) -> Iterator[Piece]:
        """Ascending `rows` of the run [low, high)."""
        if self._starts is None:
            return iter([Piece(slots, rows, self._source, rows)])
        if low not in self._runs:
            self._runs.setdefault(
                low, _RunWindows(self._source, self._starts, low, high, self._size)
            )
        return self._runs[low].pieces(rows, slots)


class EvaluationStream(Stream):
    def __init__(self, source: Source, order: Order) -> None:
        assert order.span is not None
        self._span, self._lanes, self.epoch_length = order.span, order.lanes or 1, order.span.rows
        self._parts = [part for part in source.mixture_parts if len(part.source)]
        sources = [part.source for part in self._parts] or [source]
        total = sum(len(each) * each.row_bytes for each in sources if not each.access.resident)
        self._rows = [_Rows(each, order, total <= blocks.MEMORY_LIMIT) for each in sources]
        self.singly = any(each.access.singly for each in sources)
        self.reach = min(rows.reach for rows in self._rows)

    def pieces(self, positions: np.ndarray, slots: np.ndarray) -> Iterator[Piece]:
        for lane, own in by_lane(positions, self._lanes):
            run = self._span.start + before_lane(self._span.rows, self._lanes, lane + np.arange(2))
            rows = positions[own] // self._lanes + run[0]
            if not self._parts:
                yield from self._rows[0].pieces(rows, slots[own], *run.tolist())
            for part, inner in zip(self._parts, self._rows, strict=False):
                found, places = find_rows(part.rows, rows)
                edges = rows_below(part.rows, run).tolist()
                for piece in inner.pieces(places, slots[own][found], *edges) if len(found) else ():
                    yield piece.in_mixture(part)
