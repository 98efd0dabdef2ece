"""A small language for native loops, compiled by LLVM through llvmlite.

A kernel is a Python function that runs once and emits code. Python's own `for` and `if` act
while compiling; `Kernel.range` and `Kernel.when` act at run time. Vectors are explicit, so
nothing depends on an auto-vectoriser, and LLVM lowers them to what the CPU has. Compiling takes
tens of milliseconds, which is why there is no disk cache.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir

from towerfeed.inputs.native.jit_values import (
    F32,
    F64,
    I16,
    I32,
    I64,
    U8,
    Value,
    Variable,
    join,
    repeat,
)

__all__ = ["F32", "F64", "I16", "I32", "I64", "U8", "Value", "Variable", "join", "repeat"]

CACHE_LINE = 64

_POINTER = U8.as_pointer()
_compiling = threading.RLock()
_Built = TypeVar("_Built")
# A child that was forked during a compilation would wait for the lock for ever.
os.register_at_fork(
    before=_compiling.acquire, after_in_parent=_compiling.release, after_in_child=_compiling.release
)


class Kernel:
    """Emits the body of one native function. Addresses are plain 64-bit integers."""

    def __init__(self, function: ir.Function, exact: bool = False) -> None:
        self._builder = ir.IRBuilder(function.append_basic_block())
        # These flags allow fused multiply-adds, and dropping "+ 0".
        self._builder.float_flags = () if exact else ("contract", "nsz")
        self.callees: list[Compiled] = []
        body = function.append_basic_block()
        self._builder.branch(body)
        self._builder.position_at_end(body)

    def constant(self, number: float, item: ir.Type = I64, lanes: int = 0) -> Value:
        value = Value(self._builder, item(float(number) if item in (F32, F64) else number))
        return repeat([value], lanes) if lanes else value

    def numbers(self, numbers: Sequence[int], item: ir.Type) -> Value:
        return Value(self._builder, ir.VectorType(item, len(numbers))(list(numbers)))

    def variable(self, number: int = 0) -> Variable:
        return Variable(self.constant(number))

    def stack(self, size: int) -> Value:
        """The address of `size` bytes that last until the function returns."""
        with self._builder.goto_entry_block():
            slot = self._builder.alloca(U8, size)
            slot.align = 16
        return Value(self._builder, self._builder.ptrtoint(slot, I64))

    def _word(self, number: Value | int) -> ir.Value:
        return number.ir if isinstance(number, Value) else I64(number)

    def address_of(self, function: Compiled) -> Value:
        self.callees.append(function)  # Its code must live as long as ours.
        return self.constant(function.address)

    def call(self, function: Compiled | int, *arguments: Value | int) -> Value:
        """Calls a kernel, or the C function at an address, with integers and pointers."""
        address = (
            self.constant(function) if isinstance(function, int) else self.address_of(function)
        )
        target = self._pointer(address, ir.FunctionType(I64, [I64] * len(arguments)))
        return Value(self._builder, self._builder.call(target, list(map(self._word, arguments))))

    def set_jump(self, buffer: Value) -> Value:
        """C's _setjmp: false now, and true when a _longjmp comes back here."""
        function = ir.Function(self._builder.module, ir.FunctionType(I32, [I64]), "_setjmp")
        function.attributes.add("returns_twice")
        return buffer.new(self._builder.call(function, [buffer.ir])).differs(0)

    def leave(self, result: Value | int) -> None:
        """Returns `result` to `Kernel.call` or `Compiled.call`."""
        self._builder.ret(self._word(result))
        self._builder.position_at_end(self._builder.append_basic_block())

    def leave_if(self, condition: Value, result: Value | int = 0) -> None:
        with self.when(condition):
            self.leave(result)

    def _pointer(self, address: Value, kind: ir.Type = U8) -> ir.Value:
        return self._builder.inttoptr(address.ir, kind.as_pointer())

    def load(self, address: Value, item: ir.Type = I64, lanes: int = 0) -> Value:
        kind = ir.VectorType(item, lanes) if lanes else item
        return address.new(self._builder.load(self._pointer(address, kind), align=1))

    def fields(self, address: Value, count: int) -> list[Value]:
        """The items of an int64 array."""
        return [self.load(address + 8 * field) for field in range(count)]

    def store(self, address: Value, value: Value) -> None:
        self._builder.store(value.ir, self._pointer(address, value.ir.type), align=1)

    def stream(self, address: Value, value: Value) -> None:
        """Stores past the cache, which spares reading the line first. Needs 16-byte alignment."""
        store = self._builder.store(value.ir, self._pointer(address, value.ir.type), align=16)
        store.set_metadata("nontemporal", self._builder.module.add_metadata([I32(1)]))

    def copy(self, target: Value, origin: Value, size: Value | int) -> None:
        memcpy = self._builder.module.declare_intrinsic("llvm.memcpy", [_POINTER, _POINTER, I64])
        pointers = [self._pointer(target), self._pointer(origin)]
        self._builder.call(memcpy, [*pointers, self._word(size), ir.IntType(1)(0)])

    def prefetch(self, address: Value, size: int) -> None:
        """Starts loading `size` bytes into the cache. Any address is harmless."""
        kind = ir.FunctionType(ir.VoidType(), [_POINTER, I32, I32, I32])
        fetch = self._builder.module.declare_intrinsic("llvm.prefetch", [_POINTER], kind)
        for offset in range(0, size, CACHE_LINE):
            self._builder.call(fetch, [self._pointer(address + offset), I32(0), I32(3), I32(1)])

    def when(self, condition: Value) -> contextlib.AbstractContextManager[object]:
        return self._builder.if_then(condition.ir)

    def require_below(self, number: Value, limit: Value) -> None:
        """Makes the call raise IndexError unless 0 <= number < limit."""
        with self._builder.if_then(self._builder.icmp_unsigned(">=", number.ir, limit.ir), False):
            self._builder.ret(I64(1))

    @contextlib.contextmanager
    def loop_while(self, condition: Callable[[], Value]) -> Iterator[None]:
        test, body, end = (self._builder.append_basic_block() for _ in range(3))
        self._builder.branch(test)
        self._builder.position_at_end(test)
        self._builder.cbranch(condition().ir, body, end)
        self._builder.position_at_end(body)
        yield
        self._builder.branch(test)
        self._builder.position_at_end(end)

    def range(self, stop: Value | int, start: Value | None = None) -> Iterator[Value]:
        """A run-time loop: the Python body runs once, with the counter as a Value."""
        counter = Variable(start or self.constant(0))
        with self.loop_while(lambda: counter.get() < stop):
            yield counter.get()
            counter.set(counter.get() + 1)

    def steps(self, stop: Value, step: int) -> Iterator[Value]:
        """A run-time loop over 0, step, 2 * step and so on, below `stop`."""
        for index in self.range((stop + (step - 1)) // step):
            yield index * step

    def runs(self, length: int, step: int) -> Iterator[tuple[Value, int]]:
        """Covers `length` items with (start, count) runs of `step`, then one shorter run."""
        whole, rest = divmod(length, step)
        for run in self.range(whole) if whole > 8 else map(self.constant, range(whole)):
            yield run * step, step
        if rest:
            yield self.constant(whole * step), rest

    def finish(self) -> None:
        self._builder.fence("seq_cst")  # Streamed stores reach other cores only after a fence.
        self._builder.ret(I64(0))


class Compiled:
    """`body(kernel, *arguments)` as machine code. Calls take integers and arrays.

    With `exact`, floats are rounded after each operation, so that all CPUs give the same bits.
    A `brief` kernel keeps the GIL, as waiting to get it back would take longer than the kernel.
    """

    def __init__(
        self, body: Callable[..., None], arguments: int, *, exact: bool = False, brief: bool = False
    ) -> None:
        module = ir.Module()
        module.triple = llvm.get_process_triple()
        function = ir.Function(module, ir.FunctionType(I64, [I64] * arguments), "kernel")
        kernel = Kernel(function, exact)
        body(kernel, *map(kernel.constant(0).new, function.args))
        kernel.finish()
        self._callees = kernel.callees
        with _compiling:
            llvm.initialize_native_target()
            llvm.initialize_native_asmprinter()
            self._machine = llvm.Target.from_triple(module.triple).create_target_machine(
                llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten(), jit=True
            )
            self._module = llvm.parse_assembly(str(module))
            self._module.verify()
            tuning = llvm.create_pipeline_tuning_options(speed_level=1)
            tuning.loop_unrolling = False
            passes = llvm.create_pass_builder(self._machine, tuning)
            passes.getModulePassManager().run(self._module, passes)
            self._engine = llvm.create_mcjit_compiler(self._module, self._machine)
            self._engine.finalize_object()
            self.address: int = self._engine.get_function_address("kernel")
        # ctypes releases the GIL for the call, so kernels run on all cores.
        prototype = ctypes.PYFUNCTYPE if brief else ctypes.CFUNCTYPE
        self._call = prototype(ctypes.c_int64, *[ctypes.c_uint64] * arguments)(self.address)

    def call(self, *arguments: int | np.ndarray) -> int:
        """What the kernel gave to `leave`, or 0."""
        return self._call(*[a.ctypes.data if isinstance(a, np.ndarray) else a for a in arguments])

    def __call__(self, *arguments: int | np.ndarray) -> None:
        if self.call(*arguments):
            raise IndexError("A row number is outside its table.")

    def assembly(self) -> str:
        return self._machine.emit_assembly(self._module)


def once(build: Callable[..., _Built]) -> Callable[..., _Built]:
    """Like functools.cache, but threads that ask at the same time wait for one compilation."""
    built = functools.cache(build)

    @functools.wraps(build)
    @functools.cache
    def get(*arguments: Any) -> _Built:
        with _compiling:
            return built(*arguments)

    return get
