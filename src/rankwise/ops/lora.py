"""A frozen linear layer and its LoRA adapter as one operator.

The adapter's products are added straight into the layer's output and into its input's gradient.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from rankwise.ops import rowwise
from rankwise.ops.eligibility import is_readable
from rankwise.ops.linear import cast_input, multiply, weight_gradient
from rankwise.ops.matmul import matmul_into
from rankwise.ops.wgrad_store import active_store


def lora_linear(
    x: Tensor,
    dropped: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    transposed: bool,
    down: Tensor,
    up: Tensor,
    scale: float,
) -> Tensor:
    """`linear(x, weight, bias, transposed) + scale * dropped @ down.T @ up.T`, where `dropped` may be `x` itself.

    The operands are `is_plain`, on the CPU, and `weight` and `bias` are frozen. The adapter computes in its own dtype.
    """
    dtypes = (torch.get_autocast_dtype("cpu"),) * 2 if torch.is_autocast_enabled("cpu") else (weight.dtype, down.dtype)
    own_input = None if dropped is x else dropped
    x = cast_input(x, weight, transposed, dtypes[0])
    bias = bias if bias is None else bias.to(dtypes[0])
    return _LoraLinear.apply(down, up, x, own_input, weight, bias, (transposed, scale, *dtypes))


def _formula(options: Any, down: Tensor, up: Tensor, x: Tensor, dropped: Tensor | None, weight: Tensor) -> Tensor:
    """Without the bias, on which no gradient depends."""
    transposed, scale, dtype, low_dtype = options
    hidden = (x if dropped is None else dropped).to(low_dtype) @ down.to(low_dtype).t() * scale
    out = x.to(dtype) @ (weight if transposed else weight.t()).to(dtype)
    return (out + hidden @ up.to(low_dtype).t()).to(dtype)


class _LoraLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        down: Tensor,
        up: Tensor,
        x: Tensor,
        dropped: Tensor | None,
        weight: Tensor,
        bias: Tensor | None,
        options: tuple[bool, float, torch.dtype, torch.dtype],
    ) -> Tensor:
        (transposed, scale, dtype, low_dtype), rows = options, x.reshape(-1, x.shape[-1])
        source = rows if dropped is None else dropped.reshape(rows.shape)
        hidden = multiply(source, down.t(), None, low_dtype, low_dtype).mul_(scale)
        out = multiply(rows, weight if transposed else weight.t(), bias, dtype, dtype)
        matmul_into(out, hidden, up.t(), add=True)
        ctx.save_for_backward(down, up, x if dropped is None else dropped, weight, hidden)
        ctx.factors, ctx.store, ctx.options = (down, up), active_store(), options
        ctx.x_dtype, ctx.has_dropout = x.dtype, dropped is not None
        return out.view(*x.shape[:-1], -1).detach()  # a view made in here could not be changed in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (down, up, source, weight, hidden), (transposed, scale, dtype, low_dtype) = ctx.saved_tensors, ctx.options
        if torch.is_grad_enabled() or not is_readable(grad):
            # The result is linear in `x`, so any value gives the same derivatives.
            inputs = (torch.zeros_like(source, requires_grad=True), source) if ctx.has_dropout else (source, None)
            formula = partial(_formula, ctx.options)
            return tuple(rowwise.backward_by_torch(formula, (down, up, *inputs, weight), ctx.needs_input_grad, grad))
        needs_down, needs_up, needs_x, needs_dropped = ctx.needs_input_grad[:4]
        rows = grad.reshape(len(hidden), -1)
        grads: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
        hidden_grad = multiply(rows, up, None, low_dtype, low_dtype).mul_(scale)
        if needs_up:
            grads[1] = weight_gradient(ctx.factors[1], ctx.store, rows.t(), hidden, low_dtype, ctx.next_functions[1][0])
        if needs_x:
            x_grad = multiply(rows, weight.t() if transposed else weight, None, dtype, ctx.x_dtype)
            if not ctx.has_dropout:
                matmul_into(x_grad, hidden_grad, down, add=True)
            grads[2] = x_grad.view(source.shape)
        if needs_dropped:
            grads[3] = multiply(hidden_grad, down, None, low_dtype, source.dtype).view(source.shape)
        if needs_down:
            factors = hidden_grad.t(), source.reshape(len(hidden), -1)
            grads[0] = weight_gradient(ctx.factors[0], ctx.store, *factors, low_dtype, ctx.next_functions[0][0])
        return tuple(grads)
