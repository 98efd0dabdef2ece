"""The one value that says how a source is best read. Order and read-ahead follow from it."""

from __future__ import annotations

import dataclasses
import enum
from typing import TYPE_CHECKING, Any

import numpy as np

from towerfeed.inputs.base.threads import cores
from towerfeed.inputs.columns.schema import Batch

if TYPE_CHECKING:
    from towerfeed.inputs.sources.source import Source

SINGLE_ROW_BYTES = 2**14  # Rows this large, on average, are worth reading one by one.


class How(enum.Enum):
    COMPUTED = "computed from smaller tables"  # always shuffled whole
    MEMORY = "in memory"  # in the order of BLOCKS, but never loaded
    BLOCKS = "in blocks"  # held whole up to 2 GiB, else in windows of blocks
    CHUNKS = "in chunks"  # made anew each epoch, a few units to a window
    ROWS = "row by row"  # always shuffled whole, and never held
    UNITS = "in units"  # in lanes, whose windows hold whole units


@dataclasses.dataclass(frozen=True, eq=False)
class Strand:
    """One part of a mixture, which a feed draws from in turn with the others.

    Attributes:
        source: The part's rows, without `constants`.
        rows: Which rows of the whole mixture those are; an ascending array, or a range.
        constants: A one-row table for each further column.
    """

    source: Source
    rows: Any
    constants: Batch
    ratio: int
    main: bool
    usage: float


@dataclasses.dataclass(frozen=True, eq=False)
class Access:
    """All but `threads` and `grain` decide the stream, so they must be the same on every machine.

    Attributes:
        row_bytes: The decoded size of a row, or its mean. 0 takes it from the schema.
        units: The first row of each run that can only be read whole, then the source's length.
            No unit is empty. CHUNKS and UNITS need them; with BLOCKS they only guide reading.
        threads: How many readers may run at once. Remote rows want dozens.
        grain: The fewest rows, read singly, that are worth a reader of their own.
        strands: For a mixture, its parts.
    """

    how: How = How.BLOCKS
    row_bytes: int = 0
    units: np.ndarray | None = None
    threads: int = dataclasses.field(default_factory=lambda: min(cores(), 8))
    strands: tuple[Strand, ...] = ()
    grain: int = 1

    @property
    def resident(self) -> bool:
        """Whether any rows can be had quickly, with nothing loaded first."""
        return self.how in (How.COMPUTED, How.MEMORY)

    @property
    def hashed_whole(self) -> bool:
        """Whether a source derived from this one is known by its own rows' content."""
        return self.how in (How.MEMORY, How.BLOCKS, How.CHUNKS) and not self.strands


def rows_at(rows: np.ndarray | range, places: np.ndarray) -> np.ndarray:
    """`rows[places]`."""
    return places + rows.start if isinstance(rows, range) else rows[places]


def rows_below(rows: np.ndarray | range, limits: Any) -> Any:
    """How many of the ascending `rows` are below each of `limits`."""
    if isinstance(rows, range):
        return np.clip(np.subtract(limits, rows.start), 0, len(rows))
    return rows.searchsorted(limits)


def find_rows(rows: np.ndarray | range, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Which of `wanted` are among the ascending `rows`, and their places there."""
    places = rows_below(rows, wanted)
    found = np.flatnonzero(rows_below(rows, wanted + 1) > places)
    return found, places[found]
