"""Rows of Arrow files and streams, decoded by pyarrow from messages that were first copied.

Arrow never gets the file itself. With a memory map, a file that is written over ends the process.
With a Python file object, so does a program that exits during a slow read.
"""

import contextlib
import itertools
import mmap
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from towerfeed.datasets.tables.arrow_leaves import VIEWS, has_dictionary, pa
from towerfeed.datasets.tables.arrow_messages import Message, Messages
from towerfeed.inputs.base.threads import Lock

_WHOLE_BYTES = 2**20, 2**25  # Local and remote. Of a larger batch, only what is needed is read.
_SKIPPED_BYTES = 2**14  # So much of a field takes longer to copy than to pass over.
_MAPPED_BYTES = 2**27  # A larger buffer is only reserved, since most of it may never be filled.
_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0
_IDLE_BYTES = 2**28
_LISTS = (pa.ListArray, pa.LargeListArray, pa.FixedSizeListArray)
_INLINE_BYTES = 12  # A view holds so much itself.


class IpcReader:
    """The `fields` of those numbers, or all, for one thread. A result lasts till the next call.

    Arrow reads a stream from one buffer: the schema, the dictionaries so far, and the latest batch.
    """

    _batch: Any

    def __init__(self, messages: Messages, fields: Sequence[int] = ()) -> None:
        self.messages, self._fields = messages, list(fields)
        self.schema = pa.ipc.open_stream(messages.schema).schema
        self._options = pa.ipc.IpcReadOptions(use_threads=False, included_fields=self._fields)
        self.decoded = 0  # The bytes of all batches so far, each with its dictionaries.
        self._has_dictionaries = any(map(has_dictionary, self.schema.types))
        self._close()

    def _close(self) -> None:
        self._stream: Any = None
        self._source: Any = None
        self._mapping: mmap.mmap | None = None
        self._memory, self._top = memoryview(b""), 0
        self._loaded: dict[int, int] = {}  # For a dictionary's first message: how many were read.
        self._valid: dict[tuple[int, ...], tuple[Any, int]] = {}
        self._replacements, self._number = 0, -1
        self._batch = None  # The latest. If `_shift` is set, only parts of it are filled.
        self._shift: int | None = None  # From its addresses to offsets in the file.

    def _open(self, size: int) -> None:
        self._close()
        schema = self.messages.schema
        if (size := size + len(schema)) <= _MAPPED_BYTES:
            buffer = pa.allocate_buffer(size)
        else:
            self._mapping = mmap.mmap(-1, size, mmap.MAP_PRIVATE | _NO_RESERVE)
            with contextlib.suppress(AttributeError, OSError):  # Huge pages are Linux's alone.
                self._mapping.madvise(mmap.MADV_HUGEPAGE)
            buffer = pa.py_buffer(self._mapping)
        self._memory, self._address = memoryview(buffer).cast("B"), buffer.address
        self._memory[: len(schema)], self._top = schema, len(schema)
        self._source = pa.BufferReader(buffer)
        self._stream = pa.ipc.open_stream(self._source, options=self._options)

    def rest(self) -> int:
        """Keeps only what would be slow to get again, and gives about its bytes."""
        self.messages.forget()
        self._number, self._batch = -1, None
        if not self._has_dictionaries:
            self._close()
        return len(self._memory) + len(self.messages.schema) + 2**16

    def rows(self, number: int, length: int, low: int, high: int, values: bool = True) -> Any:
        """Those rows of a record batch of that `length`, checked.

        Without `values`, numbers and binary data may be anything.
        """
        try:
            if number != self._number:
                self._decode(number, values, high - low == length)
                self.decoded += self._batch.get_total_buffer_size()
            if len(self._batch) != length:
                raise pa.ArrowInvalid("a batch has other rows than it says")
            if self._shift is None:
                return self._batch.slice(low, high - low)
            if self._mapping:
                first = self._top + -self._top % mmap.PAGESIZE
                self._mapping.madvise(mmap.MADV_DONTNEED, first)
            columns = [self._part(column, low, high, values) for column in self._batch.columns]
            return self._checked(pa.record_batch(columns, self._batch.schema))
        except BaseException:
            self._close()
            raise

    def _decode(self, number: int, values: bool, all_rows: bool) -> None:
        messages, file = self.messages, self.messages.file
        needed = messages.dictionaries(number)
        start, stop = messages.span(number)
        all_fields = len(self._fields) in (0, len(self.schema))
        filled, whole, self._shift = stop, _WHOLE_BYTES[file.is_remote], None
        if not (values or file.is_remote):
            whole = min(whole, _SKIPPED_BYTES * len(self.schema))
        if stop - start > whole and not (values and all_rows and all_fields):
            header = messages.at(start)
            if messages.native and not header.compressed:
                filled = header.body
            elif not (all_fields or file.is_remote or messages.is_stream or _size(needed) > whole):
                with pa.OSFile(file.path) as source:  # It reads just the fields' own bytes.
                    batch = pa.ipc.open_file(source, options=self._options).get_batch(number)
                file.check()
                self._number, self._batch = number, self._checked(batch)
                return
        first = self._add_dictionaries(needed, stop - start)
        messages.read_into(start, self._memory[self._top : self._top + filled - start])
        self._source.seek(first)
        batch = next(self._stream, None)
        if batch is None or self._source.tell() > self._top + stop - start:
            raise pa.ArrowInvalid("a batch is not where it should be")
        if filled < stop:
            self._shift = start - self._top - self._address
        self._number, self._batch = number, batch if filled < stop else self._checked(batch)

    def _add_dictionaries(self, needed: list[list[Message]], room: int) -> int:
        """Copies in those that Arrow lacks, with `room` after them. Gives where they start."""
        lacking = [parts[self._loaded.get(parts[0].start, 0) :] for parts in needed]
        if self._top + room + _size(lacking) > len(self._memory):
            self._open(2 * (room + _size(lacking := needed)))
        first = self._top
        for message in sorted(itertools.chain(*lacking)):
            start, self._top = self._top, self._top + message.stop - message.start
            self.messages.read_into(message.start, self._memory[start : self._top])
        self._replacements += any(parts[0].start not in self._loaded for parts in needed)
        self._loaded = {parts[0].start: len(parts) for parts in needed}
        return first

    def _part(self, column: Any, low: int, high: int, values: bool) -> Any:
        if values or not _is_number(column.type) or column.buffers()[0] or high > len(column):
            self._fill(column, low, high, values)
        part = column.slice(low, high - low)
        # A slice still refers to all of its children, and Arrow may look at what was not filled.
        return part if len(part) == len(column) or _is_flat(column) else pa.concat_arrays([part])

    def _fill(self, array: Any, low: int, high: int, values: bool) -> None:
        """Reads the bytes that those rows of an array refer to."""
        kind, buffers = array.type, array.buffers()
        if not 0 <= low <= high <= len(array):
            raise pa.ArrowInvalid("offsets point outside their values")
        if isinstance(kind, pa.BaseExtensionType):
            return self._fill(array.storage, low, high, values)
        if buffers[0]:
            self._read(buffers[0], low, high, 1)
        binary = kind in (pa.binary(), pa.large_binary())
        large = isinstance(kind, pa.LargeListType) or kind in (pa.large_binary(), pa.large_string())
        if isinstance(kind, pa.StructType):
            for number in range(kind.num_fields):
                self._fill(array.field(number), low, high, values)
        elif isinstance(array, _LISTS) and high - low == len(array):
            # Arrow checks even items that no list refers to.
            if not isinstance(kind, pa.FixedSizeListType):
                self._read(buffers[1], 0, buffers[1].size, 8)
            self._fill(array.values, 0, len(array.values), values)
        elif isinstance(kind, pa.FixedSizeListType):
            self._fill(array.values, low * kind.list_size, high * kind.list_size, values)
        elif large or binary or kind == pa.string() or isinstance(kind, pa.ListType):
            if len(array):  # An empty one may have no offsets.
                offsets = self._read(buffers[1], low, high + 1, 64 if large else 32)
                low, high = offsets.view("<i8" if large else "<i4")[[0, -1]].tolist()
            if kind.num_fields:
                self._fill(array.values, low, high, values)
            elif values or not binary:
                self._read(buffers[2], low, high, 8)
        elif kind in VIEWS:
            views = self._read(buffers[1], low, high, 128).view("<i4").reshape(-1, 4)
            sizes, _, numbers, starts = views[views[:, 0] > _INLINE_BYTES].T.astype(np.int64)
            for number in np.intersect1d(numbers, np.arange(len(buffers) - 2)).tolist():
                own, data = numbers == number, buffers[2 + number]
                ends = np.clip([starts[own].min(), (starts + sizes)[own].max()], 0, data.size)
                self._read(data, ends.item(0), ends.item(1), 8)  # A null may point anywhere.
        elif kind.num_fields or pa.types.is_null(kind):
            for buffer in filter(None, buffers):
                self._read(buffer, 0, buffer.size, 8)
            array.validate(full=True)
        elif values or not _is_number(kind):
            self._read(buffers[1], low, high, kind.bit_width)
        elif high * kind.byte_width > buffers[1].size:
            raise pa.ArrowInvalid("a buffer is too short")

    def _read(self, buffer: Any, low: int, high: int, bits: int) -> np.ndarray:
        """Fills and gives the bytes of those items in one of the batch's buffers."""
        start, stop = low * bits // 8, -(-high * bits // 8)
        if not 0 <= start <= stop <= buffer.size:
            raise pa.ArrowInvalid("a buffer is too short")
        at = buffer.address + start
        target = self._memory[at - self._address :][: stop - start]
        if target:
            self.messages.read_into(at + self._shift, target)
        return np.frombuffer(target, np.uint8)

    def _checked(self, batch: Any) -> Any:
        """Arrow follows offsets without looking at them."""
        batch.validate(full=not self._has_dictionaries)
        for number, column in enumerate(batch.columns if self._has_dictionaries else ()):
            self._check(column, (number,))
        return batch

    def _check(self, array: Any, path: tuple[int, ...]) -> None:
        """As `validate(full=True)`, but once for each entry of a dictionary, not once a batch."""
        array = getattr(array, "storage", array)
        if isinstance(array, pa.DictionaryArray):
            array.indices.validate(full=True)  # Taking by them checks their range.
            entries, (old, replacements) = array.dictionary, self._valid.get(path, (None, -1))
            same = old is not None and _addresses(old) == _addresses(entries)
            checked = len(old) if same or replacements == self._replacements else 0
            if checked < len(entries):
                entries[checked:].validate(full=True)
            self._valid[path] = entries, self._replacements
        elif has_dictionary(array.type) and isinstance(array, pa.StructArray):
            for number in range(array.type.num_fields):
                self._check(array.field(number), (*path, number))
        elif has_dictionary(array.type) and isinstance(array, _LISTS):
            if len(array) and hasattr(array, "offsets") and np.diff(array.offsets).min() < 0:
                raise pa.ArrowInvalid("offsets are out of order")
            self._check(array.values, path)
        else:
            array.validate(full=True)


def _is_number(kind: Any) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind)


def _is_flat(array: Any) -> bool:
    """Whether it has no children, or only numbers without nulls, for which any bytes are valid."""
    array = getattr(array, "storage", array)
    if isinstance(array, _LISTS):
        return _is_number(array.type.field(0).type) and not array.values.buffers()[0]
    return not array.type.num_fields


def _addresses(array: Any) -> list[int]:
    return [buffer.address for buffer in array.buffers() if buffer]


def _size(dictionaries: list[list[Message]]) -> int:
    return sum(message.stop - message.start for message in itertools.chain(*dictionaries))


class IdleReaders:
    """The readers last used, which hold their file's footer and dictionaries. It pickles empty."""

    def __init__(self) -> None:
        self._idle: dict[Hashable, list[tuple[IpcReader, int]]] = {}
        self._size, self._lock = 0, Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return IdleReaders, ()

    def _pop(self, key: Hashable) -> IpcReader:
        reader, size = self._idle[key].pop()
        self._size -= size
        if not self._idle[key]:
            del self._idle[key]
        return reader

    @contextlib.contextmanager
    def use(self, key: Hashable, make: Callable[[], IpcReader]) -> Iterator[IpcReader]:
        with self._lock:
            reader = self._pop(key) if key in self._idle else None
        try:
            yield (reader := reader or make())
        finally:
            if reader:
                size = reader.rest()
                with self._lock:
                    while self._idle and self._size > _IDLE_BYTES:
                        self._pop(next(iter(self._idle)))
                    self._idle[key] = [*self._idle.pop(key, []), (reader, size)]
                    self._size += size
