"""A table of records as a source: an entry in the manifest, and files that should match it."""

import contextlib
import dataclasses
import functools
import itertools
import os
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import google_crc32c
import numpy as np

from towerfeed.inputs.base.buffers import Allocate, Pool
from towerfeed.inputs.base.cores import cores
from towerfeed.inputs.base.errors import DataError, MissingDataError
from towerfeed.inputs.base.threads import Lock, Threads, check_cancelled
from towerfeed.inputs.columns.batches import join
from towerfeed.inputs.columns.ragged import offsets_of
from towerfeed.inputs.columns.schema import Batch
from towerfeed.inputs.files import bulk, files, storage, stores, tfrecord
from towerfeed.inputs.files.files import File
from towerfeed.inputs.files.signatures import refuse_pointer
from towerfeed.inputs.records import manifest
from towerfeed.inputs.records.codec import Codec
from towerfeed.inputs.records.known import Checked, KnownRecords
from towerfeed.inputs.sources.access import Access, How
from towerfeed.inputs.sources.content import schema_key
from towerfeed.inputs.sources.fingerprint import fingerprint_of
from towerfeed.inputs.sources.parted import PartedSource, part_in_memory
from towerfeed.inputs.sources.source import Keys, Read, Reader
from towerfeed.inputs.sources.spans import SpansByKey
from towerfeed.inputs.sources.table_builder import TableBuilder

T = TypeVar("T")
_REMEDY = "Restore the file, or convert again."
_REMOTE_THREADS = 16
# An index has these three for each row: where its record ends in its shard, the record's CRC-32C,
# and that of the record's fixed part, so that labels can be had without the photos.
_END, _WHOLE, _FIXED = range(3)
_ITEM = np.dtype("<u4")
_RUN_BYTES = 2**22  # read and decoded at a time, so that they stay in the cache
_REMOTE_ROWS = 1024


class RecordTable(PartedSource):
    """One table of a record folder. Each block is a part."""

    def __init__(self, folder: str, table: str, entry: manifest.Entry, how: How) -> None:
        self._blocks = [(s, number) for s in entry.shards for number in range(len(s.blocks))]
        rows = [shard.blocks[number].rows for shard, number in self._blocks]
        access = Access(how, entry.row_bytes)
        threads = _REMOTE_THREADS if storage.is_url(folder) else access.threads
        if access.singly:  # Each thread asks for many rows at once, and long runs cost least.
            threads = min(threads, 4)
        units = offsets_of(rows) if access.in_units else None
        access = dataclasses.replace(access, units=units, threads=threads)
        super().__init__(f"the records {table} in {folder}", entry.schema, rows, access)
        self._folder, self._entry = folder, entry
        self._codec, self._files = Codec(entry.schema, entry.version), dict[str, File]()
        self.fingerprint, self.classes = entry.fingerprint, entry.classes

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_files": {}}

    def origin(self, row: int) -> str:
        return self._path(self._blocks[self.part_of(row)[0]][0].file)

    @property
    def shard_starts(self) -> np.ndarray:
        return offsets_of([sum(b.rows for b in shard.blocks) for shard in self._entry.shards])

    def content_key(self) -> str:
        """The manifest hashes every block, so a copy of the folder has the same key."""
        shards = [shard.blocks for shard in self._entry.shards]
        return fingerprint_of("records", shards, schema_key(self.schema), self.classes)

    def check_sizes(self) -> None:
        """Finds a missing or cut file without reading any."""
        for shard in self._entry.shards:
            self._file(shard.file, shard.size)

    def problems(self) -> list[str]:
        """Reads everything, on all cores, and says what is wrong with each file."""

        def problem(number: int) -> str | None:
            try:
                self._check_shard(number)
            except DataError as error:
                return str(error)
            return None

        with Threads(max(cores(), self.access.threads), "verify") as threads:
            tasks = [threads.submit(problem, n) for n in range(len(self._entry.shards))]
            return list(dict.fromkeys(filter(None, [task.result() for task in tasks])))

    def _check_shard(self, number: int) -> None:
        raise NotImplementedError

    def _path(self, name: str) -> str:
        return os.path.join(self._folder, name)

    def _file(self, name: str, size: int) -> File:
        """A file of the folder, which must have that size. Remotely, only the first call asks."""
        if (file := self._files.get(name)) is not None:
            return file
        try:
            file = File.at(self._path(name))
        except MissingDataError as error:
            raise MissingDataError(
                f"{self._path(name)} is in the manifest but is missing. {_REMEDY}"
            ) from error
        if file.size != size:
            refuse_pointer(file)
            cause = "is cut short" if file.size < size else "was replaced or added to"
            raise DataError(f"{file.path} {cause}: it has {file.size} bytes, not {size}. {_REMEDY}")
        return self._files.setdefault(name, file)

    def _fetch(self, read: Callable[[], T]) -> T:
        """Calls `read`. A file with a new date is opened again, as hashes vouch for its bytes."""
        try:
            try:
                return read()
            except DataError:
                self._files = {}
                return read()
        except DataError:
            raise
        except OSError as error:
            path = error.filename or self._folder
            raise DataError(
                f"{path} cannot be read ({error}). Check its permissions, disk or connection."
            ) from error

    def _damaged(self, shard: manifest.Shard, data: Any, first: int, rows: int) -> DataError:
        """The error for `data`, which should have been that many records from `first` on."""
        try:
            count = sum(len(run.starts) for run in tfrecord.runs([bytes(data)], first))
        except tfrecord.BadRecord as error:
            cause = str(error)
        else:
            span = (
                f"records {first} to {first + rows - 1} are" if rows > 1 else f"record {first} is"
            )
            cause = f"{span} not as written (a replaced file?)"
            if count < rows:
                cause = f"it is cut short or unreadable from record {first + count}"
        return DataError(f"{self._path(shard.file)} is damaged: {cause}. {_REMEDY}")

    @contextlib.contextmanager
    def _decoding(self, name: str) -> Iterator[None]:
        try:
            yield
        except (ValueError, IndexError, TypeError) as error:
            raise DataError(
                f"{self._path(name)} does not fit the manifest's schema. {_REMEDY}"
            ) from error


class BlockTable(RecordTable):
    """Records that are read a block at a time, each checked against the manifest.

    In format 1 the order has blocks of its own. In format 2 the stored ones are its units.
    """

    def __init__(self, folder: str, table: str, entry: manifest.Entry) -> None:
        super().__init__(folder, table, entry, How.BLOCKS if entry.version == 1 else How.UNITS)
        self._pool = Pool(spare=self.access.threads)

    def open_part(self, part: int, keys: Keys) -> Reader:
        return part_in_memory(self._read_block(*self._blocks[part], keys))

    @functools.cached_property
    def _in_place(self) -> bool:
        """Whether the stored blocks are the order's blocks, and hardly larger than their rows."""
        size = self._codec.record_bytes
        return (
            size is not None
            and size <= self.row_bytes * 9 // 8
            and self._entry.compression is None
            and np.array_equal(self.part_starts, self.access.runs)
            and all(b.size == b.rows * size for shard in self._entry.shards for b in shard.blocks)
        )

    def table_builder(
        self, firsts: np.ndarray, lengths: np.ndarray, allocate: Allocate
    ) -> TableBuilder:
        edges = np.concatenate([firsts, firsts + lengths])
        in_place = self._in_place and not self.loaded and np.isin(edges, self.part_starts).all()
        return (_InPlace if in_place else TableBuilder)(self, firsts, lengths, allocate)

    def _check_shard(self, number: int) -> None:
        shard = self._entry.shards[number]
        for block in range(len(shard.blocks)):
            check_cancelled()
            self._read_block(shard, block, None)

    def _checked(
        self, shard: manifest.Shard, number: int, buffer: memoryview
    ) -> bytes | memoryview:
        """A block's records, which are read into `buffer` and then inflated if need be."""
        block = shard.blocks[number]
        data: bytes | memoryview = buffer[: block.size]
        self._fetch(lambda: self._file(shard.file, shard.size).read_into(block.offset, data))
        intact = manifest.block_hash(data) == block.hash
        if self._entry.compression:
            data = _inflate(data, intact)
        if not intact:
            raise self._damaged(shard, data, sum(b.rows for b in shard.blocks[:number]), block.rows)
        return data

    def _read_block(self, shard: manifest.Shard, number: int, keys: Keys) -> Batch:
        block = shard.blocks[number]
        data = self._checked(shard, number, self._pool.empty((block.size,), np.uint8).data)
        with self._decoding(shard.file):
            return self._codec.decode(data, block.rows, keys)


class _InPlace(TableBuilder):
    """Reads stored blocks straight into a window, whose columns are views of the records."""

    _source: BlockTable

    def _allocate(self, count: int, allocate: Allocate) -> Batch:
        return {"records": allocate((count, self._source._codec.record_bytes or 0), np.uint8)}

    def _fill(self, share: np.ndarray) -> None:
        source, records = self._source, self._columns["records"]
        parts = source.part_starts.searchsorted(self._firsts[share])
        for part, at in zip(parts, self._offsets[share], strict=True):
            check_cancelled()
            shard, number = source._blocks[part]
            source._checked(shard, number, records[at:].data.cast("B"))

    def finish(self) -> Batch:
        records = self._columns["records"]
        return self._source._codec.decode(records.data.cast("B"), len(records))


def _inflate(data: bytes | memoryview, intact: bool) -> bytes:
    """As much of a gzip stream as can be read. Small steps save what precedes any damage."""
    inflater, parts, room = zlib.decompressobj(31), [], manifest.MAX_BLOCK_BYTES
    step = len(data) if intact else 256
    with contextlib.suppress(zlib.error):
        for start in range(0, len(data), step):
            parts.append(inflater.decompress(data[start : start + step], room))
            if not (room := room - len(parts[-1])):
                break
    return b"".join(parts)


def index_of(records: list[bytes], offset: int, fixed_bytes: int) -> bytes:
    """The index of records that lie end to end from `offset` in a shard."""
    ends = offset + np.cumsum([len(record) for record in records])
    whole = list(map(google_crc32c.value, records))
    fixed = [google_crc32c.value(record[:fixed_bytes]) for record in records]
    return np.stack([ends, whole, fixed], 1).astype(_ITEM).tobytes()


class IndexedTable(RecordTable):
    """Records that are large enough to be read one by one, each checked against an index.

    Each shard is a part. The index is loaded when the first row is read.
    """

    def __init__(self, folder: str, table: str, entry: manifest.Entry) -> None:
        super().__init__(folder, table, entry, How.ROWS)
        self._index_name, self._index_bytes = str(entry.index), entry.rows * 3 * _ITEM.itemsize
        self._loading, self._loaded = Lock(), list[np.ndarray]()
        self._remote, self._pool = storage.is_url(folder), Pool(spare=self.access.threads)
        self._known: KnownRecords | None = None
        self._paths = [self._path(shard.file) for shard in entry.shards]

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_loaded": [], "_known": None}

    def check_sizes(self) -> None:
        super().check_sizes()
        self._file(self._index_name, self._index_bytes)

    @contextlib.contextmanager
    def reader(self, keys: Keys) -> Iterator[Read]:
        yield functools.partial(self._read, keys)

    def _check_shard(self, number: int) -> None:
        shard = self._entry.shards[number]
        self._file(shard.file, shard.size)
        rows = np.arange(*self.part_starts[number : number + 2])
        for run in np.array_split(rows, -(-len(rows) * self.row_bytes // _RUN_BYTES)):
            if len(run):
                self._read(None, run)

    def _index(self) -> np.ndarray:
        with self._loading:
            if not self._loaded:
                data = self._fetch(lambda: self._file(self._index_name, self._index_bytes).read())
                index = np.frombuffer(data, _ITEM).reshape(-1, 3)
                parts = np.split(index, self.part_starts[1:-1])
                for shard, part in zip(self._entry.shards, parts, strict=True):
                    ends = part[:, _END].astype(np.int64)
                    sound = np.diff(ends, prepend=0).min() > self._codec.fixed_bytes
                    sound = sound and ends[-1] == shard.size
                    if not sound or manifest.block_hash(part.data) != shard.blocks[0].hash:
                        raise DataError(f"{self._path(self._index_name)} is damaged. {_REMEDY}")
                self._loaded.append(index)
        return self._loaded[0]

    def _step(self, size: int) -> int:
        """How many rows of that size to read at a time."""
        return _REMOTE_ROWS if self._remote else max(1, _RUN_BYTES // size)

    def _read(self, keys: Keys, rows: np.ndarray) -> Batch:
        whole = keys is None or any(name in keys for name in self._codec.varying)
        step = self._step(self.row_bytes if whole else self._codec.fixed_bytes)
        runs = range(0, len(rows), step)
        return join([self._read_run(rows[at : at + step], whole, keys) for at in runs])

    def _read_run(self, rows: np.ndarray, whole: bool, keys: Keys) -> Batch:
        raw, bounds, parts, _ = self._checked(rows, whole)
        with self._decoding(self._entry.shards[parts[0]].file):
            if whole:
                return self._codec.decode_at(raw, np.array(bounds), keys)
            return self._codec.decode_fixed(raw.reshape(-1, self._codec.fixed_bytes))

    def _checked(
        self, rows: np.ndarray, whole: bool
    ) -> tuple[np.ndarray, list[int], np.ndarray, np.ndarray]:
        """Records or their fixed parts, end to end; their bounds; their shards; and where there."""
        check_cancelled()
        index, fixed = self._loaded[0] if self._loaded else self._index(), self._codec.fixed_bytes
        parts = self.part_starts[1:].searchsorted(rows, "right")
        numbers, entries = rows - self.part_starts[parts], index[rows]
        starts = index[rows - 1, _END] * (numbers > 0)
        sizes = (entries[:, _END] - starts).tolist() if whole else [fixed] * len(rows)
        bounds = [0, *itertools.accumulate(sizes)]
        raw, found = self._records(parts.tolist(), starts.tolist(), sizes)
        if found != (right := entries[:, _WHOLE if whole else _FIXED].tolist()):
            at = int(np.flatnonzero(np.not_equal(found, right))[0])
            if not whole:  # The whole record says more.
                self._checked(rows[at : at + 1], True)
            shard, record = self._entry.shards[parts[at]], raw[bounds[at] : bounds[at + 1]]
            raise self._damaged(shard, record, int(numbers[at]), 1)
        return raw, bounds, parts, starts

    def spans(
        self, keys: Sequence[str], rows: np.ndarray, starts: np.ndarray, stops: np.ndarray
    ) -> SpansByKey:
        """A record is checked whole when it is first needed, and after that read in part."""
        if self.loaded or any(self.schema[key].is_text for key in keys):
            return super().spans(keys, rows, starts, stops)
        with self._loading:
            known = self._known = self._known or KnownRecords(self.schema, self.part_starts)
        try:
            return known.spans(keys, rows, starts, stops, self._whole)
        except DataError:  # As in `_fetch`. A file with a new date has to be checked again.
            self._files, self._known = {}, KnownRecords(self.schema, self.part_starts)
            return self._known.spans(keys, rows, starts, stops, self._whole)

    def _whole(self, rows: np.ndarray) -> Iterator[Checked]:
        for at in range(0, len(rows), step := self._step(self.row_bytes)):
            parts = self.part_starts[1:].searchsorted(own := rows[at : at + step], "right")
            opened = self._fetch(functools.partial(self._opened, parts.tolist()))
            raw, bounds, _, starts = self._checked(own, True)
            with self._decoding(self._entry.shards[parts[0]].file):
                contents = self._codec.contents(raw, np.array(bounds))
            yield Checked(own, opened, raw, contents, starts - np.array(bounds[:-1]))

    def _records(
        self, parts: list[int], starts: list[int], sizes: list[int]
    ) -> tuple[np.ndarray, list[int]]:
        """Ranges of shards end to end, and the CRC-32C of each."""
        if not self._remote:
            raw = self._pool.empty((sum(sizes),), np.uint8)
            if found := bulk.read_spans([self._paths[part] for part in parts], starts, sizes, raw):
                return raw, found
        records = self._fetch(
            lambda: files.read_ranges(list(zip(self._opened(parts), starts, sizes, strict=True)))
        )
        return np.frombuffer(b"".join(records), np.uint8), list(map(google_crc32c.value, records))

    def _opened(self, parts: list[int]) -> list[File]:
        shards = [self._entry.shards[part] for part in parts]
        new = {shard.file: shard.size for shard in shards if shard.file not in self._files}
        stores.concurrently(lambda item: self._file(*item), list(new.items()))
        return [self._file(shard.file, shard.size) for shard in shards]


def table_of(folder: str, table: str, entry: manifest.Entry) -> RecordTable:
    """A table, none of whose files has been looked at."""
    return (IndexedTable if entry.index else BlockTable)(folder, table, entry)


def open_table(folder: str, table: str, entry: manifest.Entry) -> RecordTable:
    records = table_of(folder, table, entry)
    if not storage.is_url(folder):  # Remotely that would be one request a shard.
        records.check_sizes()
    return records
