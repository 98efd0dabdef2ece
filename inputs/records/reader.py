"""Reads the record store, checking every block against the manifest."""

import contextlib
import functools
import io
import itertools
import os
import zlib
from collections.abc import Iterator
from typing import IO

import numpy as np

from towerfeed.inputs.base import storage
from towerfeed.inputs.base.buffers import Allocate, Pool
from towerfeed.inputs.base.errors import DataError, MissingDataError
from towerfeed.inputs.base.threads import check_cancelled
from towerfeed.inputs.columns.schema import Batch
from towerfeed.inputs.records import framing, manifest
from towerfeed.inputs.records.codec import Codec
from towerfeed.inputs.sources.access import Access
from towerfeed.inputs.sources.filling import Filling, window_filling
from towerfeed.inputs.sources.memory import is_loaded, run_starts
from towerfeed.inputs.sources.parted import PartedSource, part_in_memory
from towerfeed.inputs.sources.source import Keys, Reader, Source

_REMEDY = "Restore the file, or convert again."


class Records(PartedSource):
    """One table of a record folder. Each block is a part."""

    def __init__(self, folder: str, table: str, entry: manifest.Entry) -> None:
        self._blocks = [(s, number) for s in entry.shards for number in range(len(s.blocks))]
        rows = [shard.blocks[number].rows for shard, number in self._blocks]
        super().__init__(
            f"the records {table} in {folder}",
            entry.schema,
            rows,
            Access(row_bytes=entry.row_bytes),
        )
        self._folder, self._entry, self._codec = folder, entry, Codec(entry.schema)
        self.fingerprint, self._pool = entry.fingerprint, Pool(spare=self.access.threads)

    def open_part(self, part: int, keys: Keys) -> Reader:
        return part_in_memory(self._read_block(*self._blocks[part]))

    @functools.cached_property
    def _in_place(self) -> bool:
        """Whether the stored blocks are the order's blocks, and hardly larger than their rows."""
        size = self._codec.record_bytes
        return (
            size is not None
            and size <= self.row_bytes * 9 // 8
            and self._entry.compression is None
            and np.array_equal(self.part_starts, run_starts(self))
            and all(b.size == b.rows * size for shard in self._entry.shards for b in shard.blocks)
        )

    def check_sizes(self) -> None:
        """Finds a missing or cut shard without reading any."""
        for shard in self._entry.shards:
            self._check_size(shard)

    def problems(self) -> Iterator[str]:
        """Reads everything, and says what is wrong."""
        for shard in self._entry.shards:
            try:
                for number in range(len(shard.blocks)):
                    self._read_block(shard, number)
                self._check_size(shard)
            except DataError as error:
                yield str(error)

    @contextlib.contextmanager
    def _path(self, shard: manifest.Shard) -> Iterator[str]:
        path = os.path.join(self._folder, shard.file)
        try:
            yield path
        except FileNotFoundError as error:
            raise MissingDataError(
                f"{path} is in the manifest but is missing. {_REMEDY}"
            ) from error
        except OSError as error:
            raise DataError(f"{path} cannot be read ({error}). {_REMEDY}") from error

    def _check_size(self, shard: manifest.Shard) -> None:
        with self._path(shard) as path:
            size = storage.stat(path)[0]
        if size != shard.size:
            cause = "is cut short" if size < shard.size else "was replaced or added to"
            raise DataError(f"{path} {cause}: it has {size} bytes, not {shard.size}. {_REMEDY}")

    def _checked(
        self, file: IO[bytes], shard: manifest.Shard, number: int, buffer: memoryview
    ) -> bytes | memoryview:
        """A block's records, which are read into `buffer` and then inflated if need be."""
        block = shard.blocks[number]
        file.seek(block.offset)
        data: bytes | memoryview = storage.read_into(file, buffer[: block.size])
        intact = manifest.block_hash(data) == block.hash
        if self._entry.compression:
            data = _inflate(data, intact)
        if not intact:
            cause = _diagnose(data, sum(b.rows for b in shard.blocks[:number]), block.rows)
            raise DataError(
                f"{os.path.join(self._folder, shard.file)} is damaged: {cause}. {_REMEDY}"
            )
        return data

    def _read_block(self, shard: manifest.Shard, number: int) -> Batch:
        block = shard.blocks[number]
        with self._path(shard) as path, storage.open_file(path) as file:
            data = self._checked(
                file, shard, number, self._pool.empty((block.size,), np.uint8).data
            )
        try:
            return self._codec.decode(data, block.rows)
        except (ValueError, IndexError) as error:
            raise DataError(f"{path} does not fit the manifest's schema. {_REMEDY}") from error


class _InPlace(Filling):
    """Reads stored blocks straight into a window, whose columns are views of the records."""

    _source: Records

    def _allocate(self, count: int, allocate: Allocate) -> Batch:
        return {"records": allocate((count, self._source._codec.record_bytes or 0), np.uint8)}

    def _fill(self, share: np.ndarray) -> None:
        source, records = self._source, self._columns["records"]
        parts = source.part_starts.searchsorted(self._firsts[share])
        jobs = [(*source._blocks[p], at) for p, at in zip(parts, self._offsets[share], strict=True)]
        for shard, group in itertools.groupby(jobs, lambda job: job[0]):
            with source._path(shard) as path, storage.open_file(path) as file:
                for _, number, at in group:
                    check_cancelled()
                    source._checked(file, shard, number, records[at:].data.cast("B"))

    def finish(self) -> Batch:
        records = self._columns["records"]
        return self._source._codec.decode(records.data.cast("B"), len(records))


@window_filling.register
def _window_filling(
    source: Records, firsts: np.ndarray, lengths: np.ndarray, allocate: Allocate
) -> Filling:
    edges = np.concatenate([firsts, firsts + lengths])
    in_place = (
        source._in_place and not is_loaded(source) and np.isin(edges, source.part_starts).all()
    )
    return (_InPlace if in_place else Filling)(source, firsts, lengths, allocate)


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


def _diagnose(data: bytes | memoryview, first: int, rows: int) -> str:
    try:
        count = sum(1 for _ in framing.records(io.BytesIO(data), first))
    except framing.RecordError as error:
        return str(error)
    if count < rows:
        return f"it is cut short or unreadable from record {first + count}"
    return f"records {first} to {first + rows - 1} are not as they were written (a replaced file?)"


def open_table(folder: str, table: str, entry: manifest.Entry) -> Records:
    records = Records(folder, table, entry)
    if not storage.is_url(folder):  # Remotely that would be one request a shard.
        records.check_sizes()
    return records


def from_records(folder: storage.PathLike, name: str | None = None) -> Source:
    """The records that `write_records` or a converter put in a folder or at a tf.io.gfile URL.

    `name`, such as "mnist-train", is needed only if the folder holds several tables.
    """
    folder = storage.normalise(folder, "folder")
    entries = manifest.read(folder)
    if not entries:
        cause = "has no " + manifest.FILE_NAME if storage.exists(folder) else "does not exist"
        raise MissingDataError(
            f"{folder} {cause}, so it holds no finished records. Check the path, or write them "
            "again with write_records."
        )
    if name is None and len(entries) == 1:
        (name,) = entries
    if name not in entries:
        raise DataError(f"{folder} holds {', '.join(entries)}. Pass one of those as `name`.")
    return open_table(folder, name, entries[name])
