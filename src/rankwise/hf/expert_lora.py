"""PEFT's LoRA on a bare parameter, such as stacked experts. PEFT itself builds the adapted table in every forward."""

from functools import partial
from typing import Any

from torch import nn

from rankwise import _compat
from rankwise.hf.experts import LOW_RANK, is_stock_experts, runs_grouped
from rankwise.hf.models import HF_LAYERS
from rankwise.ops import patch
from rankwise.ops.patch import Forward, Level

_PROJECTIONS = ("gate_up_proj", "up_proj", "down_proj")


def convert_parameter_adapters(model: nn.Module) -> None:
    for module in model.modules():
        if HF_LAYERS.lora(module) and hasattr(module, "parameter_name") and Level.KERNEL not in patch.levels(module):
            patch.wrap(module, Level.KERNEL, partial(_forward, module))


def _forward(wrapper: Any, inner: Forward, /, *args: Any, **kwargs: Any) -> Any:
    """Where our kernels run the experts, each token goes through its experts' two factors instead."""
    experts, name = wrapper.get_base_layer(), wrapper.parameter_name
    is_vanilla = patch.is_stock(wrapper) and not (wrapper.disable_adapters or wrapper.merged)
    has_kernel = name in _PROJECTIONS and is_stock_experts(experts) and Level.KERNEL in patch.levels(experts)
    has_factors = hasattr(wrapper, "get_delta_factors")  # older versions of PEFT do not
    if not (is_vanilla and has_kernel and has_factors and args and runs_grouped(experts, *args, **kwargs)):
        return _on_alias(experts, name, partial(inner, *args, **kwargs))
    factors = (wrapper.get_delta_factors(each) for each in wrapper.active_adapters if each in wrapper.lora_A)
    own = [(name, left.contiguous(), right.contiguous() * scale) for left, right, scale in factors]
    outer = vars(experts).get(LOW_RANK, ())  # PEFT nests one wrapper for each stacked weight
    vars(experts)[LOW_RANK] = (*outer, *own)
    try:
        return wrapper.base_layer(*args)
    finally:
        vars(experts)[LOW_RANK] = outer
        if not outer:
            del vars(experts)[LOW_RANK]


def _on_alias(module: nn.Module, name: str, call: Forward) -> Any:
    """PEFT parametrizes the weight, and torch does that with `set_`, which counts as a write. So it gets an alias."""
    parameters = _compat.own_parameters(module)
    if name not in parameters or (weight := parameters[name]) is None or weight.requires_grad:
        return call()
    parameters[name] = nn.Parameter(weight.data, requires_grad=False)
    try:
        return call()
    finally:
        parameters[name] = weight
