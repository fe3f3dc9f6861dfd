"""Finds the layers of a transformers model that expert parallelism can split, with any LoRA adapters on them."""

from functools import partial
from typing import Any

from torch import nn

from rankwise import _compat
from rankwise.errors import UnsupportedError
from rankwise.hf.experts import grouped_kernel, has_experts_interface, is_stock_experts
from rankwise.hf.models import HF_LAYERS
from rankwise.ops import patch
from rankwise.parallel.expert import ExpertLayer, Stacking

_STACKED = ("gate_up_proj", "up_proj", "down_proj", "gate_up_proj_bias", "up_proj_bias", "down_proj_bias")


def expert_layers(model: nn.Module, ep: int) -> list[ExpertLayer]:
    """None at `ep` 1. Otherwise refuses a model that has none, or any that cannot be split."""
    if ep == 1:
        return []
    found = {name: module for name, module in model.named_modules() if has_experts_interface(module)}
    if not found:
        raise _refusal(ep, type(model).__name__, "it has no experts that use transformers' ExpertsInterface")
    return [_layer(model, name, module, ep) for name, module in found.items()]


def _refusal(ep: int, name: str, reason: str, remedy: str = "") -> UnsupportedError:
    return UnsupportedError(f"ep={ep} cannot split {name}: {reason}. Use {remedy or f'dp={ep} with zero=3 instead'}.")


def _layer(model: nn.Module, path: str, module: Any, ep: int) -> ExpertLayer:
    if not is_stock_experts(module):
        raise _refusal(ep, path, "its forward is not transformers' own")
    if (count := module.num_experts) < ep:
        raise _refusal(ep, path, f"it has {count} experts", f"ep={count} or less, and dp for the other ranks")
    stackings = {
        f"{path}.{name}": Stacking()
        for name, weight in module.named_parameters()
        if name in _STACKED or (name == "post_expert_norm.weight" and weight.dim() == 2)
    }
    if not {"down_proj"} <= {name for name, _ in module.named_parameters(recurse=False)} <= set(_STACKED):
        raise _refusal(ep, path, "its weights are not the plain stacked ones")
    adapters = []
    while path.endswith(".base_layer"):  # PEFT nests one wrapper for each stacked weight
        path = path.removesuffix(".base_layer")
        adapter: Any = model.get_submodule(path)
        adapters.append(adapter)
        if HF_LAYERS.lora(adapter) is None or adapter.get_param().dim() != 3:
            raise _refusal(ep, path, "its adapter is not LoRA on a stacked weight")
        # The first factor is [experts * rank, inputs], and the second [outputs, rank * experts].
        for name, rank in adapter.r.items():
            stackings |= {f"{path}.lora_A.{name}.weight": Stacking(), f"{path}.lora_B.{name}.weight": Stacking(1, rank)}
    return ExpertLayer(module, count, stackings, partial(_shrink, module, adapters))


def _shrink(module: Any, adapters: list[Any], count: int) -> None:
    module.num_experts = count
    patch.set_kernel(module, grouped_kernel(module))
    for adapter in adapters:
        adapter.num_experts = count
        if count == 1:  # PEFT then takes the weight for a linear layer's
            adapter.fan_in_fan_out = not _compat.has_swapped_features(adapter)
