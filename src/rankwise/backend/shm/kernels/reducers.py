"""The arithmetic: one vector loop for each dtype and operator, generated as LLVM IR.

Each loop reads every source in rank order, accumulates in registers (fp32 for the 16-bit floats), rounds once, and
writes the result to every target. So the bits depend on neither the algorithm nor the message size.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from rankwise.backend.shm.kernels.intrinsics import I8, I32, I64, finish_streaming, pointer, store_streaming
from rankwise.backend.shm.kernels.opcodes import COMPLEX, DTYPES, FLOATS, Op, arithmetic_of, can_reduce, encode

_FLOAT_TYPES = {"float32": ir.FloatType(), "float64": ir.DoubleType(), "float16": ir.HalfType()}
_INTEGER_INSTRUCTIONS = {
    Op.SUM: "add",
    Op.AVG: "add",
    Op.PRODUCT: "mul",
    Op.BAND: "and_",
    Op.BOR: "or_",
    Op.BXOR: "xor",
}
_FOR_BOOL = {Op.SUM: Op.BOR, Op.MAX: Op.BOR, Op.PRODUCT: Op.BAND, Op.MIN: Op.BAND}


def reduce(arithmetic: int, sources: int, count: int, targets: int, copies: int, streams: int, nbytes: int) -> None:
    """`sources` and `targets` are arrays of addresses. A target may be one of the sources.

    The first `streams` targets may be written past the caches, and must start on a cache line.
    """
    _run_loop(arithmetic, (sources, count, targets, copies, streams, nbytes))
    if streams:
        finish_streaming()


@intrinsic
def _run_loop(_typing: Any, arithmetic: Any, operands: Any) -> Any:
    def emit(_context: Any, builder: ir.IRBuilder, _signature: Any, args: Any) -> None:
        values = cgutils.unpack_tuple(builder, args[1])
        builder.function.attributes.add("optsize")  # the loops are as wide as they should be; unrolling only costs time
        end = builder.append_basic_block()
        switch = builder.switch(args[0], end)
        for (dtype, op), codes in _distinct_loops().items():
            block = builder.append_basic_block()
            for code in codes:
                switch.add_case(I64(code), block)
            builder.position_at_end(block)
            done = I64(0)
            for width in _widths(dtype, op):
                done = _Loop(builder, dtype, op, width).emit(done, *values)
            builder.branch(end)
        builder.position_at_end(end)

    return types.void(arithmetic, operands), emit


def _distinct_loops() -> dict[tuple[str, Op], list[int]]:
    loops = defaultdict(list)
    for index, dtype in enumerate(DTYPES):
        for op in Op:
            if can_reduce(dtype, op):
                loops[_equivalent(dtype, op)].append(arithmetic_of(encode(0, op, index, 0, 0, 0)))
    return loops


def _equivalent(dtype: str, op: Op) -> tuple[str, Op]:
    """Many pairs come to the same instructions, and compiling each once is quicker."""
    if dtype == "bool":
        op = _FOR_BOOL.get(op, op)
    if op >= Op.BAND:
        return "int8", op
    if op in (Op.SUM, Op.PRODUCT):
        dtype = dtype.removeprefix("u")
    return COMPLEX.get(dtype, dtype), op


def _bits(dtype: str) -> int:
    return int(dtype.lstrip("bfloatuin"))


def _widths(dtype: str, op: Op) -> tuple[int, ...]:
    """Elements a turn, for the main loop and then for the tail."""
    if dtype in FLOATS and op <= Op.AVG:
        return 2048 // max(32, _bits(dtype)), 1
    return (1,) if op == Op.AVG else (512 // _bits(dtype), 1)


@dataclass
class _Loop:
    builder: ir.IRBuilder
    dtype: str
    op: Op
    width: int

    def emit(self, start: Any, sources: Any, count: Any, targets: Any, copies: Any, streams: Any, nbytes: Any) -> Any:
        """Reduce as many whole vectors as fit from `start` on, and return where they end."""
        builder, step = self.builder, I64(self.width * _bits(self.dtype) // 8)
        stop = builder.and_(nbytes, builder.neg(step))
        with cgutils.for_range_slice(builder, start, stop, step) as (offset, _):
            first = self._load(sources, I64(0), offset)
            total = cgutils.alloca_once(builder, first.type)
            builder.store(first, total)
            with cgutils.for_range(builder, count, start=I64(1)) as source:
                builder.store(self._combine(builder.load(total), self._load(sources, source.index, offset)), total)
            result = self._narrow(self._average(builder.load(total), count))
            if step.constant > 64:
                with cgutils.for_range(builder, streams) as target:
                    store_streaming(builder, result, self._place(targets, target.index, offset))
            with cgutils.for_range(builder, copies, start=streams if step.constant > 64 else None) as target:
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
        if self.op == Op.AVG and self.dtype not in FLOATS:
            return (builder.zext if self.dtype.startswith("u") else builder.sext)(value, self._vector(I64))
        return value

    def _combine(self, total: Any, term: Any) -> Any:
        builder, comparison = self.builder, "<" if self.op == Op.MIN else ">"
        if self.dtype in FLOATS:
            if self.op <= Op.PRODUCT:
                return (builder.fmul if self.op == Op.PRODUCT else builder.fadd)(total, term)
            is_nan = builder.fcmp_unordered("uno", term, term)
            return builder.select(builder.or_(builder.fcmp_ordered(comparison, term, total), is_nan), term, total)
        if self.op in _INTEGER_INSTRUCTIONS:
            return getattr(builder, _INTEGER_INSTRUCTIONS[self.op])(total, term)
        compare = builder.icmp_unsigned if self.dtype.startswith("u") else builder.icmp_signed
        return builder.select(compare(comparison, term, total), term, total)

    def _average(self, total: Any, count: Any) -> Any:
        if self.op != Op.AVG:
            return total
        builder, is_float = self.builder, self.dtype in FLOATS
        divisor = builder.sitofp(count, total.type.element) if is_float else count
        first = builder.insert_element(total.type(ir.Undefined), divisor, I32(0))
        return (builder.fdiv if is_float else builder.sdiv)(
            total, builder.shuffle_vector(first, first, self._constant(0))
        )

    def _narrow(self, total: Any) -> Any:
        builder = self.builder
        if self.dtype != "bfloat16":
            return (builder.fptrunc if self.dtype in FLOATS else builder.trunc)(total, self._stored)
        # To nearest, ties to even. A NaN here has empty low bits, as its operands had, so it cannot round away.
        bits = builder.bitcast(total, self._vector(I32))
        odd = builder.and_(builder.lshr(bits, self._constant(16)), self._constant(1))
        rounded = builder.add(builder.add(bits, self._constant(0x7FFF)), odd)
        return builder.trunc(builder.lshr(rounded, self._constant(16)), self._stored)
