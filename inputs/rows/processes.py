"""Processes that call one function, and last as long as someone holds their pool."""

import contextlib
import itertools
import multiprocessing
import os
import pickle
import random
import resource
import signal
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from multiprocessing import connection, resource_tracker, spawn
from multiprocessing.context import SpawnProcess
from typing import Any

import cloudpickle
import numpy as np

from towerfeed.inputs.base.errors import GeneratorError
from towerfeed.inputs.base.messages import warn
from towerfeed.inputs.base.threads import Lock, check_cancelled
from towerfeed.inputs.rows import script
from towerfeed.inputs.rows.channel import Channel
from towerfeed.inputs.rows.pickling import by_value, pickled, script_globals

MAX_WORKERS = 1024
CALLS_EACH = 2  # One runs, and the next is at hand, so that a process never waits for its parent.

_POLL_SECONDS = 0.2
_KEPT_BYTES = 2**24
_FILES_EACH, _OTHER_FILES = 2 + 3 * CALLS_EACH, 768  # descriptors, for a process and for all else
_pools: "weakref.WeakSet[ProcessPool]" = weakref.WeakSet()
_spawning, _serving = Lock(), threading.local()


def result_array(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """`np.empty`, for a pool's function: in a process, one that is returned without a copy."""
    return getattr(_serving, "channel", np).empty(shape, dtype)


def sendable(error: BaseException | None) -> BaseException | None:
    """An error that a pool's function can return, wherever it runs."""
    return _portable(error) if hasattr(_serving, "channel") else error


def _leave_with_parent() -> None:
    parent: Any = multiprocessing.parent_process()
    while parent.is_alive() and os.getppid() == parent.pid:  # A fork keeps its pipe open.
        parent.join(1)
    os._exit(1)


def _serve(channels: list[Channel], name: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_leave_with_parent, daemon=True).start()
    function: Any = None
    answer: tuple[Any, Any, Any]
    with contextlib.suppress(EOFError, ConnectionError):
        first = channels[0].pipe
        first.send(script.digests(first.recv()))
        sent = first.recv_bytes()
        first.send(None)
        while True:
            ready = connection.wait([channel.pipe for channel in channels])
            channel = _serving.channel = next(each for each in channels if each.pipe in ready)
            channels.sort(key=lambda each: each is channel)  # They take turns.
            try:
                arguments = channel.receive()
                if function is None:
                    function, sent = _loaded(sent, name), b""
                answer = function(*arguments), None, None
                channel.send(answer)
            except Exception as error:  # If the parent has gone, this fails too.
                channel.send((None, _portable(error), _portable(error.__cause__)))


def _keep_freed_pages() -> None:
    """Once glibc has freed a block, it keeps memory up to that size for use again.

    It would otherwise give each row's files and pictures back to the system, and fault their
    pages in again for the next.
    """
    np.empty(_KEPT_BYTES, np.uint8)


def _loaded(sent: bytes, name: str) -> Any:
    try:
        function = pickle.loads(sent)
    except (AttributeError, ImportError) as error:
        raise ValueError(
            f"{name} cannot be found by its processes ({error}), nor be copied to them. Define it "
            "at the top level of a module that they can import, or pass processes=0."
        ) from None
    # A module that seeds itself would make every process draw the same augmentations.
    random.seed()
    np.random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
        torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"  # for a torch that the function imports
    _keep_freed_pages()
    return function


def _portable(error: BaseException | None) -> BaseException | None:
    """A copy that pickles, with its traceback as a note."""
    if error is None:
        return None
    try:
        copy = pickle.loads(cloudpickle.dumps(error))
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

    def launch(self, import_script: bool) -> None:
        """Starts it deaf to Ctrl-C, which a terminal sends to all of a program's processes."""

        def prepare(name: str) -> dict[str, Any]:
            keep = import_script or name != self.name
            return {k: v for k, v in usual(name).items() if keep or not k.startswith("init_main")}

        resource_tracker.ensure_running()  # It would unblock the signal.
        with _spawning:
            # multiprocessing has no option that leaves the main script alone.
            usual, spawn.get_preparation_data = spawn.get_preparation_data, prepare
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
            try:
                self.start()
            finally:
                spawn.get_preparation_data = usual
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def join(self, timeout: float | None = None) -> None:
        """It never ends by itself, so with no `timeout` it is killed."""
        if self._owner == os.getpid():
            if timeout is None:
                self.stopped = True
                self.kill()
            super().join(timeout)


class _Parcel:
    """A function for processes that start together, which is pickled once for all of them."""

    def __init__(self, function: object, name: str) -> None:
        self._function, self.name, self._lock = function, name, threading.Lock()
        self._names: set[str] | None = None
        self._digests: script.Digests = {}
        self._sent: dict[bool, bytes] = {}

    def names(self) -> set[str]:
        """What it uses of the main script."""
        with self._lock:
            if self._names is None:
                self._names = script_globals(self._function)
            return self._names

    def sent(self, theirs: script.Digests) -> bytes:
        """By name, if importing the script gave a process the values that this one has."""
        names = self.names()
        with self._lock:
            self._digests |= script.digests(theirs.keys() - self._digests.keys())
            changed = sorted(name for name in theirs if theirs[name] != self._digests[name])
            by_name = not changed and names == theirs.keys()
            if by_name not in self._sent:
                self._sent[by_name] = self._pickled(by_name, changed)
            return self._sent[by_name]

    def _pickled(self, by_name: bool, changed: list[str]) -> bytes:
        # A file that only this process has opened yet is no cause for a warning.
        if changed := [name for name in changed if self._digests[name]]:
            try:
                return by_value(self._function)
            except Exception as error:  # `__reduce__` may raise anything.
                warn(
                    f"{self.name} finds another {changed[0]} in its processes, which import the "
                    f"script, since it cannot be copied to them ({error}). Pass that value as an "
                    "argument, with functools.partial, or as an attribute."
                )
        return pickled(self._function, self.name, by_name)


class _Worker:
    """A process, and the channels to it that no call is using."""

    def __init__(self, parcel: _Parcel, import_script: bool) -> None:
        if multiprocessing.current_process().daemon:
            raise ValueError(
                "Python lets no daemon, such as a DataLoader's worker, start processes. Iterate "
                "over the feed in the main process, or pass processes=0."
            )
        ours, theirs = zip(*(Channel.pair() for _ in range(CALLS_EACH)), strict=True)
        self.free, self._first, self._greeting = list(ours), ours[0], threading.Lock()
        self._unsent: _Parcel | None = parcel
        self._failure: str | None = None
        self._process = _Process(list(theirs), parcel.name)
        self._has_script = import_script and script.is_guarded()
        self._process.launch(self._has_script)
        for channel in theirs:
            channel.close()

    @property
    def ended(self) -> bool:
        return self._failure is not None or self._process.stopped

    def _answered(self, channel: Channel) -> Channel:
        # Its own children may hold the pipe open after it has died.
        while not channel.pipe.poll(_POLL_SECONDS):
            if not self._process.is_alive() and not channel.pipe.poll():
                raise EOFError
        return channel

    def _greet(self, parcel: _Parcel) -> None:
        first = self._first
        first.pipe.send(parcel.names())
        first.pipe.send_bytes(parcel.sent(self._answered(first).pipe.recv()))
        self._answered(first).pipe.recv()
        self._unsent = None

    def ask(self, channel: Channel, arguments: tuple[Any, ...], copy: bool) -> Any:
        try:
            with self._greeting:
                if self._unsent:
                    self._greet(self._unsent)
            channel.send(arguments)
            return self._answered(channel).receive(copy)
        except (EOFError, ConnectionError):
            if self._process.stopped:
                raise CancelledError from None
            self._process.join(1)
            self._failure = self._failure or self._death()
            raise GeneratorError(self._failure) from None
        except BaseException as error:  # Its answer would go to the next caller.
            self._failure = f"A worker process was ended by {error!r}"
            self._process.kill()
            self._process.join(1)
            raise

    def _death(self) -> str:
        died = f"A worker process died with exit code {self._process.exitcode}"
        if not self._unsent or not self._has_script:
            return f"{died} (-9 often means that memory ran out)."
        return (
            f"{died} as it imported the main script. Put all of the program's work under "
            "`if __name__ == '__main__':`, or pass processes=0."
        )

    def stop(self) -> None:
        self._process.join()


class ProcessPool:
    """`count` processes that call `function`, for any threads. Pickles and forks have their own.

    They start at the first call under a `Hold`, and end when the last Hold does. With none, the
    caller runs the function itself, which suits a look at a few rows. `name` is what messages
    call the user's part of the function. Without `import_script` the processes leave even a
    guarded main script alone, and its functions go by value.
    """

    def __init__(
        self, function: Callable[..., Any], count: int, name: str, import_script: bool = True
    ) -> None:
        self.function, self.count, self._name = function, count, name
        self._import_script = import_script
        self._reset()
        _pools.add(self)

    def _reset(self) -> None:
        # Releasing takes neither of the locks, as a garbage collection may do it on any thread.
        self._room, self._lock = threading.Semaphore(CALLS_EACH * self.count), threading.Lock()
        self._holds, self._workers = set[int](), list[_Worker]()

    def __reduce__(self) -> tuple[Any, ...]:
        return ProcessPool, (self.function, self.count, self._name, self._import_script)

    @property
    def held(self) -> bool:
        return bool(self._holds)

    def __call__(self, *arguments: Any) -> Any:
        """What the function returns or raises. GeneratorError means that its process died."""
        with self.answer(*arguments, copy=True) as result:
            return result

    @contextlib.contextmanager
    def answer(self, *arguments: Any, copy: bool = False) -> Iterator[Any]:
        """The result, whose arrays lie in shared memory and last only for the `with` block."""
        held = self.held
        check_cancelled()
        if not held:
            yield self.function(*arguments)
            return
        with self._room:
            worker, channel = self._least_busy()
            try:
                result, error, cause = worker.ask(channel, arguments, copy)
                if error is not None:
                    raise error from cause
                yield result
            finally:
                worker.free.append(channel)
                error = cause = None  # As a cycle, they would keep their callers' frames.

    def _least_busy(self) -> tuple[_Worker, Channel]:
        with self._lock:
            check_cancelled()
            workers = [worker for worker in self._workers if not worker.ended]
            if len(workers) < self.count:
                _allow_files(sum(pool.count for pool in list(_pools) if pool.held))
                _keep_freed_pages()
                parcel = _Parcel(self.function, self._name)
                while len(workers) < self.count and self._holds:
                    self._workers = workers = [*workers, _Worker(parcel, self._import_script)]
            if not self._holds or len(workers) < self.count:
                self._stop_unless_held()
                raise CancelledError
            worker = max(workers, key=lambda each: len(each.free))
            return worker, worker.free.pop()

    def _stop_unless_held(self) -> None:
        if not self._holds:
            workers, self._workers = self._workers, []
            for worker in workers:
                worker.stop()


def _allow_files(processes: int) -> None:
    """The usual soft limit of 1,024 open files would allow only about a hundred processes."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < (needed := _FILES_EACH * processes + _OTHER_FILES):
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (needed if hard < 0 else min(needed, hard), hard)
        )


class Hold:
    """Keeps the processes of some pools until it is closed or dropped. It starts none.

    It is a context manager. A pickled copy holds nothing.
    """

    _numbers = itertools.count()

    def __init__(self, pools: Iterable[ProcessPool] = ()) -> None:
        pools, number = list(pools), next(self._numbers)
        for pool in pools:
            pool._holds.add(number)
        self.close = weakref.finalize(self, _release, pools, number)
        self.close.atexit = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Hold, ()

    def __enter__(self) -> "Hold":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _release(pools: list[ProcessPool], number: int) -> None:
    for pool in pools:
        pool._holds.discard(number)
        pool._stop_unless_held()


def _after_fork() -> None:
    for pool in _pools:
        pool._reset()


os.register_at_fork(after_in_child=_after_fork)
