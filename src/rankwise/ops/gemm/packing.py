"""Copies a block of a GEMM's operand into the words that the microkernel reads."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from llvmlite import ir

from rankwise.ops.intrinsics import I32, pointer
from rankwise.ops.packed import VariantCode, ceil_div, fill_zeros, prefetch, round_up, transpose
from rankwise.ops.simd import Code, Value, subroutine

TILES = {8: (4, 24), 16: (8, 32)}  # the microkernel's rows and columns, by lanes
_PADDING = 8  # packed rows come in multiples of this
_AHEAD = 8  # rows


class Operand(NamedTuple):
    """A *line* is a row of the left operand or a column of the right. One of the two strides is `itemsize`."""

    address: Value
    itemsize: Value
    line_stride: Value
    depth_stride: Value

    def at(self, line: Value, step: Value) -> Value:
        return self.address + line * self.line_stride + step * self.depth_stride


def pack(
    code: VariantCode,
    target: tuple[Value, int],
    staging: tuple[Value, int],
    operand: Operand,
    source: Value,
    lines: Value,
    steps: Value,
    is_left: bool,
) -> None:
    """Give `target` a row for each line of the left operand, or each word of the right's depth, padded with zeros.

    Buffers come with their strides. The source is read in its own order, and transposed `lanes` rows at a time.
    """
    per_word = code.variant.per_word
    for is_along_depth in code.branches(operand.depth_stride.compare("==", operand.itemsize)):
        rows, stride, length = (
            (lines, operand.line_stride, steps) if is_along_depth else (steps, operand.depth_stride, lines)
        )
        merged = 1 if is_along_depth else per_word  # source rows in a row of words
        load = _interleave_rows if merged > 1 else _copy_rows
        ahead = stride * (_AHEAD * merged * is_left)  # the microkernel has prefetched the right operand
        if is_along_depth == is_left:
            load(code, *target, source, operand.itemsize, stride, rows, length, ahead)
            _pad(code, *target, ceil_div(rows, merged), _PADDING)
            continue
        words = ceil_div(length, per_word // merged)
        for first in code.range(0, rows, code.lanes * merged):
            count, part = (rows - first).min(code.lanes * merged), source + first * stride
            to = target[0] + first // merged * 4, target[1]
            is_ready = (length * operand.itemsize).compare("==", round_up(words, code.lanes) * 4) & (
                count > code.lanes - 1
            )
            for is_direct in (False,) if is_left else code.branches(is_ready):
                if not is_direct:
                    load(code, *staging, part, operand.itemsize, stride, count, length, ahead)
                    _pad(code, *staging, ceil_div(count, merged), code.lanes)
                transpose(code, *to, *((part, stride) if is_direct else staging), code.lanes, words)


def _pad(code: VariantCode, address: Value, stride: int, rows: Value, multiple: int) -> None:
    fill_zeros(code, address + rows * stride, (round_up(rows, multiple) - rows) * stride)


@subroutine
def _copy_rows(code: VariantCode, *arguments: Value) -> None:
    """bf16 is widened, unless the variant is paired."""
    (target, target_stride, source, itemsize, stride, rows, length, ahead), per_word = arguments, code.variant.per_word
    for size in code.each_itemsize(2 if code.variant.is_paired else itemsize.ir):
        kind = ir.VectorType(ir.IntType(8 * size), code.lanes * per_word)
        for row, at, rest in _vectors(code, rows, length, kind.count):
            place = source + row * stride + at * size
            prefetch(place + ahead)
            vector = _read(code, place, kind, rest)
            words = vector.cast("zext", code.integers) << 16 if size * per_word < 4 else vector
            code.write(target + row * target_stride + at * (4 // per_word), words)


@subroutine
def _interleave_rows(code: VariantCode, *arguments: Value) -> None:
    """Two rows of bf16 make one of words. An odd last row is paired with zeros."""
    target, target_stride, source, _, stride, rows, length, ahead = arguments
    for row, at, rest in _vectors(code, ceil_div(rows, 2), length, code.lanes):
        first, has_second = source + row * 2 * stride + at * 2, row * 2 + 1 < rows
        places = first, first + stride.where(has_second, 0)
        for place in places:
            prefetch(place + ahead)
        low, high = (_read(code, place, code.halves, rest).cast("zext", code.integers) for place in places)
        code.write(target + row * target_stride + at * 4, low | (high << 16).where(has_second, 0))


def _vectors(code: VariantCode, rows: Value, length: Value, count: int) -> Iterator[tuple[Value, Any, Value | None]]:
    """Loops over a matrix in vectors of `count` elements: their row and column, and the length of a partial one."""
    panel, whole = TILES[code.lanes][1], length // count * count
    for is_panel in code.branches(length.compare("==", panel)):  # short enough to gain from unrolling
        for row in code.range(0, rows):
            for at in range(0, panel, count) if is_panel else code.range(0, whole, count):
                yield row, at, None
            if not is_panel:
                with code.when(whole < length):
                    yield row, whole, length - whole


def _read(code: VariantCode, address: Value, kind: ir.VectorType, length: Value | None) -> Value:
    """Elements past `length` are zeros, and their memory is not touched."""
    if length is None:
        return code.read(address, kind)
    wide = Code(code.builder, kind.count)
    mask = wide.value(list(range(kind.count)), wide.integers) < wide.splat(length)
    place = Value(code, pointer(code.builder, address.ir, kind))
    name = f"llvm.masked.load.v{kind.count}{kind.element}.p0"
    return code.call(name, kind, place, code.value(1, I32), mask, code.value(None, kind))
