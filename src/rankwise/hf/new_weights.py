"""Initialises what a meta model has and its files cannot: a new head, and PEFT's adapter."""

import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from rankwise import _compat
from rankwise.checkpoint.tensor_files import TensorFiles
from rankwise.errors import UnsupportedError
from rankwise.hf.models import HF_LAYERS, is_transformers_model, unwrapped

_CPU = torch.device("cpu")
# The other methods of initialising LoRA need data, or rewrite the base model's weights.
PLAIN_INITS = (True, False, "gaussian")


def initialize_new_weights(model: nn.Module, files: TensorFiles) -> None:
    """As `from_pretrained` and then `get_peft_model` would have. The rest of the model stays on the meta device."""
    names = {weight: name for name, weight in model.named_parameters()}
    stored = {weight: name for weight, name in names.items() if name in files.tensors}
    heads = _initialize_heads(unwrapped(model), stored) if is_transformers_model(model) else []
    if heads:
        warnings.warn(
            f"The weights' files lack {', '.join(names[it] for it in heads)}: newly initialised.", stacklevel=2
        )

    def values(weight: nn.Parameter) -> torch.Tensor:
        return files.whole(stored[weight], weight.dtype) if weight in stored else weight.detach().clone()

    for module in model.modules():
        if HF_LAYERS.is_adapter(module) and HF_LAYERS.lora(module):
            _initialize_lora(module, getattr(model, "peft_config", {}), values)
        for copy in getattr(_compat.own_modules(module).get("modules_to_save"), "values", tuple)():
            for name, weight in copy.named_parameters():
                if weight.is_meta:
                    _allocate([weight], values(module.get_submodule("original_module").get_parameter(name)))


def _initialize_heads(model: Any, stored: dict[nn.Parameter, str]) -> list[nn.Parameter]:
    """Only outside the backbone, whose own missing weights mean that the files are another model's."""
    pooler = getattr(model.base_model, "pooler", None)
    backbone = set(model.base_model.parameters()) - set(pooler.parameters() if isinstance(pooler, nn.Module) else ())
    made: list[nn.Parameter] = []
    for path, module in model.named_modules():
        own = list(module.parameters(recurse=False))
        new = [weight for weight in own if weight.is_meta and weight not in stored and weight not in backbone]
        is_head = bool(new) and not any(
            part.startswith("lora_") or part == "modules_to_save" for part in path.split(".")
        )
        _compat.set_initialized(module, not is_head)
        made += new if is_head else []
    if made:
        _allocate(made)
        model.initialize_weights()
    return made


def _initialize_lora(layer: Any, configs: dict[str, Any], values: Any) -> None:
    for name in layer.r:
        own = [weight for key, weight in layer.named_parameters() if key.startswith("lora_") and name in key.split(".")]
        if not any(weight.is_meta for weight in own):
            continue
        init = configs[name].init_lora_weights if name in configs else True
        is_dora = name in layer.lora_magnitude_vector
        if init not in PLAIN_INITS or (is_dora and not (init and name in layer.lora_A)):
            raise UnsupportedError(
                f"An adapter with init_lora_weights={init!r} is computed from the base model's weights, so it cannot "
                "be built on the meta device. Load the model whole, and leave out weights=."
            )
        _allocate(own)
        for factor in (factors[name] for factors in (layer.lora_A, layer.lora_B) if name in factors):
            factor.reset_parameters()
        layer.reset_lora_parameters(name, init)
        if is_dora:  # B is zero, so the magnitude is that of the base weight
            weight = values(layer.get_base_layer().weight)
            magnitude = layer.lora_magnitude_vector[name].weight.detach()
            magnitude.copy_((weight.T if layer.fan_in_fan_out else weight).flatten(1).norm(dim=1).view_as(magnitude))


def _allocate(weights: Iterable[nn.Parameter], values: torch.Tensor | None = None) -> None:
    """In place, so that ties hold."""
    for weight in (weight for weight in weights if weight.is_meta):
        real = torch.zeros_like(weight, device=_CPU) if values is None else values.to(weight.dtype)
        torch.utils.swap_tensors(weight, nn.Parameter(real, weight.requires_grad))
