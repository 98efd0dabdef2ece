"""Records that are large enough to be read one by one, each checked against an index."""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import google_crc32c
import numpy as np

from towerfeed.inputs.base.buffers import Pool
from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.base.threads import Lock, check_cancelled
from towerfeed.inputs.columns.batches import join
from towerfeed.inputs.columns.schema import Batch
from towerfeed.inputs.files import bulk, files, stores
from towerfeed.inputs.records import manifest
from towerfeed.inputs.records.stored import REMEDY, Stored
from towerfeed.inputs.sources.access import How
from towerfeed.inputs.sources.source import Keys, Read

# An index has these three for each row: where its record ends in its shard, the record's CRC-32C,
# and that of the record's fixed part, so that labels can be had without the photos.
_END, _WHOLE, _FIXED = range(3)
_ITEM = np.dtype("<u4")
_RUN_BYTES = 2**22  # read and decoded at a time, so that they stay in the cache
_REMOTE_ROWS = 1024


def index_of(records: list[bytes], offset: int, fixed_bytes: int) -> bytes:
    """The index of records that lie end to end from `offset` in a shard."""
    ends = offset + np.cumsum([len(record) for record in records])
    whole = list(map(google_crc32c.value, records))
    fixed = [google_crc32c.value(record[:fixed_bytes]) for record in records]
    return np.stack([ends, whole, fixed], 1).astype(_ITEM).tobytes()


class Singly(Stored):
    """Each shard is a part. The index is loaded when the first row is read."""

    def __init__(self, folder: str, table: str, entry: manifest.Entry) -> None:
        super().__init__(folder, table, entry, How.ROWS)
        self._index_name, self._index_bytes = str(entry.index), entry.rows * 3 * _ITEM.itemsize
        self._loading, self._loaded = Lock(), list[np.ndarray]()
        self._remote, self._pool = not folder.startswith("/"), Pool(spare=self.access.threads)
        self._paths = [self._path(shard.file) for shard in entry.shards]

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_loaded": []}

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
                        raise DataError(f"{self._path(self._index_name)} is damaged. {REMEDY}")
                self._loaded.append(index)
        return self._loaded[0]

    def _read(self, keys: Keys, rows: np.ndarray) -> Batch:
        whole = keys is None or any(name in keys for name in self._codec.varying)
        size = self.row_bytes if whole else self._codec.fixed_bytes
        step = _REMOTE_ROWS if self._remote else max(1, _RUN_BYTES // size)
        runs = range(0, len(rows), step)
        return join([self._read_run(rows[at : at + step], whole, keys) for at in runs])

    def _read_run(self, rows: np.ndarray, whole: bool, keys: Keys) -> Batch:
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
                self._read_run(rows[at : at + 1], True, keys)
            shard, record = self._entry.shards[parts[at]], raw[bounds[at] : bounds[at + 1]]
            raise self._damaged(shard, record, int(numbers[at]), 1)
        with self._decoding(self._entry.shards[parts[0]].file):
            if whole:
                return self._codec.decode_at(raw, np.array(bounds), keys)
            return self._codec.decode_fixed(raw.reshape(-1, fixed))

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

    def _opened(self, parts: list[int]) -> list[files.File]:
        shards = [self._entry.shards[part] for part in parts]
        new = {shard.file: shard.size for shard in shards if shard.file not in self._files}
        stores.concurrently(lambda item: self._file(*item), list(new.items()))
        return [self._file(shard.file, shard.size) for shard in shards]
