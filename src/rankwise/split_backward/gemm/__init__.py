"""An fp32 matrix product for one core, in Numba. `blocks.py` has the loops, and `vectors.py` what is inside them."""

from collections.abc import Callable
from functools import cache

from torch import Tensor

from rankwise.kernel_cache import compile_kernel


@cache
def load_kernel() -> Callable[..., None]:
    from rankwise.split_backward.gemm.blocks import multiply

    return compile_kernel(multiply)


def multiply_into(out: Tensor, left: Tensor, right: Tensor, start: Tensor | None) -> None:
    """`out = start + left @ right`. The rows of `out` and `start` are dense; `start` may be `out`, or one row."""
    start_address, start_stride = (0, 0) if start is None else (start.data_ptr(), start.stride(0) * (start.dim() - 1))
    (left_row, left_step), (right_step, right_column) = left.stride(), right.stride()
    load_kernel()(
        *out.shape,
        right.shape[0],
        *(out.data_ptr(), 4 * out.stride(0)),
        *(start_address, 4 * start_stride),
        *(left.data_ptr(), 4 * left_row, 4 * left_step),
        *(right.data_ptr(), 4 * right_step, 4 * right_column),
    )
