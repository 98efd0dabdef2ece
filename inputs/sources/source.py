"""Sources: numbered rows, with no notion of seeds, order or devices."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from typing import TYPE_CHECKING, Any

import numpy as np

from towerfeed.inputs.base.buffers import Allocate
from towerfeed.inputs.base.errors import DataError, UnknownContent
from towerfeed.inputs.base.limits import MAX_LISTED_ROWS
from towerfeed.inputs.base.threads import Lock, Threads
from towerfeed.inputs.columns.batches import blank, count_rows, declared, mean_row_bytes
from towerfeed.inputs.columns.interleaved import takes_of
from towerfeed.inputs.columns.packed_text import PackedText
from towerfeed.inputs.columns.schema import Batch, Schema, Take, check_schema, describe
from towerfeed.inputs.files import storage
from towerfeed.inputs.rows.identity import value_key
from towerfeed.inputs.rows.processes import Hold, ProcessPool
from towerfeed.inputs.rows.schemas import Declared
from towerfeed.inputs.sources import blocks, fact_passes, facts
from towerfeed.inputs.sources.access import Access, How, RowNumbers, rows_at
from towerfeed.inputs.sources.content import arrays_key, schema_key
from towerfeed.inputs.sources.facts import Fact
from towerfeed.inputs.sources.fingerprint import Digest, fingerprint_of
from towerfeed.inputs.sources.spans import SpansByKey, in_rows
from towerfeed.inputs.sources.table_builder import Keys as Keys
from towerfeed.inputs.sources.table_builder import Read as Read
from towerfeed.inputs.sources.table_builder import Reader as Reader
from towerfeed.inputs.sources.table_builder import TableBuilder
from towerfeed.inputs.sources.taking import (
    Asked,
    Holding,
    Runs,
    Stored,
    Taker,
    Takes,
    gathered,
    in_place,
)

if TYPE_CHECKING:
    from towerfeed.inputs.sources.user_source import SourceLike

_SAMPLED_ROWS, _SAMPLED_UNITS = 32, 8  # States hold a hash of a function's results on these.


@dataclasses.dataclass(frozen=True, eq=False)
class MixturePart:
    """One part of a mixture, which a feed draws from in turn with the others.

    Attributes:
        source: The part's rows, without `constants`.
        rows: Which rows of the whole mixture those are. They ascend.
        constants: A one-row table for each further column.
        name: In a weighted mixture, its key. Then `phases` decides its share, and `ratio` is 1.
        phases: In a weighted mixture, each phase's first position and this part's weight in it.
    """

    source: Source
    rows: RowNumbers
    constants: Batch
    ratio: int
    main: bool
    usage: float
    name: str | None = None
    phases: tuple[tuple[int, int], ...] = ()


class Source:
    """`len()` rows with the columns in `schema`. A subclass defines `reader`, and must pickle.

    Attributes:
        name: What messages call this source.
        classes: The names that `label` indexes, or None.
        made_from: The sources whose rows it reads, if any.
        mixture_parts: For a mixture, or a source made from one, the parts that a feed reads.
        lazy: Whether memory and windows hold the rows of other sources for it, or nothing at all.
            See `taker`.
    """

    classes: Any = None
    lazy = False
    made_from: Sequence[Source] = ()
    mixture_parts: tuple[MixturePart, ...] = ()

    def __init__(
        self, name: str, schema: Schema, length: int, access: Access | None = None
    ) -> None:
        self.name, self.schema, self._length = name, check_schema(schema), int(length)
        self.access = access or Access()
        self._held: Source | None = None
        self._holding = Lock()

    def __len__(self) -> int:
        return self._length

    def __repr__(self) -> str:
        return f"<{self.name}: {len(self)} rows of {describe(self.schema)}>"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_held": None}

    def select(self, keys: str | Sequence[str] | Mapping[str, str]) -> Source:
        """The columns in a list, or in {new name: old name}. No other is read."""
        from towerfeed.inputs.sources.lazy import select

        return select(self, keys)

    def with_columns(self, other: SourceLike | Mapping[str, object]) -> Source:
        """These rows with the columns of an equally long source, or of a dict of arrays or lists.

        A column of `other` replaces one of its name. `other` must fit in memory, or be read singly.
        """
        from towerfeed.inputs.sources.lazy import with_columns

        return with_columns(self, other)

    def map(
        self,
        fn: Callable[[dict[str, Any]], Mapping[str, object]],
        *,
        keys: str | Sequence[str] | None = None,
        schema: Declared | None = None,
        batched: bool = False,
        processes: int = 0,
        version: str | float | None = None,
    ) -> Source:
        """These rows, in this order, with the dict `fn(row)` in place of the columns in `keys`.

        `fn` runs whenever a row is taken, and must give the same result every time.

        Args:
            keys: The columns that `fn` gets, by default all. The others pass through.
            schema: {name: a dtype, or (shape, dtype)}, where a sample of results would mislead.
            batched: `fn` gets and returns whole columns, of any number of rows.
            processes: How many processes call `fn`. With 0, threads call it, several at once.
            version: Change it when results change for a reason that `fn`'s code does not show.
        """
        from towerfeed.inputs.sources.computed import map_source

        return map_source(self, fn, keys, schema, batched, processes, version)

    def filter(
        self,
        fn: Callable[[dict[str, Any]], object],
        *,
        keys: str | Sequence[str] | None = None,
        batched: bool = False,
        processes: int = 0,
        version: str | float | None = None,
    ) -> Source:
        """The `subset` of rows for which `fn(row)` is True. The options are those of `map`.

        It reads `keys` of every row now, and stores the answers for later runs.
        """
        from towerfeed.inputs.sources.filtering import filter_source

        return filter_source(self, fn, keys, batched, processes, version)

    def cache(
        self,
        folder: storage.PathLike | None = None,
        *,
        executor: Executor | None = None,
        storage_options: storage.StorageOptions | None = None,
        download_dir: storage.PathLike | None = None,
        download_limit: int | None = None,
    ) -> Source:
        """These rows, computed once and stored in `folder`, a path or URL, or in the user's cache.

        Processes that make the same call share the work. `executor` runs it elsewhere.
        """
        from towerfeed.inputs.caching.cache import cache

        folder = storage.located(folder, storage_options, download_dir, download_limit)
        return cache(self, folder, executor)

    @functools.cached_property
    def category_ids(self) -> list[int | str] | None:
        """COCO's id of each of `classes`, or None."""
        return getattr(self.classes, "ids", None)

    @property
    def access(self) -> Access:
        """How it is best read."""
        return self._access

    @access.setter
    def access(self, access: Access) -> None:
        size = access.row_bytes or max(1, sum(column.nbytes for column in self.schema.values()))
        self._access = dataclasses.replace(access, row_bytes=size, length=self._length)

    @property
    def row_bytes(self) -> int:
        return self.access.row_bytes

    @property
    def taken_bytes(self) -> int:
        """About the size of a row once it is taken, which a `map` may put far above `row_bytes`."""
        return max([self.row_bytes, *(base.taken_bytes for base in self.made_from if self.lazy)])

    @property
    def slow(self) -> bool:
        """Whether taking one step's rows is work for several threads, even from memory."""
        return self.lazy and any(base.slow for base in self.made_from)

    @property
    def pools(self) -> frozenset[ProcessPool]:
        """The processes that reading it calls. They run only while a `Hold` keeps them."""
        return frozenset(pool for source in self.made_from for pool in source.pools)

    def computes(self, keys: Keys = None) -> bool:
        """Whether reading these columns calls the function of a `map`."""
        return False

    def names(self, keys: Keys) -> list[str]:
        """The columns in `keys`, in the schema's order."""
        wanted = self.schema if keys is None else set(keys)
        return [name for name in self.schema if name in wanted]

    def sample_rows(self) -> np.ndarray:
        """A few dozen ascending rows from all over it, or each part, that are quick to read."""
        if self.mixture_parts:
            found = [rows_at(part.rows, part.source.sample_rows()) for part in self.mixture_parts]
            return np.unique(np.concatenate(found))
        starts = self.access.forced_starts
        if starts is None or not len(self):
            return _evenly(len(self), _SAMPLED_ROWS)
        units = _evenly(len(starts) - 1, _SAMPLED_UNITS)
        each = -(-_SAMPLED_ROWS // len(units))
        # Only a unit's first block, since gzip reaches a row through all that precede it.
        near = np.diff(starts)[units].clip(0, max(each, blocks.rows_per_block(self.row_bytes)))
        pairs = zip(starts[units], near, strict=True)
        return np.concatenate([first + _evenly(count, each) for first, count in pairs])

    def reader(self, keys: Keys) -> Reader:
        """Gives a function that reads valid int64 rows, for one thread. Ascending is fastest.

        It gives the columns in `keys` (None is all), and may give others. What it has given must
        not change afterwards. Slow ones call `threads.check_cancelled` as they go.
        """
        raise NotImplementedError

    def open(self, keys: Keys = None) -> Reader:
        """`reader`, from memory if the rows have been loaded."""
        return (self if self._held is None else self._held).reader(keys)

    def lend(self, keys: Keys = None) -> Reader:
        """`open`, for ascending rows of a table from which rows are only ever copied.

        So it may give views of a decoder's own buffers, and text as a PackedText.
        """
        return self.open(keys) if self.loaded else self.lender(keys)

    def lender(self, keys: Keys) -> Reader:
        """`lend`, of rows that are not in memory."""
        return self.open(keys)

    def read(self, rows: Sequence[int] | np.ndarray) -> Batch:
        """{name: array} for the given rows, in the given order."""
        wanted = np.asarray(rows)
        if not wanted.size:
            return declared(blank(self.schema, 0), self.schema)
        if wanted.ndim != 1 or wanted.dtype.kind not in "iu":
            raise ValueError("rows must be a list of row numbers.")
        if wanted.min() < 0 or wanted.max() >= len(self):
            raise IndexError(f"{self.name} has rows 0 to {len(self) - 1}; ask only for those.")
        with self.open() as read:
            return declared(read(wanted.astype(np.int64)), self.schema)

    def read_columns(self, names: Sequence[str]) -> Batch:
        """Every row of a few small columns."""
        self.check_listable(f"Reading {' and '.join(names)} whole")
        numbers = all(self.schema[n].shape == () and not self.schema[n].is_text for n in names)
        if numbers and len(self) and self.computes(names):
            return {name: self.fact(facts.values(self.schema, name)) for name in names}
        if not self.loaded or not len(self) or self.computes(names):
            with Hold(self.pools):
                return declared(self._load(names), self.schema)
        with self.open(names) as read:
            batch = read(np.arange(len(self)))
        return declared({name: batch[name] for name in names}, self.schema)

    def take(self, rows: np.ndarray) -> dict[str, Take]:
        """A resident source's rows. It may point at its tables instead of copying from them."""
        if self.lazy:
            return self.take_columns(rows, list(self.schema))
        with self.reader(None) as read:
            return {name: Take(part, np.arange(len(rows))) for name, part in read(rows).items()}

    def take_columns(self, rows: np.ndarray, keys: Sequence[str]) -> Takes:
        """`take`, with no work for the columns that are not in `keys`. It may give them."""
        if self.lazy:
            return self.taker(keys, None, in_place)(Asked(rows, rows, keys))
        if len(keys) == len(self.schema):
            return self.take(rows)
        with self.reader(keys) as read:
            return {name: Take(part, np.arange(len(rows))) for name, part in read(rows).items()}

    def taker(self, keys: Sequence[str], runs: Runs | None, stored: Stored) -> Taker:
        """A function that takes some of the columns `keys`, of rows in `runs` or else of any.

        `stored` gives such a function for each source behind this one that is not lazy, and is
        told which of that source's columns and rows are needed. It may not be asked for rows that
        are in memory, nor without `runs`.
        """
        if not self.lazy:
            return stored(self, keys, runs)
        return (self if self._held is None else self._held)._taker(keys, runs, stored)

    def _taker(self, keys: Sequence[str], runs: Runs | None, stored: Stored) -> Taker:
        """A lazy source's `taker`."""
        raise NotImplementedError

    def spans(
        self, keys: Sequence[str], rows: np.ndarray, starts: np.ndarray, stops: np.ndarray
    ) -> SpansByKey:
        """Where `row[start:stop]` lies, for one or more `rows` of the ragged columns `keys`.

        A stop may pass its row's end. A source that can read less than whole rows does.
        """
        places = None
        if self.lazy:  # A row with several spans is computed once.
            rows, places = np.unique(rows, return_inverse=True)
        takes = self.taker(keys, None, in_place)(Asked(rows, rows, keys))
        return in_rows(takes, keys, starts, places)

    def maps(self, keys: Sequence[str]) -> bool:
        """Whether `spans` of any rows are quick, as they are in memory or mapped into it."""
        return self.access.resident and not self.computes(keys)

    def table_builder(
        self, firsts: np.ndarray, lengths: np.ndarray, allocate: Allocate
    ) -> TableBuilder:
        """What reads a window's runs of rows."""
        return TableBuilder(self, firsts, lengths, allocate)

    @property
    def loaded(self) -> bool:
        return self.access.resident or self._held is not None

    def in_memory(self) -> Source:
        """A resident source with the same rows. They are loaded once, and stay with this one."""
        if self.access.resident:
            return self
        with self._holding:
            if self._held is None and self.lazy and len(self):
                self._held = _HeldLazily(self)
            elif self._held is None:
                self._held = Table(self._load(None), self.schema, self.name)
            return self._held

    def _load(self, keys: Keys) -> Batch:
        if not len(self):
            return blank({n: c for n, c in self.schema.items() if keys is None or n in keys}, 0)
        runs = self.access.runs
        builder = TableBuilder(self, runs[:-1], np.diff(runs), keys=keys, private=keys is None)
        _run(builder.shares, self.access.threads)
        return builder.finish()

    def fact(self, fact: Fact) -> np.ndarray:
        """The fact's value for every row, from a pass that keeps nothing else."""
        return fact_passes.of_every_row(self, fact)

    def describe_at(self, rows: np.ndarray, at: int) -> str:
        """What messages call `rows[at]`: its `index`, and its file where it has one."""
        row, origin = f"row {self.index(rows[at : at + 1])[0]}", self.origin(int(rows[at]))
        return f"{origin} ({row})" if origin else f"{row} of {self.name}"

    def check_listable(self, purpose: str) -> None:
        if len(self) > MAX_LISTED_ROWS:
            raise DataError(
                f"{purpose} keeps a number for each row, so it takes up to {MAX_LISTED_ROWS} "
                f"rows, and {self.name} has {len(self)}. Use it on fewer files."
            )

    def index(self, rows: np.ndarray) -> np.ndarray:
        """The `index` key of the given rows."""
        return rows

    def origin(self, row: int) -> str | None:
        """The file that a row comes from, where it has one."""
        return None

    def beneath(self, row: int) -> tuple[Source, int] | None:
        """The source and the row of it that a row is made from, if there is just one."""
        return None

    def row_in_origin(self, row: int) -> int | None:
        """A row's number in its file, if it is one of many there and nothing is `beneath` it."""
        return None

    @property
    def shard_starts(self) -> np.ndarray:
        """The first row of each file or other shard of many rows, then the length."""
        return np.array([0, len(self)])

    def content_key(self) -> str:
        """What results computed from the rows are stored under. Raises UnknownContent.

        It changes with the files, arrays, options and functions behind the rows, and is the same
        in every process.
        """
        raise UnknownContent(f"the content of {self.name} cannot be known")

    def narrowed(self, keys: Sequence[str]) -> Source:
        """Just the columns `keys`, with a key, fingerprint and sizes that follow them; or itself.

        A key may also name a group of columns, "key/...". It may give that whole, as JSON text.
        """
        return self

    def key_with(self, versioned: bool) -> str:
        """`content_key`, in which a user's `version` stands in for stored rows of unknown content.

        All that can be known still counts, and a function is vouched for only by its own version.
        """
        try:
            return self.content_key()
        except UnknownContent:
            if not versioned:
                raise
        beneath = [source.key_with(True) for source in self.made_from]
        # A fingerprint may be only a length and a schema, which two splits can share.
        digest = Digest(self.schema, len(self), self.row_bytes)
        if len(self) and not self.computes():
            digest.add(self.read(self.sample_rows()))
        return fingerprint_of("unknown", self.stream_fingerprint, digest.result(), beneath)

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of the schema and rows, whatever files they came from.

        This reads up to 2 GiB, so a source that is never read whole gives a cheaper one.
        """
        if self.computes():
            return self.stream_fingerprint
        digest = Digest(self.schema, len(self), self.row_bytes)
        with self.open() as read:
            for block in digest.blocks:
                digest.add(read(digest.rows(block)))
        return digest.result()

    @property
    def stream_fingerprint(self) -> str:
        """What a saved state holds: `fingerprint`, unless more than the rows decides the stream."""
        return self.fingerprint


class Table(Source):
    """Whole arrays. With `how` BLOCKS they count as files, which a feed loads."""

    def __init__(
        self, columns: Batch, schema: Schema, name: str = "arrays", how: How = How.MEMORY
    ) -> None:
        access = Access(how, mean_row_bytes(columns, schema))
        super().__init__(name, schema, count_rows(columns), access)
        self.columns = columns

    def reader(self, keys: Keys) -> Reader:
        names = self.columns if keys is None else keys
        return contextlib.nullcontext(
            lambda rows: {n: _native(self.columns[n][rows]) for n in names}
        )

    def take(self, rows: np.ndarray) -> dict[str, Take]:
        return takes_of(self.columns, rows)

    def take_columns(self, rows: np.ndarray, keys: Sequence[str]) -> Takes:
        if len(keys) == len(self.schema):
            return self.take(rows)
        return {name: Take(self.columns[name], rows) for name in keys}

    def content_key(self) -> str:
        columns = {n: v[:] if isinstance(v, PackedText) else v for n, v in self.columns.items()}
        return value_key([arrays_key(columns), schema_key(self.schema), self.classes])


class _HeldLazily(Source):
    """A lazy source whose stored columns, as far as it needs them, are in memory."""

    lazy = True

    def __init__(self, source: Source) -> None:
        super().__init__(
            source.name, source.schema, len(source), Access(How.MEMORY, source.row_bytes)
        )
        holding = Holding(for_good=True)
        # A copy, since in a cycle with its owner this would keep its memory for long.
        runs = Runs.between(source.access.runs)
        self._take = copy.copy(source)._taker(list(self.schema), runs, holding)
        with Hold(source.pools):
            _run(holding.shares, source.access.threads)
        holding.finish()

    def _taker(self, keys: Sequence[str], runs: Runs | None, stored: Stored) -> Taker:
        return lambda asked: self._take(asked._replace(places=asked.rows))

    def reader(self, keys: Keys) -> Reader:
        def read(rows: np.ndarray) -> Batch:
            takes = self.take_columns(rows, names)
            return {name: gathered(takes[name], self.schema[name], len(rows)) for name in names}

        names = self.names(keys)
        return contextlib.nullcontext(read)


def _evenly(length: int, most: int) -> np.ndarray:
    """Up to `most` numbers below `length`, evenly spread from the first to the last."""
    count = min(length, most)
    return np.arange(count) * (length - 1) // max(1, count - 1)


def _run(shares: Sequence[Callable[[], None]], count: int) -> None:
    with Threads(count, "read") as threads:
        threads.spread(lambda number, _: shares[number](), len(shares))


def _native(values: np.ndarray) -> np.ndarray:
    swapped = isinstance(values, np.ndarray) and not values.dtype.isnative
    return values.astype(values.dtype.newbyteorder("=")) if swapped else values
