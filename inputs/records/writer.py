"""Writes the record store. Readers see the old tables or the new ones, never a mixture."""

import contextlib
import gzip
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tqdm

from towerfeed.inputs.base import storage
from towerfeed.inputs.base.checks import integer
from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.base.messages import log
from towerfeed.inputs.columns.batches import declared, pick
from towerfeed.inputs.records import manifest
from towerfeed.inputs.records.codec import Codec
from towerfeed.inputs.sources import blocks
from towerfeed.inputs.sources.fingerprint import Digest, fingerprint_of
from towerfeed.inputs.sources.outside import as_source
from towerfeed.inputs.sources.source import Source

_BLOCKS_PER_SHARD = 256


def write_records(
    source: Any,
    folder: storage.PathLike,
    compression: str | None = None,
    *,
    name: str = "data",
    max_shard: int | None = None,
    progress: bool = False,
) -> None:
    """Stores any source as TFRecords, a block at a time, for `from_records`.

    Args:
        compression: None or "gzip". A compressed shard holds one block, so it still shuffles.
        name: The table's name. It replaces a table of that name and leaves others alone.
        max_shard: The most rows in one file.
        progress: Whether to show a progress bar.
    """
    write_tables({name: as_source(source)}, folder, compression, max_shard, progress)


def write_tables(
    sources: Mapping[str, Source],
    folder: storage.PathLike,
    compression: str | None = None,
    max_shard: int | None = None,
    progress: bool = False,
) -> None:
    """Stores several sources, which all appear at once when the manifest is replaced."""
    folder = storage.normalise(folder, "folder")
    if str(compression).lower() not in ("none", "gzip"):
        raise ValueError(f"compression must be None or 'gzip', not {compression!r}.")
    compression = "gzip" if str(compression).lower() == "gzip" else None
    if max_shard is not None:
        max_shard = integer("max_shard", max_shard, 1)
    for name, source in sources.items():
        if not manifest.TABLE_NAME.fullmatch(name):
            raise ValueError(f"name must be letters, digits, '.', '_' or '-', not {name!r}.")
        if not len(source):
            raise DataError(f"{source.name} has no rows, so there is nothing to write.")
        if len(source) > blocks.rows_per_block(source.row_bytes) * manifest.MAX_BLOCKS:
            raise DataError(
                f"{source.name} has {len(source)} rows, which pass the limit of "
                f"{manifest.MAX_BLOCKS} blocks in one table. Write it to several folders."
            )
    renames: dict[str, str] = {}
    try:
        with storage.sole_writer(folder), contextlib.ExitStack() as cleanup:
            entries = _earlier_entries(folder)
            cleanup.callback(_remove_unlisted, folder, list(sources))
            for name, source in sources.items():
                table = _Table(name, source, compression, max_shard)
                entries[name] = table.write(folder, renames, cleanup, progress)
            for partial, final in renames.items():
                storage.replace(partial, os.path.join(folder, final))
            storage.sync_folder(folder)
            manifest.write(folder, entries)
    except DataError:
        raise
    except OSError as error:
        raise OSError(
            error.errno,
            f"Could not write records to {folder}: {error.strerror or error}. Earlier records "
            "there are unharmed. Free some space, or choose a folder that you can write to.",
        ) from error


def _earlier_entries(folder: str) -> dict[str, manifest.Entry]:
    try:
        return manifest.read(folder)
    except manifest.NewerFormatError:
        raise
    except DataError:
        log.warning("The manifest in %s is damaged, and will be replaced.", folder)
        return {}


def _remove_unlisted(folder: str, names: list[str]) -> None:
    """Removes the old shards after a success, and the new ones after a failure."""
    try:
        entries = manifest.read(folder)
    except DataError:  # Nothing says which are wanted, so all stay.
        return
    current = {shard.file for entry in entries.values() for shard in entry.shards}
    tables = "|".join(map(re.escape, names))
    ours = re.compile(f"({tables}){manifest.SHARD_SUFFIX}")
    for file in storage.names(folder):
        if ours.fullmatch(file) and file not in current:
            storage.discard(os.path.join(folder, file))


class _Table:
    def __init__(
        self, name: str, source: Source, compression: str | None, max_shard: int | None
    ) -> None:
        self._name, self._source, self._compression = name, source, compression
        self._digest = Digest(source.schema, len(source), source.row_bytes)
        self._block_starts = blocks.starts(len(source), source.row_bytes)
        step = max_shard or blocks.rows_per_block(source.row_bytes) * _BLOCKS_PER_SHARD
        starts = np.append(np.arange(0, len(source), step), len(source))
        self._shard_starts = np.union1d(starts, self._block_starts) if compression else starts

    def _encoded(self) -> Iterator[tuple[int, bytes]]:
        """(rows, bytes) for each block, cut where a shard ends."""
        codec, starts, hashed = (
            Codec(self._source.schema),
            self._block_starts,
            set(self._digest.blocks),
        )
        with self._source.open() as read:
            for number in range(len(starts) - 1):
                first, stop = starts[number : number + 2]
                batch = declared(read(np.arange(first, stop)), self._source.schema)
                if number in hashed:
                    self._digest.add(batch)
                low, high = self._shard_starts.searchsorted([first + 1, stop])
                for rows in np.split(np.arange(stop - first), self._shard_starts[low:high] - first):
                    data = codec.encode(pick(batch, rows), len(rows))
                    if len(data) > manifest.MAX_BLOCK_BYTES:
                        raise DataError(f"Rows from {first} of {self._source.name} pass 2 GiB.")
                    yield len(rows), gzip.compress(data, 6, mtime=0) if self._compression else data

    def write(
        self, folder: str, renames: dict[str, str], cleanup: contextlib.ExitStack, progress: bool
    ) -> manifest.Entry:
        """Writes shards under hidden names, and adds their final names to `renames`."""
        source, written = self._source, {}
        bar = tqdm.tqdm(total=len(source), desc=self._name, unit="row", disable=not progress)
        with bar, contextlib.closing(self._encoded()) as encoded:  # type: ignore[type-var]
            for left in np.diff(self._shard_starts).tolist():
                partial, offset, stored = storage.partial_name(folder), 0, []
                cleanup.callback(storage.discard, partial)
                with storage.open_file(partial, "wb") as file:
                    while left:
                        rows, data = next(encoded)
                        file.write(data)
                        stored.append(
                            manifest.Block(offset, len(data), rows, manifest.block_hash(data))
                        )
                        offset, left = offset + len(data), left - rows
                        bar.update(rows)
                written[partial] = stored
            next(encoded, None)  # Lets the source finish: gzip's checksum comes last.
        # Names follow from content, so new shards never overwrite different old ones.
        stem = f"{self._name}-{fingerprint_of(list(written.values()))[:12]}.tfrecord"
        suffix = f"-of-{len(written):05}" + (".gz" if self._compression else "")
        shards = []
        for number, (partial, stored) in enumerate(written.items()):
            renames[partial] = f"{stem}-{number:05}{suffix}"
            shards.append(manifest.Shard(renames[partial], stored))
        return manifest.Entry(
            len(source),
            source.row_bytes,
            self._digest.result(),
            self._compression,
            source.schema,
            shards,
        )
