"""The GEMM's microkernel and packing, written as LLVM vector code, since Numba would not keep a tile in registers."""

from itertools import product

from llvmlite import ir
from numba.core import cgutils

from rankwise.ops.intrinsics import I8, I32, I64, call_llvm, llvm_function, pointer
from rankwise.ops.simd import LANES, Code, Value

ROWS, WIDTH = (8, 32) if LANES == 16 else (4, 24)  # of a tile
STEP = 4 * WIDTH  # bytes from one step of a panel's depth to the next
UNROLL = 4
DEPTH = 256  # of a panel
LEFT_STRIDE = 4 * DEPTH + 64  # the spare cache line spreads a tile's rows over the cache's sets


@llvm_function
def copy_one(
    builder: ir.IRBuilder, target: ir.Value, target_size: ir.Value, source: ir.Value, source_size: ir.Value
) -> None:
    code = Code(builder, 1)
    code.store(code.load(source, 0, source_size), target, 0, target_size)


@llvm_function
def copy_rows(
    builder: ir.IRBuilder,
    target: ir.Value,
    target_stride: ir.Value,
    source: ir.Value,
    itemsize: ir.Value,
    stride: ir.Value,
    rows: ir.Value,
    width: ir.Value,
) -> None:
    """Widen `rows` rows, whose `width` is a multiple of `LANES`."""
    code = Code(builder)
    for size in code.each_itemsize(itemsize):
        with cgutils.for_range(builder, rows) as loop:
            to, row = code.at(target, loop.index, target_stride), code.at(source, loop.index, stride)
            with builder.if_else(builder.icmp_signed("==", width, I64(WIDTH))) as (panel, other):
                with panel:
                    for column in range(0, WIDTH, LANES):
                        code.store(code.load(row, column, size), to, column)
                with other, cgutils.for_range_slice(builder, I64(0), width, I64(LANES)) as (index, _):
                    code.store(code.load(row, index, size), to, index)


@llvm_function
def transpose_square(
    builder: ir.IRBuilder,
    target: ir.Value,
    target_stride: ir.Value,
    source: ir.Value,
    itemsize: ir.Value,
    stride: ir.Value,
) -> None:
    """Write `LANES` rows of as many elements as columns, by swapping ever smaller quarters."""
    code = Code(builder)
    for known_size in code.each_itemsize(itemsize):
        rows = [code.load(code.at(source, row, stride), 0, known_size).ir for row in range(LANES)]
        for size in (LANES >> shift for shift in range(1, LANES.bit_length())):
            upper = [lane - size + LANES if lane & size else lane for lane in range(LANES)]
            masks = code.integers(upper), code.integers([lane + size for lane in upper])
            for row in (row for row in range(LANES) if not row & size):
                rows[row], rows[row + size] = [builder.shuffle_vector(rows[row], rows[row + size], m) for m in masks]
        for index, column in enumerate(rows):
            code.store(Value(code, column), code.at(target, index, target_stride))


@llvm_function
def multiply_tile(
    builder: ir.IRBuilder,
    out: ir.Value,
    out_size: ir.Value,
    out_stride: ir.Value,
    start: ir.Value,
    start_size: ir.Value,
    start_stride: ir.Value,
    left: ir.Value,
    right: ir.Value,
    depth: ir.Value,
    vectors: ir.Value,
    next_tile: ir.Value,
    tile_lines: ir.Value,
    next_panel: ir.Value,
    panel_lines: ir.Value,
) -> None:
    """`out = start + left @ right`, so many `vectors` wide, from packed operands. `UNROLL` divides `depth`.

    Each turn of the loop also fetches a cache line of `next_tile` and one of `next_panel`, by their lists of offsets.
    """
    code = Code(builder)
    for width in range(LANES, WIDTH + 1, LANES):
        with builder.if_then(builder.icmp_signed("==", vectors, I64(width // LANES))):
            places = list(product(range(ROWS), range(0, width, LANES)))
            totals = {place: cgutils.alloca_once_value(builder, code.floats(None)) for place in places}
            with cgutils.for_range(builder, builder.udiv(depth, I64(UNROLL))) as loop:
                _prefetch(code, next_tile, tile_lines, loop.index)
                _prefetch(code, next_panel, panel_lines, loop.index)
                factors, columns = code.at(left, loop.index, UNROLL * 4), code.at(right, loop.index, UNROLL * STEP)
                for step, ((row, column), total) in product(range(UNROLL), totals.items()):
                    factor = code.broadcast(factors, row * LEFT_STRIDE // 4 + step)
                    loaded = code.load(columns, step * WIDTH + column)
                    builder.store(factor.multiply_add(loaded, Value(code, builder.load(total))).ir, total)
            for size in code.each_itemsize(start_size):
                for (row, column), total in totals.items():
                    first = code.load(code.at(start, row, start_stride), column, size)
                    builder.store(builder.fadd(first.ir, builder.load(total)), total)
            for size in code.each_itemsize(out_size):
                for (row, column), total in totals.items():
                    code.store(Value(code, builder.load(total)), code.at(out, row, out_stride), column, size)


def _prefetch(code: Code, base: ir.Value, offsets: ir.Value, index: ir.Value) -> None:
    builder = code.builder
    line = pointer(builder, builder.add(base, builder.load(pointer(builder, code.at(offsets, index, 8)))), I8)
    call_llvm(builder, "llvm.prefetch.p0", line, I32(0), I32(2), I32(1))  # data, to be read, into L2
