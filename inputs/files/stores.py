"""Where a URL's bytes come from: an fsspec file system, or tf.io.gfile."""

from __future__ import annotations

import functools
import os
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from towerfeed.inputs.base import checks
from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.base.messages import warn
from towerfeed.inputs.base.threads import Threads
from towerfeed.inputs.files import storage
from towerfeed.inputs.files.retries import retrying

REQUESTS = 32  # In flight for one call.
_STAMPS = ("ETag", "etag", "generation", "sha256", "mtime", "LastModified", "modify", "created")
_CHECK_EVERY = 200  # A file is looked at again after this many times what a look takes.
T = TypeVar("T")


class Version(NamedTuple):
    """A file's size, and a text that changes when it is written: a time or an ETag."""

    size: int
    stamp: str


class Range(NamedTuple):
    url: str
    version: Version
    offset: int
    size: int


def changed(path: str) -> DataError:
    return DataError(
        f"{path} has changed since it was opened, so its rows are no longer those that were "
        "counted. Restore the file, or open the source again."
    )


def concurrently(call: Callable[[Any], T], items: Sequence[Any], count: int = REQUESTS) -> list[T]:
    """`call` on each item, `count` at a time. The earliest error is raised, and ends the rest."""
    if len(items) < 2:
        return list(map(call, items))
    results: list[Any] = [None] * len(items)

    def run(number: int, _: int) -> None:
        results[number] = call(items[number])

    with Threads(count, "request") as threads:
        threads.spread(run, len(items))
    return results


class Store:
    """One kind of URL. A subclass makes single tries; the public methods retry."""

    def __init__(self) -> None:
        self._trusted_until: dict[str, float] = {}

    def _version(self, url: str) -> Version | None:
        raise NotImplementedError

    def _read(self, url: str, offset: int, size: int) -> bytes:
        raise NotImplementedError

    def glob(self, pattern: str) -> list[str]:
        """The URLs that match."""
        raise NotImplementedError

    def walk(self, folder: str) -> list[str]:
        """The URLs of the files in and below a folder."""
        raise NotImplementedError

    def write(self, url: str, content: bytes) -> None:
        raise NotImplementedError

    def version(self, url: str) -> Version | None:
        """None for a folder. Raises FileNotFoundError."""
        return retrying(lambda: self._version(url), url)

    def read(self, ranges: Sequence[Range]) -> list[bytes]:
        """Exactly the bytes of each range, none of which is empty or passes its file's end."""
        return concurrently(lambda part: retrying(lambda: self._checked(part), part.url), ranges)

    def _checked(self, part: Range) -> bytes:
        data = self._read(part.url, part.offset, part.size)
        start = time.monotonic()
        # A read does not say which version it came from, and asking each time doubles the requests.
        if len(data) != part.size or start >= self._trusted_until.get(part.url, 0):
            if self._version(part.url) != part.version:
                raise changed(part.url)
            self._trusted_until[part.url] = start + _CHECK_EVERY * (time.monotonic() - start)
        if len(data) != part.size:
            raise ConnectionError(f"{len(data)} of {part.size} bytes came")
        return data


@functools.lru_cache(4096)
def _locate(url: str, process: int) -> tuple[Any, str]:
    return checks.optional("fsspec.core", "remote").url_to_fs(url)


def locate(url: str) -> tuple[Any, str]:
    """A URL's fsspec file system, which a forked process may not share, and its path there."""
    return _locate(url, os.getpid())


class Fsspec(Store):
    def _version(self, url: str) -> Version | None:
        system, path = locate(url)
        system.invalidate_cache(path)
        info = system.info(path)
        if info["type"] == "directory":
            return None
        return Version(info["size"], next((str(info[key]) for key in _STAMPS if key in info), ""))

    def _read(self, url: str, offset: int, size: int) -> bytes:
        system, path = locate(url)
        return system.cat_file(path, start=offset, end=offset + size)

    def _listed(self, url: str, method: str) -> list[str]:
        system, path = locate(url)
        system.invalidate_cache()
        names = retrying(lambda: getattr(system, method)(path), url)
        # Whatever surrounds the path, such as a host or a chain of URLs, surrounds each name.
        at = url.find(path, url.index("://"))
        if at < 0 or not path:
            return [system.unstrip_protocol(name) for name in names]
        return [url[:at] + name + url[at + len(path) :].lstrip("/") for name in names]

    def glob(self, pattern: str) -> list[str]:
        return self._listed(pattern, "glob")

    def walk(self, folder: str) -> list[str]:
        return self._listed(folder, "find")

    def write(self, url: str, content: bytes) -> None:
        system, path = locate(url)
        system.makedirs(os.path.dirname(path), exist_ok=True)
        retrying(lambda: system.pipe_file(path, content), url)


class Gfile(Store):
    def _version(self, url: str) -> Version | None:
        with storage.gfile_calls() as gfile:
            status = gfile.stat(url)
        return None if status.is_directory else Version(status.length, str(status.mtime_nsec))

    def _read(self, url: str, offset: int, size: int) -> bytes:
        with storage.open_file(url) as file:
            file.seek(offset)
            return file.read(size)

    def glob(self, pattern: str) -> list[str]:
        with storage.gfile_calls() as gfile:
            return gfile.glob(pattern)

    def walk(self, folder: str) -> list[str]:
        with storage.gfile_calls() as gfile:
            return [
                os.path.join(top, name) for top, _, names in gfile.walk(folder) for name in names
            ]

    def write(self, url: str, content: bytes) -> None:
        storage.make_folder(os.path.dirname(url))
        with storage.write_atomically(url) as file:
            file.write(content)


def store_of(url: str) -> Store:
    return _store(url.partition(":")[0])


@functools.cache
def _store(scheme: str) -> Store:
    """fsspec if it can open the scheme, since it fetches just the range that is asked for."""
    if scheme in ("http", "https"):
        from towerfeed.inputs.files.web import Web

        return Web()
    if scheme == "ram":
        return Gfile()
    try:
        checks.optional("fsspec", "remote").get_filesystem_class(scheme)
        return Fsspec()
    except (ImportError, ValueError) as error:
        with storage.gfile_calls() as gfile:
            if scheme not in gfile.get_registered_schemes():
                raise DataError(f"Nothing here opens {scheme}:// addresses: {error}") from error
    # TensorFlow reads this once, as it loads, and fills a buffer of that size for any small read.
    if scheme == "gs" and "GCS_READ_CACHE_BLOCK_SIZE_MB" not in os.environ:
        warn(
            "gs:// is read through TensorFlow, which downloads up to 64 MiB for each small read. "
            "To fetch only what is needed, run: pip install gcsfs. Or start the program with "
            "GCS_READ_CACHE_BLOCK_SIZE_MB=0."
        )
    return Gfile()
