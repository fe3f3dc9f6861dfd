"""An fp32 matrix product for one core, in Numba. `blocks.py` has the loops, and `vectors.py` what is inside them."""

from collections.abc import Callable
from functools import cache

from torch import Tensor

from rankwise.ops.jit import compile_kernel


@cache
def load_kernel() -> Callable[..., None]:
    from rankwise.ops.gemm.blocks import multiply

    return compile_kernel(multiply)


def multiply_into(out: Tensor, left: Tensor, right: Tensor, start: Tensor | None) -> None:
    """`out = start + left @ right`. `out` is dense, and so is `start`, which is `out` or one row.

    `left` is a matrix or a dense batch of rows. No views are made here: each would cost as much as a small product.
    """
    (depth, columns), (right_step, right_column) = right.shape, right.stride()
    left_row, left_step = left.stride() if left.dim() == 2 else (depth, 1)
    load_kernel()(
        *(left.numel() // depth, columns, depth),
        *(out.data_ptr(), 4 * columns),
        *(0 if start is None else start.data_ptr(), 4 * columns if start is out else 0),
        *(left.data_ptr(), 4 * left_row, 4 * left_step),
        *(right.data_ptr(), 4 * right_step, 4 * right_column),
    )
