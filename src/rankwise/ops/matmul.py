"""Matrix products outside autograd, on the fastest engine for the processor.

torch multiplies fp32 with MKL, which is not tuned for AMD. There a rank with one thread uses our own kernel, and one
with several uses oneDNN, which is also inside torch. `torch.backends.mkldnn.enabled = False` turns both off.
"""

from functools import cache

import torch
from torch import Tensor

from rankwise.ops.gemm import load_kernel, multiply_into

_LEAST_MULTIPLICATIONS = 1 << 21  # below this, torch's own call is the quickest
_LEAST_SIDE = 16  # a thinner product is bound by memory, and copying its operands is a loss
_BLOCK_ELEMENTS = 1 << 19  # oneDNN has no `out=`; a block this size is copied out while still in cache


@cache
def _is_amd_with(feature: str) -> bool:
    processor = torch.cpu.get_capabilities()
    return bool(processor.get("sse4a") and processor.get(feature) and torch.backends.mkldnn.is_available())


@cache
def _kernel_loads() -> bool:
    try:
        load_kernel()
    except Exception:  # Numba is broken or switched off, which the backend survives too
        return False
    return True


@cache
def _has_fast_bf16() -> bool:
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def in_forward_ad() -> bool:
    """Whether any tensor may have a tangent, which only torch's own operators carry on."""
    return torch.autograd.forward_ad._current_level >= 0


def _may_leave_torch(left: Tensor, right: Tensor, dtype: torch.dtype) -> bool:
    """Other engines read raw memory, so whatever is not plain, or not valid, is left to torch."""
    return (
        left.dtype == right.dtype == dtype
        and left.dim() >= right.dim() == 2
        and left.numel() * right.shape[1] >= _LEAST_MULTIPLICATIONS
        and left.shape[-1] == right.shape[0]
        and _is_plain_memory(left)
        and _is_plain_memory(right)
        and not in_forward_ad()
        and bool(torch.backends.mkldnn.enabled)
        and not torch._C._len_torch_dispatch_stack()  # such as a FLOP counter
    )


def _is_thick(left: Tensor, right: Tensor) -> bool:
    return min(left.numel() // left.shape[-1], *right.shape) >= _LEAST_SIDE


def _suits_our_kernel(left: Tensor, right: Tensor) -> bool:
    return (
        _is_amd_with("avx2")
        and _may_leave_torch(left, right, torch.float32)
        and torch.get_num_threads() == 1
        and _is_thick(left, right)
        and _kernel_loads()
    )


def _is_plain_memory(tensor: Tensor) -> bool:
    is_ordinary = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.is_cpu and not tensor.is_neg()
    return is_ordinary and torch._C._has_storage(tensor) and tensor.data_ptr() != 0


def _is_dense(tensor: Tensor, shape: tuple[int, ...]) -> bool:
    is_alike = tensor.shape == shape and tensor.dtype == torch.float32
    return is_alike and tensor.is_contiguous() and _is_plain_memory(tensor)


def _suits_onednn(left: Tensor, right: Tensor) -> bool:
    return _is_amd_with("avx512_f") and _may_leave_torch(left, right, torch.float32)


def product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """`left @ right + bias`, where `left` is a matrix or a batch of rows."""
    is_bias_dense = bias is None or _is_dense(bias, right.shape[1:])  # neither engine reads its strides
    if is_bias_dense and _suits_our_kernel(left, right):
        out = left.new_empty((*left.shape[:-1], right.shape[1]))
        multiply_into(out, left if left.dim() == 2 else left.contiguous(), right, bias)
        return out
    if is_bias_dense and _suits_onednn(left, right):
        if not (right.is_contiguous() or right.t().is_contiguous()):
            right = right.contiguous()  # oneDNN takes a very slow path for any other strides
        return torch.ops.mkldnn._linear_pointwise.default(left, right.t(), bias, "none", [], "")
    if _may_leave_torch(left, right, torch.bfloat16) and _is_thick(left, right) and not _has_fast_bf16():
        # torch would fall back to plain loops, many times slower than this.
        return product(left.float(), right.float(), None if bias is None else bias.float()).bfloat16()
    return torch.nn.functional.linear(left, right.t(), bias)


def product_into(out: Tensor, left: Tensor, right: Tensor, *, add: bool) -> None:
    """Write `left @ right` to `out`, or add it, with no temporary of that size where the dtypes agree."""
    write = Tensor.add_ if add else Tensor.copy_
    if out.dtype != left.dtype and left.is_cpu and not _has_fast_bf16():
        left, right = left.to(out.dtype), right.to(out.dtype)
    if _suits_our_kernel(left, right) and _is_dense(out, (*left.shape[:-1], right.shape[1])):
        multiply_into(out, left, right, out if add else None)
    elif out.dtype != left.dtype:
        write(out, product(left, right))
    elif _suits_onednn(left, right) and _is_thick(left, right):
        rows = max(_BLOCK_ELEMENTS // out.shape[1], 256)
        for out_block, left_block in zip(out.split(rows), left.split(rows), strict=True):
            write(out_block, product(left_block, right))
    elif add:
        out.addmm_(left, right)
    else:
        torch.mm(left, right, out=out)
