"""Calls our flash attention kernels, on x86 processors with AVX2 or AVX-512."""

import math
import struct
from array import array
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rankwise import _compat
from rankwise.errors import UnsupportedError
from rankwise.ops.attention.blockwise import unfused_attention
from rankwise.ops.attention.job import INTEGERS, QUERY_BLOCK, TENSORS, padded, scratch_bytes, strip_size
from rankwise.ops.attention.mask import Mask
from rankwise.ops.eligibility import has_amx, has_avx2, loads
from rankwise.ops.jit import compile_kernel
from rankwise.ops.rowwise import backward_by_torch
from rankwise.ops.threads import has_threads, run_tasks
from rankwise.ops.variant import Variant, native_variant


class _Call(NamedTuple):
    variant: Variant
    mask: Mask | None
    scale: float
    softcap: float | None
    dropout: float
    seed: int


def choose_variant(dtype: torch.dtype, torch_can_fuse: bool) -> Variant | None:
    """None where torch's own kernels should run."""
    is_half = dtype == torch.bfloat16
    if not (has_avx2() and loads(native_variant)) or (is_half and torch_can_fuse and has_amx()):
        return None
    return native_variant(is_half)


@cache
def load_kernel(variant: Variant, is_backward: bool) -> Any:
    from rankwise.ops import packed, simd
    from rankwise.ops import variant as variants
    from rankwise.ops.attention.flash import make_kernel

    return compile_kernel(make_kernel(variant, is_backward), for_c=True, uses=(packed, simd, variants))


def flash_attention(
    variant: Variant,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Mask | None,
    scale: float,
    softcap: float | None,
    sinks: Tensor | None,
    dropout: float,
) -> Tensor:
    seed = int(torch.randint(1 << 31, (), device="cpu")) if dropout else 0
    return _FlashAttention.apply(query, key, value, sinks, _Call(variant, mask, scale, softcap, dropout, seed))


class _FlashAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, call: _Call) -> Tensor:
        rows, heads, length, _ = query.shape
        width = value.shape[3]
        out = query.new_empty((rows, length, heads, padded(width, strip_size(call.variant))))
        statistics = query.new_empty((rows, heads, 3, padded(length, QUERY_BLOCK)), dtype=torch.float32)
        operands = [_readable(each, call) for each in (query, key, value)]
        _run(call, [*operands, out.transpose(1, 2)], sinks, statistics, _parts(query, key))
        out = out if out.shape[3] == width else out[..., :width].clone()
        ctx.save_for_backward(query, key, value, sinks, out, statistics)
        ctx.call = call
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, out, statistics = ctx.saved_tensors
        call, parts = ctx.call, _parts(query, key)
        if torch.is_grad_enabled() or not _compat.has_storage(grad):  # a batch of gradients has none
            return tuple(
                backward_by_torch(partial(_unfused, call), (query, key, value, sinks), ctx.needs_input_grad, grad)
            )
        operands = [_readable(each, call) for each in (query, key, value, out.transpose(1, 2), grad.transpose(1, 2))]

        def empty(like: Tensor, copies: int) -> Tensor:
            """Token-major, as the projections made the operands."""
            rows, heads, length, width = like.shape
            dtype = torch.float32 if copies > 1 else like.dtype
            return like.new_empty((copies * rows, length, heads, width), dtype=dtype).transpose(1, 2)

        grads = [empty(like, copies) for like, copies in zip(operands, (1, parts, parts), strict=False)]
        _run(call, operands + grads, sinks, statistics, parts)
        if parts > 1:
            grads[1:] = [each.unflatten(0, (parts, -1)).sum(0).to(key.dtype) for each in grads[1:]]
        grads = [each[..., : like.shape[3]] for each, like in zip(grads, (query, key, value), strict=True)]
        if not ctx.needs_input_grad[3]:
            return *grads, None, None
        maxima, inverses, expected = statistics[..., : query.shape[2]].unbind(2)
        weights = torch.exp2(sinks.float().view(-1, 1) * math.log2(math.e) - maxima) * inverses
        return *grads, -(weights * expected).sum((0, 2)).view_as(sinks).to(sinks.dtype), None


def _unfused(call: _Call, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None) -> Tensor:
    """For a second derivative, from torch's operators, in memory that is quadratic in length."""
    if call.dropout:
        raise UnsupportedError("Attention with dropout has no second derivative on our kernels. Set its dropout to 0.")
    seen = None if call.mask is None else call.mask.dense(slice(None), range(key.shape[2]))
    return unfused_attention(query, key, value, seen, call.scale, call.softcap, sinks, 0.0).transpose(1, 2)


def _readable(tensor: Tensor, call: _Call) -> Tensor:
    """With dense heads, whose width is a multiple of the register tile's."""
    if extra := -tensor.shape[3] % strip_size(call.variant):
        tensor = F.pad(tensor, (0, extra))
    return tensor if tensor.stride(3) == 1 else tensor.contiguous()


def _threads() -> int:
    return torch.get_num_threads() if has_threads() else 1


def _parts(query: Tensor, key: Tensor) -> int:
    """Into how many units each key head's queries are split, so that all threads have work.

    Each part sums its own gradients of the keys, and those are added in order, so timing changes no bit.
    """
    threads, units = _threads(), key.shape[0] * key.shape[1]
    if units % threads == 0 or units >= 4 * threads:
        return 1
    return min(-(-2 * threads // units), query.shape[1] // key.shape[1] * -(-query.shape[2] // QUERY_BLOCK))


def _run(call: _Call, tensors: list[Tensor], sinks: Tensor | None, statistics: Tensor, parts: int) -> None:
    """`tensors` are the first of `TENSORS`: four for forward, and all for backward."""
    (rows, heads, length, width), (_, key_heads, keys, value_width) = tensors[0].shape, tensors[2].shape
    mask = call.mask or Mask(torch.full((1, length), 0, device="cpu"), torch.full((1, length), keys, device="cpu"))
    ranges, visible = mask.table, mask.visible if mask.visible is None else mask.visible.bool().contiguous()
    sinks = sinks if sinks is None else sinks.float().contiguous()
    keep_scale = 1 / (1 - call.dropout) if call.dropout < 1 else 0.0
    floats = struct.unpack("3i", struct.pack("3f", call.scale, abs(call.softcap or 0.0), keep_scale))
    values = {
        "rows": rows,
        "heads": heads,
        "key_heads": key_heads,
        "queries": length,
        "keys": keys,
        "width": width,
        "value_width": value_width,
        "parts": parts,
        "statistics": statistics.data_ptr(),
        **dict(zip(("ranges", "ranges_stride"), _by_row(ranges), strict=True)),
        **dict(zip(("visible", "visible_stride"), _by_row(visible), strict=True)),
        **dict(zip(("scale", "softcap", "keep_scale"), floats, strict=True)),
        "sinks": _by_row(sinks)[0],
        "drop_below": int(call.dropout * (2**31 - 1)),
        "seed": call.seed,
        "next_unit": 0,
    }
    record = array("q")
    for tensor in tensors:
        size = tensor.itemsize
        record.extend((tensor.data_ptr(), *(size * stride for stride in tensor.stride()[:3]), size))
    record.extend([0] * 5 * (len(TENSORS) - len(tensors)) + [values[name] for name in INTEGERS])

    workers, size = min(_threads(), rows * key_heads * parts), scratch_bytes(keys, width, value_width)
    scratch = statistics.new_empty(workers * size, dtype=torch.uint8)
    tasks = [(record.buffer_info()[0], scratch.data_ptr() + worker * size) for worker in range(workers)]
    run_tasks(load_kernel(call.variant, len(tensors) == len(TENSORS)), tasks)


def _by_row(tensor: Tensor | None) -> tuple[int, int]:
    """The address, and a stride that is 0 if one row stands for all."""
    return (0, 0) if tensor is None else (tensor.data_ptr(), tensor.stride(0) * tensor.itemsize * (len(tensor) > 1))
