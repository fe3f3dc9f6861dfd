"""Writes LLVM vector code as Python expressions. Numba has no vector types, and would not keep a tile in registers."""

from collections.abc import Callable, Iterator
from functools import wraps
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from rankwise.ops.attention.job import Variant
from rankwise.ops.intrinsics import I32, I64, call_llvm, pointer, splat

F32 = ir.FloatType()


def _operator(integer: str, floating: str = "", reflected: bool = False) -> Callable[["Value", Any], "Value"]:
    def apply(self: "Value", other: Any) -> "Value":
        operands = (self.like(other), self.ir) if reflected else (self.ir, self.like(other))
        return Value(self.builder, getattr(self.builder, floating if self.is_float else integer)(*operands))

    return apply


class Value:
    """A scalar or a vector. Addresses are 64-bit integers."""

    def __init__(self, builder: ir.IRBuilder, value: ir.Value) -> None:
        self.builder, self.ir = builder, value
        self.is_float = getattr(value.type, "element", value.type) == F32

    def like(self, other: Any) -> ir.Value:
        return other.ir if isinstance(other, Value) else self.ir.type(float(other) if self.is_float else other)

    __add__ = __radd__ = _operator("add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __sub__, __rsub__ = _operator("sub", "fsub"), _operator("sub", "fsub", reflected=True)
    __truediv__, __rtruediv__ = _operator("", "fdiv"), _operator("", "fdiv", reflected=True)
    __floordiv__, __mod__ = _operator("udiv"), _operator("urem")
    __and__, __or__, __xor__ = _operator("and_"), _operator("or_"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("lshr")

    def __lt__(self, other: Any) -> "Value":
        return self._compare("<", other)

    def __gt__(self, other: Any) -> "Value":
        return self._compare(">", other)

    def _compare(self, relation: str, other: Any) -> "Value":
        compare = self.builder.fcmp_ordered if self.is_float else self.builder.icmp_signed
        return Value(self.builder, compare(relation, self.ir, self.like(other)))

    def is_below(self, other: "Value") -> "Value":
        """As unsigned integers."""
        return Value(self.builder, self.builder.icmp_unsigned("<", self.ir, other.ir))

    def where(self, condition: "Value", otherwise: Any) -> "Value":
        return Value(self.builder, self.builder.select(condition.ir, self.ir, self.like(otherwise)))

    def max(self, other: Any) -> "Value":
        return self.where(self > other, other)

    def min(self, other: Any) -> "Value":
        return self.where(self < other, other)

    def cast(self, instruction: str, kind: ir.Type) -> "Value":
        return Value(self.builder, getattr(self.builder, instruction)(self.ir, kind))


class Variable:
    def __init__(self, initial: Value) -> None:
        self._builder, self._slot = initial.builder, cgutils.alloca_once(initial.builder, initial.ir.type)
        self.set(initial)

    def get(self) -> Value:
        return Value(self._builder, self._builder.load(self._slot))

    def set(self, value: Value) -> None:
        self._builder.store(value.ir, self._slot)


class Code:
    def __init__(self, builder: ir.IRBuilder, variant: Variant) -> None:
        self.builder, self.variant, self.lanes = builder, variant, variant.lanes
        self.floats, self.words = ir.VectorType(F32, self.lanes), ir.VectorType(I32, self.lanes)

    def value(self, value: Any, kind: ir.Type = I64) -> Value:
        return value if isinstance(value, Value) else Value(self.builder, kind(value))

    def load(self, address: Value, kind: ir.Type | None = None) -> Value:
        return Value(self.builder, self.builder.load(pointer(self.builder, address.ir, kind or self.floats), align=1))

    def store(self, address: Value, value: Value) -> None:
        self.builder.store(value.ir, pointer(self.builder, address.ir, value.ir.type), align=1)

    def splat(self, scalar: Value) -> Value:
        """A 64-bit integer is cut to 32."""
        scalar = scalar.cast("trunc", I32) if scalar.ir.type == I64 else scalar
        return Value(self.builder, splat(self.builder, scalar.ir, self.lanes))

    def call(self, name: str, result: ir.Type, *arguments: Value) -> Value:
        return Value(self.builder, call_llvm(self.builder, name, *(each.ir for each in arguments), result=result))

    def fma(self, first: Value, second: Any, term: Any) -> Value:
        operands = (self.value(each, self.floats) for each in (first, second, term))
        return self.call(f"llvm.fma.v{self.lanes}f32", self.floats, *operands)

    def range(self, start: Any, stop: Any, step: Any = 1) -> Iterator[Value]:
        """A loop in the kernel: the body of the Python loop is emitted once."""
        with cgutils.for_range_slice(self.builder, *(self.value(each).ir for each in (start, stop, step))) as (
            index,
            _,
        ):
            yield Value(self.builder, index)

    def when(self, condition: Value) -> Any:
        return self.builder.if_then(condition.ir)


def subroutine(emit: Callable[..., None]) -> Callable[..., None]:
    """Emit `emit(code, *integers)` once, as a function that each use calls. That keeps compilation short."""

    @wraps(emit)
    def call(code: Code, *arguments: Any) -> None:
        module = code.builder.module
        if (function := module.globals.get(emit.__name__)) is None:
            function = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64] * len(arguments)), emit.__name__)
            function.linkage = "internal"
            function.attributes.add("noinline")
            builder = ir.IRBuilder(function.append_basic_block())
            emit(Code(builder, code.variant), *(Value(builder, each) for each in function.args))
            builder.ret_void()
        code.builder.call(function, [code.value(each).ir for each in arguments])

    return call
