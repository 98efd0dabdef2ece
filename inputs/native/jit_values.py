"""The numbers and vectors of the kernel language in jit.py."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir

U8, I16, I32, I64 = map(ir.IntType, (8, 16, 32, 64))
F32, F64 = ir.FloatType(), ir.DoubleType()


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
