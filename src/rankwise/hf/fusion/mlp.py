"""Finds activations that have a kernel, and MLPs that only multiply an activation's result by something."""

from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn

from rankwise import _compat
from rankwise.hf.fusion.probes import agrees, may_skip_call
from rankwise.ops import patch, rowwise
from rankwise.ops.activations import GELU_TANH, SILU, Activation, can_fuse, gated
from rankwise.ops.eligibility import is_eager
from rankwise.ops.patch import Forward


def activation_of(module: Any) -> Activation | None:
    """Which of the kernel's activations this module computes, if any."""
    is_library = type(module) in (nn.SiLU, nn.GELU) or type(module).__module__ == "transformers.activations"
    if not (is_library and patch.is_stock(module)) or module.state_dict() or getattr(module, "inplace", False):
        return None
    x = torch.linspace(-1, 1, 65, dtype=torch.float64, device="cpu")
    x = torch.stack([4 * x, 200 * x])
    own = partial(type(module).forward, module)
    return next((each for each in (SILU, GELU_TANH) if agrees(own, each.formula, x)), None)


def activation_kernel(module: nn.Module) -> Forward | None:
    """For GELU alone, which GPT-2 and its kin compute in eight operators. torch's SiLU is one already."""
    return _gelu_forward if activation_of(module) == GELU_TANH else None


def _gelu_forward(module: nn.Module, input: Tensor) -> Tensor:
    return gated(input, None, GELU_TANH) if rowwise.applies(input) else type(module).forward(module, input)


def mlp_kernel(module: nn.Module) -> Forward | None:
    children = _compat.own_modules(module)
    for name, child in children.items():
        if (activation := activation_of(child)) and _only_gates(type(module).forward, list(children), name):
            return partial(_mlp_forward, name, child, activation)
    return None


class _Symbol:
    """A tensor that can only be cut in two or passed on. Code that accepts it has no branch and no other operator."""

    def __call__(self, x: Self) -> Self:
        return x.chunk(2, -1)[0]

    def chunk(self, chunks: int, dim: int) -> list[Self]:
        return [self] * chunks

    def __bool__(self) -> NoReturn:
        raise TypeError


class _GateSymbol:
    def __init__(self, x: _Symbol) -> None:
        self._x = x

    def __mul__(self, up: _Symbol) -> _Symbol:
        return up(self._x)

    __rmul__ = __mul__


def _only_gates(forward: Forward, children: list[str], activation: str) -> bool:
    """The forward is given nothing but its children, so it cannot depend on any other attribute."""
    try:
        symbols = SimpleNamespace(**dict.fromkeys(children, _Symbol()) | {activation: _GateSymbol})
        return isinstance(forward(symbols, _Symbol()), _Symbol)
    except Exception:
        return False


@dataclass(frozen=True)
class _Gate:
    """The activation's result, which is not computed until it is multiplied."""

    module: nn.Module
    activation: Activation
    x: Tensor

    def __mul__(self, up: Tensor) -> Tensor:
        return gated(self.x, up, self.activation) if can_fuse(self.x, up) else self.module(self.x) * up

    __rmul__ = __mul__


def _gate(module: nn.Module, activation: Activation, x: Tensor) -> Tensor | _Gate:
    return _Gate(module, activation, x) if rowwise.applies(x) else module(x)


def _mlp_forward(
    name: str, child: nn.Module, activation: Activation, module: nn.Module, /, *args: Any, **kwargs: Any
) -> Any:
    children = _compat.own_modules(module)
    if not (is_eager() and len(args) + len(kwargs) == 1 and children.get(name) is child and may_skip_call(child)):
        return type(module).forward(module, *args, **kwargs)
    fused: Any = SimpleNamespace(**{**children, name: partial(_gate, child, activation)})
    return type(module).forward(fused, *args, **kwargs)
