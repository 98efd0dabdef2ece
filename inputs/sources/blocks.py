"""Blocks, the runs of rows in which files are read, and loading them on several threads."""

from __future__ import annotations

import atexit
import os
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import CancelledError
from typing import TYPE_CHECKING, Any

import numpy as np

from towerfeed.inputs.columns.schema import Batch, join

if TYPE_CHECKING:
    from towerfeed.inputs.sources.source import Source

# These four are part of the order.
MEMORY_LIMIT = 2**31
SHUFFLE_BYTES = 2**29
BLOCK_BYTES = 2**20
MAX_BLOCK_ROWS = 4096

Allocate = Callable[[tuple[int, ...], Any], np.ndarray]


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def rows_per_block(row_bytes: int) -> int:
    return min(max(1, BLOCK_BYTES // row_bytes), MAX_BLOCK_ROWS)


def starts(length: int, row_bytes: int) -> np.ndarray:
    """The first row of each block, then `length`."""
    return np.append(np.arange(0, length, rows_per_block(row_bytes)), length)


class Loading:
    """Ascending runs of a source's rows, on their way into memory on background threads."""

    def __init__(
        self,
        source: Source,
        firsts: np.ndarray,
        lengths: np.ndarray,
        allocate: Allocate = np.empty,
    ) -> None:
        self._source, self._firsts, self._lengths = source, firsts, lengths
        self._offsets = np.cumsum(lengths) - lengths
        self._columns = self._allocate(int(lengths.sum()), allocate)
        self._sparse: list[Batch] = [{}] * len(firsts)
        self._errors: list[BaseException] = []
        self._stop = threading.Event()
        self._joining, self._finished = threading.Lock(), False
        # Each thread takes one stretch, so that a gzip file is only ever read forwards.
        shares = np.array_split(np.arange(len(firsts)), max(1, min(source.threads, len(firsts))))
        self._threads = [
            threading.Thread(target=self._load, args=(share,), name="towerfeed-read", daemon=True)
            for share in shares
        ]
        _running.add(self)
        for thread in self._threads:
            thread.start()

    def _allocate(self, count: int, allocate: Allocate) -> Batch:
        return {
            name: allocate((count, *column.shape), column.dtype)
            for name, column in self._source.schema.items()
            if not column.sparse
        }

    def _fill(self, share: np.ndarray) -> None:
        with self._source.open() as read:
            for run in share:
                check_cancelled()
                first, count, at = self._firsts[run], self._lengths[run], self._offsets[run]
                batch = read(np.arange(first, first + count))
                for name, column in self._columns.items():
                    column[at : at + count] = batch[name]
                self._sparse[run] = {n: v for n, v in batch.items() if n not in self._columns}

    def _finish(self) -> Batch:
        return self._columns | join(self._sparse) if self._sparse else self._columns

    def _load(self, share: np.ndarray) -> None:
        _thread.stop = self._stop
        try:
            self._fill(share)
        except BaseException as error:  # result() raises it, in the thread that wants the rows.
            self._errors.append(error)
            self.cancel()

    def cancel(self) -> None:
        self._stop.set()

    def wait(self, seconds: float | None = None) -> None:
        for thread in self._threads:
            thread.join(seconds)

    def result(self) -> Batch:
        """Waits for the rows, and raises the first error met in reading them."""
        self.wait()
        if self._errors:
            raise self._errors[0]
        with self._joining:
            if not self._finished:
                self._columns, self._sparse, self._finished = self._finish(), [], True
        return self._columns


_thread = threading.local()
_running: weakref.WeakSet[Loading] = weakref.WeakSet()


def check_cancelled() -> None:
    """Lets a slow reader stop early: raises if this thread's rows are no longer wanted."""
    if hasattr(_thread, "stop") and _thread.stop.is_set():
        raise CancelledError


def load(source: Source, firsts: np.ndarray, lengths: np.ndarray) -> Batch:
    loading = Loading(source, firsts, lengths)
    try:
        return loading.result()
    finally:
        loading.cancel()  # Matters after Ctrl-C.


@atexit.register
def cancel_all() -> None:
    for loading in list(_running):
        loading.cancel()
    for loading in list(_running):
        loading.wait(0.5)
