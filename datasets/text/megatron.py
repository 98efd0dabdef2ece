"""The .idx file that says where the documents of a Megatron .bin lie."""

import struct
from typing import NamedTuple

import numpy as np

from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.files.files import File

MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")  # magic, version, type, sequences, documents + 1
_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}  # 6 and 7 are floats.
_CHUNK = 2**18
_REMEDY = "Restore it, or tokenise the text again."


class Header(NamedTuple):
    dtype: np.dtype
    sequences: int
    documents: int


def read_header(index: File) -> Header:
    head = index.head(_HEADER.size)
    if not head.startswith(MAGIC) or len(head) < _HEADER.size:
        raise DataError(
            f"{index.path} is not a Megatron index, which starts with MMIDIDX. For a flat file "
            "of tokens, pass dtype and eos."
        )
    _, version, code, sequences, bounds = _HEADER.unpack(head)
    if version != 1 or code not in _TYPES:
        raise DataError(
            f"{index.path} has version {version} and type code {code}. Only version 1 with "
            f"integer tokens can be read. {_REMEDY}"
        )
    size = _HEADER.size + 12 * sequences + 8 * bounds
    if not bounds or index.size not in (size, size + sequences):  # Some add a byte a sequence.
        raise DataError(
            f"{index.path} is cut short or damaged: its header needs {size} bytes, and it has "
            f"{index.size}. {_REMEDY}"
        )
    return Header(np.dtype(_TYPES[code]), sequences, bounds - 1)


def read_starts(index: File, header: Header, data: File, starts: np.ndarray) -> None:
    """Fills `starts` with each document's first token in `data`, then the number of tokens.

    A document may be several sequences, such as its sentences.
    """
    count, size = header.sequences, header.dtype.itemsize
    index.read_into(_HEADER.size + 12 * count, starts)  # Each document's first sequence, for now.
    damaged = DataError(f"{index.path} is damaged: its parts contradict each other. {_REMEDY}")
    if starts[0] != 0 or starts[-1] != count or (starts[1:] < starts[:-1]).any():
        raise damaged
    cuts, total = starts.searchsorted([*range(0, count, _CHUNK), count]).tolist(), 0
    for number, first in enumerate(range(0, count, _CHUNK)):
        here = min(_CHUNK, count - first)
        lengths = np.frombuffer(index.read(_HEADER.size + 4 * first, 4 * here), "<i4")
        pointers = np.frombuffer(index.read(_HEADER.size + 4 * count + 8 * first, 8 * here), "<i8")
        firsts = np.cumsum(lengths, dtype=np.int64) - lengths + total
        if lengths.min() < 0 or not np.array_equal(firsts * size, pointers):
            raise damaged
        own = slice(*cuts[number : number + 2])
        starts[own], total = firsts[starts[own] - first], int(firsts[-1] + lengths[-1])
    starts[cuts[-1] :] = total
    if total * size != data.size:
        cause = "is cut short" if data.size < total * size else "has been added to"
        raise DataError(
            f"{data.path} {cause}, or {index.name} is the index of another file: that lists "
            f"{total * size} bytes of tokens, and there are {data.size}. Restore the pair."
        )
