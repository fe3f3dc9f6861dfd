"""A blocked GEMM, as LLVM vector code. It suits few tokens and large weights too, where BLAS waits for memory.

Both operands are packed. A block of `left` stays in the L2 cache, and a panel of `right`, one tile wide, in L1. While
that panel is multiplied the next is prefetched, so that arithmetic hides the time of memory. Addresses and strides are
in bytes, and an `itemsize` is 4 for fp32 or 2 for bf16.
"""

from collections.abc import Callable
from itertools import product
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from rankwise.ops.gemm.packing import TILES, Operand, pack
from rankwise.ops.intrinsics import I8, I64
from rankwise.ops.packed import VariantCode, ceil_div, fill_zeros, multiply_add, prefetch, round_up
from rankwise.ops.simd import F32, Code, Value, Variable, subroutine
from rankwise.ops.variant import Variant

_HEIGHT = 256  # of a block of `left`
_DEPTH = 256  # of a panel, in words
_UNROLL = 4
_SPAN = 768  # a bf16 result is summed in fp32, so many columns at a time
_GAP = 64  # bytes after each row of a buffer, so that a column does not fall into a few cache sets


def make_kernel(variant: Variant) -> Callable[..., None]:
    number = variant.number

    def multiply(
        rows: int,
        columns: int,
        depth: int,
        out: int,
        out_size: int,
        out_stride: int,
        start: int,
        start_size: int,
        start_stride: int,
        left: int,
        left_size: int,
        left_row: int,
        left_step: int,
        right: int,
        right_size: int,
        right_column: int,
        right_step: int,
    ) -> None:
        """`out = start + left @ right`, rounded once. `start` is `out`, one row with a stride of 0, or 0 for none."""
        results = out, out_size, out_stride, start, start_size, start_stride
        operands = left, left_size, left_row, left_step, right, right_size, right_column, right_step
        _emit(number, (rows, columns, depth) + results + operands)  # noqa: RUF005

    multiply.__name__ = multiply.__qualname__ = f"multiply_{number}"
    return multiply


@intrinsic(prefer_literal=True)
def _emit(_typing: Any, number: Any, integers: Any) -> Any:
    def generate(context: Any, builder: ir.IRBuilder, _signature: Any, arguments: Any) -> ir.Value:
        code = VariantCode(builder, Variant.from_number(number.literal_value))
        given = [Value(code, each) for each in cgutils.unpack_tuple(builder, arguments[1])]
        gemm = _Gemm(code, Operand(*given[9:13]), Operand(*given[13:]))
        gemm.emit(given[0], given[1], given[2], _Rows(*given[3:6]), _Rows(*given[6:9]))
        return context.get_dummy_value()

    return types.void(number, integers), generate


class _Rows(NamedTuple):
    address: Value
    itemsize: Value
    stride: Value

    def at(self, row: Any, column: Any = 0) -> "_Rows":
        return self._replace(address=self.address + self.stride * row + self.itemsize * column)

    def where(self, condition: Value, otherwise: "_Rows") -> "_Rows":
        return _Rows(*(own.where(condition, other) for own, other in zip(self, otherwise, strict=True)))


class _Gemm:
    """Emits the loops. Each buffer is on the stack, and is an address with a stride."""

    def __init__(self, code: VariantCode, left: Operand, right: Operand) -> None:
        self.code, self.left, self.right = code, left, right
        self.tile_rows, self.width = TILES[code.lanes]
        self.block = self._buffer(_HEIGHT, 4 * _DEPTH + _GAP)
        self.panel = self._buffer(_DEPTH, 4 * self.width)
        self.staging = self._buffer(code.lanes, 4 * max(_HEIGHT, _DEPTH) + _GAP)
        self.sums = self._buffer(_HEIGHT, 4 * _SPAN + _GAP)
        self.edge, self.zeros = self._buffer(self.tile_rows, 4 * self.width), self._buffer(1, 4 * self.width)
        self.offsets, _ = self._buffer(_HEIGHT // self.tile_rows * _DEPTH // _UNROLL, 8)

    def _buffer(self, rows: int, stride: int) -> tuple[Value, int]:
        space = cgutils.alloca_once(self.code.builder, I8, rows * stride)
        space.align = 64
        return Value(self.code, self.code.builder.ptrtoint(space, I64)), stride

    def _floats(self, address: Value, stride: int) -> _Rows:
        return _Rows(address, self.code.value(4), self.code.value(stride))

    def emit(self, rows: Value, columns: Value, depth: Value, out: _Rows, start: _Rows) -> None:
        code, left, right, per_word = self.code, self.left, self.right, self.code.variant.per_word
        most_steps = _equal_parts(depth, _DEPTH * per_word, 16 * per_word)  # whole cache lines
        most_rows = _equal_parts(rows, _HEIGHT, self.tile_rows)
        has_sums = (out.itemsize < 4) & (depth > most_steps)
        span, zeros = code.value(_SPAN).where(has_sums, columns), self._floats(self.zeros[0], 0)
        fill_zeros(code, *self.zeros)
        self._list_offsets(most_steps.min(depth), most_rows)
        for top in code.range(0, rows, most_rows):
            for first in code.range(0, columns, span):
                height, last = (rows - top).min(most_rows), columns.min(first + span)
                sums = self._floats(*self.sums).at(0, 0 - first).where(has_sums, out.at(top))
                for front in code.range(0, depth, most_steps):
                    steps, has_more = (depth - front).min(most_steps), front + most_steps < depth
                    target, addend = sums.where(has_more, out.at(top)), sums.where(front > 0, start.at(top))
                    following = right.at(first, (front + steps).where(has_more, 0))
                    pack(code, self.block, self.staging, left, left.at(top, front), height, steps, is_left=True)
                    for column in code.range(first, last, self.width):
                        width, source = (last - column).min(self.width), right.at(column, front)
                        pack(code, self.panel, self.staging, right, source, width, steps, is_left=False)
                        ahead = right.at(column + self.width, front).where(column + self.width < last, following)
                        added = addend.at(0, column).where((front | start.address) > 0, zeros)
                        words = round_up(ceil_div(steps, per_word), _UNROLL)
                        self._multiply_panel(target.at(0, column), added, height, width, words, ahead)

    def _list_offsets(self, steps: Value, height: Value) -> None:
        """List the cache lines of a panel, and then zeros: one entry for each turn of the microkernel on that panel."""
        code, right = self.code, self.right
        is_along_depth = right.depth_stride.compare("==", right.itemsize)
        runs = code.value(self.width).where(is_along_depth, steps)
        stride = right.line_stride.where(is_along_depth, right.depth_stride)
        size = steps.where(is_along_depth, self.width) * right.itemsize
        reach = size + code.value(62).where((right.address | stride) % 64 + size % 32 > 0, 0)  # if not aligned
        turns = ceil_div(height, self.tile_rows) * ceil_div(steps, code.variant.per_word * _UNROLL)
        fill_zeros(code, self.offsets, turns * 8)
        entry = Variable(self.offsets)
        for run in code.range(0, runs):
            for offset in code.range(0, reach, 64):
                code.write(entry.get(), run * stride + offset)
                entry.set(entry.get() + 8)

    def _multiply_panel(
        self, out: _Rows, addend: _Rows, height: Value, width: Value, words: Value, ahead: Value
    ) -> None:
        """`out = addend + block @ panel`."""
        code = self.code
        for columns in range(code.lanes, self.width + 1, code.lanes):
            with code.when(round_up(width, code.lanes).compare("==", columns)):
                for row in code.range(0, height, self.tile_rows):
                    for line, column in product(range(self.tile_rows), (0, columns - 1)):
                        prefetch(out.at(row + self.tile_rows + line, column).address)
                    offsets = self.offsets + row // self.tile_rows * words * (8 // _UNROLL)
                    totals = self._multiply_tile(row, columns, words, ahead, offsets)
                    for is_whole in code.branches((row + self.tile_rows - 1 < height) & (width > columns - 1)):
                        if is_whole:
                            _store_tile(code, totals, out.at(row), addend.at(row))
                            continue
                        for (line, column), total in totals.items():
                            code.write(self.edge[0] + line * self.edge[1] + 4 * column, total.get())
                        _store_edge(
                            code, *out.at(row), *addend.at(row), *self.edge, (height - row).min(self.tile_rows), width
                        )

    def _multiply_tile(
        self, top: Value, columns: int, words: Value, ahead: Value, offsets: Value
    ) -> dict[tuple[int, int], Variable]:
        """The microkernel. Each turn of its loop also prefetches a cache line of the panel that is `ahead`."""
        code, (block, block_stride), (panel, panel_stride) = self.code, self.block, self.panel
        places = product(range(self.tile_rows), range(0, columns, code.lanes))
        totals = {place: Variable(code.splat(0)) for place in places}
        for turn in code.range(0, words // _UNROLL):
            prefetch(ahead + code.read(offsets + turn * 8, I64), level=2)
            factors, vectors = (
                block + top * block_stride + turn * (4 * _UNROLL),
                panel + turn * (_UNROLL * panel_stride),
            )
            for step, ((row, column), total) in product(range(_UNROLL), totals.items()):
                factor = code.splat(code.read(factors + (row * block_stride + 4 * step), F32))
                vector = code.read(vectors + (step * panel_stride + 4 * column))
                total.set(multiply_add(code, factor, vector, total.get()))
        return totals


def _equal_parts(size: Value, most: int, multiple: int) -> Value:
    """The length that cuts `size` into the fewest parts of at most `most`, all but the last of them equal."""
    return round_up(ceil_div(size, ceil_div(size, most)), multiple)


def _store_tile(code: Code, totals: dict[tuple[int, int], Variable], out: _Rows, addend: _Rows) -> None:
    for size in code.each_itemsize(addend.itemsize.ir):
        for (row, column), total in totals.items():
            total.set(code.load(addend.at(row).address.ir, column, size) + total.get())
    for size in code.each_itemsize(out.itemsize.ir):
        for (row, column), total in totals.items():
            code.store(total.get(), out.at(row).address.ir, column, size)


@subroutine
def _store_edge(code: Code, *arguments: Value) -> None:
    """`_store_tile` for the first rows and columns of a tile that is in memory."""
    out, addend, (tile, stride, rows, width) = _Rows(*arguments[:3]), _Rows(*arguments[3:6]), arguments[6:]
    for row in code.range(0, rows):
        for part, at in code.each(width.ir):
            total = part.load(addend.at(row).address.ir, at, addend.itemsize.ir) + part.load(
                (tile + row * stride).ir, at
            )
            part.store(total, out.at(row).address.ir, at, out.itemsize.ir)
