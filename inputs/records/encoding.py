"""A source's rows as the blocks and shards of one table, encoded on all cores."""

import collections
import dataclasses
import gzip
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

import numpy as np
import xxhash

from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.base.threads import Threads
from towerfeed.inputs.columns.batches import declared, join, kind_of, pick
from towerfeed.inputs.columns.roles import Categories
from towerfeed.inputs.columns.schema import Batch
from towerfeed.inputs.columns.text import lengths
from towerfeed.inputs.records import manifest
from towerfeed.inputs.records.codec import Codec
from towerfeed.inputs.records.photos import Shrinking
from towerfeed.inputs.records.record_table import index_of
from towerfeed.inputs.sources import blocks
from towerfeed.inputs.sources.access import SINGLE_ROW_BYTES, has_fixed_size
from towerfeed.inputs.sources.fingerprint import Digest, fingerprint_of, schema_parts
from towerfeed.inputs.sources.source import Source

T = TypeVar("T")

_BLOCKS_PER_SHARD = 256
_PHOTOS_PER_TASK = 64
_LARGEST_SHARD = manifest.MAX_INDEXED_BYTES - manifest.MAX_BLOCK_BYTES  # before its last block
_FREE_INDEX_BYTES = 2**26  # A larger index is given up while rows are far too small to need it.


class TooNarrow(Exception):
    """A text column has a value that its width would change, so format 1 cannot hold it."""


class Encoded(NamedTuple):
    """One block, as it is stored."""

    rows: int
    data: bytes
    starts_shard: bool


@dataclasses.dataclass
class Encoding:
    """Gives a table's blocks, and then the rest of its entry. A subclass is one format version."""

    source: Source
    compression: str | None
    max_shard: int | None
    threads: Threads

    def blocks(self) -> Iterator[Encoded]:
        raise NotImplementedError

    def entry(self, shards: list[manifest.Shard]) -> tuple[manifest.Entry, bytes]:
        """The entry, and the content of its index file if it needs one."""
        raise NotImplementedError

    def _in_order(self, function: Callable[[Any], T], items: Iterable[Any]) -> Iterator[T]:
        """`map`, on the threads, with only a few results held."""
        tasks: collections.deque[Future[T]] = collections.deque()
        for item in items:
            tasks.append(self.threads.submit(function, item))
            if len(tasks) > 2 * self.threads.count:
                yield tasks.popleft().result()
        while tasks:
            yield tasks.popleft().result()

    def _stored(self, block: Encoded) -> Encoded:
        if len(block.data) > manifest.MAX_BLOCK_BYTES:
            raise DataError(f"{block.rows} row(s) of {self.source.name} pass 2 GiB. Shorten them.")
        if not self.compression:
            return block
        return Encoded(block.rows, gzip.compress(block.data, 6, mtime=0), True)


class Format1(Encoding):
    """Rows of one size, or sparse ones, in the blocks that the order uses."""

    def blocks(self) -> Iterator[Encoded]:
        codec = Codec(self.source.schema)

        def encode(piece: tuple[Batch, int, bool]) -> Encoded:
            batch, count, starts_shard = piece
            return self._stored(Encoded(count, codec.encode(batch, count), starts_shard))

        yield from self._in_order(encode, self._pieces())

    def _pieces(self) -> Iterator[tuple[Batch, int, bool]]:
        """Each block's rows, cut where a shard ends."""
        source = self.source
        self._row_bytes = size = _stored_row_bytes(source)
        self._digest = Digest(source.schema, len(source), size)
        starts, hashed = blocks.starts(len(source), size), set(self._digest.blocks)
        shard = self.max_shard or blocks.rows_per_block(size) * _BLOCKS_PER_SHARD
        step = blocks.rows_per_block(source.taken_bytes)  # A map may shrink rows a great deal.
        texts = [name for name, column in source.schema.items() if column.is_text]
        with source.open() as read:
            for number in range(len(starts) - 1):
                first, stop = starts[number : number + 2].tolist()
                runs = np.split(np.arange(first, stop), range(step, stop - first, step))
                batch = declared(join(list(map(read, runs))), source.schema)
                if any(batch[name].dtype.hasobject for name in texts):
                    raise TooNarrow
                if number in hashed:
                    self._digest.add(batch)
                cuts = range(shard - first % shard, stop - first, shard)
                for rows in np.split(np.arange(stop - first), cuts):
                    yield pick(batch, rows), len(rows), (first + int(rows[0])) % shard == 0

    def entry(self, shards: list[manifest.Shard]) -> tuple[manifest.Entry, bytes]:
        source, fingerprint = self.source, self._digest.result()
        facts = len(source), self._row_bytes, fingerprint, self.compression, source.schema
        return manifest.Entry(*facts, shards), b""


@dataclasses.dataclass
class Format2(Encoding):
    """Rows of any size. Blocks are cut by their bytes, and large rows get an index.

    Format 3 differs only in its manifest.
    """

    shrinking: Shrinking | None = None

    def __post_init__(self) -> None:
        self._codec, self._hash = Codec(self.source.schema, 2), xxhash.xxh3_128()
        self._content_bytes, self._index = 0, None if self.compression else bytearray()

    def blocks(self) -> Iterator[Encoded]:
        yield from self._in_order(self._stored, self._cut()) if self.compression else self._cut()

    def _pieces(self) -> Iterator[tuple[np.ndarray, Batch | None]]:
        """Runs of rows. They are read here, in turn, unless threads can read any by themselves."""
        source = self.source
        step = blocks.rows_per_block(source.taken_bytes)
        step = min(step, _PHOTOS_PER_TASK) if self.shrinking else step
        runs = (np.arange(at, min(at + step, len(source))) for at in range(0, len(source), step))
        if source.access.singly and source.access.threads > 1:
            yield from ((rows, None) for rows in runs)
            return
        with source.open() as read:
            yield from ((rows, read(rows)) for rows in runs)

    def _records(self, piece: tuple[np.ndarray, Batch | None]) -> tuple[list[bytes], int]:
        """The rows' records, and the size of their content."""
        rows, batch = piece
        if batch is None:
            with self.source.open() as read:
                batch = read(rows)
        batch, size = self.shrinking(batch, rows) if self.shrinking else dict(batch), 0
        for name, column in self.source.schema.items():
            if column.is_text and not column.ragged:
                size += int(lengths(batch[name]).sum())
            else:
                batch[name] = kind_of(column).declared(batch[name], column)
                size += kind_of(column).size(batch[name])
        return self._codec.records(batch, len(rows)).each(), size

    def _cut(self) -> Iterator[Encoded]:
        most = _LARGEST_SHARD if self.max_shard else blocks.BLOCK_BYTES * _BLOCKS_PER_SHARD
        block: list[bytes] = []
        size = offset = shard_rows = done = 0
        for records, content_bytes in self._in_order(self._records, self._pieces()):
            self._content_bytes += content_bytes
            for record in records:
                block.append(record)
                size, shard_rows, done = size + len(record), shard_rows + 1, done + 1
                last = shard_rows == self.max_shard or done == len(self.source)
                if last or size >= blocks.BLOCK_BYTES or len(block) == blocks.MAX_BLOCK_ROWS:
                    yield self._block(block, offset, done)
                    block, size, offset = [], 0, offset + size
                    if last or offset >= most:
                        offset = shard_rows = 0

    def _block(self, records: list[bytes], offset: int, done: int) -> Encoded:
        block = Encoded(len(records), b"".join(records), offset == 0)
        self._hash.update(block.data)
        if self._index is not None:
            self._index += index_of(records, offset, self._codec.fixed_bytes)
            small = self._content_bytes < done * SINGLE_ROW_BYTES // 16
            self._index = None if small and len(self._index) > _FREE_INDEX_BYTES else self._index
        return block if self.compression else self._stored(block)

    def entry(self, shards: list[manifest.Shard]) -> tuple[manifest.Entry, bytes]:
        source, row_bytes = self.source, max(1, self._content_bytes // len(self.source))
        index = bytes(self._index or b"") if row_bytes >= SINGLE_ROW_BYTES else b""
        if index:
            shards, rest = list(shards), memoryview(index)
            for number, shard in enumerate(shards):
                rows = sum(block.rows for block in shard.blocks)
                size = rows * len(index) // len(source)
                block = manifest.Block(0, shard.size, rows, manifest.block_hash(rest[:size]))
                shards[number], rest = shard._replace(blocks=[block]), rest[size:]
        fingerprint = fingerprint_of(schema_parts(source.schema), self._hash.hexdigest())
        facts = len(source), row_bytes, fingerprint, self.compression, source.schema
        version = 3 if _needs_format_3(source) else 2
        return manifest.Entry(*facts, shards, version, class_names(source)), index


def _stored_row_bytes(source: Source) -> int:
    """A lazy source's own `row_bytes` is that of the rows from which it is made."""
    sizes = [column.nbytes for column in source.schema.values()]
    if not source.lazy:
        return source.row_bytes
    return sum(sizes) if all(sizes) else max(sum(sizes), source.taken_bytes)


def class_names(source: Source) -> list[str] | None:
    """A user's own source may keep anything under `classes`."""
    if isinstance(classes := source.classes, Categories):
        return classes
    listed = isinstance(classes, (list, tuple, np.ndarray))
    return list(map(str, classes)) if listed and all(isinstance(c, str) for c in classes) else None


def _needs_format_3(source: Source) -> bool:
    """Whether it declares what no source of release 09bda0f did, which cannot read format 3."""
    declares = any(c.role or (c.ragged and c.padding) for c in source.schema.values())
    return declares or isinstance(source.classes, Categories)


def fits_format_1(source: Source) -> bool:
    """Sources that are read in blocks get format 1 even if they have `classes`, which it lacks."""
    if _needs_format_3(source):
        return False
    if class_names(source) is not None and (source.access.singly or source.access.in_units):
        return False
    return has_fixed_size(source.schema)
