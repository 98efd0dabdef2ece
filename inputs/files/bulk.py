"""Reads runs of local files, and cuts runs of bytes objects, in native code.

From Python, each system call hands the GIL over, and getting it back from a busy thread takes
5 ms. Here a whole run hands it over once or twice. A call that fails says only that it did: the
caller then goes the plain way, which names the file and the cause.
"""

import array
import ctypes
import operator
import os
from collections.abc import Sequence

import google_crc32c
import numpy as np

from towerfeed.inputs.native.jit import I32, I64, Compiled, Kernel, Value, Variable, once

_OPEN_AT_ONCE = 32
# The fields of a table's row. A negative size stands for the whole file's.
_OFFSET, _SIZE, _TARGET, _DESCRIPTOR, _CRC, _FIELDS = range(6)
_OPENS, _READS, _CHECKS = 1, 2, 4

_DATA = bytes.__basicsize__ - 1  # from a bytes object's address, which is its id, to its content


def _function(name: str, library: str | None = None) -> int:
    """A C function's address, or 0 if there is none."""
    return ctypes.cast(getattr(ctypes.CDLL(library), name, 0), ctypes.c_void_p).value or 0


@once
def _bytes_kernel() -> Compiled:
    """Puts unfilled bytes objects in a list, and where their content lies in the table."""

    def body(k: Kernel, pieces: Value, table: Value, count: Value) -> None:
        for number in k.range(count):
            row = table + number * (8 * _FIELDS)
            piece = k.call(_function("PyBytes_FromStringAndSize"), 0, k.load(row + 8 * _SIZE))
            k.leave_if(~piece.differs(0))  # Python then raises the MemoryError.
            k.call(_function("PyList_SetItem"), pieces, number, piece)
            k.store(row + 8 * _TARGET, piece + _DATA)

    return Compiled(body, 3, brief=True)


def _new_bytes(table: int, count: int) -> list[bytes]:
    """Bytes objects of the table's sizes. They may be written to, until they are shared."""
    pieces = [b""] * count
    _bytes_kernel().call(id(pieces), table, count)
    return pieces


@once
def _crc32c() -> int:
    compiled = getattr(google_crc32c, "_crc32c", None)
    return _function("crc32c_value", compiled.__file__) if compiled else 0


@once
def _file_kernel() -> Compiled:
    def body(k: Kernel, names: Value, table: Value, count: Value, jobs: Value) -> None:
        name, failures = Variable(names), k.variable()
        for number in k.range((jobs & _OPENS) * count):
            row = table + number * (8 * _FIELDS)
            opened = k.call(_function("open"), name.get(), os.O_RDONLY | os.O_CLOEXEC)
            descriptor = opened.to(I32).to(I64, signed=True)
            k.store(row + 8 * _DESCRIPTOR, descriptor)
            name.set(name.get() + k.call(_function("strlen"), name.get()) + 1)
            with k.when(k.load(row + 8 * _SIZE) < 0):
                k.store(row + 8 * _SIZE, k.call(_function("lseek"), descriptor, 0, os.SEEK_END))
            if advise := _function("posix_fadvise"):  # The disk then works on all of them at once.
                span = k.load(row + 8 * _OFFSET), k.load(row + 8 * _SIZE).at_most(2**22)
                k.call(advise, descriptor, *span, os.POSIX_FADV_WILLNEED)
        for number in k.range((jobs & _READS).at_most(1) * count):
            row = table + number * (8 * _FIELDS)
            offset, size, target, descriptor = k.fields(row, _CRC)
            done = k.call(_function("pread"), descriptor, target, size, offset)
            k.call(_function("close"), descriptor)
            failures.set(failures.get() + done.differs(size).to(I64))
            if _crc32c():
                with k.when((jobs & _CHECKS).differs(0)):
                    k.store(row + 8 * _CRC, k.call(_crc32c(), target, size).to(I32).to(I64))
        k.leave(failures.get())

    return Compiled(body, 4)


def _run(paths: Sequence[str], table: array.array, jobs: int) -> bool:
    names = os.fsencode("\0".join(paths))
    return not _file_kernel().call(id(names) + _DATA, table.buffer_info()[0], len(paths), jobs)


def whole_files(paths: Sequence[str], limit: int) -> list[bytes] | None:
    """Each file's bytes. None if one cannot be read, or has more than `limit`."""
    files: list[bytes] = []
    for first in range(0, len(paths), _OPEN_AT_ONCE):
        run = paths[first : first + _OPEN_AT_ONCE]
        table, contents = array.array("q", [0, -1, 0, -1, 0]) * len(run), []
        try:
            _run(run, table, _OPENS)
            sizes = table[_SIZE::_FIELDS]
            if min(sizes) >= 0 and max(sizes) <= limit:
                contents = _new_bytes(table.buffer_info()[0], len(run))
        finally:
            if not contents:
                table[_SIZE::_FIELDS] = array.array("q", [0]) * len(run)
            complete = _run(run, table, _READS)  # This closes them, too.
        if not (complete and contents):
            return None
        files += contents
    return files


def read_spans(
    paths: Sequence[str], offsets: Sequence[int], sizes: Sequence[int], out: np.ndarray
) -> list[int] | None:
    """Lays a range of each file end to end in `out`, and gives their CRC-32Cs, or None."""
    if min(sizes) < 0 or sum(sizes) > out.nbytes or not out.flags.c_contiguous:
        raise ValueError("The ranges do not fit the buffer.")
    if not _crc32c():
        return None
    rows, target, checks = list[int](), out.ctypes.data, list[int]()
    for offset, size in zip(offsets, sizes, strict=True):
        rows += offset, size, target, -1, 0
        target += size
    for first in range(0, len(sizes), _OPEN_AT_ONCE):
        run = paths[first : first + _OPEN_AT_ONCE]
        table = array.array("q", rows[first * _FIELDS : (first + len(run)) * _FIELDS])
        if not _run(run, table, _OPENS | _READS | _CHECKS):
            return None
        checks += table[_CRC::_FIELDS]
    return checks


@once
def _copy_kernel() -> Compiled:
    def body(k: Kernel, origin: Value, table: Value, count: Value) -> None:
        for number in k.range(count):
            start, size, target = k.fields(table + number * (8 * _FIELDS), _DESCRIPTOR)
            k.copy(target, origin + start, size)

    return Compiled(body, 3)


def cut(raw: np.ndarray, starts: list[int], stops: list[int]) -> list[bytes]:
    """`raw[start:stop]` of contiguous uint8 as bytes, for one or more pieces of several KiB."""
    sizes = array.array("q", map(operator.sub, stops, starts))
    if min(starts) < 0 or min(sizes) < 0 or max(stops) > raw.nbytes * raw.flags.c_contiguous:
        raise IndexError("A piece is outside its buffer.")
    table = array.array("q", [0]) * (_FIELDS * len(sizes))
    table[_OFFSET::_FIELDS], table[_SIZE::_FIELDS] = array.array("q", starts), sizes
    pieces = _new_bytes(address := table.buffer_info()[0], len(sizes))
    _copy_kernel().call(raw, address, len(sizes))
    return pieces
