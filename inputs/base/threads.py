"""Threads that can be abandoned at any moment: closing them never waits for their work."""

import atexit
import contextlib
import ctypes
import itertools
import os
import queue
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future, InvalidStateError
from typing import Any, TypeVar

T = TypeVar("T")

_EXIT_SECONDS = 2
_libc = ctypes.PyDLL(None)
_current = threading.local()
_pools: "weakref.WeakSet[Threads]" = weakref.WeakSet()
_locks: "weakref.WeakSet[Lock]" = weakref.WeakSet()


def check_cancelled() -> None:
    """Lets slow work stop early: raises CancelledError if this thread's pool has been closed."""
    if hasattr(_current, "pool") and _current.pool.closed:
        raise CancelledError


class Lock:
    """A lock that pickles, as a new one, and that no vanished thread holds after a fork."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        _locks.add(self)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def __reduce__(self) -> tuple[Any, ...]:
        return Lock, ()

    def _after_fork(self) -> None:
        if self._lock.acquire(blocking=False):
            self._lock.release()
        else:
            self._lock = threading.RLock()


class Threads:
    """Up to `count` threads, started as tasks come. As a context manager, it closes itself.

    An executor would join its threads when it shuts down and when the program exits.
    """

    def __init__(self, count: int, name: str) -> None:
        self.count, self.closed, self._name = count, False, f"towerfeed-{name}"
        self._reset()
        _pools.add(self)

    def _reset(self) -> None:
        # No lock is shared with `close`, which a garbage collection may run on any thread.
        self._tasks: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._unfinished: set[Future[Any]] = set()
        self._threads: list[threading.Thread] = []
        self._starting = threading.Lock()

    def __enter__(self) -> "Threads":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def submit(self, function: Callable[..., T], *arguments: Any) -> Future[T]:
        """Tasks start in the order of their submission."""
        future: Future[T] = Future()
        self._unfinished.add(future)
        self._tasks.put((future, function, arguments))
        with self._starting:
            if len(self._threads) < min(self.count, len(self._unfinished)) and not self.closed:
                thread = threading.Thread(target=self._serve, name=self._name, daemon=True)
                thread.start()
                self._threads.append(thread)
        if self.closed:
            self.close()
        return future

    def spread(self, function: Callable[[int, int], object], count: int, grain: int = 1) -> None:
        """Calls `function(start, stop)` on runs of `grain` that cover range(count), and waits.

        If several runs fail, the error is that of the earliest.
        """
        starts, errors = itertools.count(0, grain), dict[int, Exception]()

        def take_runs() -> None:
            while not errors and (start := next(starts)) < count:
                check_cancelled()
                try:
                    function(start, min(start + grain, count))
                except Exception as error:
                    check_cancelled()  # Then nobody is left to take the error.
                    errors[start] = error

        tasks = [self.submit(take_runs) for _ in range(min(self.count, -(-count // grain)))]
        try:
            while tasks:  # This frame keeps no error, which would lead back to it.
                tasks.pop(0).result()
            if errors:
                raise errors[min(errors)]
        finally:
            errors.clear()

    def close(self) -> None:
        """Cancels every task. Those that wait for one get CancelledError at once."""
        self.closed = True
        self._tasks.put(None)
        for future in self._unfinished.copy():
            future.cancel()

    def _serve(self) -> None:
        _current.pool = self
        with _asleep_at_exit():
            while self._run(self._tasks.get()):
                pass
        self._tasks.put(None)  # for the next thread

    def _run(self, task: Any) -> bool:
        """A method of its own, so that an idle thread refers to no result."""
        if task is None:
            return False
        future, function, arguments = task
        # The future is never marked as running, so that it can be cancelled until it is done.
        with contextlib.suppress(InvalidStateError):
            if not future.cancelled():
                try:
                    outcome, settle = function(*arguments), future.set_result
                except BaseException as error:
                    outcome, settle = error, future.set_exception
                self._unfinished.discard(future)
                settle(outcome)
        self._unfinished.discard(future)
        # An error leads back to this frame: as a cycle, it would hold all that the task used.
        task = future = outcome = settle = None
        return True


@contextlib.contextmanager
def _asleep_at_exit() -> Iterator[None]:
    """Makes this thread sleep for good if it asks for the GIL once Python is shutting down.

    Before 3.13.8, Python would end it with pthread_exit, for which glibc unwinds its stack: inside
    C++, such as PyTorch or Arrow, that aborts the process. A cleanup handler whose record is not
    on the stack runs before anything is unwound.
    """
    if not hasattr(_libc, "_pthread_cleanup_push"):
        yield
        return
    record = (ctypes.c_void_p * 4)()  # struct _pthread_cleanup_buffer
    _libc._pthread_cleanup_push(record, _libc.pause, None)
    try:
        yield
    finally:
        _libc._pthread_cleanup_pop(record, 0)


def _after_fork() -> None:
    """A child has none of its parent's threads."""
    for pool in _pools:
        pool._reset()
    for lock in _locks:
        lock._after_fork()


os.register_at_fork(after_in_child=_after_fork)


@atexit.register
def close_all() -> None:
    """Gives threads a moment to leave native code, which may not survive Python's shutdown."""
    pools, deadline = list(_pools), time.monotonic() + _EXIT_SECONDS
    for pool in pools:
        pool.close()
    for thread in [thread for pool in pools for thread in pool._threads]:
        thread.join(max(0, deadline - time.monotonic()))
