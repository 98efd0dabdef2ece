"""Hands a Producer's calls to tf.data, without a copy.

TensorFlow's threads never compute here. They only wait, and never for long, so that an iterator
can be dropped, and the program can end, at any moment.
"""

import atexit
import dataclasses
import itertools
import threading
import time
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from towerfeed.inputs.adapters.tensorflow.tensors import (
    Tensors,
    as_written,
    flat_arrays,
    flat_types,
    from_flat,
)
from towerfeed.inputs.base import threads
from towerfeed.inputs.base.buffers import Pool
from towerfeed.inputs.columns.schema import Schema
from towerfeed.inputs.runtime.meter import Meter
from towerfeed.inputs.runtime.producer import Producer

_POLL_SECONDS = 0.1  # seconds between looks at whether TensorFlow still wants the call

Opener = Callable[[], tuple[Producer, Meter | None]]


class _PythonCalls:
    """Counts TensorFlow's threads that are in our Python, so that exit can wait for them.

    One that asks for the GIL while the interpreter shuts down would abort the process.
    """

    def __init__(self) -> None:
        self._active: set[int] = set()
        self._last, self._exiting = 0.0, False
        atexit.register(self._wait_for_all)

    def call(self, function: Callable[..., Any], arguments: list[Any], types: Any) -> Any:
        def counted(*values: Any) -> Any:
            self._active.add(threading.get_ident())
            try:
                if self._exiting:
                    raise StopIteration  # tf.data takes this as the end, and logs nothing.
                return function(*values)
            finally:
                self._last = time.monotonic()
                self._active.discard(threading.get_ident())

        return tf.numpy_function(counted, arguments, types)

    def _wait_for_all(self) -> None:
        self._exiting = True
        threads.close_all()
        deadline = time.monotonic() + 2
        while (now := time.monotonic()) < deadline and (self._active or now < self._last + 0.05):
            time.sleep(0.01)


@dataclasses.dataclass
class _OpenProducer:
    """One TensorFlow iterator's Producer. With a `meter`, its waits are the consumer's."""

    producer: Producer
    meter: Meter | None
    waited: float = 0.0


_python, _numbers = _PythonCalls(), itertools.count()
_opened: dict[int, _OpenProducer] = {}


def _open(opener: Opener) -> tuple[np.ndarray, np.int64]:
    """A handle for a new Producer, and its number of calls, where -1 is endless.

    TensorFlow shares the handle's memory, and the Producer ends when it lets go of that.
    """
    handle, number = Pool(spare=0).empty((2**13,), np.int64), next(_numbers)
    handle[0], _opened[number] = number, _OpenProducer(*opener())
    weakref.finalize(handle.base, _opened.pop, number).atexit = False
    count = _opened[number].producer.calls
    return handle[:1], np.int64(-1 if count is None else count)


def _is_late(handle: np.ndarray, seconds: float | None = _POLL_SECONDS) -> bool:
    opened, start = _opened[handle[0]], time.perf_counter()
    ready = opened.producer.wait(seconds)
    opened.waited += time.perf_counter() - start
    return not ready


def _take(names: list[str], handle: np.ndarray) -> list[np.ndarray]:
    _is_late(handle, None)
    opened = _opened[handle[0]]
    if error := opened.producer.failure():
        # TensorFlow passes on only text. The error's own traceback would keep the handle for good.
        raise ValueError(f"{type(error).__name__}: {error}")
    batch = opened.producer.take()
    assert batch is not None
    if opened.meter:
        opened.meter.count(opened.waited, len(batch["mask"]) // opened.producer.rows)
        opened.waited = 0
    return [array for name in names for array in flat_arrays(batch[name])]


def calls(
    opener: Opener,
    schema: Schema,
    aliases: Mapping[str, str],
    rows: int | None,
    interruptible: bool,
) -> tf.data.Dataset:
    """Dicts of calls, from a Producer that `opener` gives for each iterator.

    Args:
        rows: The rows in each call, if they are the same in all.
        interruptible: Whether a wait may be long, and must end if TensorFlow drops the iterator.
    """
    types = [dtype for column in schema.values() for dtype in flat_types(column)]

    def take(handle: tf.Tensor) -> Tensors:
        def is_late(_: tf.Tensor) -> tf.Tensor:
            return tf.reshape(_python.call(_is_late, [handle], tf.bool), [])

        if interruptible:  # A loop is where TensorFlow notices that an iterator has been dropped.
            (handle,) = tf.while_loop(is_late, lambda same: [same], [handle])
        flat = iter(_python.call(lambda t: _take(list(schema), t), [handle], types))
        call = {name: from_flat(flat, column, rows) for name, column in schema.items()}
        return call | {alias: call[name] for alias, name in aliases.items()}

    def one_pass(_: tf.Tensor) -> tf.data.Dataset:
        handle, count = _python.call(lambda: _open(opener), [], [tf.int64, tf.int64])
        return tf.data.Dataset.from_tensors(handle).repeat(tf.reshape(count, []))

    return tf.data.Dataset.range(1).flat_map(as_written(one_pass)).map(as_written(take))
