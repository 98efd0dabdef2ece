"""Evaluation: rows in stored order. Lane l is the l-th run of them."""

import functools
from collections.abc import Iterator

import numpy as np

from towerfeed.inputs.sampling.lanes import window_size
from towerfeed.inputs.sampling.stream import Order, Piece, Stream
from towerfeed.inputs.sampling.tracks import (
    Stretch,
    Track,
    before_lane,
    by_lane,
    runs_between,
    window_cuts,
)
from towerfeed.inputs.sources import blocks
from towerfeed.inputs.sources.access import How, find_rows, rows_at, rows_below
from towerfeed.inputs.sources.memory import fits_in_memory, in_memory, is_loaded, run_starts
from towerfeed.inputs.sources.source import Source

_WINDOW_BYTES = 2**26  # Stored order needs no more than enough to read ahead.


class _Run(Track):
    """Rows [low, high) of a source. A place is a row."""

    def __init__(self, source: Source, starts: np.ndarray, low: int, high: int, size: int) -> None:
        super().__init__(source, None, high)
        self._starts, self._cuts = (
            starts,
            window_cuts(starts, low, high, *window_size(source, size)),
        )

    def stretch(self, place: int) -> Stretch:
        number = int(self._cuts.searchsorted(place, "right")) - 1
        low, high = self._cuts[number : number + 2].tolist()
        units, skipped, lengths = runs_between(self._starts, low, high)
        return Stretch(low, high, self._starts[units] + skipped, lengths, None)


class _Part:
    """A source, or one part of a mixture, and how its rows are had."""

    def __init__(self, source: Source, order: Order, may_hold: bool) -> None:
        how, self.source = source.access.how, source
        self._size = min(order.shuffle_bytes or _WINDOW_BYTES, _WINDOW_BYTES) // (order.lanes or 1)
        self._runs: dict[int, _Run] = {}
        held = how is How.BLOCKS and fits_in_memory(source) and order.shuffle_bytes is None
        self.direct: Source | None = source if how is How.ROWS else None
        if how is not How.ROWS and (is_loaded(source) or (held and may_hold)):
            self.direct = in_memory(source)

    @functools.cached_property
    def _starts(self) -> np.ndarray:
        return run_starts(self.source)

    @property
    def window_rows(self) -> int:
        rows, units = window_size(self.source, self._size)
        mean = len(self.source) // (len(self._starts) - 1)
        return min(max(rows, mean), units * mean)

    def pieces(self, rows: np.ndarray, slots: np.ndarray, low: int, high: int) -> Iterator[Piece]:
        """Ascending `rows` of the run [low, high)."""
        if self.direct is not None:
            return iter([Piece(slots, rows, self.direct, rows)])
        if low not in self._runs:
            self._runs.setdefault(low, _Run(self.source, self._starts, low, high, self._size))
        return self._runs[low].pieces(rows, slots)


class Stored(Stream):
    def __init__(self, source: Source, order: Order) -> None:
        assert order.span is not None
        self._span, self._lanes, self.epoch_length = order.span, order.lanes or 1, order.span.rows
        self._strands = [strand for strand in source.access.strands if len(strand.source)]
        sources = [strand.source for strand in self._strands] or [source]
        total = sum(len(each) * each.row_bytes for each in sources if not each.access.resident)
        may_hold = order.lanes is None and total <= blocks.MEMORY_LIMIT
        self._parts = [_Part(each, order, may_hold) for each in sources]
        self.singly = any(each.access.how is How.ROWS for each in sources)
        if windows := [part.window_rows for part in self._parts if part.direct is None]:
            self.reach = max(1, min(windows) * self._lanes // 2)

    def pieces(self, positions: np.ndarray, slots: np.ndarray) -> Iterator[Piece]:
        for lane, own in by_lane(positions, self._lanes):
            run = self._span.start + before_lane(self._span.rows, self._lanes, lane + np.arange(2))
            rows = positions[own] // self._lanes + run[0]
            if not self._strands:
                yield from self._parts[0].pieces(rows, slots[own], *run.tolist())
            for strand, part in zip(self._strands, self._parts, strict=False):
                found, inner = find_rows(strand.rows, rows)
                edges = rows_below(strand.rows, run).tolist()
                for piece in part.pieces(inner, slots[own][found], *edges) if len(found) else ():
                    stored = rows_at(strand.rows, piece.stored)
                    yield piece._replace(stored=stored, constants=strand.constants)
