"""Files by local path or by tf.io.gfile URL. Only a URL imports TensorFlow.

This is for listing and writing. `files.File` reads ranges, from fsspec's URLs too.
"""

import contextlib
import errno
import fcntl
import os
import re
import secrets
from collections.abc import Iterator
from typing import IO, Any

PathLike = str | os.PathLike[str]
PARTIAL = re.compile(r"\.towerfeed-[0-9a-f]{16}\.partial")


def is_url(path: str) -> bool:
    return re.match(r"(\w+::)*[\w+-]+://", path) is not None


def normalise(path: PathLike, name: str = "data_dir") -> str:
    """A URL as it is, or an absolute path, which still holds after a change of directory."""
    if not isinstance(path, (str, os.PathLike)) or not os.fspath(path):
        raise ValueError(f"{name} must be a path, not {path!r}.")
    path = os.fspath(path).removeprefix("file://")
    return path if is_url(path) else os.path.abspath(os.path.expanduser(path))


@contextlib.contextmanager
def gfile_calls() -> Iterator[Any]:
    """tf.io.gfile, with its errors turned into OSErrors."""
    import tensorflow as tf

    try:
        yield tf.io.gfile
    except tf.errors.OpError as error:
        missing = isinstance(error, tf.errors.NotFoundError)
        raise OSError(errno.ENOENT if missing else errno.EIO, error.message) from error


@contextlib.contextmanager
def open_file(path: str, mode: str = "rb") -> Iterator[IO[bytes]]:
    """Opens a binary file. A local one that was written is on disk when the block ends."""
    if is_url(path):
        with gfile_calls() as gfile, gfile.GFile(path, mode) as file:
            yield file
        return
    with open(path, mode) as file:
        yield file
        if "w" in mode:
            file.flush()
            os.fsync(file.fileno())


def read_into(stream: Any, buffer: memoryview) -> memoryview:
    """The part of `buffer` that the stream's next bytes fill.

    tf.distribute makes malloc give large blocks back to the system at once, so a plain `read`
    would get fresh pages every time.
    """
    if hasattr(stream, "readinto"):
        return buffer[: stream.readinto(buffer)]
    data = stream.read(len(buffer))  # tf.io.gfile
    buffer[: len(data)] = data
    return buffer[: len(data)]


def stat(path: str) -> tuple[int, int]:
    """A file's size and the time of its last change."""
    if not is_url(path):
        status = os.stat(path)
        return status.st_size, status.st_mtime_ns
    with gfile_calls() as gfile:
        status = gfile.stat(path)
        return status.length, status.mtime_nsec


def _either(path: str, local: Any, remote: str, *arguments: Any) -> Any:
    if not is_url(path):
        return local(path, *arguments[:1])
    with gfile_calls() as gfile:
        return getattr(gfile, remote)(path, *arguments)


def exists(path: str) -> bool:
    return _either(path, os.path.exists, "exists")


def names(folder: str) -> list[str]:
    return sorted(name.strip("/") for name in _either(folder, os.listdir, "listdir"))


def make_folder(folder: str) -> None:
    _either(folder, lambda path: os.makedirs(path, exist_ok=True), "makedirs")


def replace(origin: str, target: str) -> None:
    _either(origin, os.replace, "rename", target, True)


def discard(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        _either(path, os.remove, "remove")


def partial_name(folder: str) -> str:
    """A hidden name for a file that is still being written."""
    return os.path.join(folder, f".towerfeed-{secrets.token_hex(8)}.partial")


def sync_folder(folder: str) -> None:
    """Puts a local folder's renames on disk, so that a power cut cannot reorder them."""
    if not is_url(folder):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def write_atomically(path: str) -> Iterator[IO[bytes]]:
    """`path` keeps its old content until the block ends without an error."""
    partial = partial_name(os.path.dirname(path))
    try:
        with open_file(partial, "wb") as file:
            yield file
        replace(partial, path)
        sync_folder(os.path.dirname(path))
    finally:
        discard(partial)


@contextlib.contextmanager
def sole_writer(folder: str) -> Iterator[None]:
    """Waits for other writers to a local folder, then clears what killed ones left there."""
    make_folder(folder)
    if is_url(folder):
        yield
        return
    with open(os.path.join(folder, ".towerfeed.lock"), "ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for name in filter(PARTIAL.fullmatch, names(folder)):
            discard(os.path.join(folder, name))
        yield
