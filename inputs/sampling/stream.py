"""Streams: which row of a source stands at each position."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from towerfeed.inputs.base.seeds import MAX_POSITION
from towerfeed.inputs.columns.schema import Batch
from towerfeed.inputs.sampling.span import Span
from towerfeed.inputs.sources.source import Source


@dataclasses.dataclass(frozen=True)
class Order:
    """The options that decide a stream.

    Attributes:
        span: For evaluation, the rows to give in stored order. Position 0 is its first.
        epoch_length: Rows an epoch; 0 is all.
        sampler: Opens the stream, for a feed with weights, balance or group_by_length.
    """

    seed: int | str
    span: Span | None = None
    shuffle_bytes: int | None = None
    lanes: int | None = None
    epoch_length: int = 0
    sampler: Callable[[Source, Order], Stream] | None = None


class Window(NamedTuple):
    """Ascending runs of rows that are read together, for places [start, stop) of a track.

    Attributes:
        track: Stands for one sequence of windows, such as a lane's.
        following: Gives the track's next window, if there is one.
    """

    track: object
    start: int
    stop: int
    firsts: np.ndarray
    lengths: np.ndarray
    following: Callable[[], Window | None]


class Piece(NamedTuple):
    """Some of the rows that a stream was asked for.

    Attributes:
        slots: The numbers that came with their positions.
        stored: The rows, in the stream's own source.
        source: Where to read them: that source, a copy in memory, or a mixture's part.
        rows: The rows in `source`, or with a `window` their places in it.
        constants: A one-row table for each column that `source` lacks.
    """

    slots: np.ndarray
    stored: np.ndarray
    source: Source
    rows: np.ndarray
    window: Window | None = None
    constants: Batch | None = None


class Stream:
    """A pure function of the position. Several threads may use one at once.

    Attributes:
        reach: Callers should stay within this many positions of each other, to share windows.
        windows_kept: How many windows of a track to keep in memory.
        singly: Some rows are read one by one.
        identity: What a saved state must hold of the order, beyond the options.
        advice: Warnings for the user.
    """

    epoch_length: int
    reach = MAX_POSITION
    windows_kept = 3  # the last, the current one and the next
    singly = False
    identity: dict[str, Any] = {}  # noqa: RUF012
    advice: tuple[str, ...] = ()

    def pieces(self, positions: np.ndarray, slots: np.ndarray) -> Iterator[Piece]:
        """The rows at `positions`, of which there are some. They ascend within each lane."""
        raise NotImplementedError

    @property
    def loads_windows(self) -> bool:
        return self.reach < MAX_POSITION
