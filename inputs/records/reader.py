"""Reads the record store, checking every block against the manifest."""

import contextlib
import io
import os
import zlib
from collections.abc import Iterator

from towerfeed.inputs import storage
from towerfeed.inputs.errors import DataError, MissingDataError
from towerfeed.inputs.records import framing, manifest
from towerfeed.inputs.records.codec import Codec
from towerfeed.inputs.schema import Batch
from towerfeed.inputs.source import PartedSource, Read, Source, part_in_memory

_REMEDY = "Restore the file, or convert again."


class Records(PartedSource):
    """One table of a record folder. Each block is a part."""

    def __init__(self, folder: str, table: str, entry: manifest.Entry) -> None:
        self._blocks = [(s, number) for s in entry.shards for number in range(len(s.blocks))]
        rows = [shard.blocks[number].rows for shard, number in self._blocks]
        super().__init__(f"the records {table} in {folder}", entry.schema, rows)
        self._folder, self._entry, self._codec = folder, entry, Codec(entry.schema)
        self.fingerprint = entry.fingerprint

    @property
    def row_bytes(self) -> int:
        return self._entry.row_bytes

    def open_part(self, part: int) -> contextlib.AbstractContextManager[Read]:
        return part_in_memory(self._read_block(*self._blocks[part]))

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

    def _read_block(self, shard: manifest.Shard, number: int) -> Batch:
        block = shard.blocks[number]
        with self._path(shard) as path, storage.open_file(path) as file:
            file.seek(block.offset)
            data = file.read(block.size)
        intact = manifest.block_hash(data) == block.hash
        if self._entry.compression:
            data = _inflate(data, intact)
        if not intact:
            cause = _diagnose(data, sum(b.rows for b in shard.blocks[:number]), block.rows)
            raise DataError(f"{path} is damaged: {cause}. {_REMEDY}")
        try:
            return self._codec.decode(data, block.rows)
        except (ValueError, IndexError) as error:
            raise DataError(f"{path} does not fit the manifest's schema. {_REMEDY}") from error


def _inflate(data: bytes, intact: bool) -> bytes:
    """As much of a gzip stream as can be read. Small steps save what precedes any damage."""
    inflater, parts, room = zlib.decompressobj(31), [], manifest.MAX_BLOCK_BYTES
    step = len(data) if intact else 256
    with contextlib.suppress(zlib.error):
        for start in range(0, len(data), step):
            parts.append(inflater.decompress(data[start : start + step], room))
            if not (room := room - len(parts[-1])):
                break
    return b"".join(parts)


def _diagnose(data: bytes, first: int, rows: int) -> str:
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
