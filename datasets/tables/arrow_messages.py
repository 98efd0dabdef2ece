"""Where the messages of Arrow's two IPC formats lie, which pyarrow does not tell.

A stream is a schema, then dictionaries and record batches, then an end mark. A file (Feather 2)
lists the same messages in a footer. Headers and footer are FlatBuffers tables, whose fields are
numbered here as in Arrow's Message.fbs, File.fbs and Schema.fbs.
"""

import bisect
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from towerfeed.datasets.tables.arrow_leaves import pa
from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.files.files import File
from towerfeed.inputs.files.signatures import unreadable

MAX_HEADER_BYTES = 2**28
_MARKER = b"\xff" * 4  # It comes before a header's length, since Arrow 0.15.
_SCHEMA, _DICTIONARY, _BATCH = 1, 2, 3
_UNPACK = {code: struct.Struct("<" + code).unpack_from for code in "BhHiIqQ"}
_NODE = np.dtype(("<i8", 2))  # An array's length, and its count of nulls
_BLOCK = np.dtype([("start", "<i8"), ("header", "<i4"), ("", "V4"), ("body", "<i8")])


class _Table(NamedTuple):
    """A FlatBuffers table or vector."""

    data: bytes
    at: int

    def unpack(self, code: str, at: int) -> int:
        try:
            if at >= 0:
                return _UNPACK[code](self.data, at)[0]
        except struct.error:
            pass
        raise pa.ArrowInvalid("a header points outside itself")

    def place(self, field: int) -> int:
        """0 if the field is left out."""
        fields, slot = self.at - self.unpack("i", self.at), 4 + 2 * field
        offset = self.unpack("H", fields + slot) if slot < self.unpack("H", fields) else 0
        return offset and self.at + offset

    def number(self, field: int, code: str) -> int:
        return (place := self.place(field)) and self.unpack(code, place)

    def follow(self, place: int) -> "_Table":
        return _Table(self.data, place + self.unpack("I", place))

    def vector(self, field: int, item: np.dtype) -> np.ndarray:
        if not (place := self.place(field)):
            return np.zeros(0, item)
        count = self.unpack("I", at := self.follow(place).at)
        self.unpack("B", at + 3 + count * item.itemsize)  # The last byte must be there.
        return np.frombuffer(self.data, item, count, at + 4)


class Message(NamedTuple):
    """The offsets of its header, body and end. `content` is the table that its `kind` has."""

    start: int
    body: int
    stop: int
    kind: int
    content: _Table

    @property
    def rows(self) -> int:
        return self.content.number(0, "q")

    @property
    def compressed(self) -> bool:
        return bool(self.content.place(3)) or b"experimental_compression" in self.content.data


class Messages:
    """Those of one file, for one thread. A small read fetches `ahead` bytes.

    Attributes:
        schema: The schema's message.
        native: Whether values are little-endian.
        offsets: For a stream: where the messages of each batch start, then their end.
        needs: For a stream, for each batch: the first and last batch that bring its dictionaries.
        closed: After `walk`, whether a stream has its end mark.
        has_deltas: Whether `walk` has met a message that adds to a dictionary.
    """

    def __init__(self, file: File, ahead: int, found: tuple[Any, Any] | None = None) -> None:
        """`found` is the `offsets` and `needs` of an earlier `walk`, which only a stream needs."""
        self.file, self._ahead, self._held = file, ahead, (0, b"")
        self.offsets: Any = found[0] if found else []
        self.needs: Any = found[1] if found else []
        self.closed, self.has_deltas = True, False
        # By id, each version: the first batch that has it, and its message and deltas.
        self._dictionaries: dict[int, list[tuple[int, list[Message]]]] = {}
        self._scanned, self._batch_starts = range(0), dict[int, int]()
        self.is_stream = self._read(0, min(6, file.size)) != b"ARROW1"
        schema = self._stream_schema() if self.is_stream else self._footer_schema()
        self.native = not schema.number(0, "h")

    def _stream_schema(self) -> _Table:
        message = self.at(0, _SCHEMA)
        self.schema = self._read(0, message.stop)
        return message.content

    def _footer_schema(self) -> _Table:
        size, end = struct.unpack("<I6s", self._read(self.file.size - 10, 10))
        if end != b"ARROW1" or size > MAX_HEADER_BYTES:
            raise pa.ArrowInvalid("it has no footer")
        footer = _Table(self._read(self.file.size - 10 - size, size), 0).follow(0)
        schema, self._blocks = footer.follow(footer.place(1)), footer.vector(3, _BLOCK)
        for start in footer.vector(2, _BLOCK)["start"].tolist():
            self._note(-1, self.at(start, _DICTIONARY))
        # The copy at the file's start is no whole message where Polars wrote it. So the footer's
        # is put in one: the root's offset, the places of three fields, and then those fields.
        root = struct.pack("<I5H2xi", 16, 10, 12, 4, 6, 8, 12)
        root += struct.pack("<hBxI4x", footer.number(0, "h"), _SCHEMA, 8 + schema.at)
        header = root + footer.data + bytes(-size % 8)
        self.schema = _MARKER + struct.pack("<i", len(header)) + header
        return schema

    def _read(self, at: int, size: int) -> bytes:
        start, held = self._held
        if not start <= at <= at + size <= start + len(held):
            if not 0 <= at <= at + size <= self.file.size:
                raise pa.ArrowInvalid("a message passes the end of the file")
            start, held = at, self.file.read(at, min(max(size, self._ahead), self.file.size - at))
            self._held = start, held
        return held[at - start : at - start + size]

    def read_into(self, at: int, target: memoryview) -> None:
        if len(target) < self._ahead:
            target[:] = self._read(at, len(target))
        else:
            self.file.read_into(at, target)

    def forget(self) -> None:
        """Drops what was read ahead."""
        self._held = 0, b""

    def _header(self, at: int) -> tuple[int, int]:
        """The offset and length of the header of the message there. An end mark's length is 0."""
        at += 4 * (self._read(at, 4) == _MARKER)
        return at + 4, int.from_bytes(self._read(at, 4), "little")

    def at(self, start: int, *kinds: int) -> Message:
        """The message there, which must be of one of the `kinds`. By default, a record batch."""
        at, size = self._header(start)
        if size > MAX_HEADER_BYTES:
            raise pa.ArrowInvalid("a message has no header")
        root = _Table(self._read(at, size), 0).follow(0)
        kind, body = root.number(1, "B"), root.number(3, "Q")
        if kind not in (kinds or [_BATCH]) or at + size + body > self.file.size:
            raise pa.ArrowInvalid("a message is out of place, or passes the end of the file")
        content = root.follow(root.place(2))
        if kind == _BATCH and content.vector(1, _NODE)[:, 0].min(initial=0) < 0:
            raise pa.ArrowInvalid("an array's length is negative")  # Arrow would abort.
        return Message(start, at + size, at + size + body, kind, content)

    def walk(self) -> Iterator[Message]:
        """Every record batch's message."""
        if not self.is_stream:
            yield from map(self.at, self._blocks["start"].tolist())
            return
        at, first, last, count, deltas = len(self.schema), 0, -1, 0, list[int]()
        self.offsets, self.needs = [at], []
        while at < self.file.size and self._header(at)[1]:
            at = (message := self.at(at, _DICTIONARY, _BATCH)).stop
            if message.kind == _DICTIONARY:
                deltas.append(message.content.number(2, "B"))
                continue
            if deltas:
                self.has_deltas |= any(deltas)
                count, last = count or len(deltas), len(self.offsets) - 1
                first = last if len(deltas) == count and not any(deltas) else first
            self.offsets.append(at)
            self.needs += [first, last]
            deltas.clear()
            yield message
        self.closed = at < self.file.size
        if self.closed and (end := self._header(at)[0]) < self.file.size:
            if not any(self._read(end, min(4, self.file.size - end))):
                raise unreadable(self.file, f"is damaged from byte {at} on", "arrow")
            raise DataError(
                f"{self.file.path} is damaged, or is several streams: it goes on after its end "
                f"mark, at byte {end}. Restore it, or keep each stream in a file of its own."
            )

    def _note(self, number: int, message: Message) -> None:
        versions = self._dictionaries.setdefault(message.content.number(0, "q"), [])
        if not (versions and message.content.number(2, "B")):  # It is no delta.
            versions.append((number, []))
        versions[-1][1].append(message)

    def dictionaries(self, number: int) -> list[list[Message]]:
        """For each dictionary of a batch, its message and all its known deltas.

        Later deltas do no harm, and Arrow copies a dictionary whenever it is given more.
        """
        if self.is_stream:
            first, batches = int(self.needs[2 * number]), range(len(self.needs) // 2)
            stop = bisect.bisect(batches, first, key=lambda batch: self.needs[2 * batch])
            self._scan(first, int(self.needs[2 * stop - 1]))
        every = self._dictionaries.values()
        places = (bisect.bisect(versions, number, key=lambda pair: pair[0]) for versions in every)
        return [versions[at - 1][1] for versions, at in zip(every, places, strict=True) if at]

    def _scan(self, first: int, last: int) -> None:
        if first != self._scanned.start:
            self._scanned, self._dictionaries, self._batch_starts = range(first, first), {}, {}
        for number in range(self._scanned.stop, last + 1):
            if self.needs[2 * number + 1] == number:
                messages = [self.at(int(self.offsets[number]), _DICTIONARY)]
                while messages[-1].kind == _DICTIONARY:
                    messages.append(self.at(messages[-1].stop, _DICTIONARY, _BATCH))
                self._batch_starts[number] = messages.pop().start
                for message in messages:
                    self._note(number, message)
            self._scanned = range(first, number + 1)

    def span(self, number: int) -> tuple[int, int]:
        """Where a record batch's message starts and stops. Ask for its `dictionaries` first."""
        if self.is_stream:
            start, stop = map(int, self.offsets[number : number + 2])
            return self._batch_starts.get(number, start), stop
        start, header, _, body = self._blocks[number].item()
        if not 0 <= start < start + header + body <= self.file.size:
            raise pa.ArrowInvalid("its footer points outside the file")
        return start, start + header + body
