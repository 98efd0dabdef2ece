"""Many remote files, whose versions are asked for once, or taken from a listing."""

import collections
import contextlib
import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from towerfeed.inputs.base.errors import MissingDataError
from towerfeed.inputs.files import storage
from towerfeed.inputs.files.files import File, find
from towerfeed.inputs.files.stores import Version, concurrently

_WORTH_LISTING = 256  # files in one folder
T = TypeVar("T")


def file_or_none(path: str) -> File | None:
    """Some servers refuse what they do not have."""
    try:
        return find(path)
    except (MissingDataError, PermissionError):
        return None


def each(call: Callable[[Any], T], items: Sequence[Any], remote: bool) -> list[T]:
    """`call` on each item: many at a time, if they wait for a server."""
    return concurrently(call, items) if remote else list(map(call, items))


class KnownFiles:
    """It pickles, and threads may share it."""

    def __init__(self) -> None:
        self._versions: dict[str, Version] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {"_versions": self._versions.copy()}  # Another thread may be adding to it.

    def listing(self, folder: str) -> list[str]:
        """Every file in and below a URL."""
        found = storage.remote_store(folder).listing(folder)
        self._versions |= {path: version for path, version in found.items() if version}
        return list(found)

    def expect(self, paths: Sequence[str]) -> None:
        """Lists the folders in which that saves many requests. A web page gives no versions."""
        new = (p for p in paths if not p.startswith(("/", "http")) and p not in self._versions)
        for folder, count in collections.Counter(map(os.path.dirname, new)).items():
            if count >= _WORTH_LISTING:
                with contextlib.suppress(PermissionError):
                    self.listing(folder)

    def find(self, paths: Sequence[str]) -> list[File | None]:
        """None for a file that is not there."""

        def look(path: str) -> None:
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                if version := storage.store_of(path).version(path):
                    self._versions[path] = version

        concurrently(look, [path for path in dict.fromkeys(paths) if path not in self._versions])
        return [File(p, *v) if (v := self._versions.get(p)) else None for p in paths]

    def files(self, paths: Sequence[str]) -> list[File]:
        return [file or File.at(path) for path, file in zip(paths, self.find(paths), strict=True)]
