"""A blocked GEMM that suits few tokens and large weights, where BLAS libraries wait for memory.

Both operands are copied into panels, `WIDTH` floats wide. A block of `left` stays in the L2 cache and one panel of
`right` in L1. While that panel is multiplied, the next is fetched, so that arithmetic hides the time of memory.
Addresses and strides are in bytes.
"""

from rankwise.ops.gemm.vectors import LANES, ROWS, STEP, UNROLL, WIDTH, copy_step, multiply_tile, transpose_square
from rankwise.ops.intrinsics import floats_at, integers_at, jitable, on_stack

_DEPTH = 256  # of a panel
_PANELS = 8  # in a block of `left`
_TURNS = _DEPTH // UNROLL
_PANEL_BYTES, _TILE_BYTES = _DEPTH * STEP, ROWS * STEP
_BLOCK_BYTES = _PANELS * _PANEL_BYTES
_LINES = _TURNS * _PANELS * WIDTH // ROWS  # that can be fetched during one panel
_LIST_BYTES = 8 * _LINES


def multiply(
    rows: int,
    columns: int,
    depth: int,
    out: int,
    out_stride: int,
    start: int,
    start_stride: int,
    left: int,
    left_row: int,
    left_step: int,
    right: int,
    right_step: int,
    right_column: int,
) -> None:
    """`out = start + left @ right`. `start` may be `out`, one row with a stride of 0, or 0 for nothing."""
    block, panel, edge, zeros = on_stack(_BLOCK_BYTES), on_stack(_PANEL_BYTES), on_stack(_TILE_BYTES), on_stack(STEP)
    tile_lines, panel_lines = on_stack(_LIST_BYTES), on_stack(_LIST_BYTES)
    for index in range(WIDTH):
        floats_at(zeros)[index] = 0
    panels_deep = -(-depth // _DEPTH)
    most = -(-depth // (panels_deep * 16)) * 16  # equal panels, of whole cache lines
    _list_lines(tile_lines, ROWS, out_stride, WIDTH, out)
    if right_column == 4:
        _list_lines(panel_lines, min(depth, most), right_step, WIDTH, right)
    else:
        _list_lines(panel_lines, WIDTH, right_column, min(depth, most), right)

    for top in range(0, rows, _PANELS * WIDTH):
        height = min(_PANELS * WIDTH, rows - top)
        for front in range(0, depth, most):
            steps = min(most, depth - front)
            for row in range(0, height, WIDTH):
                source = left + (top + row) * left_row + front * left_step
                _pack(block + row // WIDTH * _PANEL_BYTES, source, steps, left_step, height - row, left_row)
            for column in range(0, columns, WIDTH):
                source = right + front * right_step + column * right_column
                padded = _pack(panel, source, steps, right_step, columns - column, right_column)
                is_last = column + WIDTH >= columns
                next_panel = right + (front + steps) * right_step if is_last else source + WIDTH * right_column
                lines = panel_lines
                for row in range(0, height, ROWS):
                    tile = out + (top + row) * out_stride + 4 * column
                    next_tile = tile + ROWS * out_stride if row + ROWS < height else tile - row * out_stride + STEP
                    factors = block + row // WIDTH * _PANEL_BYTES + 4 * (row % WIDTH)
                    if front:
                        base, stride = tile, out_stride
                    elif start:
                        base, stride = start + (top + row) * start_stride + 4 * column, start_stride
                    else:
                        base, stride = zeros, 0
                    ahead = next_tile, tile_lines, next_panel, lines
                    if row + ROWS <= height and column + WIDTH <= columns:
                        multiply_tile(tile, out_stride, base, stride, factors, panel, padded, *ahead)
                    else:
                        multiply_tile(edge, STEP, zeros, 0, factors, panel, padded, *ahead)
                        _add_edge(tile, out_stride, base, stride, edge, height - row, columns - column)
                    lines += 8 * (padded // UNROLL)


@jitable
def _list_lines(offsets: int, runs: int, stride: int, floats: int, address: int) -> None:
    """List the cache lines of so many runs of floats, and fill the list up with zeros."""
    count, reach = 0, 4 * floats + (60 if (address | stride) % 64 else 0)
    for run in range(runs):
        for offset in range(0, reach, 64):
            integers_at(offsets)[count] = run * stride + offset
            count += 1
    for index in range(count, _LINES):
        integers_at(offsets)[index] = 0


@jitable
def _pack(panel: int, source: int, steps: int, step_stride: int, width: int, width_stride: int) -> int:
    """Copy up to `WIDTH` floats of each step into a panel. Return its depth, after padding with zeros."""
    done = 0
    if width >= WIDTH and width_stride == 4:
        done = steps
        for step in range(steps):
            copy_step(panel + step * STEP, source + step * step_stride)
    elif width >= WIDTH and step_stride == 4:
        done = steps - steps % LANES
        for index in range(0, WIDTH, LANES):
            for step in range(0, done, LANES):
                target = panel + step * STEP + 4 * index
                transpose_square(target, source + index * width_stride + 4 * step, width_stride)
    padded = steps + -steps % UNROLL
    for step in range(done, padded):
        for index in range(WIDTH):
            floats_at(panel + step * STEP)[index] = 0
        for index in range(min(width, WIDTH) if step < steps else 0):
            floats_at(panel + step * STEP)[index] = floats_at(source + step * step_stride + index * width_stride)[0]
    return padded


@jitable
def _add_edge(out: int, out_stride: int, start: int, start_stride: int, edge: int, rows: int, columns: int) -> None:
    for row in range(min(rows, ROWS)):
        target, base = floats_at(out + row * out_stride), floats_at(start + row * start_stride)
        for column in range(min(columns, WIDTH)):
            target[column] = base[column] + floats_at(edge + row * STEP)[column]
