"""Chooses the fastest matmul for the processor and the operands. Nothing here is differentiable.

torch multiplies fp32 with MKL, which is not tuned for AMD, so there we use our own GEMM, and oneDNN for thin operands.
On any x86 processor without bf16 instructions our GEMM also takes bf16, alone or with fp32, and widens it as it packs.
With AVX512-BF16 and no AMX it takes bf16 too: oneDNN is slower, generates code for each shape and has no fp32 result.
`torch.backends.mkldnn.enabled = False` turns these off.
Decoding uses our matvec kernel, on any processor.
"""

from collections.abc import Callable
from functools import cache, reduce
from operator import call

import torch
from torch import Tensor

from rankwise import _compat
from rankwise.ops.eligibility import KERNEL_DTYPES, has_amx, has_avx2, is_readable, loads
from rankwise.ops.gemm import gemm_into, gemv, load_gemm, load_matvec
from rankwise.ops.threads import has_threads
from rankwise.ops.variant import Variant, native_variant

_MIN_MULTIPLICATIONS = 1 << 21  # below this, torch's own call is the quickest
_MIN_SIDE = 16  # a thinner matmul is memory-bound, and packing its operands is a loss
_MIN_BLOCK_ROWS = 512  # from here on, oneDNN's cost of reordering an operand is small
_BLOCK_ELEMENTS = 1 << 21
_MAX_MATVEC_TOKENS = 24  # more are compute-bound, where a GEMM is faster


def matmul(left: Tensor, right: Tensor, bias: Tensor | None = None, dtype: torch.dtype | None = None) -> Tensor:
    """`left @ right + bias`, where `left` is a matrix or a batch of rows.

    Given the result's `dtype`, the operands may differ from it and from each other.
    """
    operands = (left, right) if bias is None else (left, right, bias)
    is_bias_dense = bias is None or _is_dense(bias, right.shape[1:])  # neither kernel reads its strides
    is_valid = dtype is not None or all(each.dtype == left.dtype for each in operands)
    if is_valid and is_bias_dense and (variant := gemm_variant(left, right, dtype or left.dtype)):
        out = left.new_empty((*left.shape[:-1], right.shape[1]), dtype=dtype)
        gemm_into(out, left, right, bias, variant)
        return out
    if dtype is not None:
        common = reduce(torch.promote_types, (each.dtype for each in operands))
        return matmul(left.to(common), right.to(common), None if bias is None else bias.to(common)).to(dtype)
    if is_valid and is_bias_dense and _suits_onednn(left, right):
        if not (right.is_contiguous() or right.t().is_contiguous()):
            right = right.contiguous()  # oneDNN takes a very slow path for any other strides
        return _compat.onednn_linear(left, right.t(), bias)
    is_thick_bf16 = is_valid and left.dtype == torch.bfloat16 and _may_bypass_torch(left, right, _MIN_MULTIPLICATIONS)
    if is_thick_bf16 and _is_thick(left, right, _MIN_SIDE) and not has_fast_bf16():
        # torch would fall back to plain loops, many times slower than this.
        with _compat.disable_autocast():
            return matmul(left.float(), right.float(), None if bias is None else bias.float()).bfloat16()
    return torch.nn.functional.linear(left, right.t(), bias)


def matmul_into(out: Tensor, left: Tensor, right: Tensor, *, add: bool) -> None:
    """Write `left @ right` to `out`, or add it. The three may differ in dtype."""
    variant = gemm_variant(left, right, out.dtype)
    if variant and _is_dense(out, (*left.shape[:-1], right.shape[1])):
        gemm_into(out, left, right, out if add else None, variant)
    elif not left.dtype == right.dtype == out.dtype:
        if left.is_cpu and not has_fast_bf16():
            left = left.to(torch.promote_types(left.dtype, out.dtype))
        _write_blocks(out, left, right, add)
    elif _suits_onednn(left, right) and _is_thick(left, right, _MIN_SIDE):
        _write_blocks(out, left, right, add)
    elif add:
        out.addmm_(left, right)
    else:
        torch.mm(left, right, out=out)


def _write_blocks(out: Tensor, left: Tensor, right: Tensor, add: bool) -> None:
    """For a matmul that cannot write to `out`. On a CPU each block of the result is copied while still in cache."""
    dtype, write = torch.promote_types(left.dtype, right.dtype), Tensor.add_ if add else Tensor.copy_
    if not out.is_cpu or out.numel() <= _BLOCK_ELEMENTS:
        write(out, matmul(left, right, dtype=dtype))
        return
    rows, right = max(_BLOCK_ELEMENTS // out.shape[1], _MIN_BLOCK_ROWS), right.to(dtype)
    for out_block, left_block in zip(out.split(rows), left.split(rows), strict=True):
        write(out_block, matmul(left_block, right, dtype=dtype))


def widens_bf16(left: Tensor, right: Tensor, dtype: torch.dtype) -> bool:
    """Whether `left @ right`, if due in `dtype`, is summed in fp32 from the operands as they are, so need no casts."""
    has_bf16 = torch.bfloat16 in (left.dtype, right.dtype, dtype)
    return has_bf16 and (dtype == torch.float32 or not has_fast_bf16()) and bool(gemm_variant(left, right, dtype))


def has_matvec(device: torch.device) -> bool:
    """Whether decoding should call `try_matvec`. Where torch has threads that we cannot use, it is faster."""
    return device.type == "cpu" and (torch.get_num_threads() == 1 or has_threads()) and loads(load_matvec)


def try_matvec(x: Tensor, weight: Tensor, bias: Tensor | None, launch: Callable[..., None] = call) -> Tensor | None:
    """`x @ weight.T + bias` for a few tokens, or None where the kernel does not apply. The operands are `is_plain`."""
    width = weight.shape[1]
    applies = (
        x.is_cpu
        and weight.is_cpu
        and x.dim()
        and x.shape[-1] == width
        and 0 < x.numel() <= _MAX_MATVEC_TOKENS * width
        and x.dtype == weight.dtype in KERNEL_DTYPES
        and (bias is None or bias.dtype == weight.dtype)
        and weight.is_contiguous()
        and not (torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad))
        and not torch.is_autocast_enabled("cpu")
    )
    return gemv(x, weight, bias, launch) if applies else None


def gemm_variant(left: Tensor, right: Tensor, dtype: torch.dtype) -> Variant | None:
    """The variant of our GEMM for a result in `dtype`, or None where torch's should be as fast."""
    dtypes, is_bf16 = (left.dtype, right.dtype, dtype), left.dtype == right.dtype == torch.bfloat16
    is_paired = is_bf16 and has_fast_bf16()
    if is_paired or (torch.bfloat16 in dtypes and not has_fast_bf16()):
        least, side = _MIN_MULTIPLICATIONS // 8, _MIN_SIDE // 4  # torch's bf16 is slow, or slow to start
    elif _is_amd_with("avx2"):
        least, side = _MIN_MULTIPLICATIONS, _MIN_SIDE
    else:
        return None
    if not (dtype in KERNEL_DTYPES and _may_bypass_torch(left, right, least) and _is_thick(left, right, side)):
        return None
    if is_paired and has_amx():
        return None
    variant = native_variant(is_paired) if has_avx2() and loads(native_variant) else None
    return variant if variant and variant.is_paired == is_paired and loads(load_gemm, variant) else None


def _suits_onednn(left: Tensor, right: Tensor) -> bool:
    is_fp32 = left.dtype == right.dtype == torch.float32
    return is_fp32 and _is_amd_with("avx512_f") and _may_bypass_torch(left, right, _MIN_MULTIPLICATIONS)


def _may_bypass_torch(left: Tensor, right: Tensor, least_multiplications: int) -> bool:
    """What is not valid is left to torch, for its error."""
    return (
        left.dim() >= right.dim() == 2
        and left.numel() * right.shape[1] >= max(least_multiplications, 1)
        and left.shape[-1] == right.shape[0]
        and is_readable(left, right)
    )


def _is_thick(left: Tensor, right: Tensor, least_side: int) -> bool:
    return min(left.numel() // left.shape[-1], *right.shape) >= least_side


def _is_dense(tensor: Tensor, shape: tuple[int, ...]) -> bool:
    return tensor.shape == shape and tensor.is_contiguous() and is_readable(tensor)


@cache
def _is_amd_with(feature: str) -> bool:
    processor = torch.cpu.get_capabilities()
    return bool(processor.get("sse4a") and processor.get(feature) and torch.backends.mkldnn.is_available())


@cache
def has_fast_bf16() -> bool:
    """With AVX-512 alone oneDNN emulates bf16, more slowly than our GEMM widens it."""
    processor = torch.cpu.get_capabilities()
    is_emulated = has_avx2() and not (processor.get("avx512_bf16") or processor.get("amx_bf16"))
    return _compat.onednn_has_bf16() and not is_emulated
