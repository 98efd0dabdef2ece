"""Claims: files by which processes that share a folder tell each other what they are working on.

They only save work. Whatever is made under one must be safe to make twice.
"""

import contextlib
import fcntl
import os
import platform
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError

from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.base.messages import log
from towerfeed.inputs.base.threads import check_cancelled
from towerfeed.inputs.files import storage
from towerfeed.inputs.files.files import File

RENEW_SECONDS, EXPIRY_SECONDS = 1.0, 10.0
_POLL_SECONDS, _QUIET_SECONDS = 0.02, 3.0
_MACHINE = platform.node().encode() + b"\n"
# Machines' clocks differ, so a claim is timed from when this process last saw it change.
_seen: dict[str, tuple[object, float]] = {}


def is_held(path: str, doing: str = "") -> bool:
    """Whether a live process has this claim. One that was left behind, or has expired, goes."""
    with contextlib.suppress(OSError):
        if storage.is_url(path):
            if _is_renewed(path, storage.store_of(path).version(path), doing):
                return True
            storage.discard(path)
        else:
            with open(path, "rb", buffering=0) as file:  # NFS gives a fresh time only on opening.
                status = os.fstat(file.fileno())
                # Some file systems keep locks by machine, so only a neighbour's can be tested.
                alive = file.read() != _MACHINE or not _lock(file.fileno(), fcntl.LOCK_SH)
                if alive and _is_renewed(path, (status.st_ino, status.st_mtime_ns), doing):
                    return True
                _remove(path, file.fileno())
    _seen.pop(path, None)
    return False


def _is_renewed(path: str, version: object, doing: str) -> bool:
    known, since = _seen.get(path, (None, now := time.monotonic()))
    _seen[path] = version, (since := since if known == version else now)
    if now - since > EXPIRY_SECONDS:
        log.warning("The process that was %s has stopped. Taking over.", doing or f"holding {path}")
    return now - since <= EXPIRY_SECONDS


def _lock(descriptor: int, mode: int) -> bool:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except OSError:
        return False
    return True


def _remove(path: str, descriptor: int) -> None:
    """Unless it has become another process's claim."""
    with contextlib.suppress(OSError):
        if os.path.samestat(os.stat(path), os.fstat(descriptor)):
            os.remove(path)


@contextlib.contextmanager
def _renewing(
    renew: Callable[[], object], release: Callable[[], object], seconds: float
) -> Iterator[None]:
    released, closing = threading.Event(), threading.Lock()

    def keep() -> None:
        while not released.wait(seconds):
            with closing, contextlib.suppress(OSError):
                if not released.is_set():
                    renew()

    try:
        threading.Thread(target=keep, name="towerfeed-claim", daemon=True).start()
        yield
    finally:
        with closing, contextlib.suppress(OSError, CancelledError):
            released.set()
            release()


def claim(path: str, doing: str = "") -> contextlib.AbstractContextManager[bool]:
    """Whether to go on. Where no claim can be written, the answer is yes."""
    return (_remote_claim if storage.is_url(path) else _local_claim)(path, doing)


@contextlib.contextmanager
def _remote_claim(url: str, doing: str) -> Iterator[bool]:
    """Of those that write it at the same time, the last goes on."""

    def write() -> bytes:
        with storage.write_atomically(url) as file:
            file.write(token := secrets.token_bytes(16))
        return token

    mine = not is_held(url, doing)
    try:
        mine = mine and write() == File.at(url).read()
    except DataError:  # It has been written again, or removed.
        mine = False
    except OSError:
        pass
    # Some stores take only one write a second to an object.
    renewing = _renewing(write, lambda: storage.discard(url), 3 * RENEW_SECONDS)
    with renewing if mine else contextlib.nullcontext():
        yield mine


@contextlib.contextmanager
def _local_claim(path: str, doing: str) -> Iterator[bool]:
    descriptor, mine = None, not is_held(path, doing)
    if mine:
        try:
            if not os.path.isdir(folder := os.path.dirname(path)):
                os.makedirs(folder, exist_ok=True)
            descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        except OSError as error:
            mine = not (isinstance(error, FileExistsError) and error.filename == path)
    if descriptor is None:
        yield mine
        return

    def release() -> None:
        _remove(path, descriptor)
        os.close(descriptor)

    with _renewing(lambda: os.utime(descriptor), release, RENEW_SECONDS):
        with contextlib.suppress(OSError):
            if _lock(descriptor, fcntl.LOCK_EX):
                os.write(descriptor, _MACHINE)
        yield True


@contextlib.contextmanager
def wait_for(path: str, doing: str) -> Iterator[bool]:
    """Takes the claim once it is free. If that is slow, says what its holder is `doing`."""
    quiet_until: float | None = time.monotonic() + _QUIET_SECONDS
    while True:
        with claim(path, doing) as mine:
            if mine:
                yield True
                return
        check_cancelled()
        if quiet_until and time.monotonic() > quiet_until:
            log.warning("Waiting for another process, which is %s.", doing)
            quiet_until = None
        time.sleep(_POLL_SECONDS * (10 if storage.is_url(path) else 1))
