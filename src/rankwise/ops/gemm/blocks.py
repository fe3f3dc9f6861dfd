"""A blocked GEMM that suits few tokens and large weights, where BLAS libraries wait for memory.

Both operands are packed, which also widens bf16. A block of `left` stays in the L2 cache, and a panel of `right`,
`WIDTH` floats wide, in L1. While that panel is multiplied, the next is fetched, so that arithmetic hides the time of
memory. Addresses and strides are in bytes, and each `size` is 4 for fp32 or 2 for bf16.
"""

from rankwise.ops.gemm.vectors import (
    DEPTH,
    LEFT_STRIDE,
    ROWS,
    STEP,
    UNROLL,
    WIDTH,
    copy_one,
    copy_rows,
    multiply_tile,
    transpose_square,
)
from rankwise.ops.intrinsics import floats_at, integers_at, jitable, on_stack
from rankwise.ops.simd import LANES

_HEIGHT = 256  # of a block of `left`
_SPAN = 768  # a bf16 result is summed in fp32, so many columns at a time
_SUMS_STRIDE = 4 * _SPAN + 64
_SUMS_BYTES = _HEIGHT * _SUMS_STRIDE
_PANEL_BYTES, _TILE_BYTES = DEPTH * STEP, ROWS * STEP
_BLOCK_BYTES = _HEIGHT * LEFT_STRIDE
_LINES = DEPTH // UNROLL * _HEIGHT // ROWS  # that can be fetched during one panel
_LIST_BYTES = 8 * _LINES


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
    right_step: int,
    right_column: int,
) -> None:
    """`out = start + left @ right`, rounded once. `start` may be `out`, one row with a stride of 0, or 0 for none."""
    block, panel, edge, zeros = on_stack(_BLOCK_BYTES), on_stack(_PANEL_BYTES), on_stack(_TILE_BYTES), on_stack(STEP)
    tile_lines, panel_lines, scratch = on_stack(_LIST_BYTES), on_stack(_LIST_BYTES), on_stack(_SUMS_BYTES)
    for index in range(WIDTH):
        floats_at(zeros)[index] = 0
    panels_deep = -(-depth // DEPTH)
    most = -(-depth // (panels_deep * 16)) * 16  # equal panels, of whole cache lines
    has_scratch = out_size != 4 and depth > most
    span, sums_stride = (_SPAN, _SUMS_STRIDE) if has_scratch else (columns, out_stride)
    _list_lines(tile_lines, ROWS, out_stride, out_size * WIDTH, out)
    if right_column == right_size:
        _list_lines(panel_lines, min(depth, most), right_step, right_size * WIDTH, right)
    else:
        _list_lines(panel_lines, WIDTH, right_column, right_size * min(depth, most), right)

    spans = -(-columns // span)
    for part in range(-(-rows // _HEIGHT) * spans):
        top, first = part // spans * _HEIGHT, part % spans * span
        height, last = min(_HEIGHT, rows - top), min(first + span, columns)
        sums = scratch - 4 * first if has_scratch else out + top * out_stride
        for front in range(0, depth, most):
            steps = min(most, depth - front)
            padded, source = steps + -steps % UNROLL, left + top * left_row + front * left_step
            _pack(block, LEFT_STRIDE, source, left_size, height, left_row, steps, left_step)
            to, to_size, to_stride = sums, 4, sums_stride
            if front + steps == depth:
                to, to_size, to_stride = out + top * out_stride, out_size, out_stride
            base, base_size, base_stride = sums, 4, sums_stride
            if not front:
                base, base_size, base_stride = start + top * start_stride, start_size, start_stride
            for column in range(first, last, WIDTH):
                source, width = right + front * right_step + column * right_column, min(last - column, WIDTH)
                _pack(panel, STEP, source, right_size, steps, right_step, width, right_column)
                next_panel = source + WIDTH * right_column
                if column + WIDTH >= last:
                    next_panel = right + (front + steps) * right_step + first * right_column
                lines = panel_lines
                for row in range(0, height, ROWS):
                    tile = to + row * to_stride + to_size * column
                    next_tile = out + (top + row + ROWS) * out_stride + out_size * column
                    if row + ROWS >= height:
                        next_tile = out + top * out_stride + out_size * (column + WIDTH)
                    factors = block + row * LEFT_STRIDE
                    target, addend = (tile, to_size, to_stride), (zeros, 4, 0)
                    if front or start:
                        addend = base + row * base_stride + base_size * column, base_size, base_stride
                    is_edge = row + ROWS > height or width % LANES != 0
                    if is_edge:
                        _copy(edge, 4, STEP, *addend, min(height - row, ROWS), width)
                        target = addend = edge, 4, STEP
                    ahead = next_tile, tile_lines, next_panel, lines
                    multiply_tile(*(target + addend + (factors, panel, padded, -(-width // LANES)) + ahead))
                    if is_edge:
                        _copy(tile, to_size, to_stride, *target, min(height - row, ROWS), width)
                    lines += 8 * (padded // UNROLL)


@jitable
def _list_lines(offsets: int, runs: int, stride: int, nbytes: int, address: int) -> None:
    """List the cache lines of so many runs of bytes, and fill the list up with zeros."""
    count, reach = 0, nbytes + (62 if (address | stride) % 64 or nbytes % 32 else 0)
    for run in range(runs):
        for offset in range(0, reach, 64):
            integers_at(offsets)[count] = run * stride + offset
            count += 1
    for index in range(count, _LINES):
        integers_at(offsets)[index] = 0


@jitable
def _pack(to: int, to_stride: int, source: int, size: int, rows: int, stride: int, width: int, step: int) -> None:
    """Copy a matrix to dense rows of floats. Pad it with zeros to whole vectors, and to a multiple of `UNROLL` rows."""
    wide, done = width - width % LANES, 0  # the part that is copied by vectors
    if step == size:
        done = rows
        copy_rows(to, to_stride, source, size, stride, rows, wide)
    elif stride == size:
        done = rows - rows % LANES
        for column in range(0, wide, LANES):
            for row in range(0, done, LANES):
                square = source + column * step + size * row
                transpose_square(to + row * to_stride + 4 * column, to_stride, square, size, step)
    for row in range(0 if wide < width else done, rows + -rows % UNROLL):
        for column in range(wide if row < done else 0, width + -width % LANES):
            if row < rows and column < width:
                copy_one(to + row * to_stride + 4 * column, 4, source + row * stride + column * step, size)
            else:
                floats_at(to + row * to_stride)[column] = 0


@jitable
def _copy(to: int, to_size: int, to_stride: int, source: int, size: int, stride: int, rows: int, width: int) -> None:
    for row in range(rows):
        for column in range(width):
            copy_one(to + row * to_stride + column * to_size, to_size, source + row * stride + column * size, size)
