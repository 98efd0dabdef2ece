"""Records that are read a block at a time, each checked against the manifest."""

import contextlib
import functools
import zlib

import numpy as np

from towerfeed.inputs.base.buffers import Allocate, Pool
from towerfeed.inputs.base.threads import check_cancelled
from towerfeed.inputs.columns.schema import Batch
from towerfeed.inputs.records import manifest
from towerfeed.inputs.records.stored import Stored
from towerfeed.inputs.sources.access import How
from towerfeed.inputs.sources.parted import part_in_memory
from towerfeed.inputs.sources.source import Keys, Reader
from towerfeed.inputs.sources.table_builder import TableBuilder


class Blockwise(Stored):
    """In format 1 the order has blocks of its own. In format 2 the stored ones are its units."""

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

    _source: Blockwise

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
