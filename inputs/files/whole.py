"""Files that are each one row, such as photos: reading them whole, and sampling their sizes."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

from towerfeed.inputs.base.errors import DataError, MissingDataError
from towerfeed.inputs.base.limits import MAX_ROW_BYTES
from towerfeed.inputs.base.threads import check_cancelled
from towerfeed.inputs.files import bulk
from towerfeed.inputs.files.files import read_ranges
from towerfeed.inputs.files.known_files import KnownFiles
from towerfeed.inputs.files.urls import Url

_SAMPLED_FILES = 64
_RUN, _REMOTE_RUN = 32, 256
# Each thread has dozens of requests in flight.
REMOTE_ACCESS: dict[str, Any] = {"threads": 8, "grain": _RUN}


def _check_size(path: str, size: int, any_size: bool) -> None:
    if size > MAX_ROW_BYTES and not any_size:
        raise DataError(f"{path} passes the limit of {MAX_ROW_BYTES >> 20} MiB a file. Shrink it.")


def _read_local(path: str, any_size: bool) -> bytes:
    try:
        with open(path, "rb") as file:
            _check_size(path, os.fstat(file.fileno()).st_size, any_size)
            return file.read()
    except FileNotFoundError as error:
        cause = "does not exist any more. Restore the file, or open the source again without it"
        if os.path.islink(path):
            cause = "is a link to nothing. Restore the file, or remove the link and start again"
        raise MissingDataError(f"{path} {cause}.") from error
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from error


def is_remote(paths: Sequence[str]) -> bool:
    return any(isinstance(path, Url) for path in paths)


def read_files(
    paths: list[str], known: KnownFiles | None = None, any_size: bool = False
) -> Iterator[bytes]:
    """Each file's bytes, of which a few are read at a time."""
    known, remote = known or KnownFiles(), is_remote(paths)
    for start in range(0, len(paths), step := _REMOTE_RUN if remote else _RUN):
        check_cancelled()
        run = paths[start : start + step]
        if remote:
            for file in (files := known.files(run)):
                _check_size(file.path, file.size, any_size)
            yield from read_ranges([(file, 0, file.size) for file in files])
        else:
            whole = None if any_size else bulk.whole_files(run, MAX_ROW_BYTES)
            yield from whole or (_read_local(path, any_size) for path in run)


def spread(paths: list[str]) -> list[str]:
    """A few dozen, from all over."""
    return paths[:: -(-len(paths) // _SAMPLED_FILES) or 1]


def sizes(paths: list[str], known: KnownFiles) -> list[int]:
    """0 for a file that is not there, which is named when its row is read."""
    if is_remote(paths):
        return [file.size if file else 0 for file in known.find(paths)]
    return list(map(_local_size, paths))


def _local_size(path: str) -> int:
    try:
        return os.path.getsize(path)
    except OSError:
        return 0
