"""What sources of indexed shards have in common: the way they are read, and their identity."""

import contextlib
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from towerfeed.datasets.shards.selection import Selection
from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.base.threads import check_cancelled
from towerfeed.inputs.columns.batches import join, pick
from towerfeed.inputs.columns.schema import Batch, Schema
from towerfeed.inputs.files import index_cache, paths
from towerfeed.inputs.files.files import File
from towerfeed.inputs.files.index_cache import Index
from towerfeed.inputs.rows.failures import Misfit
from towerfeed.inputs.sources import fact_passes
from towerfeed.inputs.sources.access import SINGLE_ROW_BYTES, Access, How
from towerfeed.inputs.sources.content import files_key, schema_key
from towerfeed.inputs.sources.facts import Fact
from towerfeed.inputs.sources.fingerprint import fingerprint_of, schema_parts
from towerfeed.inputs.sources.parted import PartedSource
from towerfeed.inputs.sources.source import Keys, Read

CHUNK_BYTES = 2**20  # Read at a time, where a file is read from its start.
_UNIT_BYTES = 2**16, 2**20  # The least and the most. Between them, there are about `_UNITS`.
_UNITS = 1024
_PORTION_BYTES = 2**21  # Of rows read singly, at a time: so much stays in the CPU's cache.
_REMOTE_PORTION_BYTES = 2**23
_REMOTE_UNIT_THREADS = 16
_REMOTE_ROW_THREADS, _REMOTE_GRAIN = 8, 32  # Each has dozens of requests in flight.

_COUNTING = np.arange(2**17)
_COUNTING.flags.writeable = False


class Wanted(NamedTuple):
    """Ascending, distinct rows of one shard, counted from its first."""

    shard: int
    rows: np.ndarray


Decode = Callable[[list[Wanted]], Batch]


def counted_from(first: int, rows: np.ndarray) -> np.ndarray:
    """Ascending, distinct `rows`, less `first`. The result must not be changed.

    A whole unit's are then 0, 1, 2 and so on, which are at hand. For narrow rows, fresh memory for
    their numbers would cost a good part of decoding them.
    """
    if len(rows) <= len(_COUNTING) and (rows[0], rows[-1]) == (first, first + len(rows) - 1):
        return _COUNTING[: len(rows)]
    return rows - first


def split_rows(starts: np.ndarray, rows: np.ndarray, distinct: bool = False) -> list[Wanted]:
    """Ascending `rows`, by the shard or other part that they lie in, given each one's first."""
    first, last = (starts.searchsorted(rows[[0, -1]], "right") - 1).tolist()
    if first == last:
        return [
            Wanted(first, counted_from(starts[first], rows) if distinct else rows - starts[first])
        ]
    parts = starts.searchsorted(rows, "right") - 1
    within = rows - starts[parts]
    cuts = [0, *(np.flatnonzero(parts[1:] != parts[:-1]) + 1).tolist(), len(rows)]
    return [Wanted(parts.item(a), within[a:b]) for a, b in itertools.pairwise(cuts)]


class ForwardReader:
    """One thread's place in rows that can only be read from their start, a run at a time."""

    _key: Hashable = None
    _span = range(0)

    def pick(
        self, key: Hashable, rows: np.ndarray, runs: Iterator[tuple[int, Any]]
    ) -> Iterator[tuple[Any, np.ndarray]]:
        """Each run that holds some of the ascending, distinct `rows`, and their places in it.

        `runs` gives each run after its length, and raises at its end. It is not started if the
        last call had the same `key` and stopped before these rows.
        """
        same, self._key = key == self._key, None  # The place is lost if reading fails.
        if not same or rows[0] < self._span.start:
            self._runs, self._span, self._run = runs, range(0), None
        while len(rows):
            check_cancelled()
            if count := int(rows.searchsorted(stop := self._span.stop)):
                yield self._run, counted_from(self._span.start, rows[:count])
                rows = rows[count:]
            else:
                length, self._run = next(self._runs)
                self._span = range(stop, stop + length)
        self._key = key


class Shards(PartedSource):
    """The rows of files, each with an Index. A subclass defines `decoder` and `units_in`.

    Each index has these facts: "rows"; "bytes", their size before any compression; and "single",
    whether a large row can be read without its neighbours.

    Attributes:
        options: As JSON, all else that decides a file's rows, beside `selection` and the schema.
        sequential: See `Access`.
    """

    noun = "row"
    options: object = None
    sequential = False

    def __init__(
        self,
        files: Sequence[File],
        indexes: Sequence[Index],
        selection: Selection,
        schema: Schema,
        row_bytes: int,
    ) -> None:
        self.files, self._indexes, self._selection = list(files), list(indexes), selection
        super().__init__(paths.describe(self.files), schema, [i.facts["rows"] for i in indexes])
        self.access = self._choose_access(max(1, row_bytes))
        self._portion = 2**62
        if self.access.singly:
            size = _REMOTE_PORTION_BYTES if self.files[0].is_remote else _PORTION_BYTES
            total = sum(index.facts["bytes"] for index in indexes)
            self._portion = max(1, size * len(self) // total)
        contents = [[i.sample, i.facts["rows"], i.facts.get("hash")] for i in indexes]
        contents = [content for content in contents if content[1]]
        self.fingerprint = fingerprint_of(schema_parts(self.schema), selection.parts(), contents)

    def decoder(self, names: list[str]) -> Decode:
        """A function for one thread, which gives the named columns. It may raise Misfit."""
        raise NotImplementedError

    def units_in(self, shard: int, size: int) -> np.ndarray:
        """The first row of each of a shard's units, which should have about `size` bytes."""
        raise NotImplementedError

    def _choose_access(self, row_bytes: int) -> Access:
        facts = {n: index.facts for n, index in enumerate(self._indexes) if index.facts["rows"]}
        total, length = sum(fact["bytes"] for fact in facts.values()), len(self)
        remote, threads = self.files[0].is_remote, Access().threads
        if total >= SINGLE_ROW_BYTES * length and all(fact["single"] for fact in facts.values()):
            if remote:
                return Access(How.ROWS, row_bytes, threads=_REMOTE_ROW_THREADS, grain=_REMOTE_GRAIN)
            return Access(How.ROWS, row_bytes)
        size = int(np.clip(total // _UNITS, *_UNIT_BYTES))
        units = [self.part_starts[shard] + self.units_in(shard, size) for shard in facts]
        threads = _REMOTE_UNIT_THREADS if remote else threads
        starts = np.concatenate([*units, [length]])
        return Access(How.UNITS, row_bytes, starts, threads, sequential=self.sequential)

    def origin(self, row: int) -> str:
        return self.files[self.part_of(row)[0]].path

    def content_key(self) -> str:
        columns = [schema_key(self.schema), self.classes and list(self.classes), self.options]
        files = files_key(self.files)
        return fingerprint_of(type(self).__name__, files, self.fingerprint, columns)

    def fact(self, fact: Fact) -> np.ndarray:
        """It is kept beside each file's index, so only the first run reads all rows for it."""
        if not fact.stored:
            return super().fact(fact)
        runs, numbers = self.access.runs, {file: n for n, file in enumerate(self.files)}

        def build(file: File) -> Index:
            first, stop = self.part_starts[numbers[file] :][:2]
            inner = runs[runs.searchsorted(first) : runs.searchsorted(stop)]
            values = fact_passes.of_runs(self, fact, np.union1d(inner, [first, stop]), 1)
            return Index({}, {fact.name: values})

        columns = [[key, str(self.schema[key])] for key in fact.keys]
        choices: list[object] = [columns, self._selection.parts()]
        if fact.name != "lengths":  # Their indexes may lie beside the data, under a fixed name.
            choices.append([type(self).__name__, self.options])
        kind = f"{fact.name}{fact.version}-{fingerprint_of(*choices)[:16]}"
        found = index_cache.indexes(self.files, kind, build, quiet=fact.costly)
        return np.concatenate([index.arrays[fact.name] for index in found])

    @contextlib.contextmanager
    def reader(self, keys: Keys) -> Iterator[Read]:
        names = [name for name in self.schema if keys is None or name in keys]
        decode = self.decoder(names)

        def read(rows: np.ndarray) -> Batch:
            if not names or (rows[1:] > rows[:-1]).all():
                return self._read(decode, rows) if names else {}
            distinct, places = np.unique(rows, return_inverse=True)
            return pick(self._read(decode, distinct), places)

        yield read

    def _read(self, decode: Decode, rows: np.ndarray) -> Batch:
        starts = range(0, len(rows), self._portion)
        return join([self._decoded(decode, rows[at : at + self._portion]) for at in starts])

    def _decoded(self, decode: Decode, rows: np.ndarray) -> Batch:
        check_cancelled()
        try:
            return decode(split_rows(self.part_starts, rows, distinct=True))
        except Misfit as error:
            shard, row = self.part_of(rows[error.row])
            path = self.files[shard].path
            raise DataError(f"In {path}, {self.noun} {row} {error.cause.rstrip('.')}.") from None


def require_rows(files: list[File], indexes: Sequence[Index], nouns: str) -> None:
    if not any(index.facts["rows"] for index in indexes):
        raise DataError(f"There are no {nouns} in {paths.describe(files)}. Check the paths.")
