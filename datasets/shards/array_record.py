"""ArrayRecord files, through the array_record package.

It opens files by path. For a remote file it gets a temporary one of the same size, which holds
only the ranges that it will read. Those come from walking the Riegeli chunks once.
"""

import collections
import contextlib
import functools
import itertools
import struct
import tempfile
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from towerfeed.inputs.base import checks
from towerfeed.inputs.files import signatures
from towerfeed.inputs.files.files import File, read_ranges

_BLOCK, _BLOCK_HEADER, _CHUNK_HEADER = 2**16, 24, 40
_USABLE = _BLOCK - _BLOCK_HEADER
_COPY_BYTES = 2**22
_KEPT_OPEN = 64
_idle: collections.OrderedDict[tuple[File, int], Any] = collections.OrderedDict()
_idle_lock = threading.Lock()


@contextlib.contextmanager
def _named(file: File) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, IndexError) as error:
        file.check()
        cause = f"is a cut or damaged ArrayRecord file ({error})"
        raise signatures.unreadable(file, cause, "arrayrecord") from error


def _open(path: str) -> Any:
    module = checks.optional("array_record.python.array_record_module", "arrayrecord")
    options = "readahead_buffer_size:0,max_parallelism:0"
    reader = module.ArrayRecordReader(path, options, file_reader_buffer_size=4096)
    if not reader.ok():
        reader.close()  # This raises the cause.
    return reader


@contextlib.contextmanager
def _stand_in(file: File, parts: Any) -> Iterator[str]:
    with tempfile.NamedTemporaryFile(prefix="towerfeed-") as copy:
        copy.truncate(file.size)
        for offset, data in parts:
            copy.seek(offset)
            copy.write(data)
        copy.flush()
        yield copy.name


def _chunks(path: str, records: int) -> tuple[np.ndarray, np.ndarray]:
    """The offset and first record of each chunk of records, and of the footer after them."""
    offsets, firsts, at = [], [0], 0
    with open(path, "rb") as stream:
        while firsts[-1] < records:
            stream.seek(at)
            head, gap = stream.read(_CHUNK_HEADER + _BLOCK_HEADER), -at % _BLOCK
            head = head[:gap] + head[gap + _BLOCK_HEADER :]  # Each block starts with a header.
            if len(head) < _CHUNK_HEADER:
                raise RuntimeError("its chunks end early")
            size, _, count = struct.unpack_from("<3Q", head, 8)
            size, count = size + _CHUNK_HEADER, count >> 8
            if count:
                offsets.append(at)
                firsts.append(firsts[-1] + count)
            # A chunk spans at least a byte for each record, and never ends in a block's header.
            least = at + count + max(0, -(at + count) % _BLOCK - _USABLE + 1)
            blocks = (size + (at + _USABLE - 1) % _BLOCK) // _USABLE
            at = max(least, at + size + blocks * _BLOCK_HEADER)
    if firsts[-1] != records:
        raise RuntimeError("its chunks disagree with its footer")
    return np.array([*offsets, at], np.int64), np.array(firsts, np.int64)


def scan(file: File, visit: Any) -> tuple[np.ndarray, np.ndarray]:
    """Calls `visit` with lists of all the records in turn. Returns as `_chunks` does."""
    starts = range(0, file.size, _COPY_BYTES)
    parts = ((at, file.read(at, min(_COPY_BYTES, file.size - at))) for at in starts)
    place = _stand_in(file, parts) if file.is_remote else contextlib.nullcontext(file.path)
    with place as path, _named(file), contextlib.closing(_open(path)) as reader:
        offsets, firsts = _chunks(path, reader.num_records())
        cuts = np.unique(offsets[:-1] // _COPY_BYTES, return_index=True)[1]
        bounds = [*firsts[cuts].tolist(), int(firsts[-1])]
        for first, stop in itertools.pairwise(bounds):
            visit(reader.read(first, stop))
    file.check()
    return offsets, firsts


@functools.lru_cache(256)
def _ends(file: File, footer: int) -> list[tuple[int, bytes]]:
    ranges = [(file, 0, _BLOCK_HEADER + _CHUNK_HEADER), (file, footer, file.size - footer)]
    return list(zip((0, footer), read_ranges(ranges), strict=True))


def read_fetched(
    file: File, rows: list[int], parts: Sequence[tuple[int, bytes]], footer: int
) -> list[bytes]:
    """Records of a remote file, given (offset, bytes) of their chunks and its footer's offset."""
    with (
        _stand_in(file, [*_ends(file, footer), *parts]) as path,
        _named(file),
        contextlib.closing(_open(path)) as reader,
    ):
        return reader.read(rows)


def read(file: File, rows: list[int]) -> list[bytes]:
    """Records of a local file. Opening reads the footer, so the latest readers are kept."""
    with _idle_lock:
        reader = _idle.pop((file, file.ctime), None)
    with _named(file):
        reader = reader or _open(file.path)
        records = reader.read(rows)
    file.check()
    with _idle_lock:
        _idle[file, file.ctime] = reader
        if len(_idle) > _KEPT_OPEN:
            _idle.popitem(last=False)
    return records
