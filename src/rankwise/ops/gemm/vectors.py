"""The product's inner steps, written as LLVM vector code, since Numba would not keep a tile in registers."""

from collections.abc import Callable
from itertools import product
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

_HAS_AVX512 = "+avx512f" in cpu_target.target_context.codegen().magic_tuple()[2]
LANES, ROWS, WIDTH = (16, 8, 32) if _HAS_AVX512 else (8, 4, 24)  # floats in a vector; a tile's rows and columns
STEP = 4 * WIDTH  # bytes from one step of a panel's depth to the next
UNROLL = 4

_I32, _I64, _FLOAT = ir.IntType(32), ir.IntType(64), ir.FloatType()
_VECTOR = ir.VectorType(_FLOAT, LANES)


class _Code:
    """Emits instructions. Addresses and strides are integers, in bytes."""

    def __init__(self, builder: ir.IRBuilder) -> None:
        self.builder = builder

    def at(self, address: ir.Value, index: ir.Value | int, stride: ir.Value | int) -> ir.Value:
        index, stride = (_I64(value) if isinstance(value, int) else value for value in (index, stride))
        return self.builder.add(address, self.builder.mul(index, stride))

    def load(self, address: ir.Value, index: ir.Value | int = 0, kind: ir.Type = _VECTOR) -> ir.Value:
        return self.builder.load(self._pointer(address, index, kind), align=4)

    def store(self, vector: ir.Value, address: ir.Value, index: int = 0) -> None:
        self.builder.store(vector, self._pointer(address, index, _VECTOR), align=4)

    def shuffle(self, first: ir.Value, second: ir.Value, lanes: list[int]) -> ir.Value:
        return self.builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(_I32, LANES), lanes))

    def spread(self, address: ir.Value, index: int) -> ir.Value:
        vector = self.builder.insert_element(_VECTOR(ir.Undefined), self.load(address, index, _FLOAT), _I32(0))
        return self.shuffle(vector, vector, [0] * LANES)

    def multiply_add(self, first: ir.Value, second: ir.Value, total: ir.Value) -> None:
        sum_ = self._call(f"llvm.fma.v{LANES}f32", _VECTOR, first, second, self.builder.load(total))
        self.builder.store(sum_, total)

    def prefetch(self, base: ir.Value, offsets: ir.Value, index: ir.Value) -> None:
        line = self._pointer(self.builder.add(base, self.load(offsets, index, _I64)), 0, ir.IntType(8))
        self._call("llvm.prefetch.p0", ir.VoidType(), line, _I32(0), _I32(2), _I32(1))  # data, to be read, into L2

    def _pointer(self, address: ir.Value, index: ir.Value | int, kind: ir.Type) -> ir.Value:
        first = self.builder.inttoptr(address, kind.as_pointer())
        return self.builder.gep(first, [_I64(index) if isinstance(index, int) else index])

    def _call(self, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, kind, name), arguments)


def _emitted(emit: Callable[..., None]) -> Any:
    """Make `emit(code, *integers)` a function of those integers that Numba code can call."""

    def typed(_typing: Any, *integers: Any) -> Any:
        def generate(_context: Any, builder: ir.IRBuilder, _signature: Any, arguments: Any) -> None:
            emit(_Code(builder), *cgutils.unpack_tuple(builder, arguments[0]))

        return types.void(types.StarArgUniTuple(types.int64, len(integers))), generate

    return intrinsic(typed)


@intrinsic(prefer_literal=True)
def on_stack(_typing: Any, nbytes: Any) -> Any:
    """The address of so many bytes on the caller's stack, from the start of a cache line."""

    def generate(_context: Any, builder: ir.IRBuilder, _signature: Any, _arguments: Any) -> ir.Value:
        space = cgutils.alloca_once(builder, ir.IntType(8), nbytes.literal_value)
        space.align = 64
        return builder.ptrtoint(space, _I64)

    return types.int64(nbytes), generate


def _array_at(element: types.Type) -> Any:
    def typed(_typing: Any, address: Any) -> Any:
        kind = types.CPointer(element)
        return kind(types.int64), lambda context, builder, _, args: builder.inttoptr(
            args[0], context.get_value_type(kind)
        )

    return intrinsic(typed)


floats_at, integers_at = _array_at(types.float32), _array_at(types.int64)


@_emitted
def copy_step(code: _Code, target: ir.Value, source: ir.Value) -> None:
    for index in range(WIDTH // LANES):
        code.store(code.load(source, index), target, index)


@_emitted
def transpose_square(code: _Code, target: ir.Value, source: ir.Value, stride: ir.Value) -> None:
    """Write `LANES` rows of as many floats into a panel as columns, by swapping ever smaller quarters."""
    rows = [code.load(code.at(source, row, stride)) for row in range(LANES)]
    for size in (LANES >> shift for shift in range(1, LANES.bit_length())):
        upper = [lane - size + LANES if lane & size else lane for lane in range(LANES)]
        for row in (row for row in range(LANES) if not row & size):
            pair = rows[row], rows[row + size]
            rows[row], rows[row + size] = code.shuffle(*pair, upper), code.shuffle(*pair, [n + size for n in upper])
    for index, row in enumerate(rows):
        code.store(row, target, index * WIDTH // LANES)


@_emitted
def multiply_tile(
    code: _Code,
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
    builder, vectors = code.builder, range(WIDTH // LANES)
    totals = {place: cgutils.alloca_once_value(builder, _VECTOR(None)) for place in product(range(ROWS), vectors)}
    with cgutils.for_range(builder, builder.udiv(depth, _I64(UNROLL))) as loop:
        code.prefetch(next_tile, tile_lines, loop.index)
        code.prefetch(next_panel, panel_lines, loop.index)
        factors, columns = (code.at(panel, loop.index, UNROLL * STEP) for panel in (left, right))
        for step in range(UNROLL):
            loaded = [code.load(columns, step * len(vectors) + index) for index in vectors]
            for row in range(ROWS):
                factor = code.spread(factors, step * WIDTH + row)
                for index in vectors:
                    code.multiply_add(factor, loaded[index], totals[row, index])
    for (row, index), total in totals.items():
        sum_ = builder.fadd(code.load(code.at(start, row, start_stride), index), builder.load(total))
        code.store(sum_, code.at(out, row, out_stride), index)
