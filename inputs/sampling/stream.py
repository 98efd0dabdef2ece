"""Streams: which row of a source stands at each position."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np

from towerfeed.inputs.base.checks import integer
from towerfeed.inputs.base.seeds import MAX_POSITION
from towerfeed.inputs.columns.schema import Batch
from towerfeed.inputs.sources import blocks
from towerfeed.inputs.sources.access import rows_at
from towerfeed.inputs.sources.source import MixturePart, Source

_STORED_WINDOW_BYTES = 2**26  # Stored order needs no more than enough to read ahead.


@dataclasses.dataclass(frozen=True)
class Span:
    """Evaluation rows [start, stop), padded to `padded` so that all shards take equal steps."""

    start: int
    stop: int
    padded: int

    @property
    def rows(self) -> int:
        return self.stop - self.start

    @classmethod
    def parse(cls, shard: Any, rows: int, run: int | None = None) -> Span:
        """From None, (k, n) or "k/n"; or from a bare k, where a data set has runs of `run` rows."""
        if isinstance(shard, Span):
            return shard
        if shard is None:
            return cls(0, rows, rows)
        parts = shard
        if isinstance(shard, str) and re.fullmatch(r"\s*\d+\s*(/\s*\d+\s*)?", shard):
            parts = [int(part) for part in shard.split("/")]
        elif isinstance(shard, (int, np.integer)):
            parts = [shard]
        if isinstance(parts, (tuple, list)) and len(parts) == 2:
            count = integer("eval_shard's n", parts[1], 1)
            k = integer(
                f"eval_shard's k (shards count from 0; n is {count})", parts[0], 0, count - 1
            )
            return cls(k * rows // count, (k + 1) * rows // count, -(-rows // count))
        if run and isinstance(parts, list) and len(parts) == 1:
            k = integer(f"eval_shard (a run of {run} rows)", parts[0], 0, (rows - 1) // run)
            return cls(k * run, min(rows, (k + 1) * run), min(rows, run))
        raise ValueError(
            f'eval_shard must be "k/n" or (k, n), such as "0/4" for the first of four shards, '
            f"not {shard!r}."
        )


@dataclasses.dataclass(frozen=True)
class Order:
    """The options that decide a stream.

    Attributes:
        span: For evaluation, the rows to give in stored order. Position 0 is its first.
        epoch_length: Rows an epoch; 0 is all.
        sampler: Opens the stream, for a feed with weights, balance or grouping.
        restored: What a restored state knows of a mixture's past. Only its stream reads this.
        shuffle: False trains in stored order.
        repeats: How many places of a lane, one after another, show each drawn row.
    """

    seed: int | str
    span: Span | None = None
    shuffle_bytes: int | None = None
    lanes: int | None = None
    epoch_length: int = 0
    sampler: Callable[[Source, Order], Stream] | None = None
    restored: Any = None
    shuffle: bool = True
    repeats: int = 1

    @property
    def shuffles(self) -> bool:
        return self.shuffle and self.span is None

    @property
    def window_bytes(self) -> int:
        """The size of a window. Lanes share `shuffle_bytes`."""
        size = self.shuffle_bytes or blocks.SHUFFLE_BYTES
        return (size if self.shuffles else min(size, _STORED_WINDOW_BYTES)) // (self.lanes or 1)


class Windows(Protocol):
    """One sequence of windows, such as a lane's."""

    def after(self, window: Window) -> Window | None: ...


class Window(NamedTuple):
    """Ascending runs of rows that are read together, for places [start, stop) of a sequence.

    Attributes:
        key: What shuffles its rows. With None they keep their order.
    """

    sequence: Windows
    start: int
    stop: int
    firsts: np.ndarray
    lengths: np.ndarray
    key: int | None


class Piece(NamedTuple):
    """Some of the rows that a stream was asked for.

    Attributes:
        slots: The numbers that came with their positions.
        stored: The rows, in the stream's own source.
        source: Where to read them: that source, a copy in memory, or a mixture's part.
        rows: The rows in `source`.
        places: With a `window`, where it holds those rows.
        constants: A one-row table for each column that `source` lacks.
    """

    slots: np.ndarray
    stored: np.ndarray
    source: Source
    rows: np.ndarray
    window: Window | None = None
    places: np.ndarray | None = None
    constants: Batch | None = None

    def in_mixture(self, part: MixturePart) -> Piece:
        """This piece of a part, as one of the whole mixture."""
        return self._replace(stored=rows_at(part.rows, self.stored), constants=part.constants)


class Stream:
    """A pure function of the position. Several threads may use one at once.

    Attributes:
        reach: Callers should stay within this many positions of each other, to share windows.
        windows_kept: How many windows of a sequence to keep in memory.
        singly: Some rows are read one by one.
        pool: How many drawn rows grouping sorts together, or 0. A restored mixture sets it, to
            keep that size.
        identity: What a saved state must hold of the order, beyond the options.
        advice: Warnings for the user.
    """

    epoch_length: int
    reach = MAX_POSITION
    windows_kept = 3  # the last, the current one and the next
    singly = False
    pool = 0
    identity: dict[str, Any] = {}  # noqa: RUF012
    advice: tuple[str, ...] = ()

    def pieces(self, positions: np.ndarray, slots: np.ndarray) -> Iterator[Piece]:
        """The rows at `positions`, of which there are some. None descends within its lane."""
        raise NotImplementedError

    @property
    def loads_windows(self) -> bool:
        return self.reach < MAX_POSITION


class RearrangedStream(Stream):
    """The rows of `inner`, at other positions. An epoch keeps its length."""

    def __init__(self, inner: Stream, identity: dict[str, Any]) -> None:
        self._inner, self.identity, self.advice = inner, inner.identity | identity, inner.advice
        self.epoch_length, self.reach, self.singly = inner.epoch_length, inner.reach, inner.singly
        self.windows_kept, self.pool = inner.windows_kept, inner.pool


class RandomAccessStream(Stream):
    """The rows that `rows(positions)` names, from memory or read singly."""

    def __init__(
        self,
        source: Source,
        order: Order,
        rows: Callable[[np.ndarray], np.ndarray],
        identity: dict[str, Any],
    ) -> None:
        self._rows, self.identity, self.singly = rows, identity, source.access.singly
        self._source = source if self.singly else source.in_memory()
        self.epoch_length = order.epoch_length or len(source)

    def pieces(self, positions: np.ndarray, slots: np.ndarray) -> Iterator[Piece]:
        rows = self._rows(positions)
        yield Piece(slots, rows, self._source, rows)
