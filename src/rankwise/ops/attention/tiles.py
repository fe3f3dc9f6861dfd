"""The kernels' building blocks: the register tile, packing, and elementwise functions."""

from typing import Any

from llvmlite import ir

from rankwise.ops.attention.job import ROW_GAP
from rankwise.ops.intrinsics import I32
from rankwise.ops.packed import HIGH_HALF, VariantCode, fill_zeros, multiply_add, prefetch
from rankwise.ops.simd import F32, Value, Variable, subroutine

_ROUNDER = 1.5 * 2**23 + 127  # adding this leaves the biased exponent of 2^round(x) in a float's low bits
_EXP2_TERMS = (1.535336e-4, 1.339887e-3, 9.618437e-3, 5.550332e-2, 2.402265e-1, 6.931472e-1)  # of (2^x - 1) / x
_AHEAD = 8  # rows; the processor does not prefetch over a stride of several heads
LOG2_E = 1.4426950408889634


def tile_rows(code: VariantCode) -> int:
    """A tile is this many rows of two vectors, and takes half of the registers."""
    return code.lanes // 2


def multiply_tile(
    code: VariantCode,
    out: tuple[Value, Any],
    left: tuple[Value, Any, Any],
    right: tuple[Value, Any],
    depth: Value,
    keep: list[Value] | bool = True,
) -> None:
    """`out = keep * out + left @ right`. Each is an address with its strides: by row, and for `left` then by depth."""
    rows = tile_rows(code)
    addresses = {
        (row, index): out[0] + row * out[1] + index * 4 * code.lanes for row in range(rows) for index in (0, 1)
    }
    totals = {}
    for place, address in addresses.items():
        initial = code.value(0.0, code.floats) if keep is False else code.read(address)
        totals[place] = Variable(initial if isinstance(keep, bool) else initial * keep[place[1]])
    for first in code.range(0, depth, 2):
        for step in (first, first + 1):
            columns = [code.read(right[0] + step * right[1] + index * 4 * code.lanes) for index in range(2)]
            for row in range(rows):
                factor = code.splat(code.read(left[0] + step * left[2] + row * left[1], F32))
                for index, column in enumerate(columns):
                    totals[row, index].set(multiply_add(code, factor, column, totals[row, index].get()))
    for place, address in addresses.items():
        code.write(address, totals[place].get())


# Packing. A packed row of `width` elements takes `row_bytes(width)`, whatever its dtype.


def row_bytes(width: Value) -> Value:
    return width * 4 + ROW_GAP


@subroutine
def load_rows(
    code: VariantCode,
    target: Value,
    source: Value,
    stride: Value,
    itemsize: Value,
    count: Value,
    total: Value,
    width: Value,
) -> None:
    """Pack `count` rows as words, and zeros up to `total`."""
    for row in code.range(0, count):
        packed, given = target + row * row_bytes(width), source + row * stride
        _prefetch_row(code, given + _AHEAD * stride, width * itemsize)
        with code.builder.if_else((itemsize < 4 // code.variant.per_word).ir) as (widen, copy):
            with widen:
                for at in code.range(0, width, code.lanes):
                    code.write(
                        packed + at * 4, code.read(given + at * 2, code.halves).cast("zext", code.integers) << 16
                    )
            with copy:
                for offset in code.range(0, width * itemsize, 4 * code.lanes):
                    code.write(packed + offset, code.read(given + offset))
    fill_zeros(code, target + count * row_bytes(width), (total - count) * row_bytes(width))


@subroutine
def store_rows(
    code: VariantCode, target: Value, stride: Value, itemsize: Value, source: Value, count: Value, width: Value
) -> None:
    """Unpack rows of floats."""
    for row in code.range(0, count):
        _prefetch_row(code, target + (row + _AHEAD) * stride, width * itemsize)
        for at in code.range(0, width, code.lanes):
            code.store(
                code.read(source + row * row_bytes(width) + at * 4), (target + row * stride).ir, at.ir, itemsize.ir
            )


def _prefetch_row(code: VariantCode, address: Value, size: Value) -> None:
    for offset in code.range(0, size, 64):
        prefetch(address + offset)


@subroutine
def pair_rows(code: VariantCode, target: Value, source: Value, count: Value, width: Value, distance: Value) -> None:
    """Interleave bf16 rows that are `distance` apart, for a product whose depth is the rows."""
    for row in code.range(0, count // 2):
        first = source + (row + row // distance * distance) * row_bytes(width)
        for at in code.range(0, width, code.lanes):
            low, high = (
                code.read(each + at * 2, code.halves).cast("zext", code.integers)
                for each in (first, first + distance * row_bytes(width))
            )
            code.write(target + row * row_bytes(width) + at * 4, low | (high << 16))


def store_words(code: VariantCode, target: Value, stride: Any, first: Value, second: Value) -> None:
    """Store two neighbours in a product's depth."""
    if code.variant.is_paired:
        low, high = (each.cast("bitcast", code.integers) + 0x8000 for each in (first, second))
        code.write(target, (low >> 16) | (high & HIGH_HALF))
    else:
        code.write(target, first)
        code.write(target + stride, second)


# Elementwise functions.


def _split_exp2(code: VariantCode, x: Value) -> tuple[Value, Value]:
    """A power of two `p`, and a rest `r`, such that `2^x = p + p * r`."""
    rounded = x + _ROUNDER
    fraction, series = x - (rounded - _ROUNDER), code.value(_EXP2_TERMS[0], code.floats)
    for term in _EXP2_TERMS[1:]:
        series = series.multiply_add(fraction, term)
    return (rounded.cast("bitcast", code.integers) << 23).cast("bitcast", code.floats), series * fraction


def exp2(code: VariantCode, x: Value) -> Value:
    """For `x <= 0`. Tiny results are 0, since denormal numbers are slow."""
    power, rest = _split_exp2(code, x)
    return code.value(0.0, code.floats).where(x < -64, power.multiply_add(rest, power))


def tanh(code: VariantCode, x: Value) -> Value:
    """From `expm1`, which keeps its precision near 0."""
    exponent = code.call(f"llvm.fabs.v{code.lanes}f32", code.floats, x) * (-2 * LOG2_E)
    power, rest = _split_exp2(code, code.value(-64.0, code.floats).max(exponent))
    below_one = power.multiply_add(rest, power - 1)
    return code.call(f"llvm.copysign.v{code.lanes}f32", code.floats, below_one / (below_one + 2), x)


def scramble(words: Value) -> Value:
    """MurmurHash3's finalizer."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        words = (words ^ (words >> shift)) * (factor - (1 << 32))
    return words ^ (words >> 16)


def reduce(code: VariantCode, operation: str, words: Value) -> Value:
    return code.call(f"llvm.vector.reduce.{operation}.v{code.lanes}i32", I32, words).cast("sext", ir.IntType(64))
