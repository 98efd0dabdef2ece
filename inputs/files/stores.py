"""Where files lie: on a local disk, in an fsspec file system, or behind tf.io.gfile."""

from __future__ import annotations

import contextlib
import errno
import functools
import glob
import os
import secrets
import stat
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent import futures
from typing import IO, Any, NamedTuple, Protocol, TypeVar

from towerfeed.inputs.base import checks
from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.base.threads import Threads, check_cancelled
from towerfeed.inputs.files import retries, urls

REQUESTS = 32  # In flight for one call.
CACHE_DESCRIPTION = "towerfeed-cache.json"  # It marks the folder of a cached source.
HASHED = "hash:"  # It starts a stamp that is a hash of all of the file.
_STAMPS = ("ETag", "etag", "generation", "sha256", "mtime", "LastModified", "modify", "created")
_CHECK_EVERY = 200  # A file is looked at again after this many times what a look takes.
_OBJECT_STORES = ("s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "hf")  # Uploads are atomic.
_WAKE_SECONDS = 0.1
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


def result_of(future: futures.Future[T]) -> T:
    """Waits for it. Ctrl-C, or the closing of this thread's pool, cancels it."""
    try:
        while not future.done():
            check_cancelled()
            futures.wait([future], _WAKE_SECONDS)
        return future.result()
    finally:
        future.cancel()
        del future  # Its error leads back to this frame.


def concurrently(call: Callable[[Any], T], items: Sequence[Any], count: int = REQUESTS) -> list[T]:
    """`call` on each item, `count` at a time. The earliest error is raised, and ends the rest."""
    if len(items) < 2:
        return list(map(call, items))
    results: list[Any] = [None] * len(items)

    def run(number: int, _: int) -> None:
        results[number] = call(items[number])

    with Threads(count + 1, "request") as threads:  # One of them only waits for the others.
        result_of(threads.submit(threads.spread, run, len(items)))
    return results


def base_name(path: str) -> str:
    """The last part of a path, without an address's query or the URLs chained after it."""
    if path.startswith("http"):
        path = path.partition("?")[0]
    elif not path.startswith("/"):
        path = next((link for link in path.split("::") if "://" in link), path)
    return os.path.basename(path.rstrip("/"))


def partial_name(folder: str) -> str:
    """A hidden name for a file that is still being written."""
    return os.path.join(folder, f".towerfeed-{secrets.token_hex(8)}.partial")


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
        retries.retry_seconds()  # A bad value must not wait for the first outage.
        self.options, self._notices = options, retries.Notices()
        self._trusted_until: dict[str, float] = {}

    def _version(self, url: str) -> Version | None:
        raise NotImplementedError

    def _read(self, url: str, offset: int, size: int) -> bytes:
        raise NotImplementedError

    def _walk(self, folder: str) -> list[str]:
        raise NotImplementedError

    def _reached(self, url: str) -> None:
        self.options.reached.add(urls.host(url))

    def _tries(self, url: str, patient: bool = False) -> retries.Tries:
        # Hidden files are only looked for, and some servers fail on what they do not have.
        patient = patient or (urls.host(url) in self.options.reached and "/." not in url)
        return retries.Tries(url, patient, self._notices)

    def _call(self, request: Callable[[], T], url: str, patient: bool = False) -> T:
        """Retries a blocking request. It cannot be ended if it stalls, but that is logged."""
        tries, message = self._tries(url, patient), f"Still waiting for {url}."
        while True:
            check_cancelled()
            timer = threading.Timer(retries.STALL_SECONDS, self._notices.give, [message])
            timer.daemon = True
            timer.start()
            try:
                result = request()
                self._reached(url)
                return result
            except Exception as error:
                failure = error
            finally:
                timer.cancel()
            end = time.monotonic() + tries.pause_after(failure)
            while (left := end - time.monotonic()) > 0:
                check_cancelled()
                time.sleep(min(left, _WAKE_SECONDS))

    def listing(self, folder: str) -> dict[str, Version | None]:
        """All in and below a folder, even if hidden, with versions where one listing gives them."""
        return {url: getattr(url, "listed", None) for url in self._walk(folder)}

    def walk(self, folder: str) -> Iterator[str]:
        """The files that `Local.walk` would give, in its order."""
        depth = folder.rstrip("/").count("/") + 1
        found = {tuple(url.split("/")[depth:]): url for url in self._walk(folder)}
        caches = [parts[:-1] for parts in found if parts[-1:] == (CACHE_DESCRIPTION,)]
        for parts in sorted(found, key=lambda parts: (parts[:-1], parts[-1:])):
            url = found[parts]
            hidden = any(map(is_hidden, [*parts, base_name(url)]))
            # An object whose name ends in a slash stands for a folder.
            if not (hidden or url.endswith("/") or any(parts[: len(c)] == c for c in caches)):
                yield url

    def version(self, url: str) -> Version | None:
        return self._call(lambda: self._version(url), url)

    def read(self, ranges: Sequence[Range]) -> list[bytes]:
        """Exactly the bytes of each range, none of which is empty or passes its file's end."""
        return concurrently(lambda r: self._call(lambda: self._checked(r), r.url, True), ranges)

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

    def __init__(self, options: urls.Options) -> None:
        super().__init__(options)
        self.locate = functools.lru_cache(4096)(self._locate)

    def _locate(self, url: str) -> tuple[Any, str]:
        """A URL's file system, and its path there."""
        core = checks.optional("fsspec.core", "remote")
        return core.url_to_fs(urls.address(url), **self.options.storage)

    def _configured(self, kind: type, options: Mapping[str, Any]) -> dict[str, Any]:
        """`options`, over those in fsspec's configuration."""
        return checks.optional("fsspec.config", "remote").apply_config(kind, dict(options))

    def _version_in(self, info: Mapping[str, Any]) -> Version | None:
        if info["type"] == "directory":
            return None
        return Version(info["size"], next((str(info[key]) for key in _STAMPS if key in info), ""))

    def _listed_version(self, info: Mapping[str, Any]) -> Version | None:
        """None, unless this store's listings are known to give what `_version` does."""
        return None

    def _version(self, url: str) -> Version | None:
        system, path = self.locate(url)
        system.invalidate_cache(path)
        return self._version_in(system.info(path))

    def _read(self, url: str, offset: int, size: int) -> bytes:
        system, path = self.locate(url)
        return system.cat_file(path, start=offset, end=offset + size)

    def _listed(self, url: str, method: str) -> list[str]:
        def request() -> Any:
            system, path = self.locate(url)
            system.invalidate_cache()
            return getattr(system, method)(path, detail=True)

        found, (system, path) = self._call(request, url), self.locate(url)
        found = found if isinstance(found, dict) else {info["name"]: info for info in found}
        # Whatever surrounds the path, such as a host or a chain of URLs, surrounds each name.
        at, own = url.find(path, url.index("://")) if path else -1, urls.parse(url)
        before, after = url[:at], url[at + len(path) :].lstrip("/")
        return [
            urls.Url(
                urls.shown(system.unstrip_protocol(name)) if at < 0 else f"{before}{name}{after}",
                own.options,
                own.given,
                None if name.endswith("/") else self._listed_version(info),
            )
            for name, info in found.items()
        ]

    def glob(self, pattern: str) -> list[str]:
        return self._listed(pattern, "glob")

    def _walk(self, folder: str) -> list[str]:
        return self._listed(folder, "find")

    def names(self, folder: str) -> list[str]:
        own = folder.rstrip("/") + "/"  # An object of this name may stand for the folder.
        return [base_name(url) for url in self._listed(folder, "ls") if url != own]

    def _upload(self, local: str, url: str) -> None:
        system, path = self.locate(url)
        if url.partition(":")[0] in _OBJECT_STORES:  # There `makedirs` would make a bucket.
            return system.put_file(local, path)
        system.makedirs(os.path.dirname(path), exist_ok=True)
        partial = partial_name(os.path.dirname(path))
        try:
            system.put_file(local, partial)
            system.mv(partial, path)
        except BaseException:
            with contextlib.suppress(Exception):
                system.rm_file(partial)
            raise

    @contextlib.contextmanager
    def create(self, url: str, sync: bool = True) -> Iterator[IO[bytes]]:
        """Uploads once the block has ended well. fsspec's own files commit even after an error."""
        with tempfile.NamedTemporaryFile(prefix="towerfeed-") as file:
            yield file
            file.flush()
            self._call(lambda: self._upload(file.name, url), url)

    def replace(self, origin: str, target: str) -> None:
        paths = (origin, target)
        self._call(lambda: self.locate(origin)[0].mv(*(self.locate(p)[1] for p in paths)), origin)

    def remove(self, url: str) -> None:
        self._call(lambda: self.locate(url)[0].rm_file(self.locate(url)[1]), url)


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
    def _gfile(self, function: str, *arguments: Any) -> Any:
        with gfile_calls() as gfile:
            return getattr(gfile, function)(*arguments)

    def _version(self, url: str) -> Version | None:
        status = self._gfile("stat", url)
        return None if status.is_directory else Version(status.length, str(status.mtime_nsec))

    def _read(self, url: str, offset: int, size: int) -> bytes:
        with gfile_calls() as gfile, gfile.GFile(url, "rb") as file:
            file.seek(offset)
            return file.read(size)

    def _walk(self, folder: str) -> list[str]:
        with gfile_calls() as gfile:
            found = [os.path.join(top, n) for top, _, names in gfile.walk(folder) for n in names]
        return [urls.like(folder, url) for url in found]

    def names(self, folder: str) -> list[str]:
        return [name.strip("/") for name in self._gfile("listdir", folder)]

    def glob(self, pattern: str) -> list[str]:
        return [urls.like(pattern, url) for url in self._gfile("glob", pattern)]

    @contextlib.contextmanager
    def create(self, url: str, sync: bool = True) -> Iterator[IO[bytes]]:
        self._gfile("makedirs", os.path.dirname(url))
        with gfile_calls() as gfile, gfile.GFile(url, "wb") as file:
            yield file

    def replace(self, origin: str, target: str) -> None:
        self._gfile("rename", origin, target, True)

    def remove(self, url: str) -> None:
        self._gfile("remove", url)
