"""Vector code on packed operands, for the GEMM and attention.

These are 32-bit words: one float, or in a paired variant two bf16 values that are neighbours in a product's depth.
Addresses and strides are in bytes.
"""

from llvmlite import ir

from rankwise.ops.intrinsics import I8, I32, call_llvm, pointer
from rankwise.ops.simd import Code, Value, subroutine
from rankwise.ops.variant import Variant

HIGH_HALF = -1 << 16


class VariantCode(Code):
    def __init__(self, builder: ir.IRBuilder, variant: Variant) -> None:
        super().__init__(builder, variant.lanes)
        self.variant, self.halves = variant, ir.VectorType(ir.IntType(16), variant.lanes)


def ceil_div(size: Value, divisor: Value | int) -> Value:
    return (size + divisor - 1) // divisor


def round_up(size: Value, multiple: int) -> Value:
    return ceil_div(size, multiple) * multiple


def multiply_add(code: VariantCode, first: Value, second: Value, total: Value) -> Value:
    if not code.variant.is_paired:
        return first.multiply_add(second, total)
    words = [each.cast("bitcast", code.integers) for each in (first, second)]
    if not code.variant.is_emulated:
        return code.call(f"llvm.x86.avx512bf16.dpbf16ps.{32 * code.lanes}", code.floats, total, *words)
    for half in (lambda word: word & HIGH_HALF, lambda word: word << 16):
        first, second = (half(word).cast("bitcast", code.floats) for word in words)
        total = first.multiply_add(second, total)
    return total


def prefetch(address: Value, level: int = 1) -> None:
    """Into the L1 or L2 cache."""
    call_llvm(
        address.builder, "llvm.prefetch.p0", pointer(address.builder, address.ir, I8), *map(I32, (0, 4 - level, 1))
    )


@subroutine
def fill_zeros(code: VariantCode, target: Value, size: Value) -> None:
    for offset in code.range(0, size, 4 * code.lanes):
        code.write(target + offset, code.value(0.0, code.floats))


@subroutine
def transpose(
    code: VariantCode, target: Value, target_stride: Value, source: Value, stride: Value, rows: Value, columns: Value
) -> None:
    """Of words, a square of vectors at a time."""
    for top in code.range(0, rows, code.lanes):
        for left in code.range(0, columns, code.lanes):
            square = [code.read(source + (top + row) * stride + left * 4).ir for row in range(code.lanes)]
            for row, vector in enumerate(_transposed(code, square)):
                code.write(target + (left + row) * target_stride + top * 4, Value(code, vector))


def _transposed(code: VariantCode, square: list[ir.Value]) -> list[ir.Value]:
    """Transpose each 4 x 4 block, and then swap ever larger quarters. Every shuffle is one x86 instruction."""
    lanes = code.lanes

    def shuffled(first: ir.Value, second: ir.Value, order: list[int], distance: int) -> list[ir.Value]:
        orders = order, [lane + distance for lane in order]
        return [code.builder.shuffle_vector(first, second, code.integers(each)) for each in orders]

    interleaved = [lane // 4 * 4 + lane % 4 // 2 + lane % 2 * lanes for lane in range(lanes)]
    for _ in range(2):
        rows = [row for row in range(lanes) if row % 4 < 2]
        square = [each for row in rows for each in shuffled(square[row], square[row + 2], interleaved, 2)]
    for size in (size for size in (4, 8) if size < lanes):
        upper = [lane - size + lanes if lane & size else lane for lane in range(lanes)]
        for row in (row for row in range(lanes) if not row & size):
            square[row], square[row + size] = shuffled(square[row], square[row + size], upper, size)
    return square
