"""SiLU and tanh GELU, alone or as the gate of a product, in one pass each way. Only the inputs are kept."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rankwise.ops import rowwise
from rankwise.ops.rowwise import Kernel, as_rows


class Activation(NamedTuple):
    """`x * sigmoid(linear * x + cubic * x**3)`."""

    linear: float
    cubic: float

    def formula(self, gate: Tensor, up: Tensor | None = None) -> Tensor:
        x = gate.to(torch.promote_types(gate.dtype, torch.float32))
        value = x * torch.sigmoid(self.linear * x + self.cubic * x * x * x)
        return (value if up is None else value * up).to(gate.dtype)


SILU = Activation(1.0, 0.0)
GELU_TANH = Activation(math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))


def can_fuse(gate: Tensor, up: object) -> bool:
    return isinstance(up, Tensor) and rowwise.applies(gate, up) and (gate.shape, gate.dtype) == (up.shape, up.dtype)


def gated(gate: Tensor, up: Tensor | None, activation: Activation) -> Tensor:
    """`activation(gate) * up` where `can_fuse`, or without `up` the activation alone where `rowwise.applies`."""
    return _Gated.apply(gate, up, activation)


def _rows(*tensors: Tensor | None) -> list[Tensor | None]:
    return [None if each is None else as_rows(each) for each in tensors]


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor | None, activation: Activation) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.activation, ctx.size = activation, (gate.shape[:-1].numel(), gate.shape[-1])
        out = gate.new_empty(gate.shape)
        rowwise.run(Kernel.ACTIVATION, *ctx.size, *_rows(out, gate, up), *activation)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gate, up = ctx.saved_tensors
        if not rowwise.applies_backward(grad):
            return tuple(rowwise.backward_by_torch(ctx.activation.formula, (gate, up), ctx.needs_input_grad, grad))
        gate_grad, up_grad = gate.new_empty(gate.shape), up.new_empty(up.shape) if ctx.needs_input_grad[1] else None
        rowwise.run(Kernel.ACTIVATION_BACKWARD, *ctx.size, *_rows(gate_grad, up_grad, grad, gate, up), *ctx.activation)
        return gate_grad, up_grad, None
