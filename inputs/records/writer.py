"""Writes the record store. Readers see the old tables or the new ones, never a mixture."""

import contextlib
import dataclasses
import os
import re
from collections.abc import Mapping, Sequence

import tqdm

from towerfeed.inputs.base.checks import integer
from towerfeed.inputs.base.cores import cores
from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.base.messages import log
from towerfeed.inputs.base.threads import Threads
from towerfeed.inputs.files import storage
from towerfeed.inputs.files.known_files import each
from towerfeed.inputs.records import encoding, manifest, photos
from towerfeed.inputs.rows.processes import Hold
from towerfeed.inputs.sources import blocks
from towerfeed.inputs.sources.fingerprint import fingerprint_of
from towerfeed.inputs.sources.source import Source
from towerfeed.inputs.sources.user_source import SourceLike, as_source


def write_records(
    source: SourceLike,
    folder: storage.PathLike,
    compression: str | None = None,
    *,
    name: str = "data",
    max_shard: int | None = None,
    progress: bool = False,
    max_side: int | None = None,
    quality: int | None = None,
    key: str | None = None,
    masks: str | Sequence[str] | None = None,
    storage_options: storage.StorageOptions | None = None,
) -> None:
    """Stores any source as TFRecords, a block at a time and on all cores, for `from_records`.

    Bytes are stored unchanged, unless `max_side` or `quality` is given. Then photos become upright
    JPEGs from which a crop can be decoded without the rest.

    Args:
        compression: None or "gzip". A compressed shard holds one block, so it still shuffles.
        name: The table's name. It replaces a table of that name and leaves others alone.
        max_shard: The most rows in one file.
        progress: Whether to show a progress bar. Re-encoding is slow, and always shows one.
        max_side: Shrinks photos, and their masks, whose longer side has more pixels than this.
        quality: The JPEG quality, 1 to 100. With only `max_side` it is 90.
        key: The column of photos. By default it is `image`, or the only one that holds photos.
        masks: The columns of encoded masks. By default it is `segmentation`, if there is one.
        storage_options: For a `folder` that is a URL, the arguments of its file system.
    """
    source, folder = as_source(source), storage.located(folder, storage_options)
    shrinking = photos.shrinking(source, key, masks, max_side, quality) if len(source) else None
    write_tables({name: source}, folder, compression, max_shard, progress, shrinking)


def write_tables(
    sources: Mapping[str, Source],
    folder: storage.PathLike,
    compression: str | None = None,
    max_shard: int | None = None,
    progress: bool = False,
    shrinking: photos.Shrinking | None = None,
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
    try:
        with storage.sole_writer(folder), contextlib.ExitStack() as cleanup:
            entries = _earlier_entries(folder)
            cleanup.callback(_remove_unlisted, folder, list(sources))
            draft = _Draft(folder, cleanup, progress or shrinking is not None)
            cleanup.enter_context(Hold(pool for each in sources.values() for pool in each.pools))
            options = compression, max_shard, cleanup.enter_context(Threads(cores(), "read"))
            for name, source in sources.items():
                if shrinking is None and encoding.fits_format_1(source):
                    with contextlib.suppress(encoding.TooNarrow):
                        entries[name] = draft.table(name, encoding.Format1(source, *options))
                        continue
                entries[name] = draft.table(name, encoding.Format2(source, *options, shrinking))
            draft.rename()
            storage.sync_folder(folder)
            manifest.write(folder, entries)
    except DataError:
        raise
    except OSError as error:
        if isinstance(error.filename, str) and _is_elsewhere(error.filename, folder):
            raise  # The source's fault, which names its file.
        raise OSError(
            error.errno,
            f"Could not write records to {folder}: {error.strerror or error}. Earlier records "
            "there are unharmed. Free some space, or choose a folder that you can write to.",
        ) from error


def _is_elsewhere(path: str, folder: str) -> bool:
    return not (f"{folder}/".startswith(f"{path}/") or os.path.dirname(path) == folder)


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
    current |= {entry.index for entry in entries.values() if entry.index}
    tables = "|".join(map(re.escape, names))
    ours = re.compile(f"({tables})({manifest.SHARD_SUFFIX}|{manifest.INDEX_SUFFIX})")
    for file in storage.names(folder):
        if ours.fullmatch(file) and file not in current:
            storage.discard(os.path.join(folder, file))


class _Draft:
    """Files under hidden names, which `cleanup` removes unless they get those in `renames`."""

    def __init__(self, folder: str, cleanup: contextlib.ExitStack, progress: bool) -> None:
        self._folder, self._cleanup, self._progress = folder, cleanup, progress
        self._store, self.renames = storage.store_of(folder), dict[str, str]()

    def _new_file(self) -> str:
        partial = storage.partial_name(self._folder)
        self._cleanup.callback(storage.discard, partial)
        return partial

    def rename(self) -> None:
        def replace(partial: str) -> None:
            self._store.replace(partial, os.path.join(self._folder, self.renames[partial]))

        each(replace, list(self.renames), remote := storage.is_url(self._folder))
        # A bucket has no lock, so nothing says that the drafts of others there are dead.
        names = storage.names(self._folder) if remote else ()
        if left := sum(bool(storage.PARTIAL.fullmatch(name)) for name in names):
            log.warning(
                "%s has %d file(s) named .towerfeed-*.partial, from another write. If that was "
                "killed, delete them.",
                self._folder,
                left,
            )

    def _shards(self, name: str, table: encoding.Encoding) -> dict[str, list[manifest.Block]]:
        bar = tqdm.tqdm(total=len(table.source), desc=name, unit="row", disable=not self._progress)
        written: dict[str, list[manifest.Block]] = {}
        with bar, contextlib.closing(table.blocks()) as encoded, contextlib.ExitStack() as shard:  # type: ignore[type-var]
            for rows, data, starts_shard in encoded:
                if starts_shard:
                    shard.close()
                    partial, offset = self._new_file(), 0
                    file, written[partial] = shard.enter_context(self._store.create(partial)), []
                file.write(data)
                block = manifest.Block(offset, len(data), rows, manifest.block_hash(data))
                written[partial].append(block)
                offset += len(data)
                bar.update(rows)
        return written

    def table(self, name: str, table: encoding.Encoding) -> manifest.Entry:
        written = self._shards(name, table)
        # Names follow from content, so new files never overwrite different old ones.
        stem = f"{name}-{fingerprint_of(list(written.values()))[:12]}"
        suffix = f"-of-{len(written):05}" + (".gz" if table.compression else "")
        shards = []
        for number, (partial, stored) in enumerate(written.items()):
            self.renames[partial] = f"{stem}.tfrecord-{number:05}{suffix}"
            shards.append(manifest.Shard(self.renames[partial], stored))
        entry, index = table.entry(shards)
        if not index:
            return entry
        with self._store.create(partial := self._new_file()) as file:
            file.write(index)
        self.renames[partial] = f"{stem}.index"
        return dataclasses.replace(entry, index=self.renames[partial])
