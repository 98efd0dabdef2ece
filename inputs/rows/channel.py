"""Messages between two processes that take turns, through memory that both have mapped."""

import math
import mmap
import multiprocessing
import os
import pickle
import tempfile
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
import numpy as np

_ALIGNMENT = 64


class Channel:
    """One end. A pipe carries only where a message lies, so sending never waits for the reader.

    The memory has no name, so nothing is left of it however the processes end. It grows to the
    largest message, and its pages are used again, which costs far less than fresh ones.
    """

    def __init__(self, pipe: Connection, memory: Connection) -> None:
        self.pipe, self._memory = pipe, memory
        self._maps: list[np.ndarray] = []
        self._used = 0

    @classmethod
    def pair(cls) -> tuple["Channel", "Channel"]:
        if hasattr(os, "memfd_create"):
            memory = os.memfd_create("towerfeed")
        else:
            with tempfile.TemporaryFile() as file:
                memory = os.dup(file.fileno())
        ours, theirs = multiprocessing.Pipe()
        # As a Connection, a descriptor goes to a new process and is closed when it is dropped.
        return cls(ours, Connection(memory)), cls(theirs, Connection(os.dup(memory)))

    def close(self) -> None:
        self.pipe.close()
        self._memory.close()
        self._maps = []

    def _bytes(self, start: int, size: int) -> np.ndarray:
        if not self._maps or start + size > len(self._maps[-1]):
            file = self._memory.fileno()
            length = max(os.fstat(file).st_size, 2 * (start + size), mmap.PAGESIZE)
            os.ftruncate(file, length)
            self._maps.append(np.frombuffer(mmap.mmap(file, length), np.uint8))
        return self._maps[-1][start : start + size]

    def _reserve(self, size: int) -> int:
        start = self._used + -self._used % _ALIGNMENT
        self._used = start + size
        return start

    def empty(self, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        """An array that the next message can hold without a copy."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if not size or np.dtype(dtype).hasobject:
            return np.empty(shape, dtype)
        return self._bytes(self._reserve(size), size).view(dtype).reshape(shape)

    def _place(self, buffer: Any) -> tuple[int, int]:
        data = np.frombuffer(buffer, np.uint8)
        for mapped in self._maps:
            if 0 <= (start := data.ctypes.data - mapped.ctypes.data) < len(mapped):
                return start, len(data)
        start = self._reserve(len(data))
        self._bytes(start, len(data))[:] = data
        return start, len(data)

    def write(self, data: bytes) -> None:
        """For the pickler, which passes large bytes as they are, so that they are copied once."""
        self._bytes(self._used, len(data))[:] = np.frombuffer(data, np.uint8)
        self._used += len(data)

    def send(self, message: object) -> None:
        start, buffers = self._used, list[pickle.PickleBuffer]()
        cloudpickle.dump(message, self, buffer_callback=buffers.append)
        body = start, self._used - start
        self.pipe.send([body, *(self._place(each.raw()) for each in buffers)])
        self._used = 0

    def receive(self, copy: bool = True) -> Any:
        """Without `copy`, its arrays last only until either end writes again."""
        del self._maps[:-1]
        body, *buffers = (self._bytes(*place) for place in self.pipe.recv())
        return pickle.loads(body.data, buffers=[b.copy() for b in buffers] if copy else buffers)
