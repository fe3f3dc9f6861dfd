"""The GEMM's microkernel and packing, written as LLVM vector code, since Numba would not keep a tile in registers."""

from itertools import product

from llvmlite import ir
from numba.core import cgutils
from numba.core.registry import cpu_target

from rankwise.ops.intrinsics import I8, I32, I64, call_llvm, llvm_function, pointer, splat

_HAS_AVX512 = "+avx512f" in cpu_target.target_context.codegen().magic_tuple()[2]
LANES, ROWS, WIDTH = (16, 8, 32) if _HAS_AVX512 else (8, 4, 24)  # floats in a vector; a tile's rows and columns
STEP = 4 * WIDTH  # bytes from one step of a panel's depth to the next
UNROLL = 4

_FLOAT = ir.FloatType()
_VECTOR = ir.VectorType(_FLOAT, LANES)


class _Code:
    """Emits instructions. Addresses and strides are integers, in bytes."""

    def __init__(self, builder: ir.IRBuilder) -> None:
        self.builder = builder

    def at(self, address: ir.Value, index: ir.Value | int, stride: ir.Value | int) -> ir.Value:
        index, stride = (I64(value) if isinstance(value, int) else value for value in (index, stride))
        return self.builder.add(address, self.builder.mul(index, stride))

    def load(self, address: ir.Value, index: ir.Value | int = 0, kind: ir.Type = _VECTOR) -> ir.Value:
        return self.builder.load(self._pointer(address, index, kind), align=4)

    def store(self, vector: ir.Value, address: ir.Value, index: int = 0) -> None:
        self.builder.store(vector, self._pointer(address, index, _VECTOR), align=4)

    def shuffle(self, first: ir.Value, second: ir.Value, lanes: list[int]) -> ir.Value:
        return self.builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(I32, LANES), lanes))

    def broadcast(self, address: ir.Value, index: int) -> ir.Value:
        return splat(self.builder, self.load(address, index, _FLOAT), LANES)

    def multiply_add(self, first: ir.Value, second: ir.Value, total: ir.Value) -> None:
        sum_ = call_llvm(self.builder, f"llvm.fma.v{LANES}f32", first, second, self.builder.load(total), result=_VECTOR)
        self.builder.store(sum_, total)

    def prefetch(self, base: ir.Value, offsets: ir.Value, index: ir.Value) -> None:
        line = self._pointer(self.builder.add(base, self.load(offsets, index, I64)), 0, I8)
        call_llvm(self.builder, "llvm.prefetch.p0", line, I32(0), I32(2), I32(1))  # data, to be read, into L2

    def _pointer(self, address: ir.Value, index: ir.Value | int, kind: ir.Type) -> ir.Value:
        return self.builder.gep(pointer(self.builder, address, kind), [I64(index) if isinstance(index, int) else index])


@llvm_function
def copy_step(builder: ir.IRBuilder, target: ir.Value, source: ir.Value) -> None:
    code = _Code(builder)
    for index in range(WIDTH // LANES):
        code.store(code.load(source, index), target, index)


@llvm_function
def transpose_square(builder: ir.IRBuilder, target: ir.Value, source: ir.Value, stride: ir.Value) -> None:
    """Write `LANES` rows of as many floats into a panel as columns, by swapping ever smaller quarters."""
    code = _Code(builder)
    rows = [code.load(code.at(source, row, stride)) for row in range(LANES)]
    for size in (LANES >> shift for shift in range(1, LANES.bit_length())):
        upper = [lane - size + LANES if lane & size else lane for lane in range(LANES)]
        for row in (row for row in range(LANES) if not row & size):
            pair = rows[row], rows[row + size]
            rows[row], rows[row + size] = code.shuffle(*pair, upper), code.shuffle(*pair, [n + size for n in upper])
    for index, row in enumerate(rows):
        code.store(row, target, index * WIDTH // LANES)


@llvm_function
def multiply_tile(
    builder: ir.IRBuilder,
    out: ir.Value,
    out_stride: ir.Value,
    start: ir.Value,
    start_stride: ir.Value,
    left: ir.Value,
    right: ir.Value,
    depth: ir.Value,
    next_tile: ir.Value,
    tile_lines: ir.Value,
    next_panel: ir.Value,
    panel_lines: ir.Value,
) -> None:
    """`out = start + left @ right` from two panels, whose `depth` is a multiple of `UNROLL`.

    Each turn of the loop also fetches a cache line of `next_tile` and one of `next_panel`, by their lists of offsets.
    """
    code, vectors = _Code(builder), range(WIDTH // LANES)
    totals = {place: cgutils.alloca_once_value(builder, _VECTOR(None)) for place in product(range(ROWS), vectors)}
    with cgutils.for_range(builder, builder.udiv(depth, I64(UNROLL))) as loop:
        code.prefetch(next_tile, tile_lines, loop.index)
        code.prefetch(next_panel, panel_lines, loop.index)
        factors, columns = (code.at(panel, loop.index, UNROLL * STEP) for panel in (left, right))
        for step in range(UNROLL):
            loaded = [code.load(columns, step * len(vectors) + index) for index in vectors]
            for row in range(ROWS):
                factor = code.broadcast(factors, step * WIDTH + row)
                for index in vectors:
                    code.multiply_add(factor, loaded[index], totals[row, index])
    for (row, index), total in totals.items():
        sum_ = builder.fadd(code.load(code.at(start, row, start_stride), index), builder.load(total))
        code.store(sum_, code.at(out, row, out_stride), index)
