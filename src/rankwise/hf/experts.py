"""transformers' stacked experts (`ExpertsInterface`): their forward on our grouped matmuls."""

from functools import partial
from typing import Any

from torch import Tensor, nn

from rankwise import _compat
from rankwise.hf.fusion.mlp import activation_of
from rankwise.hf.fusion.probes import may_skip_call
from rankwise.ops import patch
from rankwise.ops.activations import Activation, can_fuse, gated
from rankwise.ops.experts import Permutation, grouped_linear, is_plain_grouped
from rankwise.ops.patch import Forward, Level

# transformers requires these to compute one function, which a module's flags and `_apply_gate` describe.
_EQUIVALENT_IMPLEMENTATIONS = (None, "eager", "auto", "grouped_mm", "batched_mm")


def has_experts_interface(module: nn.Module) -> bool:
    return "is_concatenated" in vars(module)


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


def _forward(grouped: Forward, module: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """A GPU keeps torch's grouped GEMM."""
    applies = (
        hidden_states.is_cpu
        and len(args) == 2
        and not kwargs
        and is_plain_grouped(hidden_states, module.down_proj)
        and _compat.experts_implementation(module) in _EQUIVALENT_IMPLEMENTATIONS
    )
    return (grouped if applies else type(module).forward)(module, hidden_states, *args, **kwargs)


def grouped_kernel(module: Any) -> Forward:
    """An index of `num_experts` skips that slot. With no tokens at all, the weights still join backward."""
    act_fn = getattr(module, "act_fn", None)
    activation = activation_of(act_fn) if _compat.has_default_expert_gate(module) else None
    return partial(_grouped_forward, partial(_gate, act_fn, activation))


def _gate(act_fn: Any, activation: Activation | None, module: Any, gate_up: Tensor) -> Tensor:
    if activation and module.act_fn is act_fn and may_skip_call(act_fn):
        gate, up = gate_up.chunk(2, -1)
        if can_fuse(gate, up):
            return gated(gate, up, activation)
    return _compat.apply_expert_gate(module, gate_up)


def _grouped_forward(
    gate: Forward, module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    permutation = Permutation(top_k_index, module.num_experts)

    def project(rows: Tensor, name: str) -> Tensor:
        weight, bias = getattr(module, name), getattr(module, f"{name}_bias") if module.has_bias else None
        return grouped_linear(rows.to(weight.dtype), weight, permutation.counts, bias, module.is_transposed)

    rows = project(permutation.permute(hidden_states), "gate_up_proj" if module.has_gate else "up_proj")
    rows = project(gate(module, rows) if module.has_gate else module.act_fn(rows), "down_proj")
    if getattr(module, "has_post_expert_norm", False):
        rows = _compat.apply_post_expert_norm(module, rows, top_k_index.reshape(-1)[permutation.slots])
    return permutation.unpermute(rows, top_k_weights).to(hidden_states.dtype)
