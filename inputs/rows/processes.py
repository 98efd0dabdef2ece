"""Processes that call one function for some threads, and last as long as those threads do."""

import contextlib
import multiprocessing
import os
import pickle
import queue
import random
import signal
import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from concurrent.futures import CancelledError
from multiprocessing.context import SpawnProcess
from typing import Any

import numpy as np

from towerfeed.inputs.base.errors import GeneratorError
from towerfeed.inputs.base.threads import check_cancelled

MAX_WORKERS = 1024
_POLL_SECONDS = 0.05
_SENDABLE = "Define its functions and classes at the top level of a file, or pass processes=0."
_pools: "weakref.WeakSet[ProcessPool]" = weakref.WeakSet()


class _ThreadToken:
    """Only a thread's own storage refers to one, so it goes when the thread does."""


def pickled(function: object, name: str) -> bytes:
    """What a process is sent. `name` is what messages call the user's part of it."""
    try:
        return pickle.dumps(function)
    except Exception as error:  # `__reduce__` may raise anything.
        raise ValueError(
            f"{name} cannot be sent to processes ({error}). It may hold no open file or lock: open "
            f"those when they are used. {_SENDABLE}"
        ) from error


def _serve(connection: Any, name: str) -> None:
    def leave_with_parent() -> None:
        parent: Any = multiprocessing.parent_process()
        while parent.is_alive() and os.getppid() == parent.pid:  # A fork keeps its pipe open.
            parent.join(1)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=leave_with_parent, daemon=True).start()
    function: Any = None
    answer: tuple[Any, Any, Any]
    with contextlib.suppress(EOFError, ConnectionError):
        sent = connection.recv_bytes()
        while True:
            arguments = connection.recv()
            try:
                if function is None:
                    function, sent = _loaded(sent, name), b""
                answer = function(*arguments), None, None
            except Exception as error:
                answer = None, _portable(error), _portable(error.__cause__)
            connection.send(answer)


def _loaded(sent: bytes, name: str) -> Any:
    try:
        function = pickle.loads(sent)
    except (AttributeError, ImportError) as error:
        raise ValueError(
            f"{name} cannot be found by its processes ({error}), as happens to code in a notebook "
            f"or under `if __name__ == '__main__':`. {_SENDABLE}"
        ) from None
    # A module that seeds itself would make every process draw the same augmentations.
    random.seed()
    np.random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
        torch.set_num_threads(1)
    return function


def _portable(error: BaseException | None) -> BaseException | None:
    """A copy that pickles, with its traceback as a note."""
    if error is None:
        return None
    try:
        copy = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = RuntimeError(repr(error))
    copy.add_note("In the worker process:\n" + "".join(traceback.format_tb(error.__traceback__)))
    return copy


class _Process(SpawnProcess):
    """It is spawned, since a fork of a process that has threads may deadlock.

    Python joins it at exit, also in a fork of its parent. It is no daemon, or Python would first
    send it SIGTERM, which users' code may catch, and which a fork has no right to send.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(target=_serve, args=arguments, daemon=False)
        self._owner, self.stopped = os.getpid(), False

    def join(self, timeout: float | None = None) -> None:
        """It never ends by itself, so with no `timeout` it is killed."""
        if self._owner == os.getpid():
            if timeout is None:
                self.stopped = True
                self.kill()
            super().join(timeout)


class _Worker:
    def __init__(self, function: object, name: str) -> None:
        if multiprocessing.current_process().daemon:
            raise ValueError(
                "Python lets no daemon, such as a DataLoader's worker, start processes. Iterate "
                "over the feed in the main process, or pass processes=0."
            )
        self._unsent = pickled(function, name)
        self._connection, theirs = multiprocessing.Pipe()
        self._process = _Process(theirs, name)
        with theirs:
            self._process.start()

    def ask(self, arguments: tuple[Any, ...]) -> tuple[Any, Any, Any]:
        try:
            if self._unsent:
                self._connection.send_bytes(self._unsent)
                self._unsent = b""
            self._connection.send(arguments)
            # Its own children may hold the pipe open after it has died.
            while not self._connection.poll(_POLL_SECONDS):
                check_cancelled()
                if not self._process.is_alive() and not self._connection.poll():
                    raise EOFError
            return self._connection.recv()
        except (EOFError, ConnectionError):
            if self._process.stopped:  # The program is ending.
                raise CancelledError from None
            self._process.join(1)
            raise GeneratorError(
                f"A worker process died with exit code {self._process.exitcode} (-9 often means "
                "that memory ran out). If it died as it started, put the program's code under "
                "`if __name__ == '__main__':`, or pass processes=0."
            ) from None

    def stop(self) -> None:
        self._process.join()
        self._connection.close()


class ProcessPool:
    """Up to `count` processes, started as they are needed. Pickles and forks have their own."""

    def __init__(self, function: Callable[..., Any], count: int, name: str) -> None:
        self._function, self._count, self._name = function, count, name
        self._reset()
        _pools.add(self)

    def _reset(self) -> None:
        self._idle: queue.LifoQueue[_Worker | None] = queue.LifoQueue()
        for _ in range(self._count):
            self._idle.put(None)
        self._lock, self._threads, self._local = threading.RLock(), 0, threading.local()

    def __reduce__(self) -> tuple[Any, ...]:
        return ProcessPool, (self._function, self._count, self._name)

    def __call__(self, *arguments: Any) -> Any:
        self._count_thread()
        worker = self._idle.get()
        try:
            check_cancelled()
            worker = worker or _Worker(self._function, self._name)
            result, error, cause = worker.ask(arguments)
        except BaseException:
            if worker:  # Its answer would go to the next caller.
                worker.stop()
            self._idle.put(None)
            raise
        self._idle.put(worker)
        if error is not None:
            raise error from cause
        return result

    def _count_thread(self) -> None:
        if not hasattr(self._local, "token"):
            with self._lock:
                self._threads += 1
            self._local.token = _ThreadToken()
            weakref.finalize(self._local.token, self._release, os.getpid()).atexit = False

    def _release(self, owner: int) -> None:
        if owner != os.getpid():  # A fork drops the tokens of its parent's threads.
            return
        with self._lock:
            self._threads -= 1
            for worker in [] if self._threads else [self._idle.get() for _ in range(self._count)]:
                if worker:
                    worker.stop()
                self._idle.put(None)


def _after_fork() -> None:
    for pool in _pools:
        pool._reset()


os.register_at_fork(after_in_child=_after_fork)
