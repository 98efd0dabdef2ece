"""Which store a path or URL belongs to, and writing to any of them. `files.File` reads."""

import contextlib
import fcntl
import importlib.util
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import IO, Any, TypeVar

from towerfeed.inputs.base import checks
from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.base.messages import log, warn
from towerfeed.inputs.files import urls
from towerfeed.inputs.files.stores import Fsspec, Gfile, Local, Remote, Store, gfile_calls
from towerfeed.inputs.files.stores import partial_name as partial_name
from towerfeed.inputs.files.urls import is_url as is_url
from towerfeed.inputs.files.urls import like as like

PathLike = str | os.PathLike[str]
StorageOptions = Mapping[str, object]
PARTIAL = re.compile(r"\.towerfeed-[0-9a-f]{16}\.partial")
_LOCAL = Local()
P = TypeVar("P")


def located(
    paths: P,
    storage_options: StorageOptions | None = None,
    download_dir: PathLike | None = None,
    download_limit: int | None = None,
) -> P:
    """A path, or a list of them, in which each URL carries these options. See `urls.Url`.

    Whatever is no URL stays as it is. If no option is given, a URL keeps those that it has.
    """
    if storage_options is not None and not isinstance(storage_options, Mapping):
        raise TypeError(
            f"storage_options must be a dict, not a {type(storage_options).__name__}. It holds "
            "the arguments of the store's fsspec file system, such as endpoint_url."
        )
    if download_dir is not None:
        download_dir = normalise(download_dir, "download_dir")
        if is_url(download_dir):
            raise ValueError(f"download_dir must be a local folder, not {download_dir}.")
    if download_limit is not None:
        download_limit = checks.integer("download_limit", download_limit, 1)
        if download_dir is None:
            raise ValueError("download_limit is the size of download_dir, so pass that too.")
    options = urls.Options(dict(storage_options or {}), download_dir, download_limit)
    keeps = storage_options is None and download_dir is None

    def one(path: Any) -> Any:
        text = os.fspath(path) if isinstance(path, os.PathLike) else path
        if not isinstance(text, str) or not is_url(text) or text.startswith("file://"):
            return path
        return text if keeps and isinstance(text, urls.Url) else urls.parse(text, options)

    if isinstance(paths, (str, bytes, os.PathLike)) or not isinstance(paths, Iterable):
        return one(paths)
    listed = sorted(paths, key=str) if isinstance(paths, (set, frozenset)) else paths
    return list(map(one, listed))  # type: ignore[return-value]


def normalise(path: PathLike, name: str = "data_dir") -> str:
    """A `urls.Url`, or an absolute path, which still holds after a change of directory."""
    if not isinstance(path, (str, os.PathLike)) or not os.fspath(path):
        raise ValueError(f"{name} must be a path, not {path!r}.")
    path = os.fspath(path)
    if is_url(path) and not path.startswith("file://"):
        return urls.parse(path)
    return os.path.abspath(os.path.expanduser(path.removeprefix("file://")))


def store_of(path: str) -> Store:
    return remote_store(path) if is_url(path) else _LOCAL


def remote_store(url: str) -> Remote:
    """URLs of one scheme and one call share a store, but not with a forked process."""
    options, scheme = urls.parse(url).options, url.partition(":")[0]
    # The Hub's buckets have no hashes by which a read could be checked.
    plain = url.startswith("hf://buckets/")
    if (name := (scheme, plain, os.getpid())) not in options.stores:
        kind = Fsspec if plain else _kind_of_store(scheme, options)
        options.stores.setdefault(name, kind(options))
    return options.stores[name]


def _kind_of_store(scheme: str, options: urls.Options) -> type[Remote]:
    """fsspec if it can open the scheme, since it fetches just the range that is asked for.

    Only the others import TensorFlow.
    """
    from towerfeed.inputs.files import object_stores, web  # They bring asyncio.

    if scheme in ("http", "https"):
        return web.Web
    if scheme == "ram":
        return Gfile
    try:
        kind = checks.optional("fsspec", "remote").get_filesystem_class(scheme)
        faster = {"s3fs": object_stores.S3, "huggingface_hub": object_stores.Hub}
        package = kind.__module__.partition(".")[0] if importlib.util.find_spec("aiohttp") else ""
        return faster.get(package, Fsspec)
    except (ImportError, ValueError) as error:
        known = False
        with contextlib.suppress(ImportError), gfile_calls() as gfile:
            known = scheme in gfile.get_registered_schemes()
        if not known or options.storage:  # fsspec's error names the package to install.
            how = " with storage_options" * known
            raise DataError(f"Nothing here opens {scheme}:// addresses{how}: {error}") from error
    # TensorFlow reads this once, as it loads, and fills a buffer of that size for any small read.
    if scheme == "gs" and "GCS_READ_CACHE_BLOCK_SIZE_MB" not in os.environ:
        warn(
            "gs:// is read through TensorFlow, which downloads up to 64 MiB for each small read. "
            "To fetch only what is needed, run: pip install gcsfs. Or start the program with "
            "GCS_READ_CACHE_BLOCK_SIZE_MB=0."
        )
    return Gfile


def exists(path: str) -> bool:
    try:
        store_of(path).version(path)
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True


def names(folder: str) -> list[str]:
    """A folder's own files and folders, sorted. A folder that is not there has none."""
    try:
        return sorted(store_of(folder).names(folder))
    except FileNotFoundError:
        return []


def discard(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        store_of(path).remove(path)


def sync_folder(folder: str) -> None:
    """Puts a local folder's renames on disk, so that a power cut cannot reorder them."""
    if not is_url(folder):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def write_atomically(path: str, sync: bool = True) -> Iterator[IO[bytes]]:
    """`path` keeps its old content until the block ends without an error. Its folder is made.

    Without `sync` this is quicker, but a power cut may tear the file.
    """
    store, folder = store_of(path), os.path.dirname(path)
    if store.creates_whole:
        with store.create(path) as file:
            yield file
        return
    partial = partial_name(folder)
    try:
        with store.create(partial, sync) as file:
            yield file
        store.replace(partial, path)
        if sync:
            sync_folder(folder)
    finally:
        discard(partial)


def try_lock(file: IO[bytes]) -> bool:
    """Locks an open local file until it is closed, unless another holds its lock."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextlib.contextmanager
def sole_writer(folder: str) -> Iterator[None]:
    """Waits for other writers to a local folder, then clears what killed ones left there."""
    if is_url(folder):
        yield
        return
    os.makedirs(folder, exist_ok=True)
    with open(os.path.join(folder, ".towerfeed.lock"), "ab") as lock:
        if not try_lock(lock):
            log.warning("Waiting for another process, which is writing to %s.", folder)
            fcntl.flock(lock, fcntl.LOCK_EX)
        for name in filter(PARTIAL.fullmatch, names(folder)):
            discard(os.path.join(folder, name))
        yield
