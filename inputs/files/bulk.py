"""Reads runs of local files, and cuts runs of bytes objects, in native code.

From Python, each system call hands the GIL over, and getting it back from a busy thread takes
5 ms. Here a whole run hands it over once or twice. A call that fails says only that it did: the
caller then goes the plain way, which names the file and the cause.
"""

import array
import ctypes
import functools
import operator
import os
from collections.abc import Sequence

import google_crc32c
import numpy as np

from towerfeed.inputs.native.jit import I32, I64, Kernel, Value, Variable, compiled, once

_OPEN_AT_ONCE = 32
# The fields of a table's row. A negative size stands for the whole file's. Times are nanoseconds.
_OFFSET, _SIZE, _FILE_SIZE, _FILE_TIME, _TARGET, _DESCRIPTOR, _CRC, _FIELDS = range(8)
_OPENS, _READS, _SUMS, _COMPARES = 1, 2, 4, 8
# Linux's statx, unlike fstat, has one layout on every CPU.
_OWN_DESCRIPTOR, _WANTED, _STATX_BYTES, _SIZE_AT, _TIME_AT = 0x1000, 0x240, 256, 40, 112

_DATA = bytes.__basicsize__ - 1  # from a bytes object's address, which is its id, to its content


@functools.cache
def _function(name: str, library: str | None = None) -> int:
    """A C function's address, or 0 if there is none."""
    return ctypes.cast(getattr(ctypes.CDLL(library), name, 0), ctypes.c_void_p).value or 0


@compiled(3, brief=True)
def _bytes_kernel(k: Kernel, pieces: Value, table: Value, count: Value) -> None:
    """Puts unfilled bytes objects in a list, and where their content lies in the table."""
    for number in k.range(count):
        row = table + number * (8 * _FIELDS)
        piece = k.call(_function("PyBytes_FromStringAndSize"), 0, k.load(row + 8 * _SIZE))
        k.leave_if(~piece.differs(0))  # Python then raises the MemoryError.
        k.call(_function("PyList_SetItem"), pieces, number, piece)
        k.store(row + 8 * _TARGET, piece + _DATA)


def _new_bytes(table: int, count: int) -> list[bytes]:
    """Bytes objects of the table's sizes. They may be written to, until they are shared."""
    pieces = [b""] * count
    _bytes_kernel().call(id(pieces), table, count)
    return pieces


@once
def crc32c_address() -> int:
    """That of the C function in google_crc32c, or 0 in its build in pure Python."""
    native = getattr(google_crc32c, "_crc32c", None)
    return _function("crc32c_value", native.__file__) if native else 0


def _open(k: Kernel, row: Value, name: Value) -> None:
    opened = k.call(_function("open"), name, os.O_RDONLY | os.O_CLOEXEC).to(I32)
    k.store(row + 8 * _DESCRIPTOR, descriptor := opened.to(I64, signed=True))
    with k.when(k.load(row + 8 * _SIZE) < 0):
        k.store(row + 8 * _SIZE, k.call(_function("lseek"), descriptor, 0, os.SEEK_END))
    if advise := _function("posix_fadvise"):  # The disk then works on all of them at once.
        span = k.load(row + 8 * _OFFSET), k.load(row + 8 * _SIZE).at_most(2**22)
        k.call(advise, descriptor, *span, os.POSIX_FADV_WILLNEED)


def _read(k: Kernel, row: Value, jobs: Value) -> Value:
    """Reads a row's range and closes its file. Gives 1 for a failure, or else 0."""
    offset, size, file_size, time, target, descriptor = k.fields(row, _CRC)
    failed = Variable(k.call(_function("pread"), descriptor, target, size, offset).differs(size))
    if statx := _function("statx"):
        with k.when((jobs & _COMPARES).differs(0)):
            status, no_name = k.stack(_STATX_BYTES), k.stack(8)
            k.store(no_name, k.constant(0))
            error = k.call(statx, descriptor, no_name, _OWN_DESCRIPTOR, _WANTED, status).to(I32)
            now = k.load(status + _TIME_AT) * 10**9 + k.load(status + _TIME_AT + 8, I32).to(I64)
            changed = k.load(status + _SIZE_AT).differs(file_size) | now.differs(time)
            failed.set(failed.get() | error.differs(0) | changed)
    k.call(_function("close"), descriptor)
    if crc32c_address():
        with k.when((jobs & _SUMS).differs(0)):
            k.store(row + 8 * _CRC, k.call(crc32c_address(), target, size).to(I32).to(I64))
    return failed.get().to(I64)


@compiled(5)
def _file_kernel(
    k: Kernel, names: Value, table: Value, count: Value, jobs: Value, out: Value
) -> None:
    """Gives the number of failures. Ranges go end to end from `out`, or if that is 0 to targets."""
    name, end, failures = Variable(names), Variable(out), k.variable()
    for first in k.steps(count, _OPEN_AT_ONCE):
        rows, run = table + first * (8 * _FIELDS), (count - first).at_most(_OPEN_AT_ONCE)
        for number in k.range((jobs & _OPENS) * run):
            _open(k, rows + number * (8 * _FIELDS), name.get())
            name.set(name.get() + k.call(_function("strlen"), name.get()) + 1)
        for number in k.range((jobs & _READS).at_most(1) * run):
            row = rows + number * (8 * _FIELDS)
            with k.when(out.differs(0)):
                k.store(row + 8 * _TARGET, end.get())
                end.set(end.get() + k.load(row + 8 * _SIZE))
            failures.set(failures.get() + _read(k, row, jobs))
    k.leave(failures.get())


def _table(*columns: Sequence[int]) -> array.array:
    """A table with these as its first fields."""
    table = array.array("q", [0]) * (_FIELDS * len(columns[0]))
    for field, column in enumerate(columns):
        table[field::_FIELDS] = array.array("q", column)
    return table


def _run(paths: Sequence[str], table: array.array, jobs: int, out: np.ndarray | int = 0) -> bool:
    names, address = os.fsencode("\0".join(paths)), table.buffer_info()[0]
    if isinstance(out, np.ndarray):
        sizes = table[_SIZE::_FIELDS]
        if len(sizes) != len(paths) or min(sizes) < 0 or sum(sizes) > _room(out):
            raise ValueError("The ranges do not fit the buffer.")
    return not _file_kernel().call(id(names) + _DATA, address, len(paths), jobs, out)


def _room(buffer: np.ndarray) -> int:
    return buffer.nbytes if buffer.flags.c_contiguous else 0


def whole_files(paths: Sequence[str], limit: int) -> list[bytes] | None:
    """Each file's bytes. None if one cannot be read, or has more than `limit`."""
    files: list[bytes] = []
    for first in range(0, len(paths), _OPEN_AT_ONCE):
        run = paths[first : first + _OPEN_AT_ONCE]
        table, contents = _table([0] * len(run), [-1] * len(run)), []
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
    table = _table(offsets, sizes)
    done = crc32c_address() and _run(paths, table, _OPENS | _READS | _SUMS, out)
    return table[_CRC::_FIELDS].tolist() if done else None


def read_any(
    paths: Sequence[str], offsets: Sequence[int], sizes: Sequence[int], out: np.ndarray
) -> None:
    """Lays a range of each file end to end in `out`. What cannot be read stays as it was there."""
    _run(paths, _table(offsets, sizes), _OPENS | _READS, out)


def read_unchanged(paths: Sequence[str], rows: Sequence[Sequence[int]], out: np.ndarray) -> bool:
    """Lays a range of each file end to end in `out`. False if anything was amiss.

    Each of `rows` is an offset, a size, and the size and time that the file must still have.
    """
    table = _table(*zip(*rows, strict=True))
    return bool(_function("statx")) and _run(paths, table, _OPENS | _READS | _COMPARES, out)


@compiled(3)
def _copy_kernel(k: Kernel, origin: Value, table: Value, count: Value) -> None:
    for number in k.range(count):
        start, size, _, _, target = k.fields(table + number * (8 * _FIELDS), _DESCRIPTOR)
        k.copy(target, origin + start, size)


def cut(raw: np.ndarray, starts: list[int], stops: list[int]) -> list[bytes]:
    """`raw[start:stop]` of contiguous uint8 as bytes, for one or more pieces of several KiB."""
    sizes = array.array("q", map(operator.sub, stops, starts))
    if min(starts) < 0 or min(sizes) < 0 or max(stops) > _room(raw):
        raise IndexError("A piece is outside its buffer.")
    table = _table(starts, sizes)
    pieces = _new_bytes(address := table.buffer_info()[0], len(sizes))
    _copy_kernel().call(raw, address, len(sizes))
    return pieces
