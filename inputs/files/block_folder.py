"""The files in a `download_dir`, and the ledger that keeps them within their limit.

Files are spread over 256 buckets. The ledger has each bucket's bytes and the time of its oldest
file, so opening lists nothing, and making room lists one bucket. That also counts it afresh, which
mends whatever a kill or a user's `rm` made of its sum.
"""

import contextlib
import fcntl
import os
import re
import shutil
import time
from collections.abc import Iterator

import numpy as np
import xxhash

from towerfeed.inputs.base.threads import check_cancelled

FOLDER = "towerfeed-blocks-1"
LOCK_SECONDS = 10.0
_NAME = re.compile(r"[0-9a-f]{32}\.blocks")
_BUCKETS = 256
_FILE_COST = 2**13  # besides its bytes: its last page, its name, and its bucket's own page
_OWN_COST = 2**14  # the folder, the ledger and the claims
_SHARE = 16  # Listing a bucket of many files pays by removing one in so many.


def open_own(path: str) -> int:
    """Opens or makes a file, and its folder. A link could lead to someone else's file."""
    flags = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
    try:
        return os.open(path, flags, 0o666)
    except FileNotFoundError:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        return os.open(path, flags, 0o666)


def file_path(folder: str, name: str) -> str:
    """`name` is 32 hex digits."""
    return f"{folder}/{name[:2]}/{name}.blocks"


@contextlib.contextmanager
def writing(folder: str, limit: int | None) -> Iterator["Ledger"]:
    """Waits for the turn to write. Raises TimeoutError if a stopped process has it."""
    descriptor, deadline = open_own(f"{folder}/ledger"), time.monotonic() + LOCK_SECONDS
    try:
        while True:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            if time.monotonic() > deadline:
                raise TimeoutError("another process keeps it locked")
            check_cancelled()
            time.sleep(0.001)
        yield Ledger(folder, descriptor, limit)
    finally:
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # A child that was forked meanwhile shares it.
        os.close(descriptor)


class Ledger:
    """It may overstate a bucket's bytes and age, but never understates them."""

    def __init__(self, folder: str, descriptor: int, limit: int | None) -> None:
        self._folder, self._descriptor = folder, descriptor
        self._table = np.zeros((2, _BUCKETS), "<i8")
        self._bytes, self._oldest = self._table
        stored = os.pread(descriptor, 8 + self._table.nbytes, 0)
        if stored[:8] == xxhash.xxh3_64_digest(stored[8:]):
            self._table.ravel()[:] = np.frombuffer(stored, "<i8", offset=8)
        else:
            for bucket in range(_BUCKETS):
                self._count(bucket, self._files(bucket))
        # What we hold counts as free, or the default would shrink as the folder fills.
        limit = limit or (shutil.disk_usage(folder).free + int(self._bytes.sum())) // 2
        self._room = limit - _OWN_COST

    def append(self, path: str, data: bytes, header: int, entries: np.ndarray, at: int) -> None:
        """Adds `data` to a file that starts with `header` bytes, if the limit allows.

        Then writes `entries` at byte `at`, with the place of `data` added to their first column.
        """
        if not self._make_room(_FILE_COST + header + len(data)):
            return
        descriptor = open_own(path)
        try:
            end = max(size := os.fstat(descriptor).st_size, header)
            bucket = int(os.path.basename(path)[:2], 16)
            self._bytes[bucket] += end + len(data) - size + _FILE_COST * (not size)
            self._save()
            entries[:, 0] += end
            for content, place in ((data, end), (entries.tobytes(), at)):
                while content:  # After a short write, the next says why.
                    count = os.pwrite(descriptor, content, place)
                    content, place = content[count:], place + count
        finally:
            os.close(descriptor)

    def _save(self) -> None:
        content = self._table.tobytes()
        os.pwrite(self._descriptor, xxhash.xxh3_64_digest(content) + content, 0)

    def _make_room(self, size: int) -> bool:
        """Removes the oldest files until `size` more bytes fit, or none if they never would."""
        size *= (fits := size <= self._room)
        while self._bytes.sum() + size > max(0, self._room):
            check_cancelled()
            used = np.flatnonzero(self._bytes)
            bucket, *others = used[self._oldest[used].argsort()].tolist()
            files = self._files(bucket)
            self._count(bucket, files)
            excess = self._bytes.sum() + size - self._room
            least = len(files) // _SHARE * (excess > 0)
            while files and (
                least > 0
                or (excess > 0 and (not others or files[-1][0] <= self._oldest[others[0]]))
            ):
                _, cost, path = files.pop()
                with contextlib.suppress(FileNotFoundError):
                    os.remove(path)
                excess, least = excess - cost, least - 1
            self._count(bucket, files)
            self._save()
        return fits

    def _count(self, bucket: int, files: list[tuple[int, int, str]]) -> None:
        self._table[:, bucket] = sum(file[1] for file in files), files[-1][0] if files else 0
        if not files:
            with contextlib.suppress(OSError):
                os.rmdir(f"{self._folder}/{bucket:02x}")

    def _files(self, bucket: int) -> list[tuple[int, int, str]]:
        """The time, cost and path of each file of ours there, latest first."""
        found, folder = [], f"{self._folder}/{bucket:02x}"
        if os.path.isdir(folder) and not os.path.islink(folder):
            with os.scandir(folder) as listing:
                for entry in listing:
                    if _NAME.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                        status = entry.stat()
                        found.append((status.st_mtime_ns, status.st_size + _FILE_COST, entry.path))
        return sorted(found, reverse=True)
