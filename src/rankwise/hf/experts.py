"""transformers' stacked experts (`ExpertsInterface`): their forward on our grouped matmuls."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rankwise import _compat
from rankwise.hf.fusion.mlp import activation_of
from rankwise.hf.fusion.probes import may_skip_call
from rankwise.hf.models import HF_LAYERS
from rankwise.ops import patch
from rankwise.ops.activations import Activation, can_fuse, gated
from rankwise.ops.bf16_mode import widening_bf16
from rankwise.ops.experts import Permutation, can_fuse_experts, gated_experts, grouped_linear, is_plain_grouped
from rankwise.ops.patch import Forward, Level

# transformers requires these to compute one function, which a module's flags and `_apply_gate` describe.
_EQUIVALENT_IMPLEMENTATIONS = (None, "eager", "auto", "grouped_mm", "batched_mm")

LOW_RANK = "_rankwise_low_rank"
"""An attribute of the experts during a call: `(name, left, right)` adds `left @ right` to the stacked weight `name`."""


def has_experts_interface(module: nn.Module) -> bool:
    return "is_concatenated" in vars(module)


def is_experts(module: nn.Module) -> bool:
    """With that interface or without it."""
    return has_experts_interface(module) or "Experts" in type(module).__name__


def is_stock_experts(module: nn.Module) -> bool:
    """Whether `grouped_kernel` computes what this module does."""
    return (
        has_experts_interface(module)
        and type(module).__module__.startswith("transformers.models.")
        and patch.is_stock(module)
        and _compat.experts_implementation(module) in _EQUIVALENT_IMPLEMENTATIONS
        and not _compat.overrides_expert_steps(module)
    )


def convert_experts(model: nn.Module) -> None:
    for module in model.modules():
        if is_stock_experts(module) and Level.KERNEL not in patch.levels(module):
            patch.set_kernel(module, partial(_forward, grouped_kernel(module)))
        children: list[Any] = list(module.children())
        children = [child.get_base_layer() if HF_LAYERS.lora(child) else child for child in children]
        for router in filter(_is_router, children if any(map(has_experts_interface, children)) else ()):
            patch.wrap(router, Level.KERNEL, _route)


def _is_router(module: nn.Module) -> bool:
    """Of a sibling of the experts. Most call `linear` themselves, on a weight of their own."""
    has_matrix = any(name == "weight" and weight.dim() == 2 for name, weight in module.named_parameters(recurse=False))
    is_theirs = type(module).__module__.startswith("transformers.models.")
    return has_matrix and is_theirs and patch.is_stock(module) and not patch.levels(module)


def _route(inner: Forward, /, *args: Any, **kwargs: Any) -> Any:
    if not (args and isinstance(args[0], Tensor) and args[0].dtype == torch.bfloat16):
        return inner(*args, **kwargs)
    with widening_bf16(args[0].device):
        return inner(*args, **kwargs)


def runs_grouped(module: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> bool:
    """Whether converted experts run this call on our kernels. A GPU keeps torch's grouped GEMM."""
    return (
        hidden_states.is_cpu
        and len(args) == 2
        and not kwargs
        and is_plain_grouped(hidden_states, module.down_proj)
        and _compat.experts_implementation(module) in _EQUIVALENT_IMPLEMENTATIONS
    )


def _forward(grouped: Forward, module: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    applies = vars(module).get(LOW_RANK) or runs_grouped(module, hidden_states, *args, **kwargs)
    return (grouped if applies else type(module).forward)(module, hidden_states, *args, **kwargs)


def grouped_kernel(module: Any) -> Forward:
    """An index of `num_experts` skips that slot. With no tokens at all, the weights still join backward."""
    act_fn = getattr(module, "act_fn", None)
    activation = activation_of(act_fn) if _compat.has_default_expert_gate(module) else None
    return partial(_grouped_forward, act_fn, activation)


def _grouped_forward(
    act_fn: Any,
    activation: Activation | None,
    module: Any,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
) -> Tensor:
    permutation, low_rank = Permutation(top_k_index, module.num_experts), vars(module).get(LOW_RANK, ())
    has_norm = getattr(module, "has_post_expert_norm", False)
    if not (activation and module.has_gate and module.act_fn is act_fn and may_skip_call(act_fn)):
        activation = None
    if activation and not (module.has_bias or module.is_transposed or has_norm or low_rank):
        matrices = module.gate_up_proj, module.down_proj
        if can_fuse_experts(hidden_states, *matrices):
            return gated_experts(hidden_states, top_k_weights, *matrices, permutation, activation)

    def project(rows: Tensor, name: str) -> Tensor:
        multiply = partial(grouped_linear, counts=permutation.counts, transposed=module.is_transposed)
        weight, bias = getattr(module, name), getattr(module, f"{name}_bias") if module.has_bias else None
        rows = rows.to(weight.dtype)
        out = multiply(rows, weight, bias=bias)
        for factors in (factors for target, *factors in low_rank if target == name):
            first, second = factors if module.is_transposed else reversed(factors)
            out += multiply(multiply(rows, first), second)
        return out

    rows = project(permutation.permute(hidden_states), "gate_up_proj" if module.has_gate else "up_proj")
    rows = project(_gate(module, activation, rows) if module.has_gate else module.act_fn(rows), "down_proj")
    if has_norm:
        rows = _compat.apply_post_expert_norm(module, rows, top_k_index.reshape(-1)[permutation.slots])
    return permutation.unpermute(rows, top_k_weights).to(hidden_states.dtype)


def _gate(module: Any, activation: Activation | None, gate_up: Tensor) -> Tensor:
    if activation:
        gate, up = gate_up.chunk(2, -1)
        if can_fuse(gate, up):
            return gated(gate, up, activation)
    return _compat.apply_expert_gate(module, gate_up)
