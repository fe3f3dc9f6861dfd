"""Rotary position embedding over the two halves of each head, in one pass each way."""

from typing import Any

import torch
from torch import Tensor

from rankwise.ops import rowwise
from rankwise.ops.rowwise import Kernel, as_rows


def can_rotate(x: Tensor, cos: Tensor, sin: Tensor) -> bool:
    """`x` is [batch, heads, tokens, width], and the tables are [batch or 1, tokens, width]."""
    return (
        rowwise.applies(x, cos, sin)
        and x.dim() == 4
        and x.shape[3] % 2 == 0
        and cos.shape == sin.shape in ((1, *x.shape[2:]), (len(x), *x.shape[2:]))
        and not (cos.requires_grad or sin.requires_grad)
    )


def rotary(x: Tensor, cos: Tensor, sin: Tensor, dtype: torch.dtype) -> Tensor:
    """`rotary_formula` in `dtype`, where `can_rotate`."""
    return _Rotary.apply(x, cos, sin, dtype)


def rotary_formula(x: Tensor, cos: Tensor, sin: Tensor, is_backward: bool = False) -> Tensor:
    cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)
    first, second = (x * sin if is_backward else x).chunk(2, -1)
    turned = torch.cat((-second, first), -1)
    return x * cos - turned if is_backward else x * cos + turned * sin


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, dtype: torch.dtype, is_backward: bool) -> Tensor:
    batch, heads, tokens, width = x.shape
    out = x.new_empty_strided(x.shape, (tokens * heads * width, width, heads * width, 1), dtype=dtype)
    rows, cos = [as_rows(each.transpose(1, 2).flatten(2)) for each in (out, x)], as_rows(cos)
    rest = cos, as_rows(sin), len(cos), width // 2, float(is_backward)
    rowwise.run(Kernel.ROTARY, batch * tokens, heads * width, *rows, *rest)
    return out


class _Rotary(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.x_dtype = x.dtype
        return _rotate(x, cos, sin, dtype, is_backward=False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        if rowwise.applies_backward(grad):
            return _rotate(grad, cos, sin, ctx.x_dtype, is_backward=True), None, None, None
        return rotary_formula(grad, cos, sin, is_backward=True), None, None, None
