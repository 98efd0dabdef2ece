"""Opens the record store."""

import contextlib
import os
import re

from towerfeed.inputs.base.errors import DataError, MissingDataError
from towerfeed.inputs.files import files, signatures, storage, stores
from towerfeed.inputs.records import manifest
from towerfeed.inputs.records.record_table import open_table
from towerfeed.inputs.sources.source import Source

_LOOKED_AT = 16  # files of a folder that holds no records, to say what it does hold


def is_ours(path: str) -> bool:
    """Whether a file is named as a manifest or as one of its shards."""
    return bool(re.search(rf"(/{manifest.FILE_NAME}|{manifest.SHARD_SUFFIX})$", path))


def _foreign(path: str) -> str | None:
    """What a file holds and which call reads it; for a folder or glob, of one of its files."""
    candidates = [path]
    with contextlib.suppress(DataError, OSError):
        store = storage.store_of(path)
        candidates += sorted(store.glob(path.rstrip("/") + "/*") or store.glob(path))
    for name in candidates[:_LOOKED_AT]:
        with contextlib.suppress(DataError, OSError):
            file = None if is_ours(name) else files.find(name)
            if file and signatures.kind_of(file) not in (None, "empty", "gzip", "zlib"):
                return str(signatures.unreadable(file, "is not a shard of records"))
    return None


def _no_records(folder: str) -> MissingDataError:
    if is_ours(folder):
        return MissingDataError(
            f"{folder} is one file. Pass its folder, {os.path.dirname(folder)}."
        )
    marks = (f"{folder}/{below}{stores.CACHE_DESCRIPTION}" for below in ("", "*/"))
    if not storage.is_url(folder) and any(map(storage.store_of(folder).glob, marks)):
        return MissingDataError(
            f"{folder} holds a cache, which only `cache` opens. For records, pass what `cache` "
            "returns to write_records."
        )
    if foreign := _foreign(folder):
        return MissingDataError(f"{folder} has no {manifest.FILE_NAME}, and {foreign}")
    there = storage.is_url(folder) or os.path.exists(folder)
    return MissingDataError(
        f"{folder} {'has no ' + manifest.FILE_NAME if there else 'does not exist'}, so it holds no "
        "finished records. Check the path, or write them again with write_records. For files that "
        "another tool wrote, towerfeed.from_path picks the reader."
    )


def from_records(
    folder: storage.PathLike,
    name: str | None = None,
    *,
    storage_options: storage.StorageOptions | None = None,
    download_dir: storage.PathLike | None = None,
    download_limit: int | None = None,
) -> Source:
    """The records that `write_records` or a converter put in a folder, local or at a URL.

    `name`, such as "mnist-train", is needed only if the folder holds several tables.
    """
    folder = storage.located(folder, storage_options, download_dir, download_limit)
    folder = storage.normalise(folder, "folder")
    entries = manifest.read(folder)
    if not entries:
        raise _no_records(folder)
    if name is None and len(entries) == 1:
        (name,) = entries
    if name not in entries:
        raise DataError(f"{folder} holds {', '.join(entries)}. Pass one of those as `name`.")
    return open_table(folder, name, entries[name])
