"""Chooses the fastest matmul for the processor and the operands. Nothing here is differentiable.

torch multiplies fp32 with MKL, which is not tuned for AMD. There a rank with one thread uses our own GEMM, and one
with several uses oneDNN, which is also inside torch. `torch.backends.mkldnn.enabled = False` turns both off.
Decoding on one thread uses our matvec kernel, on any processor.
"""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from rankwise import _compat
from rankwise.ops.gemm import gemm_into, gemv, load_gemm, load_matvec

_LEAST_MULTIPLICATIONS = 1 << 21  # below this, torch's own call is the quickest
_LEAST_SIDE = 16  # a thinner matmul is memory-bound, and packing its operands is a loss
_BLOCK_ELEMENTS = 1 << 19  # oneDNN has no `out=`; a block this size is copied out while still in cache
_MOST_MATVEC_TOKENS = 24  # more are compute-bound, where a GEMM is faster
_MATVEC_DTYPES = (torch.float32, torch.bfloat16)


def matmul(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """`left @ right + bias`, where `left` is a matrix or a batch of rows."""
    is_bias_dense = bias is None or _is_dense(bias, right.shape[1:])  # neither kernel reads its strides
    if is_bias_dense and _suits_gemm(left, right):
        out = left.new_empty((*left.shape[:-1], right.shape[1]))
        gemm_into(out, left if left.dim() == 2 else left.contiguous(), right, bias)
        return out
    if is_bias_dense and _suits_onednn(left, right):
        if not (right.is_contiguous() or right.t().is_contiguous()):
            right = right.contiguous()  # oneDNN takes a very slow path for any other strides
        return _compat.onednn_linear(left, right.t(), bias)
    if _may_bypass_torch(left, right, torch.bfloat16) and _is_thick(left, right) and not _has_fast_bf16():
        # torch would fall back to plain loops, many times slower than this.
        return matmul(left.float(), right.float(), None if bias is None else bias.float()).bfloat16()
    return torch.nn.functional.linear(left, right.t(), bias)


def matmul_into(out: Tensor, left: Tensor, right: Tensor, *, add: bool) -> None:
    """Write `left @ right` to `out`, or add it, with no temporary of that size where the dtypes agree."""
    write = Tensor.add_ if add else Tensor.copy_
    if out.dtype != left.dtype and left.is_cpu and not _has_fast_bf16():
        left, right = left.to(out.dtype), right.to(out.dtype)
    if _suits_gemm(left, right) and _is_dense(out, (*left.shape[:-1], right.shape[1])):
        gemm_into(out, left, right, out if add else None)
    elif out.dtype != left.dtype:
        write(out, matmul(left, right))
    elif _suits_onednn(left, right) and _is_thick(left, right):
        rows = max(_BLOCK_ELEMENTS // out.shape[1], 256)
        for out_block, left_block in zip(out.split(rows), left.split(rows), strict=True):
            write(out_block, matmul(left_block, right))
    elif add:
        out.addmm_(left, right)
    else:
        torch.mm(left, right, out=out)


def has_matvec(device: torch.device) -> bool:
    """Whether decoding should call `try_matvec`. With several threads torch is faster, since it uses them all."""
    return device.type == "cpu" and torch.get_num_threads() == 1 and _loads(load_matvec)


def try_matvec(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    """`x @ weight.T + bias` for a few tokens, or None where the kernel does not apply. The operands are `is_plain`."""
    width = weight.shape[1]
    applies = (
        x.is_cpu
        and weight.is_cpu
        and x.dim()
        and x.shape[-1] == width
        and 0 < x.numel() <= _MOST_MATVEC_TOKENS * width
        and x.dtype == weight.dtype in _MATVEC_DTYPES
        and (bias is None or bias.dtype == weight.dtype)
        and weight.is_contiguous()
        and not (torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad))
        and not torch.is_autocast_enabled("cpu")
    )
    return gemv(x, weight, bias) if applies else None


def _suits_gemm(left: Tensor, right: Tensor) -> bool:
    return (
        _is_amd_with("avx2")
        and _may_bypass_torch(left, right, torch.float32)
        and torch.get_num_threads() == 1
        and _is_thick(left, right)
        and _loads(load_gemm)
    )


def _suits_onednn(left: Tensor, right: Tensor) -> bool:
    return _is_amd_with("avx512_f") and _may_bypass_torch(left, right, torch.float32)


def _may_bypass_torch(left: Tensor, right: Tensor, dtype: torch.dtype) -> bool:
    """The other kernels read raw memory, so whatever is not plain, or not valid, is left to torch."""
    return (
        left.dtype == right.dtype == dtype
        and left.dim() >= right.dim() == 2
        and left.numel() * right.shape[1] >= _LEAST_MULTIPLICATIONS
        and left.shape[-1] == right.shape[0]
        and _is_plain_memory(left)
        and _is_plain_memory(right)
        and not _compat.in_forward_ad()
        and bool(torch.backends.mkldnn.enabled)
        and not _compat.dispatch_mode_count()  # such as a FLOP counter
    )


def _is_thick(left: Tensor, right: Tensor) -> bool:
    return min(left.numel() // left.shape[-1], *right.shape) >= _LEAST_SIDE


def _is_plain_memory(tensor: Tensor) -> bool:
    is_ordinary = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.is_cpu and not tensor.is_neg()
    return is_ordinary and _compat.has_storage(tensor) and tensor.data_ptr() != 0


def _is_dense(tensor: Tensor, shape: tuple[int, ...]) -> bool:
    is_alike = tensor.shape == shape and tensor.dtype == torch.float32
    return is_alike and tensor.is_contiguous() and _is_plain_memory(tensor)


@cache
def _is_amd_with(feature: str) -> bool:
    processor = torch.cpu.get_capabilities()
    return bool(processor.get("sse4a") and processor.get(feature) and torch.backends.mkldnn.is_available())


@cache
def _loads(load_kernel: Callable[[], object]) -> bool:
    try:
        load_kernel()
    except Exception:  # Numba is broken or switched off, which the backend survives too
        return False
    return True


_has_fast_bf16 = cache(_compat.onednn_has_bf16)
