"""TFRecord framing: length, checksum of the length, payload, checksum of the payload."""

import struct
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import google_crc32c
import numpy as np

from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.files import bulk
from towerfeed.inputs.native.jit import I32, U8, Kernel, Value, Variable, compiled

HEADER, OVERHEAD = 12, 16
MAX_RECORD_BYTES = 2**31 - 1  # protobuf's own limit
_POLYNOMIAL = 0x82F63B78
_FAULTS = {1: "has a damaged header", 2: "fails its checksum"}


class BadRecord(DataError):
    """Record number `record` of those given is cut or damaged. The caller names the file."""

    def __init__(self, record: int, cause: str) -> None:
        super().__init__(record, cause)
        self.record, self.cause = record, cause

    def __str__(self) -> str:
        return f"record {self.record} {self.cause}"


class Payloads(NamedTuple):
    """Record r is `data[starts[r] : starts[r] + sizes[r]]`. `data` is uint8, the others int64."""

    data: np.ndarray
    starts: np.ndarray
    sizes: np.ndarray

    @classmethod
    def of(cls, records: list[bytes]) -> "Payloads":
        sizes = np.fromiter(map(len, records), np.int64, len(records))
        return cls(np.frombuffer(b"".join(records), np.uint8), np.cumsum(sizes) - sizes, sizes)

    def each(self) -> list[bytes]:
        spans = zip(self.starts.tolist(), self.sizes.tolist(), strict=True)
        return [self.data[start : start + size].tobytes() for start, size in spans]

    def pick(self, rows: np.ndarray | slice) -> "Payloads":
        return Payloads(self.data, self.starts[rows], self.sizes[rows])


def _masked(crc: Any) -> Any:
    """TFRecord's checksum from a CRC-32C, in Python or in a kernel. Only 32 bits of it count."""
    return ((crc >> 15) | (crc << 17)) + 0xA282EAD8


def _checksum_of(data: bytes) -> bytes:
    return struct.pack("<I", _masked(google_crc32c.value(data)) & 0xFFFFFFFF)


def payload_length(head: bytes) -> int | None:
    """The length that a record's first 12 bytes give, or None if they are not a header."""
    length = int.from_bytes(head[:8], "little")
    return length if head[8:12] == _checksum_of(head[:8]) and length <= MAX_RECORD_BYTES else None


def _checksum(k: Kernel, crc32c: int, address: Value, size: Value) -> Value:
    return _masked(_crc(k, crc32c, address, size))


def _crc(k: Kernel, crc32c: int, address: Value, size: Value) -> Value:
    """The CRC-32C of a run of bytes, by the C function at `crc32c` if there is one."""
    if crc32c:
        return k.call(crc32c, address, size).to(I32)
    state = Variable(k.constant(-1, I32))
    for at in k.range(size):
        crc = state.get() ^ k.load(address + at, U8).to(I32)
        for _ in range(8):
            crc = (crc >> 1) ^ (-(crc & 1) & _POLYNOMIAL)
        state.set(crc)
    return ~state.get()


@compiled(4)
def _framing_kernel(crc32c: int, k: Kernel, *arguments: Value) -> None:
    data, bounds, count, crcs = arguments
    for i in k.range(count):
        start = k.load(bounds + i * 8)
        head, length = data + start, k.load(bounds + i * 8 + 8) - start - OVERHEAD
        k.store(head, length)
        k.store(head + 8, _checksum(k, crc32c, head, k.constant(8)))
        k.store(head + HEADER + length, _checksum(k, crc32c, head + HEADER, length))
        k.store(crcs + i * 4, _crc(k, crc32c, head, length + OVERHEAD))


def frame_in_place(data: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """Fills in the framing of the records between int64 `bounds`. Gives each one's CRC-32C."""
    assert bounds[0] == 0 and bounds[-1] == len(data) and (np.diff(bounds) >= OVERHEAD).all()
    crcs = np.empty(len(bounds) - 1, np.uint32)
    _framing_kernel(bulk.crc32c_address())(data, bounds, len(crcs), crcs)
    return crcs


@compiled(5)
def _kernel(
    crc32c: int,
    check_payloads: bool,
    k: Kernel,
    data: Value,
    size: Value,
    most: Value,
    starts: Value,
    state: Value,
) -> None:
    at, count = k.variable(), k.variable()
    with k.loop_while(lambda: (at.get() + HEADER <= size) & (count.get() < most)):
        head = data + at.get()
        length = k.load(head)
        wrong = _checksum(k, crc32c, head, k.constant(8)).differs(k.load(head + 8, I32))
        k.leave_if(wrong | (length < 0) | (length > MAX_RECORD_BYTES), 1)
        k.store(state + 8, length + OVERHEAD)
        k.leave_if(at.get() + length + OVERHEAD > size)
        if check_payloads:
            given = k.load(head + HEADER + length, I32)
            k.leave_if(_checksum(k, crc32c, head + HEADER, length).differs(given), 2)
        at.set(at.get() + length + OVERHEAD)
        count.set(count.get() + 1)
        k.store(starts + count.get() * 8, at.get())
        k.store(state, count.get())
        k.store(state + 8, k.constant(HEADER))


def split(
    data: np.ndarray, most: int | None = None, check_payloads: bool = True
) -> tuple[Payloads, int, int]:
    """The whole records that start `data`, their bytes, and the least that the next one needs."""
    most = len(data) // OVERHEAD + 1 if most is None else most
    bounds, state = np.empty(most + 1, np.int64), np.array([0, HEADER], np.int64)
    bounds[0] = 0
    fault = _kernel(bulk.crc32c_address(), check_payloads).call(
        data, len(data), most, bounds, state
    )
    count, needed = state.tolist()
    if fault:
        raise BadRecord(count, _FAULTS[fault])
    sizes = bounds[1 : count + 1] - bounds[:count] - OVERHEAD
    return Payloads(data, bounds[:count] + HEADER, sizes), int(bounds[count]), needed


def runs(chunks: Iterable[bytes], first: int = 0) -> Iterator[Payloads]:
    """All records of a stream, a run at a time. Errors number the records from `first`."""
    held: list[bytes] = []
    count, size, needed = first, 0, HEADER
    try:
        for chunk in chunks:
            held.append(chunk)
            size += len(chunk)
            if size >= needed:
                data = b"".join(held)
                payloads, used, needed = split(np.frombuffer(data, np.uint8))
                held, size = [data[used:]], size - used
                count += len(payloads.starts)
                if used:
                    yield payloads
    except BadRecord as error:
        raise BadRecord(count + error.record, error.cause) from None
    except zlib.error as error:
        raise BadRecord(count, f"or a later one cannot be unpacked ({error})") from None
    if size:
        raise BadRecord(count, "is cut short")


def inflate(chunks: Iterable[bytes], most: int = 2**20) -> Iterator[bytes]:
    """The content of gzip or zlib streams, one after another, in chunks of at most `most` bytes."""
    inflater = None
    for chunk in chunks:
        while chunk:
            inflater = inflater or zlib.decompressobj(47)
            yield inflater.decompress(chunk, most)
            chunk = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
            inflater = None if inflater.eof else inflater
    if inflater:
        yield inflater.flush()
        if not inflater.eof:
            raise zlib.error("the file is cut short")
