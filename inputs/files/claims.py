"""Claims: files by which processes that share a folder tell each other what they are working on.

They only save work. Whatever is made under one must be safe to make twice.
"""

import contextlib
import fcntl
import os
import platform
import threading
import time
from collections.abc import Iterator

from towerfeed.inputs.base.messages import log
from towerfeed.inputs.base.threads import check_cancelled

RENEW_SECONDS, EXPIRY_SECONDS = 1.0, 10.0
_POLL_SECONDS, _QUIET_SECONDS = 0.02, 3.0
_MACHINE = platform.node().encode() + b"\n"
# Machines' clocks differ, so a claim is timed from when this process last saw it change.
_seen: dict[str, tuple[tuple[int, int], float]] = {}


def is_held(path: str, doing: str = "") -> bool:
    """Whether a live process has this claim. One that was left behind, or has expired, goes."""
    try:
        with open(path, "rb", buffering=0) as file:  # NFS gives a fresh time only on opening.
            status, now = os.fstat(file.fileno()), time.monotonic()
            version = status.st_ino, status.st_mtime_ns
            known, since = _seen.get(path, (None, now))
            _seen[path] = version, (since := since if known == version else now)
            # Some file systems keep locks for each machine, so only a neighbour's can be tested.
            if file.read() != _MACHINE or not _lock(file.fileno(), fcntl.LOCK_SH):
                if now - since <= EXPIRY_SECONDS:
                    return True
                doing = doing or f"holding {path}"
                log.warning("The process that was %s has stopped. Taking over.", doing)
            _remove(path, file.fileno())
    except OSError:
        pass
    _seen.pop(path, None)
    return False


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


def _renew(descriptor: int, released: threading.Event, closing: threading.Lock) -> None:
    while not released.wait(RENEW_SECONDS):
        with closing, contextlib.suppress(OSError):
            if not released.is_set():
                os.utime(descriptor)


@contextlib.contextmanager
def claim(path: str, doing: str = "") -> Iterator[bool]:
    """Whether to go on. Where no claim can be written, the answer is yes."""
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
    released, closing = threading.Event(), threading.Lock()
    try:
        with contextlib.suppress(OSError):
            if _lock(descriptor, fcntl.LOCK_EX):
                os.write(descriptor, _MACHINE)
        arguments = descriptor, released, closing
        threading.Thread(target=_renew, args=arguments, name="towerfeed-claim", daemon=True).start()
        yield True
    finally:
        with closing, contextlib.suppress(OSError):
            released.set()
            _remove(path, descriptor)
            os.close(descriptor)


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
        time.sleep(_POLL_SECONDS)
