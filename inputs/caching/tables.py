"""Named arrays at the end of a file, each with its hash, and a footer that lists them."""

import contextlib
import json
import struct
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import xxhash

from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.caching.layout import Write
from towerfeed.inputs.files.files import File
from towerfeed.inputs.files.index_cache import Index
from towerfeed.inputs.files.mapped_index import mapped_index
from towerfeed.inputs.files.mapping import side_by_side
from towerfeed.inputs.sources.fingerprint import fingerprint_of

_TAIL = struct.Struct("<QQ")  # the footer's size and hash
_ALIGNMENT, _USUAL_FOOTER = 8, 2**12

digest = xxhash.xxh3_64_intdigest


class Damaged(DataError):
    """A file of a cache is gone, or not as it was written. The message says which."""


@contextlib.contextmanager
def reading() -> Iterator[None]:
    """What the file layer says of a file that is gone, cut or changed becomes Damaged."""
    try:
        yield
    except Damaged:
        raise
    except DataError as error:
        raise Damaged("is missing" if isinstance(error, OSError) else "has changed") from error


class TableWriter:
    """Appends tables to a file that has `size` bytes so far."""

    def __init__(self, write: Write, size: int = 0) -> None:
        self._write, self._size, self._listed = write, size, dict[str, Any]()

    def add(self, name: str, dtype: str, parts: Iterable[Any]) -> None:
        """One table, which is `parts` end to end."""
        self._write(bytes(gap := -self._size % _ALIGNMENT))
        hashed, count = xxhash.xxh3_64(), 0
        for part in parts:
            values = np.ascontiguousarray(part, dtype)
            self._write(values.data)
            hashed.update(values.data)
            count += len(values)
        self._listed[name] = [dtype, self._size + gap, count, hashed.intdigest()]
        self._size += gap + count * np.dtype(dtype).itemsize

    def finish(self, facts: dict[str, Any]) -> None:
        footer = json.dumps({"facts": facts, "tables": self._listed}, sort_keys=True).encode()
        self._write(footer + _TAIL.pack(len(footer), digest(footer)))


class Tables:
    """The tables of a file, which are read when asked for. Everything here may raise Damaged.

    Attributes:
        hash: That of the footer, and so of the whole file.
    """

    def __init__(self, path: str) -> None:
        with reading():
            self.file = file = File.at(path)
            if (end := file.size - _TAIL.size) < 0:
                raise Damaged("is cut short")
            last = file.read(max(0, end - _USUAL_FOOTER))
            size, self.hash = _TAIL.unpack(last[-_TAIL.size :])
            if _USUAL_FOOTER < size <= min(end, 2**24):
                last = file.read(end - size)
            if digest(footer := last[-size - _TAIL.size : -_TAIL.size]) != self.hash:
                raise Damaged("is cut short or damaged")
        document = json.loads(footer)
        self.facts, self._listed = document["facts"], document["tables"]
        self._map: np.ndarray | None = None

    def __contains__(self, name: str) -> bool:
        return name in self._listed

    def read(self, name: str) -> np.ndarray:
        dtype, offset, count, right = self._listed[name]
        with reading():
            data = self.file.read(offset, count * np.dtype(dtype).itemsize)
        if digest(data) != right:
            raise Damaged("is damaged")
        return np.frombuffer(data, dtype)

    def mapped(self, name: str, check: bool = True, writable: bool = False) -> np.ndarray:
        """A table that is left on disk, and outlasts the file's removal. Writes stay private."""
        if self.file.is_remote:
            return self.read(name).copy() if writable else self._on_disk(name)
        if self._map is None:
            with reading():
                self._map = side_by_side([self.file])  # It holds no descriptor.
            self._map = np.memmap(self.file.path, mode="c") if writable else self._map
        return self.within(self._map, name, check)

    def _on_disk(self, name: str) -> np.ndarray:
        """A remote table. A long one is fetched once, for all the machine's processes."""
        dtype, _, count, right = self._listed[name]
        key, doing = fingerprint_of(dtype, count, right), f"fetching {self.file.path}"
        index = mapped_index(
            count, lambda: key, "table1", doing, lambda: Index({}, {"table": self.read(name)})
        )
        return index.arrays["table"]

    def within(self, mapped: np.ndarray, name: str, check: bool = True) -> np.ndarray:
        """A table, in a mapping of the file."""
        dtype, offset, count, right = self._listed[name]
        table = np.frombuffer(mapped, dtype, count, offset)
        if check and digest(table.data) != right:
            raise Damaged("is damaged")
        return table
