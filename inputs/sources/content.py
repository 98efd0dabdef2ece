"""Keys of what lies behind a source's rows, for `Source.content_key`."""

import functools
import os
from collections.abc import Sequence
from typing import Any, Protocol

import xxhash

from towerfeed.inputs.base.threads import check_cancelled
from towerfeed.inputs.columns.schema import Batch, Schema
from towerfeed.inputs.files import index_cache, urls, whole
from towerfeed.inputs.files.files import File
from towerfeed.inputs.files.known_files import KnownFiles
from towerfeed.inputs.files.raw_files import RawFile
from towerfeed.inputs.rows.identity import value_key

SAMPLED_FILES = 1024
_WHOLE_BYTES = 2**24  # Local files that have no more together are hashed whole.
_RUN = 4096  # files


class Described(Protocol):
    schema: Schema
    classes: Any

    def __len__(self) -> int: ...


def source_key(source: Described, *parts: object) -> str:
    """A hash of what a source says of itself, and of `parts`: all else that decides its rows."""
    return value_key([type(source).__name__, source.schema, len(source), source.classes, parts])


def _stride(count: int) -> int:
    return -(-count // SAMPLED_FILES) or 1


def _in_real_folders(paths: Sequence[str]) -> list[str]:
    """Links to folders are resolved. A file's own name stays, as it may be a row's label."""
    real = functools.cache(lambda path: os.path.realpath(path) if os.path.isabs(path) else path)
    return [f"{real(folder)}/{name}" for folder, _, name in (p.rpartition("/") for p in paths)]


def files_key(files: Sequence[File]) -> str:
    """A hash of the files' paths, sizes and times, in order, and of samples of their bytes.

    Of more than SAMPLED_FILES, at most that many are sampled, and all that have no time. Raises
    DataError if one of those has changed since it was opened.
    """
    stride = _stride(len(files))
    sampled = [file for at, file in enumerate(files) if not at % stride or not file.stamp]
    index_cache.outwait_tick(sampled)
    paths = _in_real_folders([urls.key(file.path) for file in files])
    versions = [file.size for file in files], [file.stamp for file in files]
    if sum(file.size for file in sampled) > _WHOLE_BYTES or any(f.is_remote for f in sampled):
        return value_key([paths, *versions, index_cache.sample_hashes(sampled)])
    return value_key([paths, *versions, [xxhash.xxh3_128_digest(f.read()) for f in sampled]])


def raw_files_key(files: Sequence[RawFile]) -> str:
    return value_key([files_key([raw.file for raw in files]), [raw.member for raw in files]])


def paths_key(paths: Sequence[str], known: KnownFiles | None = None) -> str:
    """As `files_key`, for files as they are now, of which there may be millions.

    One that cannot be read counts as that, and is named when its row is read.
    """
    if whole.is_remote(paths):
        (known := known or KnownFiles()).expect(paths)
        found = zip(paths, known.find(paths), strict=True)
        return files_key([file or File(path, 0, "missing") for path, file in found])
    runs = (paths[at : at + _RUN] for at in range(0, len(paths), _RUN))
    keys = [value_key([run, _versions(run)]) for run in runs]
    spread = paths[:: _stride(len(paths))]
    sampled = [p for p in spread if os.path.isfile(p) and os.access(p, os.R_OK)]
    return value_key([keys, files_key(list(map(File.at, sampled)))])


def _versions(paths: Sequence[str]) -> list[int]:
    check_cancelled()
    found: list[int] = []
    for path in paths:
        try:
            status = os.stat(path)
            found += status.st_size, status.st_mtime_ns
        except OSError:
            found += -1, 0
    return found


def arrays_key(columns: Batch) -> str:
    """A hash of the names, types, shapes and whole content of columns of any kind."""
    return value_key(dict(columns))


def schema_key(schema: Schema) -> str:
    """A hash of all that the columns declare, in their order."""
    return value_key(dict(schema))
