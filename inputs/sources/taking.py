"""Taking rows of a source whose columns may be computed from stored ones, as they are taken.

`Source.taker` goes down to the sources that store the columns, and asks its caller how to get rows
of those. So a window, a table in memory and single reads all hold stored rows only.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from towerfeed.inputs.base.buffers import Allocate
from towerfeed.inputs.base.threads import Threads
from towerfeed.inputs.columns.batches import join, kind_of
from towerfeed.inputs.columns.gather import gather
from towerfeed.inputs.columns.interleaved import takes_of
from towerfeed.inputs.columns.kind import DENSE
from towerfeed.inputs.columns.local_files import LocalFiles
from towerfeed.inputs.columns.packed_text import PackedText
from towerfeed.inputs.columns.schema import Batch, Column, Deferred, Placed, Schema, Take
from towerfeed.inputs.sources.table_builder import Readable, TableBuilder

Takes = dict[str, Take]

# Among takes, if some rows failed: each row's error, or None. No column can have this name.
FAILED = "mask"


@dataclasses.dataclass(frozen=True)
class Means:
    """What the caller lends to those that take rows for it.

    Attributes:
        masks: A row on which a user's function raises is blank, and has its error under FAILED.
        threads: Gives an owner's threads, of which it wants so many. With None there are none.
    """

    allocate: Allocate = np.empty
    masks: bool = False
    threads: Callable[[object, int], Threads] | None = None

    def spread(
        self, owner: object, threads: int, run: Callable[[int, int], object], count: int, grain: int
    ) -> None:
        """`Threads.spread`, on this thread if there are no others."""
        if self.threads is not None:
            self.threads(owner, threads).spread(run, count, grain)
            return
        for start in range(0, count, grain):
            run(start, min(start + grain, count))


class Asked(NamedTuple):
    """The columns `keys` of some `rows`, which have `places` among the runs that are held."""

    rows: np.ndarray
    places: np.ndarray
    keys: Sequence[str]
    means: Means = Means()


class Runs(NamedTuple):
    """Ascending runs of rows."""

    firsts: np.ndarray
    lengths: np.ndarray

    @classmethod
    def between(cls, starts: np.ndarray) -> Runs:
        return cls(starts[:-1], np.diff(starts))

    def within(self, low: int, high: int) -> Runs:
        """The rows in [low, high), counted from `low`."""
        firsts, stops = (edges.clip(low, high) for edges in (self.firsts, np.add(*self)))
        return Runs(firsts[stops > firsts] - low, (stops - firsts)[stops > firsts])


class Storing(Readable, Protocol):
    """What is asked here of a source that stores its columns."""

    def __len__(self) -> int: ...
    @property
    def loaded(self) -> bool: ...
    def in_memory(self) -> Storing: ...
    def take_columns(self, rows: np.ndarray, keys: Sequence[str]) -> Takes: ...
    def table_builder(
        self, firsts: np.ndarray, lengths: np.ndarray, allocate: Allocate
    ) -> TableBuilder: ...


Taker = Callable[[Asked], Takes]  # It may give more columns than were asked for.
Stored = Callable[[Storing, Sequence[str], Runs | None], Taker]


def in_place(source: Storing, keys: Sequence[str], runs: Runs | None) -> Taker:
    """The `Stored` that holds nothing: rows come from memory, or are read when they are taken."""

    def take(asked: Asked) -> Takes:
        if not asked.keys:
            return {}
        if source.loaded:
            return source.in_memory().take_columns(asked.rows, asked.keys)
        wanted, places = np.unique(asked.rows, return_inverse=True)
        access, parts = source.access, dict[int, Batch]()

        def read_run(start: int, stop: int) -> None:
            with source.open(None if len(asked.keys) == len(source.schema) else asked.keys) as read:
                parts[start] = read(wanted[start:stop])

        grain = max(access.grain, -(-len(wanted) // access.threads))
        asked.means.spread(source, access.threads, read_run, len(wanted), grain)
        batch = join([parts[start] for start in sorted(parts)])
        return {name: Take(column, places) for name, column in batch.items()}

    return take


class Holding:
    """A `Stored` that reads runs into memory. Its takers work once `finish` has been called.

    Args:
        for_good: A source that is wanted whole is loaded, and stays so for its other users.
    """

    def __init__(self, allocate: Allocate = np.empty, for_good: bool = False) -> None:
        self._allocate, self._for_good = allocate, for_good
        self._builders: list[tuple[TableBuilder, list[Batch]]] = []

    def __call__(self, source: Storing, keys: Sequence[str], runs: Runs | None) -> Taker:
        every = len(keys) == len(source.schema)
        if self._for_good and every and runs and runs.lengths.sum() == len(source):
            source.in_memory()
        if runs is None or not keys or source.loaded:
            return in_place(source, keys, runs)
        if every:
            builder = source.table_builder(*runs, self._allocate)
        else:
            builder = TableBuilder(source, *runs, self._allocate, keys)
        table: list[Batch] = []
        self._builders.append((builder, table))
        return lambda asked: takes_of(table[0], asked.places, asked.means.allocate)

    @property
    def shares(self) -> list[Callable[[], None]]:
        """Functions to call, on any threads, before `finish`."""
        return [share for builder, _ in self._builders for share in builder.shares]

    def finish(self) -> None:
        while self._builders:
            builder, table = self._builders[-1]
            table.append(builder.finish())
            self._builders.pop()


def gathered(take: Take, column: Column, count: int, allocate: Allocate = np.empty) -> object:
    """The `count` rows of a Take as new values of the column's own type."""
    return kind_of(column).assemble(column, [(take, np.arange(count))], allocate)


def errors_in(takes: Takes) -> dict[int, Exception]:
    """{place: error} of the rows that failed."""
    errors = takes[FAILED].values().tolist() if FAILED in takes else ()
    return {place: error for place, error in enumerate(errors) if error is not None}


def failed(errors: dict[int, Exception], count: int) -> Takes:
    """The opposite of `errors_in`."""
    if not errors:
        return {}
    return {FAILED: Take(np.fromiter(map(errors.get, range(count)), object, count), None)}


def merged(
    parts: Sequence[tuple[Takes, np.ndarray]], schema: Schema, asked: Asked, defer: bool = False
) -> Takes:
    """The takes of all rows, from those of groups of them and the slots of each.

    With `defer`, dense columns are copied only once it is known where they go.
    """
    if len(parts) == 1:
        return parts[0][0]
    errors = {int(slots[at]): e for takes, slots in parts for at, e in errors_in(takes).items()}
    whole = failed(errors, len(asked.rows))
    for name in asked.keys:
        column, placed = schema[name], list[Placed]((takes[name], slots) for takes, slots in parts)
        kinds = {type(take.table) for take, _ in placed}
        if kinds in ({PackedText}, {LocalFiles}):  # Their rows become bytes only if they must.
            whole[name] = Take(kinds.pop().assembled(placed), np.arange(len(asked.rows)))
            continue
        if defer and kind_of(column) is DENSE:
            values = Deferred(column, len(asked.rows), functools.partial(_gather_all, placed))
        else:
            values = kind_of(column).assemble(column, placed, asked.means.allocate)
        whole[name] = Take(values, None)
    return whole


def _gather_all(placed: Sequence[Placed], out: np.ndarray, slots: np.ndarray) -> None:
    for take, own in placed:
        gather(out, slots[own], take)
