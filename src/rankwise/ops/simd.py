"""Emits LLVM vector code that computes in fp32 on fp32 or bf16 memory. The vectors are generic, so any width runs."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partialmethod
from typing import Any, TypeAlias

from llvmlite import ir
from numba.core import cgutils
from numba.core.registry import cpu_target

from rankwise.ops.intrinsics import I32, I64, call_llvm, pointer, splat

LANES = 16 if "+avx512f" in cpu_target.target_context.codegen().magic_tuple()[2] else 8

_FLOAT, _I16 = ir.FloatType(), ir.IntType(16)
Integer: TypeAlias = ir.Value | int


class Code:
    """Emits instructions on vectors of `lanes` floats. Addresses and strides are integers, in bytes.

    An `itemsize` is 4 for fp32 or 2 for bf16. One that is known only at run time costs a well-predicted branch.
    """

    def __init__(self, builder: ir.IRBuilder, lanes: int | None = None) -> None:
        self.builder, self.lanes = builder, lanes or LANES
        self.floats, self.integers = ir.VectorType(_FLOAT, self.lanes), ir.VectorType(I32, self.lanes)

    def at(self, address: ir.Value, index: Integer, stride: Integer) -> ir.Value:
        return self.builder.add(address, self.builder.mul(_integer(index), _integer(stride)))

    def load(self, address: ir.Value, index: Integer = 0, itemsize: Integer = 4) -> "Vector":
        """The elements from number `index` on."""
        builder, result = self.builder, cgutils.alloca_once(self.builder, self.floats)
        for size in self.each_itemsize(itemsize):
            kind = self.floats if size == 4 else ir.VectorType(_I16, self.lanes)
            value = builder.load(pointer(builder, self.at(address, index, size), kind), align=size)
            if size == 2:
                value = builder.bitcast(builder.shl(builder.zext(value, self.integers), self.ints(16)), self.floats)
            builder.store(value, result)
        return Vector(self, builder.load(result))

    def store(self, vector: "Vector", address: ir.Value, index: Integer = 0, itemsize: Integer = 4) -> None:
        for size in self.each_itemsize(itemsize):
            value = vector.value
            if size == 2:
                value = self.builder.trunc(self.bfloat16_bits(value), ir.VectorType(_I16, self.lanes))
            self.builder.store(value, pointer(self.builder, self.at(address, index, size), value.type), align=size)

    def broadcast(self, address: ir.Value, index: Integer = 0) -> "Vector":
        return self.splat(self.builder.load(pointer(self.builder, self.at(address, index, 4), _FLOAT), align=4))

    def splat(self, scalar: "Vector | ir.Value | float") -> "Vector":
        """A number, or a vector of one lane, in every lane."""
        if isinstance(scalar, Vector):
            if scalar.code.lanes == self.lanes:
                return scalar
            scalar = self.builder.extract_element(scalar.value, I32(0))
        scalar = scalar if isinstance(scalar, ir.Value) else _FLOAT(float(scalar))
        return Vector(self, splat(self.builder, scalar, self.lanes))

    def each_itemsize(self, itemsize: Integer) -> Iterator[int]:
        """The loop's body is emitted for each size that `itemsize` may have."""
        if isinstance(itemsize, int):
            yield itemsize
            return
        with self.builder.if_else(self.builder.icmp_signed("==", itemsize, I64(4))) as branches:
            for size, branch in zip((4, 2), branches, strict=True):
                with branch:
                    yield size

    def each(self, count: ir.Value) -> Iterator[tuple["Code", ir.Value]]:
        """A loop over `count` elements, whose body is emitted twice: for whole vectors, and for the rest singly."""
        whole = self.builder.and_(count, I64(-self.lanes))
        for code, start, stop in ((self, I64(0), whole), (Code(self.builder, 1), whole, count)):
            with cgutils.for_range_slice(self.builder, start, stop, I64(code.lanes)) as (index, _):
                yield code, index

    def reduce(self, count: ir.Value, term: Callable[..., "Vector"], is_maximum: bool = False) -> "Vector":
        """The sum or maximum of `term(code, index)` over `count` elements, in a fixed order, as one lane."""
        builder, single = self.builder, Code(self.builder, 1)
        combine, identity = (Vector.maximum, -math.inf) if is_maximum else (Vector.__add__, 0.0)
        totals = {code.lanes: cgutils.alloca_once_value(builder, code.splat(identity).value) for code in (self, single)}
        for code, index in self.each(count):
            total = totals[code.lanes]
            builder.store(combine(Vector(code, builder.load(total)), term(code, index)).value, total)
        result, wide = Vector(single, builder.load(totals[1])), builder.load(totals[self.lanes])
        for lane in range(self.lanes):
            result = combine(result, single.splat(builder.extract_element(wide, I32(lane))))
        return result

    def ints(self, value: int) -> ir.Value:
        return self.integers([value] * self.lanes)

    def bfloat16_bits(self, value: ir.Value) -> ir.Value:
        """Rounded to the nearest even, as torch does."""
        builder, bits = self.builder, self.builder.bitcast(value, self.integers)
        half = builder.add(builder.and_(builder.lshr(bits, self.ints(16)), self.ints(1)), self.ints(0x7FFF))
        rounded = builder.lshr(builder.add(bits, half), self.ints(16))
        return builder.select(builder.fcmp_unordered("uno", value, value), self.ints(0x7FC0), rounded)


@dataclass(frozen=True)
class Vector:
    """An LLVM value with arithmetic operators. The other operand may be a number, or a vector of one lane."""

    code: Code
    value: ir.Value

    def _binary(self, instruction: str, is_reflected: bool, other: Any) -> "Vector":
        operands = self.value, self.code.splat(other).value
        return Vector(self.code, getattr(self.code.builder, instruction)(*operands[:: -1 if is_reflected else 1]))

    __add__ = __radd__ = partialmethod(_binary, "fadd", False)
    __mul__ = __rmul__ = partialmethod(_binary, "fmul", False)
    __sub__, __rsub__ = partialmethod(_binary, "fsub", False), partialmethod(_binary, "fsub", True)
    __truediv__, __rtruediv__ = partialmethod(_binary, "fdiv", False), partialmethod(_binary, "fdiv", True)

    def _intrinsic(self, name: str, *others: Any) -> "Vector":
        code, values = self.code, (self.code.splat(other).value for other in others)
        name = f"llvm.{name}.v{code.lanes}f32"
        return Vector(code, call_llvm(code.builder, name, self.value, *values, result=code.floats))

    multiply_add, sqrt = partialmethod(_intrinsic, "fma"), partialmethod(_intrinsic, "sqrt")

    def select(self, comparison: str, other: Any, if_true: Any, if_false: Any) -> "Vector":
        """A comparison with NaN is false."""
        builder = self.code.builder
        other, if_true, if_false = (self.code.splat(each).value for each in (other, if_true, if_false))
        return Vector(self.code, builder.select(builder.fcmp_ordered(comparison, self.value, other), if_true, if_false))

    def square(self) -> "Vector":
        return self * self

    def maximum(self, other: Any) -> "Vector":
        return self.select("<", other, other, self)

    def rounded_to_bfloat16(self) -> "Vector":
        code = self.code
        bits = code.builder.shl(code.bfloat16_bits(self.value), code.ints(16))
        return Vector(code, code.builder.bitcast(bits, code.floats))

    def exp(self) -> "Vector":
        """Within 2 ulp from -60 to 88. Below it is 0, so that products with it are not denormal, which is slow."""
        code, builder, x = self.code, self.code.builder, self.select(">", 88, 88, self).maximum(-61)
        shifted = x.multiply_add(1 / math.log(2), 1.5 * 2**23)  # its low bits are the nearest power of 2
        power = shifted - 1.5 * 2**23
        rest = power.multiply_add(0.693359375 - math.log(2), power.multiply_add(-0.693359375, x))
        series = code.splat(1 / math.factorial(7))
        for order in reversed(range(7)):
            series = series.multiply_add(rest, 1 / math.factorial(order))
        exponent = builder.add(builder.bitcast(shifted.value, code.integers), code.ints(127))
        scale = Vector(code, builder.bitcast(builder.shl(exponent, code.ints(23)), code.floats))
        return self.select("<", -60, 0, series * scale)


def _integer(value: Integer) -> ir.Value:
    return I64(value) if isinstance(value, int) else value
