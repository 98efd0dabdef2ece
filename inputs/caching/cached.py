"""A finished cache, as a source."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Iterator, Sequence
from typing import Any

import google_crc32c
import numpy as np

from towerfeed.inputs.base.buffers import Pool
from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.base.threads import Lock, check_cancelled
from towerfeed.inputs.caching.fetched import FetchedUnits
from towerfeed.inputs.caching.job import Job
from towerfeed.inputs.caching.mapped import MappedPieces
from towerfeed.inputs.caching.piece_file import PieceFile
from towerfeed.inputs.caching.tables import Damaged, Tables, digest
from towerfeed.inputs.columns.batches import join
from towerfeed.inputs.columns.ragged import offsets_of
from towerfeed.inputs.columns.schema import Batch
from towerfeed.inputs.files import bulk, storage
from towerfeed.inputs.files.files import read_ranges
from towerfeed.inputs.files.known_files import KnownFiles
from towerfeed.inputs.sources.access import Access, How
from towerfeed.inputs.sources.facts import Fact
from towerfeed.inputs.sources.fingerprint import fingerprint_of, schema_parts
from towerfeed.inputs.sources.parted import read_in_groups
from towerfeed.inputs.sources.source import Keys, Read, Source
from towerfeed.inputs.sources.spans import SpansByKey, in_bytes

_OPEN_PIECES, _OPEN_REMOTE_PIECES = 16, 512
_REMOTE_THREADS, _REMOTE_ROWS = 16, 32  # a reader of single rows has at least so many
_RUN_BYTES = 2**22  # of single rows at a time, so that they stay in the CPU's cache


class Cached(Source):
    """The rows that a job stored. Tables with a number for each row stay on disk.

    Attributes:
        counts: The sums of the numbers that the conversion reported.
    """

    def __init__(self, job: Job, summary: Tables) -> None:
        self._source, self._layout, self._form = job.source, job.layout, job.form
        self._source_starts, self._identity = job.starts, job.conversion.identity
        self._starts, self._hashes = offsets_of(summary.read("rows")), summary.read("hashes")
        self._kept_hashes, self._summary_hash = summary.read("kept hashes"), summary.hash
        self.counts: dict[str, int] = summary.facts["counts"]
        units = offsets_of(summary.read("units"))
        self._stored = units, summary.read("sizes")
        self._mapped: MappedPieces | None = None
        access = Access(How.ROWS, summary.facts["row_bytes"])
        if not summary.facts["singly"]:
            access = Access(How.UNITS, access.row_bytes, units)
        if job.layout.is_remote:
            access = dataclasses.replace(access, threads=_REMOTE_THREADS, grain=_REMOTE_ROWS)
        self._fetched, self._known = FetchedUnits(units), KnownFiles()
        super().__init__(
            f"the cache of {job.source.name}", job.form.schema, self._starts[-1], access
        )
        self.classes, self._lock, self._pool = job.source.classes, Lock(), Pool(access.threads)
        self._pieces, self._tables = dict[int, PieceFile](), dict[str, np.ndarray]()
        self._kept_checked = np.zeros(len(self._kept_hashes), bool)

    def __getstate__(self) -> dict[str, Any]:
        unchecked = np.zeros_like(self._kept_checked)
        state = super().__getstate__() | {"_mapped": None, "_kept_checked": unchecked}
        return state | {"_pieces": {}, "_tables": {}, "_fetched": FetchedUnits(self._stored[0])}

    def content_key(self) -> str:
        return os.path.basename(self._layout.path)

    @functools.cached_property
    def fingerprint(self) -> str:
        """Not a hash of the stored bytes: another CPU may round floats differently."""
        made = self._identity, schema_parts(self.schema), self._starts, self._kept_hashes
        return fingerprint_of("cache", self._source.stream_fingerprint, *made)

    @property
    def shard_starts(self) -> np.ndarray:
        return np.unique(self._starts[self._source_starts.searchsorted(self._source.shard_starts)])

    def index(self, rows: np.ndarray) -> np.ndarray:
        return self._source.index(self._source_rows(rows))

    def origin(self, row: int) -> str | None:
        return self._source.origin(self.beneath(row)[1])

    def beneath(self, row: int) -> tuple[Source, int]:
        return self._source, self._source_rows(np.array([row])).item()

    def _source_rows(self, rows: np.ndarray) -> np.ndarray:
        if not len(self._kept_hashes):
            return rows
        pieces, kept = self._starts.searchsorted(rows, "right") - 1, self._table("kept", False)
        for piece in np.unique(pieces[~self._kept_checked[pieces]]).tolist():
            own = kept[self._starts[piece] : self._starts[piece + 1]]
            if digest(own.data) != self._kept_hashes.item(piece):
                raise self._damaged(self._layout.summary, "is damaged")
            self._kept_checked[piece] = True
        return self._source_starts[pieces] + kept[rows]

    def fact(self, fact: Fact) -> np.ndarray:
        """Lengths are mapped, read-only, and shared by the machine's processes."""
        if fact.name == "lengths" and set(fact.keys) <= set(self._form.measured):
            first, *others = (self._table(f"lengths/{key}") for key in fact.keys)
            if all(digest(other.data) == digest(first.data) for other in others):
                return first
        return super().fact(fact)

    def _table(self, name: str, check: bool = True) -> np.ndarray:
        with self._lock:
            if name not in self._tables:
                try:
                    summary = Tables(self._layout.summary)
                    if summary.hash != self._summary_hash:
                        raise Damaged("has changed since it was opened")
                    self._tables[name] = summary.mapped(name, check)
                except Damaged as error:
                    raise self._damaged(self._layout.summary, error) from error
            return self._tables[name]

    @contextlib.contextmanager
    def reader(self, keys: Keys) -> Iterator[Read]:
        names = [name for name in self.schema if keys is None or name in keys]

        def in_piece(number: int, rows: np.ndarray) -> Batch:
            return self._in_piece(number, rows - self._starts[number], names)

        def by_piece(rows: np.ndarray) -> Batch:
            return read_in_groups(self._starts, rows, in_piece) if names else {}

        def singly(rows: np.ndarray) -> Batch:
            step = max(1, len(rows) if self._layout.is_remote else _RUN_BYTES // self.row_bytes)
            runs = (rows[at : at + step] for at in range(0, len(rows), step))
            return join([self._records(run, names) or by_piece(run) for run in runs])

        codec = self._form.codec
        large = codec.fixed_bytes > self.row_bytes // 2 or not set(names).isdisjoint(codec.varying)
        yield singly if self.access.singly and large else by_piece

    def _records(self, rows: np.ndarray, names: list[str]) -> Batch | None:
        """Rows from all over, in one call without the GIL. None if anything is amiss."""
        check_cancelled()
        ends, pieces = self._table("records"), self._starts.searchsorted(rows, "right") - 1
        starts = ends[rows - 1] * (rows > self._starts[pieces])
        bounds = offsets_of(sizes := ends[rows] - starts)
        raw, paths = self._pool.empty((bounds.item(-1),), np.uint8), map(self._layout.piece, pieces)
        read = self._read_remote if self._layout.is_remote else bulk.read_spans
        found = read(list(paths), starts.tolist(), sizes.tolist(), raw)
        if found != self._table("crcs")[rows].tolist():
            return None
        batch = self._form.codec.decode_at(raw, bounds, names)
        return {name: batch[name] for name in names}

    def _read_remote(
        self, paths: Sequence[str], offsets: Sequence[int], sizes: Sequence[int], out: np.ndarray
    ) -> list[int] | None:
        """As `bulk.read_spans`."""
        try:
            records = read_ranges(list(zip(self._known.files(paths), offsets, sizes, strict=True)))
        except DataError:
            self._known = KnownFiles()
            return None
        np.concatenate([np.frombuffer(record, np.uint8) for record in records], out=out)
        return list(map(google_crc32c.value, records))

    def maps(self, keys: Sequence[str]) -> bool:
        return set(keys) <= set(self._form.spanned)

    def spans(
        self, keys: Sequence[str], rows: np.ndarray, starts: np.ndarray, stops: np.ndarray
    ) -> SpansByKey:
        if not self.maps(keys) or (self._layout.is_remote and self.access.singly):
            return super().spans(keys, rows, starts, stops)
        if self._layout.is_remote:
            with self.reader(list(self._form.spanned)) as read:
                return self._fetched.spans(keys, rows, starts, stops, read)
        with self._lock:
            self._mapped = self._mapped or MappedPieces(
                self._starts, *self._stored, self.access.threads
            )
        raw, at = self._mapped.find(rows, self._open, self._blame)
        codec, found = self._form.codec, SpansByKey()
        at += codec.fixed_bytes
        for name, item in self._form.spanned.items():
            at += codec.head_bytes(name)
            lengths = self._table(f"lengths/{name}")[rows].astype(np.int64)
            if name in keys:
                found[name] = in_bytes(raw, self.schema[name], at + starts * item, lengths)
            at += lengths * item
        return found

    def _in_piece(self, number: int, rows: np.ndarray, names: list[str]) -> Batch:
        """A file with a new date is opened again, as hashes vouch for its bytes."""
        check_cancelled()
        if piece := self._pieces.get(number):
            with contextlib.suppress(Damaged):
                return piece.rows(rows, names)
        try:
            piece = self._open(number)
            most = _OPEN_REMOTE_PIECES if self._layout.is_remote else _OPEN_PIECES
            self._pieces = dict([*self._pieces.copy().items()][-most:]) | {number: piece}
            return piece.rows(rows, names)
        except Damaged as error:
            raise self._blame(number, error) from error

    def _open(self, number: int) -> PieceFile:
        piece = PieceFile(self._layout.piece(number), self._form)
        if piece.hash != self._hashes.item(number):
            raise Damaged("has changed since it was written")
        return piece

    def _blame(self, number: int, cause: Damaged) -> DataError:
        return self._damaged(self._layout.piece(number), cause)

    def _damaged(self, path: str, cause: object) -> DataError:
        """Removes the file, so that the next run makes it anew, unless another run already has."""
        remedy, current = "Run", self._summary_hash
        with contextlib.suppress(Damaged):
            current = Tables(self._layout.summary).hash
        try:
            if current == self._summary_hash:
                storage.discard(path)
        except OSError:
            remedy = "Delete it, and run"
        return DataError(f"{path} {cause}. {remedy} the program again: `cache` then makes it anew.")
