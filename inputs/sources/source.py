"""Sources: numbered rows, with no notion of order or devices."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import numpy as np

from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.columns.schema import (
    Batch,
    Schema,
    SparseRows,
    Take,
    blank,
    check_schema,
    describe,
    join,
)
from towerfeed.inputs.sources import blocks
from towerfeed.inputs.sources.fingerprint import Digest

Read = Callable[[np.ndarray], Batch]


class Source:
    """`len()` rows with the columns in `schema`. A subclass defines `reader`.

    Attributes:
        name: What messages call this source.
        resident: Any rows can be read quickly, so nothing needs loading first.
        computed: Rows are made from a smaller table in memory, so they never need windows.
    """

    resident = False
    computed = False
    volatile: ClassVar[bool] = False  # Rows are made again each epoch, never kept.

    def __init__(self, name: str, schema: Schema, length: int) -> None:
        self.name, self.schema, self._length = name, check_schema(schema), int(length)
        self._held: Source | None = None

    def __len__(self) -> int:
        return self._length

    def __repr__(self) -> str:
        return f"<{self.name}: {len(self)} rows of {describe(self.schema)}>"

    def reader(self) -> contextlib.AbstractContextManager[Read]:
        """Gives a function that reads valid int64 rows, for one thread. Ascending is fastest."""
        raise NotImplementedError

    def read(self, rows: Sequence[int] | np.ndarray) -> Batch:
        """{name: array} for the given rows, in the given order."""
        wanted = np.asarray(rows)
        if not wanted.size:
            return blank(self.schema, 0)
        if wanted.ndim != 1 or wanted.dtype.kind not in "iu":
            raise ValueError("rows must be a list of row numbers.")
        if wanted.min() < 0 or wanted.max() >= len(self):
            raise IndexError(f"{self.name} has rows 0 to {len(self) - 1}; ask only for those.")
        with self.open() as read:
            return read(wanted.astype(np.int64))

    @property
    def is_loaded(self) -> bool:
        return self.resident or self._held is not None

    def open(self) -> contextlib.AbstractContextManager[Read]:
        """`reader`, from memory if the rows have been loaded."""
        return (self if self._held is None else self._held).reader()

    def take(self, rows: np.ndarray) -> dict[str, Take]:
        """Like `read`, but a resident source may point at its tables instead of copying."""
        with self.reader() as read:
            return {name: Take(part, np.arange(len(rows))) for name, part in read(rows).items()}

    def index(self, rows: np.ndarray) -> np.ndarray:
        """The `index` key of the given rows."""
        return rows

    @property
    def row_bytes(self) -> int:
        """The decoded size of a row; the mean, for sparse data."""
        return max(1, sum(column.nbytes for column in self.schema.values()))

    @property
    def fits_in_memory(self) -> bool:
        return self.computed or len(self) * self.row_bytes <= blocks.MEMORY_LIMIT

    def block_starts(self) -> np.ndarray:
        """The first row of each block, then `len(self)`."""
        return blocks.starts(len(self), self.row_bytes)

    def blocks_per_window(self, shuffle_bytes: int) -> int:
        return max(1, shuffle_bytes // (blocks.rows_per_block(self.row_bytes) * self.row_bytes))

    @property
    def threads(self) -> int:
        """How many readers may run at once."""
        return min(blocks.cores(), 8)

    def in_memory(self) -> Source:
        """A resident source with the same rows. It is loaded once."""
        if self.resident:
            return self
        if self._held is None:
            starts = self.block_starts()
            columns = blocks.load(self, starts[:-1], np.diff(starts))
            self._held = Table(columns, self.schema, self.name)
        return self._held

    def load_window(
        self, firsts: np.ndarray, lengths: np.ndarray, allocate: blocks.Allocate
    ) -> blocks.Loading:
        """Starts reading ascending blocks into memory."""
        return blocks.Loading(self, firsts, lengths, allocate)

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of the schema and rows, whatever files they came from."""
        digest = Digest(self.schema, len(self), self.row_bytes)
        starts = digest.starts
        with self.open() as read:
            for block in digest.blocks:
                digest.add(read(np.arange(starts[block], starts[block + 1])))
        return digest.result()

    @property
    def stream_fingerprint(self) -> str:
        """What a saved state holds: `fingerprint`, unless more than the rows decides the stream."""
        return self.fingerprint


class Table(Source):
    """Columns that are arrays. Memory-mapped ones count as files."""

    def __init__(self, columns: Batch, schema: Schema, name: str = "arrays") -> None:
        super().__init__(name, schema, len(next(iter(columns.values()))))
        self.columns = columns
        self.resident = not any(isinstance(column, np.memmap) for column in columns.values())

    def reader(self) -> contextlib.AbstractContextManager[Read]:
        columns = self.columns
        return contextlib.nullcontext(lambda rows: {name: c[rows] for name, c in columns.items()})

    def take(self, rows: np.ndarray) -> dict[str, Take]:
        return {name: Take(column, rows) for name, column in self.columns.items()}

    @property
    def row_bytes(self) -> int:
        sparse = [column for column in self.columns.values() if isinstance(column, SparseRows)]
        entries = sum(column.columns.nbytes + column.values.nbytes for column in sparse)
        return super().row_bytes + entries // max(1, len(self))


class PartedSource(Source):
    """Rows in consecutive parts. A subclass defines `open_part`; readers keep the last one open."""

    def __init__(self, name: str, schema: Schema, lengths: Sequence[int] | np.ndarray) -> None:
        self.part_starts = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int64)
        super().__init__(name, schema, self.part_starts[-1])

    def open_part(self, part: int) -> contextlib.AbstractContextManager[Read]:
        """A reader of one part, whose rows count from 0."""
        raise NotImplementedError

    @contextlib.contextmanager
    def reader(self) -> Iterator[Read]:
        opened: dict[int, Read] = {}

        def read_part(part: int, rows: np.ndarray) -> Batch:
            if part not in opened:
                opened.clear()
                stack.close()
                opened[part] = stack.enter_context(self.open_part(part))
            return opened[part](rows - self.part_starts[part])

        with contextlib.ExitStack() as stack:
            yield lambda rows: read_in_groups(self.part_starts, rows, read_part)


def read_in_groups(
    starts: np.ndarray, rows: np.ndarray, read: Callable[[int, np.ndarray], Batch]
) -> Batch:
    """Calls `read(group, its rows)` in ascending order, and returns the rows as they were asked."""
    first, last = np.searchsorted(starts, [rows.min(), rows.max()], "right") - 1
    if first == last:
        return read(int(first), rows)
    order = np.argsort(rows, kind="stable")
    ascending = rows[order]
    cuts = np.searchsorted(ascending, starts[first : last + 2])
    groups = np.flatnonzero(np.diff(cuts))
    batch = join([read(int(first + g), ascending[cuts[g] : cuts[g + 1]]) for g in groups])
    if np.array_equal(rows, ascending):
        return batch
    back = np.argsort(order)
    return {name: column[back] for name, column in batch.items()}


def pick(batch: Batch, rows: np.ndarray) -> Batch:
    """The given rows of a batch, with no copy when they are all of it."""
    count = len(next(iter(batch.values())))
    if len(rows) == count and np.array_equal(rows, np.arange(count)):
        return batch
    return {name: column[rows] for name, column in batch.items()}


def part_in_memory(batch: Batch) -> contextlib.AbstractContextManager[Read]:
    """What `open_part` returns for a part that it has read whole."""
    return contextlib.nullcontext(functools.partial(pick, batch))


class _Outside(Source):
    """A user's own source. What it returns is checked, since native code will read it."""

    def __init__(self, source: Any) -> None:
        super().__init__(type(source).__name__, source.schema, len(source))
        self._source = source
        self._lock = threading.Lock()  # It has not promised to be thread-safe.

    def reader(self) -> contextlib.AbstractContextManager[Read]:
        return contextlib.nullcontext(self._read)

    def _read(self, rows: np.ndarray) -> Batch:
        with self._lock:
            given, batch = self._source.read(rows), {}
            for name, column in self.schema.items():
                value = given.get(name)
                if column.sparse:
                    fits = isinstance(value, SparseRows) and len(value) == len(rows)
                else:
                    value = np.array(value, order="C")
                    fits = value.shape == (len(rows), *column.shape)
                    fits = fits and np.can_cast(value.dtype, column.dtype, "equiv")
                if not fits:
                    dense = name in given and isinstance(value, np.ndarray)
                    found = f"{value.dtype} {list(value.shape)}" if dense else "no such rows"
                    raise DataError(
                        f"{self.name}.read gave {found} as {name!r} for {len(rows)} rows, but its "
                        f"schema says that a row is {column}. Make the two agree."
                    )
                batch[name] = value if column.sparse else value.astype(column.dtype, copy=False)
            return batch


def as_source(source: Any) -> Source:
    """Accepts any object with `len()`, a `schema` and `read(rows)`."""
    if isinstance(source, Source):
        return source
    if not all(hasattr(source, name) for name in ("__len__", "schema", "read")):
        raise ValueError(
            f"A source needs len(), schema and read(rows), which a {type(source).__name__} lacks. "
            "For a dict of arrays, use towerfeed.from_arrays."
        )
    return _Outside(source)
