"""Our matmul kernels for one core, in Numba, as functions of tensors. `ops/matmul.py` chooses when to use them.

The fp32 GEMM has its loops in `blocks.py` and its microkernel in `vectors.py`. `matvec.py` is for decoding.
"""

from collections.abc import Callable
from functools import cache

from torch import Tensor

from rankwise.ops.jit import compile_kernel


@cache
def load_gemm() -> Callable[..., None]:
    from rankwise.ops.gemm.blocks import multiply

    return compile_kernel(multiply)


@cache
def load_matvec() -> Callable[..., None]:
    from rankwise.ops.gemm.matvec import multiply

    return compile_kernel(multiply)


def gemv(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`x @ weight.T + bias`, summed in fp32. `weight` is dense, and fp32 or bf16."""
    rows, width = weight.shape
    vectors, count = x.float().contiguous(), x.numel() // width
    out = vectors.new_empty((*x.shape[:-1], rows))
    load_matvec()(weight.data_ptr(), weight.itemsize, rows, width, count, vectors.data_ptr(), out.data_ptr())
    if bias is not None:
        out += bias
    return out if vectors is x else out.to(x.dtype)


def gemm_into(out: Tensor, left: Tensor, right: Tensor, start: Tensor | None) -> None:
    """`out = start + left @ right`. `out` is dense, and so is `start`, which is `out` or one row.

    `left` is a matrix or a dense batch of rows. No views are made here: each would cost as much as a small matmul.
    """
    (depth, columns), (right_step, right_column) = right.shape, right.stride()
    left_row, left_step = left.stride() if left.dim() == 2 else (depth, 1)
    load_gemm()(
        *(left.numel() // depth, columns, depth),
        *(out.data_ptr(), 4 * columns),
        *(0 if start is None else start.data_ptr(), 4 * columns if start is out else 0),
        *(left.data_ptr(), 4 * left_row, 4 * left_step),
        *(right.data_ptr(), 4 * right_step, 4 * right_column),
    )
