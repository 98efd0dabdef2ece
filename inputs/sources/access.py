"""How a source is best read, what follows from that, and what it becomes in a derived source.

A source declares a `How`. No other module tests one: they ask an `Access`.
"""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from towerfeed.inputs.base.cores import cores
from towerfeed.inputs.columns.kind import in_order
from towerfeed.inputs.columns.ragged import offsets_of
from towerfeed.inputs.columns.schema import Schema
from towerfeed.inputs.sources import blocks

SINGLE_ROW_BYTES = 2**14  # Rows this large, on average, are worth reading one by one.
CHUNKS_PER_WINDOW = 8  # Part of the order. More would keep the first batch waiting.

RowNumbers = np.ndarray | range


class How(enum.Enum):
    COMPUTED = "computed from smaller tables"  # as MEMORY, but never too large to shuffle whole
    MEMORY = "in memory"  # in the order of BLOCKS, but never loaded
    BLOCKS = "in blocks"  # held whole up to 2 GiB, else in windows of blocks
    CHUNKS = "in chunks"  # made anew each epoch, a few units to a window
    ROWS = "row by row"  # always shuffled whole, and never held
    UNITS = "in units"  # in lanes, whose windows hold whole units
    PARTS = "part by part"  # a mixture: each part in its own way


@dataclasses.dataclass(frozen=True, eq=False)
class Access:
    """All but `threads`, `grain`, `sequential` and `mapped` decide the stream, on any machine.

    Attributes:
        row_bytes: The decoded size of a row, or its mean. 0 takes it from the schema.
        units: The first row of each run that can only be read whole, then the source's length.
            No unit is empty. CHUNKS and UNITS need them; with BLOCKS they only guide reading.
        threads: How many readers may run at once. Remote rows want dozens.
        grain: The fewest rows, read singly, that are worth a reader of their own.
        length: The source's, which fills it in.
        sequential: A shard's units can only be reached by reading it from its start, as in gzip.
        mapped: With UNITS: any rows are at hand, and a window only keeps reading in few places.
    """

    how: How = How.BLOCKS
    row_bytes: int = 0
    units: np.ndarray | None = None
    threads: int = dataclasses.field(default_factory=lambda: min(cores(), 8))
    grain: int = 1
    length: int = 0
    sequential: bool = False
    mapped: bool = False

    @property
    def resident(self) -> bool:
        """Whether any rows can be had quickly, with nothing loaded first."""
        return self.how in (How.COMPUTED, How.MEMORY) or (self.mapped and self.in_units)

    @property
    def singly(self) -> bool:
        return self.how is How.ROWS

    @property
    def in_units(self) -> bool:
        return self.how is How.UNITS

    @property
    def mixed(self) -> bool:
        return self.how is How.PARTS

    @property
    def hashed_whole(self) -> bool:
        """Whether a source derived from this one is known by its own rows' content."""
        return self.how in (How.MEMORY, How.BLOCKS, How.CHUNKS)

    @property
    def stable(self) -> bool:
        """Whether a feed may keep its rows. Chunks are made anew in every epoch."""
        return self.how is not How.CHUNKS

    @property
    def forced_starts(self) -> np.ndarray | None:
        """`units`, if they are part of the order and do not only guide reading."""
        return self.units if self.how in (How.CHUNKS, How.UNITS) else None

    @property
    def runs(self) -> np.ndarray:
        """The runs in which rows are best read: the first row of each, then the length."""
        return blocks.starts(self.length, self.row_bytes) if self.units is None else self.units

    @property
    def fits(self) -> bool:
        """Whether all rows may be held in memory."""
        return self.how is How.COMPUTED or self.length * self.row_bytes <= blocks.MEMORY_LIMIT

    @property
    def scattered(self) -> bool:
        """Whether a window of blocks, which come from all over, would read most units again."""
        return self.how is not How.CHUNKS and self.units is not None

    def loads_whole(self, shuffle_bytes: int | None = None, lanes: int | None = None) -> bool:
        """Whether a feed with these options loads all rows before it starts."""
        return self.how is How.BLOCKS and self.fits and shuffle_bytes is None and lanes is None

    def windows_are_held(self, one_window: bool) -> bool:
        """Whether windows take their rows from memory. Chunks are made anew in every epoch."""
        return self.resident or (one_window and self.stable)

    def shuffle(
        self, shuffle_bytes: int | None, lanes: int | None
    ) -> Literal["whole", "lanes", "blocks"]:
        """Which order a training feed with these options has."""
        if self.singly or (self.how is How.COMPUTED and lanes):
            return "whole"
        if self.in_units or lanes:
            return "lanes"
        whole = self.how is not How.CHUNKS and self.fits and shuffle_bytes is None
        return "whole" if whole else "blocks"

    def window_limits(self, size: int) -> tuple[int, int]:
        """The most rows, and the most units, in a window of `size` bytes."""
        units = CHUNKS_PER_WINDOW if self.how is How.CHUNKS else self.length
        return max(1, size // self.row_bytes), units

    def window_blocks(self, size: int) -> tuple[np.ndarray, int]:
        """The runs that the "blocks" order shuffles, and how many a window of `size` holds."""
        if self.how is How.CHUNKS:
            fit = size // (int(np.diff(self.runs).max()) * self.row_bytes)
            return self.runs, min(max(1, fit), CHUNKS_PER_WINDOW)
        fit = size // (blocks.rows_per_block(self.row_bytes) * self.row_bytes)
        return blocks.starts(self.length, self.row_bytes), max(1, fit)

    def shares_facts(self, columns: int) -> bool:
        """Whether a subset should pick from all rows' facts, as they are cached or in an index."""
        return self.in_units or (self.how is How.COMPUTED and columns == 1)

    def after_map(self, schema: Schema) -> Access:
        if self.singly or self.in_units:
            return self
        size = 0 if has_fixed_size(schema) else self.row_bytes
        return dataclasses.replace(self, how=self.how if self.mixed else How.BLOCKS, row_bytes=size)

    def after_subset(self, rows: RowNumbers, by_chunk: bool, loaded: bool) -> Access:
        """A generator's rows are shuffled as blocks are, unless `by_chunk` keeps its chunks."""
        how, units = self.how, self.units
        if how is How.CHUNKS:
            how = How.UNITS if by_chunk else How.BLOCKS
        if units is not None and (isinstance(rows, range) or in_order(rows)):
            units = np.unique(rows_below(rows, units))
        else:
            how, units = How.BLOCKS if how is How.UNITS else how, None
        how = How.MEMORY if how is How.BLOCKS and loaded else how
        return dataclasses.replace(self, how=how, units=units)

    def after_pack(self, mapped: bool) -> Access:
        """Documents that are packed in memory must be loaded, and others packed unit by unit."""
        held = self.resident or self.loads_whole()
        how = How.COMPUTED if held else How.ROWS if self.singly else How.UNITS
        return Access(how, threads=self.threads, mapped=mapped and how is How.UNITS)


def after_concat(parts: Sequence[Access], schema: Schema, in_place: bool) -> Access:
    """Parts that are in memory or make chunks are shuffled as blocks, unless `in_place`."""
    hows, starts = {part.how for part in parts}, offsets_of([part.length for part in parts])
    resident = {How.COMPUTED, How.MEMORY}
    if hows <= resident | {How.ROWS} and How.ROWS in hows:
        how = How.ROWS
    elif hows & {How.UNITS, How.ROWS} or (in_place and How.CHUNKS in hows):
        how = How.UNITS
    elif in_place and hows <= resident:
        how = How.COMPUTED if How.COMPUTED in hows else How.MEMORY
    else:
        how = How.PARTS if How.PARTS in hows else How.BLOCKS
    units, size = None, 0
    if how is How.UNITS or How.CHUNKS in hows:
        units = np.unique(np.concatenate(list(map(np.add, (part.runs for part in parts), starts))))
    if in_place or not has_fixed_size(schema):
        size = sum(part.length * part.row_bytes for part in parts) // max(1, int(starts[-1]))
    threads, sequential = min(p.threads for p in parts), any(p.sequential for p in parts)
    mapped = how is How.UNITS and all(part.resident for part in parts)
    return Access(how, size, units, threads, sequential=sequential, mapped=mapped)


def has_fixed_size(schema: Schema) -> bool:
    """Whether the order takes a row's size from the schema, and not from a sample."""
    return all(column.nbytes or column.sparse for column in schema.values())


def rows_at(rows: RowNumbers, places: np.ndarray) -> np.ndarray:
    """`rows[places]`."""
    return places + rows.start if isinstance(rows, range) else rows[places]


def rows_below(rows: RowNumbers, limits: Any) -> Any:
    """How many of the ascending `rows` are below each of `limits`."""
    if isinstance(rows, range):
        return np.clip(np.subtract(limits, rows.start), 0, len(rows))
    return rows.searchsorted(limits)


def find_rows(rows: RowNumbers, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Which of `wanted` are among the ascending `rows`, and their places there."""
    places = rows_below(rows, wanted)
    found = np.flatnonzero(rows_below(rows, wanted + 1) > places)
    return found, places[found]
