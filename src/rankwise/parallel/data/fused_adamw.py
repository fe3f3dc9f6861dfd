"""Clipping, torch's AdamW and rounding to bf16, in one pass over memory. The optimizer's state stays torch's own."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from rankwise import _compat
from rankwise.ops import rowwise, wgrad_store
from rankwise.ops.eligibility import is_readable
from rankwise.ops.rowwise import Kernel
from rankwise.parallel.data import autograd

_VARIANTS = ("amsgrad", "maximize", "capturable", "differentiable")
_GUARDS = (wgrad_store.__name__, autograd.__name__)  # their global hooks check only what the engine checks itself
_MOMENTS = ("exp_avg", "exp_avg_sq")


def fusable_tensors(optimizer: torch.optim.Optimizer, own_hooks: Sequence[object]) -> set[Tensor] | None:
    """The tensors that a step would update, if it is plain AdamW in fp32 that no other code watches; else None."""
    if type(optimizer) is not torch.optim.AdamW or _compat.has_own_step(optimizer):
        return None
    for hook in _compat.step_hooks(optimizer):
        if hook not in own_hooks and getattr(hook, "__module__", None) not in _GUARDS:
            return None
    if any(group.get(name) for group in optimizer.param_groups for name in _VARIANTS):
        return None
    updated = {each for each in _compat.parameters_of(optimizer) if each.grad is not None}
    for tensor in updated:
        state = optimizer.state.get(tensor, {})
        operands: list[Any] = [tensor, tensor.grad, *(state[name] for name in (_MOMENTS if state else ()))]
        if not all(each.dtype == torch.float32 and each.shape == tensor.shape for each in operands):
            return None
        if not (all(each.is_contiguous() for each in operands) and (is_readable(*operands) or not tensor.numel())):
            return None
    return updated if rowwise.is_available() else None


@torch.no_grad()
def step(optimizer: torch.optim.Optimizer, grad_scale: float, rounded: Mapping[Tensor, Tensor]) -> None:
    """Update the `fusable_tensors`, and the bf16 copies that `rounded` gives, after taking any edits from those."""
    for group in optimizer.param_groups:
        lr, eps, decay, beta1, beta2 = map(float, (group["lr"], group["eps"], group["weight_decay"], *group["betas"]))
        for tensor in (each for each in group["params"] if each.grad is not None):
            if not (state := optimizer.state[tensor]):
                state["step"] = tensor.new_zeros(())
                state.update({name: torch.zeros_like(tensor) for name in _MOMENTS})
            count = state["step"].add_(1).item()
            grad, mean, variance = (each.view(-1) for each in (tensor.grad, *(state[name] for name in _MOMENTS)))
            rowwise.run(
                *(Kernel.ADAMW, tensor.numel(), 1),
                *(tensor.view(-1), rounded.get(tensor), grad, mean, variance),
                *(grad_scale, 1 - beta1, 1 - beta2, 1 / math.sqrt(1 - beta2**count), eps),
                *(1 - lr * decay, lr / (1 - beta1**count)),
            )
            torch.autograd.graph.increment_version(tensor)
    _compat.note_step(optimizer)
