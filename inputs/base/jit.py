"""A small language for native loops, compiled by LLVM through llvmlite.

A kernel is a Python function that runs once and emits code. Python's own `for` and `if` act
while compiling; `Kernel.range` and `Kernel.when` act at run time. Vectors are explicit, so
nothing depends on an auto-vectoriser, and LLVM lowers them to what the CPU has. Compiling takes
tens of milliseconds, which is why there is no disk cache.
"""

from __future__ import annotations

import contextlib
import ctypes
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir

U8, I32, I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
F32, F64 = ir.FloatType(), ir.DoubleType()
CACHE_LINE = 64

_POINTER = U8.as_pointer()
_compiling = threading.Lock()


def _operator(on_ints: str, on_floats: str = "") -> Callable[[Value, Any], Value]:
    def apply(self: Value, other: Any) -> Value:
        operands = self.ir, self.like(other).ir
        if self.is_float:  # The flags allow fused multiply-adds, and dropping "+ 0".
            return self.new(getattr(self.builder, on_floats)(*operands, flags=("contract", "nsz")))
        return self.new(getattr(self.builder, on_ints)(*operands))

    return apply


class Value:
    """A run-time number or vector. Integers wrap; division, shifts and casts are unsigned."""

    def __init__(self, builder: ir.IRBuilder, value: ir.Value) -> None:
        self.builder, self.ir = builder, value
        self.lanes: int = getattr(value.type, "count", 0)
        self.item = value.type.element if self.lanes else value.type
        self.is_float = self.item in (F32, F64)

    __add__ = __radd__ = _operator("add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __sub__ = _operator("sub", "fsub")
    __truediv__ = _operator("", "fdiv")
    __floordiv__ = _operator("udiv")
    __mod__ = _operator("urem")
    __xor__ = _operator("xor")
    __rshift__ = _operator("lshr")
    __lshift__ = _operator("shl")

    def __lt__(self, other: Any) -> Value:
        compare = self.builder.fcmp_ordered if self.is_float else self.builder.icmp_signed
        return self.new(compare("<", self.ir, self.like(other).ir))

    def __getitem__(self, lane: int) -> Value:
        return self.new(self.builder.extract_element(self.ir, I32(lane)))

    def new(self, value: ir.Value) -> Value:
        return Value(self.builder, value)

    def like(self, other: Any) -> Value:
        """`other`, a Python number or a scalar, with this value's type and lanes."""
        if not isinstance(other, Value):
            other = self.new(self.item(float(other) if self.is_float else other))
        return other if other.lanes == self.lanes else repeat([other], self.lanes)

    def to(self, item: ir.Type) -> Value:
        if item == self.item:
            return self
        if item in (F32, F64):
            cast = ("fpext" if item == F64 else "fptrunc") if self.is_float else "uitofp"
        else:
            cast = "zext"
        kind = ir.VectorType(item, self.lanes) if self.lanes else item
        return self.new(getattr(self.builder, cast)(self.ir, kind))

    def choose(self, yes: Value, no: Any) -> Value:
        return self.new(self.builder.select(self.ir, yes.ir, yes.like(no).ir))

    def at_most(self, limit: Any) -> Value:
        return (self < limit).choose(self, limit)

    def at_least(self, limit: Any) -> Value:
        return (self < limit).choose(self.like(limit), self)

    def sqrt(self) -> Value:
        root = self.builder.module.declare_intrinsic("llvm.sqrt", [self.item])
        return self.new(self.builder.call(root, [self.ir]))

    def pick(self, lanes: Sequence[int], other: Value | None = None) -> Value:
        """The given lanes; numbers past the last lane continue into `other`."""
        mask = ir.VectorType(I32, len(lanes))(list(lanes))
        return self.new(self.builder.shuffle_vector(self.ir, (other or self).ir, mask))

    def total(self) -> Value:
        """The sum of the lanes."""
        if self.lanes % 2:
            return sum((self[lane] for lane in range(1, self.lanes)), self[0])
        half = self.lanes // 2
        return (self.pick(range(half)) + self.pick(range(half, self.lanes))).total()


def repeat(scalars: Sequence[Value], times: int) -> Value:
    """The vector that holds `scalars`, `times` over."""
    first = scalars[0]
    vector = ir.VectorType(first.item, len(scalars))(None)
    for lane, scalar in enumerate(scalars):
        vector = first.builder.insert_element(vector, scalar.ir, I32(lane))
    return first.new(vector).pick(list(range(len(scalars))) * times)


class Variable:
    """A value that a run-time loop or branch may change."""

    def __init__(self, start: Value) -> None:
        self._builder = start.builder
        with self._builder.goto_entry_block():
            self._slot = self._builder.alloca(start.ir.type)
        self.set(start)

    def get(self) -> Value:
        return Value(self._builder, self._builder.load(self._slot))

    def set(self, value: Value) -> None:
        self._builder.store(value.ir, self._slot)


class Kernel:
    """Emits the body of one native function. Addresses are plain 64-bit integers."""

    def __init__(self, function: ir.Function) -> None:
        self._builder = ir.IRBuilder(function.append_basic_block())
        body = function.append_basic_block()
        self._builder.branch(body)
        self._builder.position_at_end(body)

    def constant(self, number: float, item: ir.Type = I64, lanes: int = 0) -> Value:
        value = Value(self._builder, item(float(number) if item in (F32, F64) else number))
        return repeat([value], lanes) if lanes else value

    def _pointer(self, address: Value, kind: ir.Type = U8) -> ir.Value:
        return self._builder.inttoptr(address.ir, kind.as_pointer())

    def load(self, address: Value, item: ir.Type = I64, lanes: int = 0) -> Value:
        kind = ir.VectorType(item, lanes) if lanes else item
        return address.new(self._builder.load(self._pointer(address, kind), align=1))

    def store(self, address: Value, value: Value) -> None:
        self._builder.store(value.ir, self._pointer(address, value.ir.type), align=1)

    def stream(self, address: Value, value: Value) -> None:
        """Stores past the cache, which spares reading the line first. Needs 16-byte alignment."""
        store = self._builder.store(value.ir, self._pointer(address, value.ir.type), align=16)
        store.set_metadata("nontemporal", self._builder.module.add_metadata([I32(1)]))

    def copy(self, target: Value, origin: Value, size: int) -> None:
        memcpy = self._builder.module.declare_intrinsic("llvm.memcpy", [_POINTER, _POINTER, I64])
        pointers = [self._pointer(target), self._pointer(origin)]
        self._builder.call(memcpy, [*pointers, I64(size), ir.IntType(1)(0)])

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
    """`body(kernel, *arguments)` as machine code. Calls take integers and arrays."""

    def __init__(self, body: Callable[..., None], arguments: int) -> None:
        module = ir.Module()
        module.triple = llvm.get_process_triple()
        function = ir.Function(module, ir.FunctionType(I64, [I64] * arguments), "kernel")
        kernel = Kernel(function)
        body(kernel, *map(kernel.constant(0).new, function.args))
        kernel.finish()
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
            address = self._engine.get_function_address("kernel")
        # ctypes releases the GIL for the call, so kernels run on all cores.
        self._call = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_uint64] * arguments)(address)

    def __call__(self, *arguments: int | np.ndarray) -> None:
        if self._call(*[a.ctypes.data if isinstance(a, np.ndarray) else a for a in arguments]):
            raise IndexError("A row number is outside its table.")

    def assembly(self) -> str:
        return self._machine.emit_assembly(self._module)
