"""The arithmetic: one vector loop for each dtype and operator, generated as LLVM IR.

Each loop reads every source in rank order, accumulates in registers (fp32 for the 16-bit floats), rounds once, and
writes the result to every target. So the bits depend on neither the algorithm nor the message size.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from rankwise.backend.opcodes import COMPLEX, DTYPES, FLOATS, Reduction, arithmetic_of, can_reduce, encode
from rankwise.ops.intrinsics import I8, I32, I64, llvm_function, pointer, sfence, splat, store_nontemporal

_FLOAT_TYPES = {"float32": ir.FloatType(), "float64": ir.DoubleType(), "float16": ir.HalfType()}
_INTEGER_INSTRUCTIONS = {
    Reduction.SUM: "add",
    Reduction.AVG: "add",
    Reduction.PRODUCT: "mul",
    Reduction.BAND: "and_",
    Reduction.BOR: "or_",
    Reduction.BXOR: "xor",
}
_FOR_BOOL = {
    Reduction.SUM: Reduction.BOR,
    Reduction.MAX: Reduction.BOR,
    Reduction.PRODUCT: Reduction.BAND,
    Reduction.MIN: Reduction.BAND,
}


def reduce(arithmetic: int, sources: int, count: int, targets: int, copies: int, streams: int, nbytes: int) -> None:
    """`sources` and `targets` are arrays of addresses. A target may be one of the sources.

    The first `streams` targets may be written with non-temporal stores, and must start on a cache line.
    """
    _run_loop(arithmetic, sources, count, targets, copies, streams, nbytes)
    if streams:
        sfence()


@llvm_function
def _run_loop(builder: ir.IRBuilder, arithmetic: ir.Value, *operands: ir.Value) -> None:
    builder.function.attributes.add("optsize")  # the loops are as wide as they should be; unrolling only costs time
    end = builder.append_basic_block()
    switch = builder.switch(arithmetic, end)
    for (dtype, op), codes in _distinct_loops().items():
        block = builder.append_basic_block()
        for code in codes:
            switch.add_case(I64(code), block)
        builder.position_at_end(block)
        done = I64(0)
        for width in _widths(dtype, op):
            done = _Loop(builder, dtype, op, width).emit(done, *operands)
        builder.branch(end)
    builder.position_at_end(end)


def _distinct_loops() -> dict[tuple[str, Reduction], list[int]]:
    loops = defaultdict(list)
    for index, dtype in enumerate(DTYPES):
        for op in Reduction:
            if can_reduce(dtype, op):
                loops[_equivalent(dtype, op)].append(arithmetic_of(encode(0, op, index, 0, 0, 0)))
    return loops


def _equivalent(dtype: str, op: Reduction) -> tuple[str, Reduction]:
    """Many pairs come to the same instructions, and compiling each once is quicker."""
    if dtype == "bool":
        op = _FOR_BOOL.get(op, op)
    if op >= Reduction.BAND:
        return "int8", op
    if op in (Reduction.SUM, Reduction.PRODUCT):
        dtype = dtype.removeprefix("u")
    return COMPLEX.get(dtype, dtype), op


def _bits(dtype: str) -> int:
    return int(dtype.lstrip("bfloatuin"))


def _widths(dtype: str, op: Reduction) -> tuple[int, ...]:
    """Elements an iteration, for the main loop and then for the tail."""
    if dtype in FLOATS and op <= Reduction.AVG:
        return 2048 // max(32, _bits(dtype)), 1
    return (1,) if op == Reduction.AVG else (512 // _bits(dtype), 1)


@dataclass
class _Loop:
    builder: ir.IRBuilder
    dtype: str
    op: Reduction
    width: int

    def emit(self, start: Any, sources: Any, count: Any, targets: Any, copies: Any, streams: Any, nbytes: Any) -> Any:
        """Reduce as many whole vectors as fit from `start` on, and return where they end."""
        builder, stride = self.builder, I64(self.width * _bits(self.dtype) // 8)
        stop = builder.and_(nbytes, builder.neg(stride))
        with cgutils.for_range_slice(builder, start, stop, stride) as (offset, _):
            first = self._load(sources, I64(0), offset)
            total = cgutils.alloca_once(builder, first.type)
            builder.store(first, total)
            with cgutils.for_range(builder, count, start=I64(1)) as source:
                builder.store(self._combine(builder.load(total), self._load(sources, source.index, offset)), total)
            result = self._narrow(self._average(builder.load(total), count))
            if stride.constant > 64:
                with cgutils.for_range(builder, streams) as target:
                    store_nontemporal(builder, result, self._place(targets, target.index, offset))
            with cgutils.for_range(builder, copies, start=streams if stride.constant > 64 else None) as target:
                builder.store(result, self._place(targets, target.index, offset), align=1)
        return stop

    def _vector(self, element: ir.Type) -> ir.VectorType:
        return ir.VectorType(element, self.width)

    def _constant(self, value: int) -> ir.Constant:
        return self._vector(I32)([value] * self.width)

    @property
    def _stored(self) -> ir.VectorType:
        return self._vector(_FLOAT_TYPES.get(self.dtype) or ir.IntType(_bits(self.dtype)))

    def _place(self, table: Any, index: Any, offset: Any) -> Any:
        builder = self.builder
        base = pointer(builder, builder.load(builder.gep(pointer(builder, table), [index])), I8)
        return builder.bitcast(builder.gep(base, [offset]), self._stored.as_pointer())

    def _load(self, table: Any, index: Any, offset: Any) -> Any:
        builder, floats = self.builder, self._vector(ir.FloatType())
        value = builder.load(self._place(table, index, offset), align=1)
        if self.dtype == "bfloat16":
            return builder.bitcast(builder.shl(builder.zext(value, self._vector(I32)), self._constant(16)), floats)
        if self.dtype == "float16":
            return builder.fpext(value, floats)
        if self.op == Reduction.AVG and self.dtype not in FLOATS:
            return (builder.zext if self.dtype.startswith("u") else builder.sext)(value, self._vector(I64))
        return value

    def _combine(self, total: Any, term: Any) -> Any:
        builder, comparison = self.builder, "<" if self.op == Reduction.MIN else ">"
        if self.dtype in FLOATS:
            if self.op <= Reduction.PRODUCT:
                return (builder.fmul if self.op == Reduction.PRODUCT else builder.fadd)(total, term)
            is_nan = builder.fcmp_unordered("uno", term, term)
            return builder.select(builder.or_(builder.fcmp_ordered(comparison, term, total), is_nan), term, total)
        if self.op in _INTEGER_INSTRUCTIONS:
            return getattr(builder, _INTEGER_INSTRUCTIONS[self.op])(total, term)
        compare = builder.icmp_unsigned if self.dtype.startswith("u") else builder.icmp_signed
        return builder.select(compare(comparison, term, total), term, total)

    def _average(self, total: Any, count: Any) -> Any:
        if self.op != Reduction.AVG:
            return total
        builder, is_float = self.builder, self.dtype in FLOATS
        divisor = builder.sitofp(count, total.type.element) if is_float else count
        return (builder.fdiv if is_float else builder.sdiv)(total, splat(builder, divisor, self.width))

    def _narrow(self, total: Any) -> Any:
        builder = self.builder
        if self.dtype != "bfloat16":
            return (builder.fptrunc if self.dtype in FLOATS else builder.trunc)(total, self._stored)
        # To nearest, ties to even. A NaN here has empty low bits, as its operands had, so it cannot round away.
        bits = builder.bitcast(total, self._vector(I32))
        odd = builder.and_(builder.lshr(bits, self._constant(16)), self._constant(1))
        rounded = builder.add(builder.add(bits, self._constant(0x7FFF)), odd)
        return builder.trunc(builder.lshr(rounded, self._constant(16)), self._stored)
