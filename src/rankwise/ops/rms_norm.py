"""RMSNorm in one pass each way. It keeps its input and one number a row, where torch keeps fp32 copies."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from rankwise.ops import rowwise
from rankwise.ops.rowwise import Kernel, as_rows


def rms_norm(x: Tensor, weight: Tensor, eps: float, offset: float, dtype: torch.dtype) -> Tensor:
    """`x / rms(x) * (offset + weight)`, in `dtype`, for a `weight` as wide as `x` where `rowwise.applies`."""
    return _RMSNorm.apply(x, weight, float(eps), offset, dtype)


def rms_norm_formula(x: Tensor, weight: Tensor, eps: float, offset: float, dtype: torch.dtype) -> Tensor:
    x = x.float()
    return (x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * (offset + weight.float())).to(dtype)


def _scale(weight: Tensor, offset: float) -> Tensor:
    return (weight.float() + offset if offset else weight).contiguous()


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float, offset: float, dtype: torch.dtype) -> Tensor:
        rows, out = as_rows(x), x.new_empty(x.shape, dtype=dtype)
        (count, width), inverse_rms = rows.shape, rows.new_empty(len(rows), dtype=torch.float32)
        rowwise.run(Kernel.RMS_NORM, count, width, as_rows(out), inverse_rms, rows, _scale(weight, offset), eps)
        ctx.save_for_backward(x, weight, inverse_rms)
        ctx.options = {"eps": eps, "offset": offset, "dtype": dtype}
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, inverse_rms = ctx.saved_tensors
        if not rowwise.applies_backward(grad):
            formula = partial(rms_norm_formula, **ctx.options)
            return tuple(rowwise.backward_by_torch(formula, (x, weight), ctx.needs_input_grad, grad))
        rows, x_grad = as_rows(x), x.new_empty(x.shape)
        count, width = rows.shape
        parts = inverse_rms.new_zeros(rowwise.task_count(count, width), width) if ctx.needs_input_grad[1] else None
        inputs = as_rows(grad), rows, _scale(weight, ctx.options["offset"]), inverse_rms
        rowwise.run(Kernel.RMS_NORM_BACKWARD, count, width, as_rows(x_grad), parts, *inputs)
        return x_grad, None if parts is None else parts.sum(0), None, None, None
