"""Streams: which row of a source stands at each position, and where in memory that row is."""

from __future__ import annotations

import dataclasses
import functools
import threading
import weakref
from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np

from towerfeed.inputs.base.buffers import Pool
from towerfeed.inputs.base.order import MAX_POSITION, derive_key, permute
from towerfeed.inputs.columns.schema import Take
from towerfeed.inputs.sources import blocks
from towerfeed.inputs.sources.source import Source

_EVALUATION_WINDOW_BYTES = 2**26  # Stored order needs no more than enough to read ahead.


@dataclasses.dataclass(frozen=True)
class Order:
    """A seed (None for stored order), the user's `shuffle_bytes`, and rows an epoch (0: all)."""

    seed: int | str | None
    shuffle_bytes: int | None = None
    epoch_length: int = 0


class Piece(NamedTuple):
    """Rows for a batch: `takes` go to its rows `slots`, and `stored_rows` to its `index`."""

    takes: dict[str, Take]
    slots: np.ndarray
    stored_rows: np.ndarray


class Stream(Protocol):
    epoch_length: int
    reach: int  # Callers should stay within this many positions of each other.

    def pieces(self, positions: np.ndarray, slots: np.ndarray) -> Iterator[Piece]:
        """The rows at ascending `positions`. Several threads may call this at once."""


@functools.singledispatch
def open_stream(source: Source, order: Order) -> Stream:
    if source.fits_in_memory and order.shuffle_bytes is None and not source.volatile:
        return _Whole(source, order)
    return _Windows(source, order)


class _Whole:
    """One shuffle an epoch, of a source in memory."""

    reach = MAX_POSITION

    def __init__(self, source: Source, order: Order) -> None:
        self._source, self._table = source, source.in_memory()
        self._key = None if order.seed is None else derive_key(order.seed, "rows")
        self.epoch_length = order.epoch_length or len(source)

    def pieces(self, positions: np.ndarray, slots: np.ndarray) -> Iterator[Piece]:
        rows = positions
        if self._key is not None:
            rows = permute(positions, len(self._source), self._key, self.epoch_length)
        yield Piece(self._table.take(rows), slots, self._source.index(rows))


class _Window(NamedTuple):
    """Blocks, in ascending order, that fill positions [start, stop) of the stream."""

    start: int
    stop: int
    firsts: np.ndarray
    lengths: np.ndarray
    key: int


class _Windows:
    """Shuffled blocks, grouped in windows whose rows are shuffled. Three windows are kept."""

    def __init__(self, source: Source, order: Order) -> None:
        self._source, self._seed = source, order.seed
        self.epoch_length = order.epoch_length or len(source)
        size = order.shuffle_bytes or blocks.SHUFFLE_BYTES
        if order.seed is None:
            size = min(size, _EVALUATION_WINDOW_BYTES)
        starts = source.block_starts()
        self._firsts, self._lengths = starts[:-1], np.diff(starts)
        count = -(-len(self._firsts) // source.blocks_per_window(size))
        self._cuts = np.arange(count + 1) * len(self._firsts) // count
        in_place = source.resident or (count == 1 and not source.volatile)
        self._table = source.in_memory() if in_place else None
        self.reach = MAX_POSITION if in_place else max(1, len(source) // count // 2)
        self._lock = threading.Lock()
        self._epochs: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        self._loadings: dict[int, blocks.Loading] = {}
        self._pool = Pool(spare=len(source.schema))
        weakref.finalize(self, _cancel, self._loadings)

    def _epoch(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """An epoch's order of blocks, and the rows before each of its windows."""
        if epoch not in self._epochs:
            order = np.arange(len(self._firsts))
            if self._seed is not None:
                key = derive_key(self._seed, "blocks")
                order = permute(order + epoch * len(order), len(order), key)
            if len(self._epochs) > 2:
                self._epochs.clear()
            self._epochs[epoch] = order, np.append(0, np.cumsum(self._lengths[order]))[self._cuts]
        return self._epochs[epoch]

    def _window(self, position: int) -> _Window:
        epoch, offset = divmod(position, self.epoch_length)
        order, before = self._epoch(epoch)
        number = int(before.searchsorted(offset, "right")) - 1
        chosen = np.sort(order[self._cuts[number] : self._cuts[number + 1]])
        return _Window(
            position - offset + int(before[number]),
            position - offset + min(int(before[number + 1]), self.epoch_length),
            self._firsts[chosen],
            self._lengths[chosen],
            derive_key(self._seed, "window", epoch, number),
        )

    def _loading(self, window: _Window) -> blocks.Loading:
        if window.start not in self._loadings:
            if len(self._loadings) == 3:
                # Not cancelled: another thread may be waiting for it.
                del self._loadings[max(self._loadings, key=lambda s: abs(s - window.start))]
            self._loadings[window.start] = self._source.load_window(
                window.firsts, window.lengths, self._pool.empty
            )
        return self._loadings[window.start]

    def _columns(self, window: _Window) -> dict[str, np.ndarray]:
        with self._lock:
            loading = self._loading(window)
        columns = loading.result()
        # Reading ahead starts only now, so that it never competes with rows that are awaited.
        with self._lock:
            more = self._seed is not None or window.stop < self.epoch_length
            if more and window.stop not in self._loadings:
                self._loading(self._window(window.stop))
        return columns

    def pieces(self, positions: np.ndarray, slots: np.ndarray) -> Iterator[Piece]:
        done = 0
        while done < len(positions):
            with self._lock:
                window = self._window(int(positions[done]))
            end = int(positions.searchsorted(window.stop))
            local = positions[done:end] - window.start
            ends = np.cumsum(window.lengths)
            if self._seed is not None:
                local = permute(local, int(ends[-1]), window.key)
            if (window.lengths[:-1] == window.lengths.max()).all():
                block = local // window.lengths.max()
            else:
                block = ends.searchsorted(local, "right")
            rows = local + (window.firsts + window.lengths - ends)[block]
            if self._table is None:
                takes = {name: Take(c, local) for name, c in self._columns(window).items()}
            else:
                takes = self._table.take(rows)
            yield Piece(takes, slots[done:end], self._source.index(rows))
            done = end


def _cancel(loadings: dict[int, blocks.Loading]) -> None:
    for loading in loadings.values():
        loading.cancel()
    loadings.clear()
