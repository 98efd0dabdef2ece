"""The pages of a 64-bit LMDB file, of format 0.9 or 1.0.

LMDB maps its file, so reading a page that was cut off would crash the process. A whole file may
also end before its last page, since pages that a transaction made and freed are never written.
"""

import struct
from collections.abc import Iterator
from typing import IO

_MAGIC = struct.pack("=I", 0xBEEFC0DE)
_OLD_HEADER, _NEW_HEADER = 16, 24  # A page header's bytes in 0.9 and in 1.0
_META = struct.Struct("=24xI44x40xQ8xQ")  # page size, the main tree's root, transaction
_NODE = struct.Struct("=IHH")  # size or low bits of a child, flags or high bits, key size
_BRANCH, _LEAF = 1, 2  # a page's flags
_OVERFLOWS, _DUPLICATES = 1, 4  # a node's flags
_NO_ROOT = 2**64 - 1


def holds_all_entries(file: IO[bytes], size: int) -> bool:
    """Whether each page of the main tree, and of its values, lies in the first `size` bytes."""
    try:
        return all(end <= size for end in _ends(file, size))
    except (struct.error, ValueError):
        return False


def _ends(file: IO[bytes], size: int) -> Iterator[int]:
    """The end of each page or long value, before any of it is read."""

    def read(offset: int, count: int) -> bytes:
        file.seek(offset)
        return file.read(count)

    header = read(0, _NEW_HEADER + 4).index(_MAGIC, _OLD_HEADER)
    new = header == _NEW_HEADER
    first = _META.unpack(read(header, _META.size))
    second = _META.unpack(read(first[0] + header, _META.size))
    page_size, root, _ = max(first, second, key=lambda meta: meta[2])
    waiting, room = [] if root == _NO_ROOT else [root], size // max(1, page_size)
    while waiting:
        start = waiting.pop() * page_size
        yield start + page_size
        page, base = read(start, page_size), header * new
        kind, lower = struct.unpack_from("=HH", page, header - 6)
        if (room := room - 1) < 0 or not kind & (_BRANCH | _LEAF):
            raise ValueError("The pages are no tree.")
        for node in struct.unpack_from(f"={(lower + base - header) // 2}H", page, header):
            number, flags, key_size = _NODE.unpack_from(page, base + node)
            if kind & _BRANCH:
                waiting.append(number | flags << 32)
            elif flags & _DUPLICATES:
                raise ValueError("Keys with several values are not followed.")
            elif flags & _OVERFLOWS:
                value = base + node + _NODE.size + key_size + key_size % 2 * new
                yield struct.unpack_from("=Q", page, value)[0] * page_size + header + number
