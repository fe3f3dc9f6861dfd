"""Matrix products on the faster of torch's two CPU engines.

torch multiplies fp32 with MKL, which leaves AVX-512 unused on AMD processors. oneDNN, also inside torch, uses it, and
is twice as fast there. `torch.backends.mkldnn.enabled = False` turns this off.
"""

from functools import cache

import torch
from torch import Tensor

_LEAST_MULTIPLICATIONS = 1 << 21  # below this, oneDNN's set-up costs more than it saves
_LEAST_DEPTH = 32  # a shallower product is bound by memory, and copying it out is a loss
_BLOCK_ELEMENTS = 1 << 19  # oneDNN has no `out=`; a block this size is copied out while still in cache


@cache
def _onednn_is_faster() -> bool:
    processor = torch.cpu.get_capabilities()
    is_amd = processor.get("sse4a", False)
    return bool(is_amd and processor.get("avx512_f") and torch.backends.mkldnn.is_available())


def suits_onednn(inputs: Tensor, matrix: Tensor) -> bool:
    """Whether to give oneDNN the product of `inputs` (a matrix, or a batch of rows) with the 2-D `matrix`."""
    return (
        inputs.numel() * matrix.shape[1] >= _LEAST_MULTIPLICATIONS
        and inputs.is_cpu
        and inputs.dtype == matrix.dtype == torch.float32
        and _onednn_is_faster()
        and torch.backends.mkldnn.enabled
    )


def product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """`left @ right + bias`, outside autograd."""
    if not suits_onednn(left, right):
        return torch.nn.functional.linear(left, right.t(), bias)
    if not (right.is_contiguous() or right.t().is_contiguous()):
        right = right.contiguous()  # oneDNN takes a very slow path for any other strides
    return torch.ops.mkldnn._linear_pointwise.default(left, right.t(), bias, "none", [], "")


def product_into(out: Tensor, left: Tensor, right: Tensor, *, add: bool) -> None:
    """Write `left @ right` to `out`, or add it, with no temporary of that size where the dtypes agree."""
    write = Tensor.add_ if add else Tensor.copy_
    if out.dtype != left.dtype:
        write(out, product(left, right))
    elif left.shape[1] >= _LEAST_DEPTH and suits_onednn(left, right):
        rows = max(_BLOCK_ELEMENTS // out.shape[1], 256)
        for out_block, left_block in zip(out.split(rows), left.split(rows), strict=True):
            write(out_block, product(left_block, right))
    elif add:
        out.addmm_(left, right)
    else:
        torch.mm(left, right, out=out)
