"""Reads ranges of many local files in one native call, and checks each file's version.

From Python that is four system calls a range, and each waits for the GIL afterwards.
"""

import array
import ctypes
import os
from collections.abc import Sequence

import numpy as np

from towerfeed.inputs.native.jit import I32, I64, Compiled, Kernel, Value, Variable, once

# Linux's statx, unlike fstat, has one layout on every CPU.
_OWN_DESCRIPTOR, _WANTED, _STATX_BYTES, _SIZE_AT, _TIME_AT = 0x1000, 0x240, 256, 40, 112
_OPEN_AT_ONCE = 32


@once
def _kernel() -> Compiled | None:
    library = ctypes.CDLL(None)
    if not hasattr(library, "statx"):
        return None

    def body(k: Kernel, names: Value, table: Value, count: Value, out: Value) -> None:
        def call(name: str, *arguments: Value | int) -> Value:
            return k.call(ctypes.cast(library[name], ctypes.c_void_p).value or 0, *arguments)

        name, target, failures = Variable(names), Variable(out), k.variable()
        descriptors, status, no_name = k.stack(8 * _OPEN_AT_ONCE), k.stack(_STATX_BYTES), k.stack(8)
        k.store(no_name, k.constant(0))
        for first in k.steps(count, _OPEN_AT_ONCE):
            run = (count - first).at_most(_OPEN_AT_ONCE)
            for number in k.range(run):
                opened = call("open", name.get(), os.O_RDONLY | os.O_CLOEXEC)
                k.store(descriptors + number * 8, opened.to(I32).to(I64, signed=True))
                name.set(name.get() + call("strlen", name.get()) + 1)
                span = k.fields(table + (first + number) * 32, 2)
                call("posix_fadvise", opened, *span, os.POSIX_FADV_WILLNEED)  # The disks start now.
            for number in k.range(run):
                descriptor = k.load(descriptors + number * 8)
                offset, size, whole, time = k.fields(table + (first + number) * 32, 4)
                done = call("pread", descriptor, target.get(), size, offset)
                looked = call("statx", descriptor, no_name, _OWN_DESCRIPTOR, _WANTED, status)
                call("close", descriptor)
                now = k.load(status + _TIME_AT) * 10**9 + k.load(status + _TIME_AT + 8, I32).to(I64)
                changed = k.load(status + _SIZE_AT).differs(whole) | now.differs(time)
                failed = done.differs(size) | looked.to(I32).differs(0) | changed
                failures.set(failures.get() + failed.to(I64))
                target.set(target.get() + size)
        k.leave(failures.get())

    return Compiled(body, 4)


def read_all(paths: Sequence[str], rows: Sequence[int], out: np.ndarray) -> bool:
    """Lays the ranges end to end in `out`, which they fill. False if anything was amiss.

    `rows` has four numbers a path: offset, size, and the file's size and time in nanoseconds.
    """
    kernel, table = _kernel(), array.array("q", rows)
    if len(table) != 4 * len(paths) or sum(table[1::4]) != out.nbytes or min(table[1::4]) < 0:
        raise ValueError("The ranges do not fit the buffer.")
    names = np.frombuffer(os.fsencode("\0".join(paths) + "\0"), np.uint8)
    return kernel is not None and not kernel.call(names, table.buffer_info()[0], len(paths), out)
