"""Writes LLVM vector code as Python expressions. The vectors are generic, so any width runs.

Numba has no vector types, and would not keep a tile in registers.
"""

import math
from collections.abc import Callable, Iterator
from copy import copy
from functools import partialmethod, wraps
from typing import Any, TypeAlias

from llvmlite import ir
from numba.core import cgutils

from rankwise.ops.intrinsics import I32, I64, call_llvm, pointer, splat
from rankwise.ops.variant import native_variant

LANES = native_variant().lanes

F32, _I16 = ir.FloatType(), ir.IntType(16)
Integer: TypeAlias = ir.Value | int


class Code:
    """Emits instructions on vectors of `lanes` floats. Addresses and strides are integers, in bytes.

    An `itemsize` is 4 for fp32 or 2 for bf16. One that is known only at run time costs a well-predicted branch.
    """

    def __init__(self, builder: ir.IRBuilder, lanes: int | None = None) -> None:
        self.builder, self.lanes = builder, lanes or LANES
        self.floats, self.integers = ir.VectorType(F32, self.lanes), ir.VectorType(I32, self.lanes)

    def value(self, value: Any, kind: ir.Type = I64) -> "Value":
        return value if isinstance(value, Value) else Value(self, kind(value))

    def read(self, address: "Value", kind: ir.Type | None = None) -> "Value":
        """The bits as they are, where `load` converts to fp32."""
        return Value(self, self.builder.load(pointer(self.builder, address.ir, kind or self.floats), align=1))

    def write(self, address: "Value", value: "Value") -> None:
        self.builder.store(value.ir, pointer(self.builder, address.ir, value.ir.type), align=1)

    def at(self, address: ir.Value, index: Integer, stride: Integer) -> ir.Value:
        return self.builder.add(address, self.builder.mul(_integer(index), _integer(stride)))

    def load(self, address: ir.Value, index: Integer = 0, itemsize: Integer = 4) -> "Value":
        """The elements from number `index` on."""
        builder, result = self.builder, cgutils.alloca_once(self.builder, self.floats)
        for size in self.each_itemsize(itemsize):
            kind = self.floats if size == 4 else ir.VectorType(_I16, self.lanes)
            value = builder.load(pointer(builder, self.at(address, index, size), kind), align=size)
            if size == 2:
                value = builder.bitcast(builder.shl(builder.zext(value, self.integers), self.ints(16)), self.floats)
            builder.store(value, result)
        return Value(self, builder.load(result))

    def store(self, vector: "Value", address: ir.Value, index: Integer = 0, itemsize: Integer = 4) -> None:
        for size in self.each_itemsize(itemsize):
            value = vector.ir
            if size == 2:
                value = self.builder.trunc(self.bfloat16_bits(value), ir.VectorType(_I16, self.lanes))
            self.builder.store(value, pointer(self.builder, self.at(address, index, size), value.type), align=size)

    def broadcast(self, address: ir.Value, index: Integer = 0) -> "Value":
        return self.splat(self.builder.load(pointer(self.builder, self.at(address, index, 4), F32), align=4))

    def splat(self, scalar: "Value | ir.Value | float") -> "Value":
        """A number, a scalar or a vector of one lane, in every lane. A 64-bit integer is cut to 32."""
        value = scalar.ir if isinstance(scalar, Value) else scalar
        if not isinstance(value, ir.Value):
            return self.value(float(value), self.floats)
        if isinstance(value.type, ir.VectorType):
            if value.type.count == self.lanes:
                return Value(self, value)
            value = self.builder.extract_element(value, I32(0))
        value = self.builder.trunc(value, I32) if value.type == I64 else value
        return Value(self, splat(self.builder, value, self.lanes))

    def call(self, name: str, result: ir.Type, *arguments: "Value") -> "Value":
        return Value(self, call_llvm(self.builder, name, *(each.ir for each in arguments), result=result))

    def range(self, start: Any, stop: Any, step: Any = 1) -> Iterator["Value"]:
        """A loop in the kernel: the body of the Python loop is emitted once."""
        bounds = (self.value(each).ir for each in (start, stop, step))
        with cgutils.for_range_slice(self.builder, *bounds) as (index, _):
            yield Value(self, index)

    def when(self, condition: "Value") -> Any:
        return self.builder.if_then(condition.ir)

    def branches(self, condition: "Value") -> Iterator[bool]:
        """The loop's body is emitted twice: for where `condition` holds, and for where it does not."""
        with self.builder.if_else(condition.ir) as branches:
            for holds, branch in zip((True, False), branches, strict=True):
                with branch:
                    yield holds

    def each_itemsize(self, itemsize: Integer) -> Iterator[int]:
        """The loop's body is emitted for each size that `itemsize` may have."""
        if isinstance(itemsize, int):
            yield itemsize
            return
        for is_float in self.branches(Value(self, itemsize).compare("==", 4)):
            yield 4 if is_float else 2

    def each(self, count: ir.Value) -> Iterator[tuple["Code", ir.Value]]:
        """A loop over `count` elements, whose body is emitted twice: for whole vectors, and for the rest singly."""
        whole = self.builder.and_(count, I64(-self.lanes))
        for code, start, stop in ((self, I64(0), whole), (Code(self.builder, 1), whole, count)):
            with cgutils.for_range_slice(self.builder, start, stop, I64(code.lanes)) as (index, _):
                yield code, index

    def reduce(self, count: ir.Value, term: Callable[..., "Value"], is_maximum: bool = False) -> "Value":
        """The sum or maximum of `term(code, index)` over `count` elements, in a fixed order, as one lane."""
        single, identity = Code(self.builder, 1), -math.inf if is_maximum else 0.0
        combine = Value.max if is_maximum else Value.__add__
        totals = {code.lanes: Variable(code.splat(identity)) for code in (self, single)}
        for code, index in self.each(count):
            totals[code.lanes].set(combine(term(code, index), totals[code.lanes].get()))
        wide, lanes = totals[self.lanes].get(), self.lanes
        while lanes := lanes // 2:
            partners = self.integers([lane ^ lanes for lane in range(self.lanes)])
            wide = combine(wide, Value(self, self.builder.shuffle_vector(wide.ir, wide.ir, partners)))
        return combine(single.splat(wide), totals[1].get())

    def ints(self, value: int) -> ir.Value:
        return self.integers([value] * self.lanes)

    def bfloat16_bits(self, value: ir.Value) -> ir.Value:
        """Rounded to the nearest even, as torch does."""
        builder, bits = self.builder, self.builder.bitcast(value, self.integers)
        half = builder.add(builder.and_(builder.lshr(bits, self.ints(16)), self.ints(1)), self.ints(0x7FFF))
        rounded = builder.lshr(builder.add(bits, half), self.ints(16))
        return builder.select(builder.fcmp_unordered("uno", value, value), self.ints(0x7FC0), rounded)


def _operator(integer: str, floating: str = "", reflected: bool = False) -> Callable[["Value", Any], "Value"]:
    def apply(self: "Value", other: Any) -> "Value":
        operands = (self.like(other), self.ir) if reflected else (self.ir, self.like(other))
        return Value(self.code, getattr(self.builder, floating if self.is_float else integer)(*operands))

    return apply


class Value:
    """A scalar or a vector, with operators. The other operand may be a number, a scalar or a vector of one lane."""

    def __init__(self, code: Code, value: ir.Value) -> None:
        self.code, self.builder, self.ir = code, code.builder, value
        self.is_float = getattr(value.type, "element", value.type) == F32

    def like(self, other: Any) -> ir.Value:
        if not isinstance(other, Value | ir.Value):
            return self.ir.type(float(other) if self.is_float else other)
        return other.ir if isinstance(other, Value) and other.ir.type == self.ir.type else self.code.splat(other).ir

    __add__ = __radd__ = _operator("add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __sub__, __rsub__ = _operator("sub", "fsub"), _operator("sub", "fsub", reflected=True)
    __truediv__, __rtruediv__ = _operator("", "fdiv"), _operator("", "fdiv", reflected=True)
    __floordiv__, __mod__ = _operator("udiv"), _operator("urem")
    __and__, __or__, __xor__ = _operator("and_"), _operator("or_"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("lshr")

    def __lt__(self, other: Any) -> "Value":
        return self.compare("<", other)

    def __gt__(self, other: Any) -> "Value":
        return self.compare(">", other)

    def compare(self, relation: str, other: Any) -> "Value":
        """A comparison with NaN is false."""
        compare = self.builder.fcmp_ordered if self.is_float else self.builder.icmp_signed
        return Value(self.code, compare(relation, self.ir, self.like(other)))

    def is_below(self, other: "Value") -> "Value":
        """As unsigned integers."""
        return Value(self.code, self.builder.icmp_unsigned("<", self.ir, other.ir))

    def where(self, condition: "Value", otherwise: Any) -> "Value":
        return Value(self.code, self.builder.select(condition.ir, self.ir, self.like(otherwise)))

    def max(self, other: Any) -> "Value":
        """It is `other` if either is NaN."""
        return self.where(self > other, other)

    def min(self, other: Any) -> "Value":
        return self.where(self < other, other)

    def cast(self, instruction: str, kind: ir.Type) -> "Value":
        return Value(self.code, getattr(self.builder, instruction)(self.ir, kind))

    def _intrinsic(self, name: str, *others: Any) -> "Value":
        code, operands = self.code, (Value(self.code, self.like(other)) for other in others)
        return code.call(f"llvm.{name}.v{code.lanes}f32", code.floats, self, *operands)

    multiply_add, sqrt = partialmethod(_intrinsic, "fma"), partialmethod(_intrinsic, "sqrt")

    def square(self) -> "Value":
        return self * self

    def rounded_to_bfloat16(self) -> "Value":
        code = self.code
        bits = code.builder.shl(code.bfloat16_bits(self.ir), code.ints(16))
        return Value(code, code.builder.bitcast(bits, code.floats))

    def exp(self) -> "Value":
        """Within 2 ulp from -60 to 88. Below it is 0, so that products with it are not denormal, which is slow."""
        code, x = self.code, self.code.splat(-61).max(self.code.splat(88).min(self))
        shifted = x.multiply_add(1 / math.log(2), 1.5 * 2**23)  # its low bits are the nearest power of 2
        power = shifted - 1.5 * 2**23
        rest = power.multiply_add(0.693359375 - math.log(2), power.multiply_add(-0.693359375, x))
        series = code.splat(1 / math.factorial(7))
        for order in reversed(range(7)):
            series = series.multiply_add(rest, 1 / math.factorial(order))
        scale = ((shifted.cast("bitcast", code.integers) + 127) << 23).cast("bitcast", code.floats)
        return code.splat(0).where(self < -60, series * scale)


class Variable:
    def __init__(self, initial: Value) -> None:
        self._code, self._slot = initial.code, cgutils.alloca_once(initial.builder, initial.ir.type)
        self.set(initial)

    def get(self) -> Value:
        return Value(self._code, self._code.builder.load(self._slot))

    def set(self, value: Value) -> None:
        self._code.builder.store(value.ir, self._slot)


def subroutine(emit: Callable[..., None]) -> Callable[..., None]:
    """Emit `emit(code, *integers)` once, as a function that each use calls. That keeps compilation short."""

    @wraps(emit)
    def call(code: Code, *arguments: Any) -> None:
        module = code.builder.module
        if (function := module.globals.get(emit.__name__)) is None:
            function = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64] * len(arguments)), emit.__name__)
            function.linkage = "internal"
            function.attributes.add("noinline")
            inner = copy(code)
            inner.builder = ir.IRBuilder(function.append_basic_block())
            emit(inner, *(Value(inner, each) for each in function.args))
            inner.builder.ret_void()
        code.builder.call(function, [code.value(each).ir for each in arguments])

    return call


def _integer(value: Integer) -> ir.Value:
    return I64(value) if isinstance(value, int) else value
