"""Our matmul kernels, in Numba, as functions of tensors. `ops/matmul.py` chooses when to use them.

The GEMM has its loops and microkernel in `blocks.py`. `matvec.py` is for decoding.
"""

import math
from collections.abc import Callable
from functools import cache, lru_cache
from itertools import product
from typing import Any

import torch
from torch import Tensor

from rankwise.ops.jit import compile_kernel
from rankwise.ops.threads import bind_tasks, run_tasks, split_evenly
from rankwise.ops.variant import Variant, native_variant

_PACKING_COST = 16  # packing an operand takes as long as so many more rows or columns
_MIN_MATVEC_TASK = 1 << 15  # weights; fewer are read sooner than another thread starts


@cache
def load_gemm(variant: Variant | None = None) -> Any:
    """By default for this processor's fp32 instructions."""
    from rankwise.ops import packed, simd
    from rankwise.ops import variant as variants
    from rankwise.ops.gemm.blocks import make_kernel

    if variant is None:
        return load_gemm(native_variant())
    return compile_kernel(make_kernel(variant), for_c=True, uses=(packed, simd, variants))


@cache
def load_matvec() -> Any:
    from rankwise.ops.gemm.matvec import multiply

    return compile_kernel(multiply, for_c=True)


def gemv(x: Tensor, weight: Tensor, bias: Tensor | None, launch: Callable[[Callable[[], None]], None]) -> Tensor:
    """`x @ weight.T + bias`, summed in fp32. `weight` is dense, and fp32 or bf16. `launch` calls the kernel."""
    rows, width = weight.shape
    vectors, count = x.float().contiguous(), x.numel() // width
    out = vectors.new_empty((*x.shape[:-1], rows))
    matrix, size, inputs, outputs = weight.data_ptr(), weight.itemsize, vectors.data_ptr(), out.data_ptr()
    tasks = [
        (matrix + top * width * size, size, height, width, count, inputs, outputs + 4 * top, rows)
        for top, height in _row_spans(rows, width, torch.get_num_threads())
    ]
    launch(bind_tasks(load_matvec(), tasks))
    if bias is not None:
        out += bias
    return out if vectors is x else out.to(x.dtype)


def gemm_into(out: Tensor, left: Tensor, right: Tensor, start: Tensor | None, variant: Variant) -> None:
    """`out = start + left @ right`, each in fp32 or bf16. `out` is dense, and so is `start`, which is `out` or one row.

    `left` is a matrix or a batch of rows. No views are made here: each would cost as much as a small matmul.
    A paired `variant` takes only bf16 operands.
    """
    left, right = (each if each.dim() == 2 and 1 in each.stride() else each.contiguous() for each in (left, right))
    (depth, columns), out_size, left_size, right_size = right.shape, out.itemsize, left.itemsize, right.itemsize
    rows, out_stride = left.numel() // depth, columns * out_size
    left_row, left_step = (left_size * stride for stride in (left.stride() if left.dim() == 2 else (depth, 1)))
    right_step, right_column = (right_size * stride for stride in right.stride())
    base, base_size = (0, 0) if start is None else (start.data_ptr(), start.itemsize)
    base_stride = out_stride if start is out else 0
    tasks = [
        (
            *(height, width, depth),
            *(out.data_ptr() + top * out_stride + first * out_size, out_size, out_stride),
            *(base + top * base_stride + first * base_size, base_size, base_stride),
            *(left.data_ptr() + top * left_row, left_size, left_row, left_step),
            *(right.data_ptr() + first * right_column, right_size, right_column, right_step),
        )
        for (top, height), (first, width) in _rectangles(rows, columns, torch.get_num_threads())
    ]
    run_tasks(load_gemm(variant), tasks)


@lru_cache(1024)
def _row_spans(rows: int, width: int, threads: int) -> list[tuple[int, int]]:
    """Each is whole cache lines of the result, so that no two threads write to one."""
    return split_evenly(rows, min(threads, rows * width // _MIN_MATVEC_TASK), 16)


@lru_cache(1024)
def _rectangles(rows: int, columns: int, threads: int) -> list[tuple[tuple[int, int], ...]]:
    """A rectangle of the result for each thread. The depth is never split, so the bits do not depend on the threads."""
    grids = [
        (split_evenly(rows, down, 8), split_evenly(columns, threads // down, 32)) for down in range(1, threads + 1)
    ]

    def cost(grid: tuple[list[tuple[int, int]], ...]) -> int:
        return math.prod(max(length for _, length in spans) + _PACKING_COST for spans in grid)

    return list(product(*min(grids, key=cost)))
