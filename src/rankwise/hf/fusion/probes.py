"""Compares a module's own code with a formula on small CPU tensors, touching neither its weights nor any RNG."""

from collections.abc import Callable, Sequence
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from rankwise import _compat
from rankwise.ops import patch
from rankwise.ops.eligibility import KERNEL_DTYPES
from rankwise.ops.patch import Level

Dtypes = dict[tuple[torch.dtype, torch.dtype], torch.dtype]


def samples(*shapes: Sequence[int]) -> list[Tensor]:
    generator = torch.Generator("cpu").manual_seed(0)
    return [torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu") for shape in shapes]


def agrees(own: Callable[..., Tensor], formula: Callable[..., Tensor], *inputs: Tensor) -> bool:
    """In value and in every gradient, to fp32 rounding of the largest element in each row."""

    def results(function: Callable[..., Tensor]) -> list[Tensor]:
        leaves = [each.clone().requires_grad_() for each in inputs]
        with torch.enable_grad():
            out = function(*leaves)
            return [out.detach(), *torch.autograd.grad(out, leaves, samples(out.shape))]

    try:
        return all(
            found.shape == wanted.shape and bool(((found - wanted).abs() <= 1e-5 * wanted.abs().amax(-1, True)).all())
            for found, wanted in zip(results(own), results(formula), strict=True)
        )
    except Exception:  # it takes other arguments, or needs something that a probe lacks
        return False


def result_dtypes(own: Callable[[Tensor, Tensor], Tensor], first: Tensor, second: Tensor) -> Dtypes:
    """For each pair of the kernels' dtypes. Modules differ in where they cast."""
    return {(a, b): own(first.to(a), second.to(b)).dtype for a, b in product(KERNEL_DTYPES, repeat=2)}


def stand_in(module: nn.Module, **attributes: Any) -> Any:
    """A shallow copy with other attributes, on which the class's forward can be called."""
    copy = object.__new__(type(module))
    vars(copy).update(vars(module), **attributes)
    return copy


def may_skip_call(module: nn.Module) -> bool:
    """Whether calling the module runs its stock forward and nothing else, so that a parent's kernel may replace it."""
    return not _compat.has_call_hooks(module) and patch.levels(module) <= {Level.KERNEL} and patch.is_stock(module)
