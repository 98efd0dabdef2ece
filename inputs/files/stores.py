"""Where files lie: on a local disk, in an fsspec file system, or behind tf.io.gfile."""

from __future__ import annotations

import contextlib
import errno
import glob
import os
import stat
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO, Any, NamedTuple, Protocol, TypeVar

from towerfeed.inputs.base import checks
from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.base.threads import Threads
from towerfeed.inputs.files import urls
from towerfeed.inputs.files.retries import retrying

REQUESTS = 32  # In flight for one call.
CACHE_DESCRIPTION = "towerfeed-cache.json"  # It marks the folder of a cached source.
_STAMPS = ("ETag", "etag", "generation", "sha256", "mtime", "LastModified", "modify", "created")
_CHECK_EVERY = 200  # A file is looked at again after this many times what a look takes.
T = TypeVar("T")


class Version(NamedTuple):
    """A file's size, and a text that changes when it is written: a time or an ETag."""

    size: int
    stamp: str
    ctime: int = 0


class Range(NamedTuple):
    url: str
    version: Version
    offset: int
    size: int


def changed(path: str) -> DataError:
    return DataError(
        f"{path} has changed since it was opened, so its rows are no longer those that were "
        "counted. Open the source again, after restoring the file if that was a mistake."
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


def base_name(path: str) -> str:
    """The last part of a path, without an address's query or the URLs chained after it."""
    if path.startswith("http"):
        path = path.partition("?")[0]
    elif not path.startswith("/"):
        path = next((link for link in path.split("::") if "://" in link), path)
    return os.path.basename(path.rstrip("/"))


def is_hidden(name: str) -> bool:
    return name.startswith((".", "_")) or name == "lost+found"  # Only root may open a disk's own.


class Store(Protocol):
    """One kind of path. What is not there raises FileNotFoundError."""

    creates_whole: bool = False  # Whether a file appears only once all of it is written.

    def version(self, path: str) -> Version | None:
        """None for a folder."""

    def names(self, folder: str) -> list[str]:
        """The names of a folder's own files and folders."""

    def glob(self, pattern: str) -> list[str]:
        """The paths that match."""

    def walk(self, folder: str) -> Iterable[str]:
        """The paths of the files in and below a folder that are not hidden."""

    def create(self, path: str, sync: bool = True) -> contextlib.AbstractContextManager[IO[bytes]]:
        """A new file, and its folder. With `sync`, it is on disk when the block ends."""

    def replace(self, origin: str, target: str) -> None: ...

    def remove(self, path: str) -> None: ...


class Local(Store):
    """`File` reads its ranges directly."""

    def version(self, path: str) -> Version | None:
        status = os.stat(path)
        if stat.S_ISDIR(status.st_mode):
            return None
        if not stat.S_ISREG(status.st_mode):
            raise DataError(
                f"{path} is a pipe or a device, which has no ranges. Save it as a file."
            )
        return Version(status.st_size, str(status.st_mtime_ns), status.st_ctime_ns)

    def names(self, folder: str) -> list[str]:
        return os.listdir(folder)

    def glob(self, pattern: str) -> list[str]:
        """The part that is a folder is taken as it is spelt, even with brackets in its name."""
        folder = os.path.dirname(pattern)
        while not os.path.isdir(folder):
            folder = os.path.dirname(folder)
        return glob.glob(glob.escape(folder) + pattern[len(folder) :], recursive=True)

    def walk(self, folder: str, above: frozenset[str] = frozenset()) -> Iterator[str]:
        """A folder's own files come first. A cache that lies among its inputs is none of them."""
        if (real := os.path.realpath(folder)) not in above:  # A link may lead back up.
            with os.scandir(folder) as listing:
                entries = [entry for entry in listing if not is_hidden(entry.name)]
            if any(entry.name == CACHE_DESCRIPTION for entry in entries):
                return
            for entry in sorted(entries, key=lambda entry: (entry.is_dir(), entry.name)):
                yield from self.walk(entry.path, above | {real}) if entry.is_dir() else [entry.path]

    @contextlib.contextmanager
    def create(self, path: str, sync: bool = True) -> Iterator[IO[bytes]]:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "wb") as file:
            yield file
            if sync:
                file.flush()
                os.fsync(file.fileno())

    def replace(self, origin: str, target: str) -> None:
        os.replace(origin, target)

    def remove(self, path: str) -> None:
        os.remove(path)


class Remote(Store):
    """A kind of URL. A subclass makes single tries; the public methods retry."""

    def __init__(self, options: urls.Options) -> None:
        self.options = options
        self._trusted_until: dict[str, float] = {}

    def _version(self, url: str) -> Version | None:
        raise NotImplementedError

    def _read(self, url: str, offset: int, size: int) -> bytes:
        raise NotImplementedError

    def _walk(self, folder: str) -> list[str]:
        raise NotImplementedError

    def walk(self, folder: str) -> Iterator[str]:
        depth = folder.rstrip("/").count("/") + 1
        for url in self._walk(folder):
            if not any(map(is_hidden, [*url.split("/")[depth:], base_name(url)])):
                yield urls.like(folder, url)

    def version(self, url: str) -> Version | None:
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


class Fsspec(Remote):
    creates_whole = True

    def locate(self, url: str) -> tuple[Any, str]:
        """A URL's file system, which fsspec shares within a process, and its path there."""
        core = checks.optional("fsspec.core", "remote")
        return core.url_to_fs(urls.address(url), **self.options.storage)

    def _version(self, url: str) -> Version | None:
        system, path = self.locate(url)
        system.invalidate_cache(path)
        info = system.info(path)
        if info["type"] == "directory":
            return None
        return Version(info["size"], next((str(info[key]) for key in _STAMPS if key in info), ""))

    def _read(self, url: str, offset: int, size: int) -> bytes:
        system, path = self.locate(url)
        return system.cat_file(path, start=offset, end=offset + size)

    def _listed(self, url: str, method: str, **options: Any) -> list[str]:
        system, path = self.locate(url)
        system.invalidate_cache()
        names = retrying(lambda: getattr(system, method)(path, **options), url)
        # Whatever surrounds the path, such as a host or a chain of URLs, surrounds each name.
        at = url.find(path, url.index("://"))
        if at < 0 or not path:
            return [urls.like(url, urls.shown(system.unstrip_protocol(name))) for name in names]
        before, after = url[:at], url[at + len(path) :].lstrip("/")
        return [urls.like(url, f"{before}{name}{after}") for name in names]

    def glob(self, pattern: str) -> list[str]:
        return self._listed(pattern, "glob")

    def _walk(self, folder: str) -> list[str]:
        return self._listed(folder, "find")

    def names(self, folder: str) -> list[str]:
        return list(map(base_name, self._listed(folder, "ls", detail=False)))

    @contextlib.contextmanager
    def create(self, url: str, sync: bool = True) -> Iterator[IO[bytes]]:
        system, path = self.locate(url)
        with tempfile.NamedTemporaryFile(prefix="towerfeed-") as file:  # For retries.
            yield file
            file.flush()
            system.makedirs(os.path.dirname(path), exist_ok=True)
            retrying(lambda: system.put_file(file.name, path), url)

    def replace(self, origin: str, target: str) -> None:
        system, path = self.locate(origin)
        system.mv(path, self.locate(target)[1])

    def remove(self, url: str) -> None:
        system, path = self.locate(url)
        system.rm_file(path)


@contextlib.contextmanager
def gfile_calls() -> Iterator[Any]:
    """tf.io.gfile, with its errors turned into OSErrors."""
    tf = checks.optional("tensorflow", "tensorflow")
    try:
        yield tf.io.gfile
    except tf.errors.OpError as error:
        missing = isinstance(error, tf.errors.NotFoundError)
        raise OSError(errno.ENOENT if missing else errno.EIO, error.message) from error


class Gfile(Remote):
    def _call(self, function: str, *arguments: Any) -> Any:
        with gfile_calls() as gfile:
            return getattr(gfile, function)(*arguments)

    def _version(self, url: str) -> Version | None:
        status = self._call("stat", url)
        return None if status.is_directory else Version(status.length, str(status.mtime_nsec))

    def _read(self, url: str, offset: int, size: int) -> bytes:
        with gfile_calls() as gfile, gfile.GFile(url, "rb") as file:
            file.seek(offset)
            return file.read(size)

    def _walk(self, folder: str) -> list[str]:
        with gfile_calls() as gfile:
            return [os.path.join(top, n) for top, _, names in gfile.walk(folder) for n in names]

    def names(self, folder: str) -> list[str]:
        return [name.strip("/") for name in self._call("listdir", folder)]

    def glob(self, pattern: str) -> list[str]:
        return [urls.like(pattern, url) for url in self._call("glob", pattern)]

    @contextlib.contextmanager
    def create(self, url: str, sync: bool = True) -> Iterator[IO[bytes]]:
        self._call("makedirs", os.path.dirname(url))
        with gfile_calls() as gfile, gfile.GFile(url, "wb") as file:
            yield file

    def replace(self, origin: str, target: str) -> None:
        self._call("rename", origin, target, True)

    def remove(self, url: str) -> None:
        self._call("remove", url)
