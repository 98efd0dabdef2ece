"""TFRecord framing: length, checksum of the length, payload, checksum of the payload."""

import struct
from collections.abc import Iterator
from typing import IO

import google_crc32c

from towerfeed.inputs.base.errors import DataError

HEADER_BYTES = 12
OVERHEAD = 16
MAX_RECORD_BYTES = 2**31 - 1  # protobuf's own limit
_HEADER = struct.Struct("<QI")


class RecordError(DataError):
    """A record is cut or damaged. The caller adds the file and the remedy."""


def checksum(data: bytes) -> int:
    crc = google_crc32c.value(data)
    return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF


def header(length: int) -> bytes:
    return _HEADER.pack(length, checksum(struct.pack("<Q", length)))


def frame(payload: bytes) -> bytes:
    return header(len(payload)) + payload + struct.pack("<I", checksum(payload))


def payload_length(head: bytes) -> int | None:
    """The length that a record's first 12 bytes give, or None if they are not a header."""
    if len(head) < HEADER_BYTES:
        return None
    length, crc = _HEADER.unpack_from(head)
    return length if crc == checksum(head[:8]) and length <= MAX_RECORD_BYTES else None


def records(stream: IO[bytes], first: int = 0) -> Iterator[bytes]:
    """The checked payloads to the end of a stream. Errors number the records from `first`."""
    number = first
    while head := stream.read(HEADER_BYTES):
        length = payload_length(head)
        if length is None:
            cause = "is cut short" if len(head) < HEADER_BYTES else "has a damaged header"
            raise RecordError(f"record {number} {cause}")
        payload, crc = stream.read(length), stream.read(4)
        if len(crc) < 4:
            raise RecordError(f"record {number} is cut short")
        if checksum(payload) != int.from_bytes(crc, "little"):
            raise RecordError(f"record {number} fails its checksum")
        yield payload
        number += 1
