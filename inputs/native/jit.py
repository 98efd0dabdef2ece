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
import operator
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir

U8, I16, I32, I64 = map(ir.IntType, (8, 16, 32, 64))
F32, F64 = ir.FloatType(), ir.DoubleType()
CACHE_LINE = 64

_POINTER = U8.as_pointer()
_compiling = threading.RLock()
_Built = TypeVar("_Built")
# A child that was forked during a compilation would wait for the lock for ever.
os.register_at_fork(
    before=_compiling.acquire, after_in_parent=_compiling.release, after_in_child=_compiling.release
)


def _operator(on_ints: str, on_floats: str = "") -> Callable[[Value, Any], Value]:
    def apply(self: Value, other: Any) -> Value:
        operands = self.ir, self.like(other).ir
        if self.is_float:
            flags = self.builder.float_flags
            return self.new(getattr(self.builder, on_floats)(*operands, flags=flags))
        return self.new(getattr(self.builder, on_ints)(*operands))

    return apply


def _comparison(symbol: str) -> Callable[[Value, Any], Value]:
    def apply(self: Value, other: Any) -> Value:
        compare = self.builder.fcmp_ordered if self.is_float else self.builder.icmp_signed
        return self.new(compare(symbol, self.ir, self.like(other).ir))

    return apply


class Value:
    """A run-time number or vector. Integers wrap.

    Comparisons are signed. Division, shifts and casts are unsigned, unless they are named signed.
    """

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
    __and__ = _operator("and_")
    __or__ = _operator("or_")
    shift_signed = _operator("ashr")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    equals, differs = map(_comparison, ("==", "!="))

    def __invert__(self) -> Value:
        return self.new(self.builder.not_(self.ir))

    def __neg__(self) -> Value:
        return self.like(0) - self

    def __getitem__(self, lane: int) -> Value:
        return self.new(self.builder.extract_element(self.ir, I32(lane)))

    def new(self, value: ir.Value) -> Value:
        return Value(self.builder, value)

    def like(self, other: Any) -> Value:
        """`other`, a Python number or a scalar, with this value's type and lanes."""
        if not isinstance(other, Value):
            other = self.new(self.item(float(other) if self.is_float else other))
        return other if other.lanes == self.lanes else repeat([other], self.lanes)

    def to(self, item: ir.Type, signed: bool = False) -> Value:
        """Converts each lane. A float is cut towards zero, and must fit."""
        if item == self.item:
            return self
        if item in (F32, F64) and self.is_float:
            cast = "fpext" if item == F64 else "fptrunc"
        elif item in (F32, F64):
            cast = "sitofp" if signed else "uitofp"
        elif self.is_float:
            cast = "fptosi"
        else:
            cast = "trunc" if item.width < self.item.width else "sext" if signed else "zext"
        kind = ir.VectorType(item, self.lanes) if self.lanes else item
        return self.new(getattr(self.builder, cast)(self.ir, kind))

    def view(self, item: ir.Type, lanes: int = 0) -> Value:
        """The same bits as another type."""
        kind = ir.VectorType(item, lanes) if lanes else item
        return self.new(self.builder.bitcast(self.ir, kind))

    def among(self, *numbers: int) -> Value:
        return functools.reduce(operator.or_, map(self.equals, numbers))

    def rounded_up(self, power_of_two: int) -> Value:
        return (self + (power_of_two - 1)) & -power_of_two

    def trailing_zeros(self) -> Value:
        return self.new(self.builder.cttz(self.ir, ir.IntType(1)(0)))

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


def join(vectors: Sequence[Value]) -> Value:
    """One vector from 1, 2, 4 or more of one type, end to end."""
    if len(vectors) == 1:
        return vectors[0]
    low, high = join(vectors[: len(vectors) // 2]), join(vectors[len(vectors) // 2 :])
    return low.pick(range(2 * low.lanes), high)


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

    def add(self, amount: Value | int) -> None:
        self.set(self.get() + amount)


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
            counter.add(1)

    def steps(self, stop: Value, step: int) -> Iterator[Value]:
        """A run-time loop over 0, step, 2 * step and so on, below `stop`."""
        for index in self.range((stop + (step - 1)) // step):
            yield index * step

    def vectors(self, count: Value, lanes: int) -> Iterator[tuple[Value, int]]:
        """Covers `count` items with (start, lanes): whole vectors, and then single items."""
        yield from ((index * lanes, lanes) for index in self.range(count // lanes))
        yield from ((at, 1) for at in self.range(count, count & -lanes))

    def lines(
        self, target: Value, count: Value, size: int, streamed: bool
    ) -> Iterator[tuple[Value, int, Callable[[Value, Value], None]]]:
        """Covers `count` aligned items of `size` bytes at `target` with (start, lanes, store).

        With `streamed`, whole cache lines pass the cache, and other items are stored singly.
        """
        lanes = CACHE_LINE // size
        if not streamed:
            yield from ((*each, self.store) for each in self.vectors(count, lanes))
            return
        head = (((self.constant(0) - target) & (CACHE_LINE - 1)) // size).at_most(count)
        whole = (count - head) // lanes
        yield from ((at, 1, self.store) for at in self.range(head))
        yield from ((head + line * lanes, lanes, self.stream) for line in self.range(whole))
        yield from ((at, 1, self.store) for at in self.range(count, head + whole * lanes))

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


def compiled(arguments: int, **options: bool) -> Callable[..., Callable[..., Compiled]]:
    """Makes `body(*constants, kernel, *arguments)` a function from its constants to a Compiled."""

    def decorate(body: Callable[..., None]) -> Callable[..., Compiled]:
        return once(lambda *given: Compiled(functools.partial(body, *given), arguments, **options))

    return decorate
