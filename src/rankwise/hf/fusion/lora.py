"""PEFT's plain LoRA layer, with the adapter's product added straight into the frozen layer's output.

PEFT makes three more tensors of the output's size, and with fp32 adapters casts the input and the output too.
"""

from typing import Any

import torch
from torch import Tensor, nn

from rankwise import _compat
from rankwise.hf.fusion.probes import agrees, may_skip_call, samples, stand_in
from rankwise.hf.models import HF_LAYERS
from rankwise.ops import rowwise
from rankwise.ops.eligibility import is_readable
from rankwise.ops.linear import is_plain
from rankwise.ops.lora import lora_linear
from rankwise.ops.patch import Forward


def lora_kernel(module: Any) -> Forward | None:
    kind = type(module)
    if (kind.__module__, kind.__name__) != ("peft.tuners.lora.layer", "Linear") or not _is_vanilla(module):
        return None

    def own(x: Tensor, weight: Tensor, down: Tensor, up: Tensor) -> Tensor:
        tables = {"lora_A": _Product(down), "lora_B": _Product(up), "lora_dropout": torch.sin, "scaling": 0.5}
        attributes = {key: dict.fromkeys(module.active_adapters[:1], value) for key, value in tables.items()}
        return kind.forward(stand_in(module, base_layer=_Product(weight), **attributes), x)

    def formula(x: Tensor, weight: Tensor, down: Tensor, up: Tensor) -> Tensor:
        return x @ weight.t() + 0.5 * x.sin() @ down.t() @ up.t()

    return _forward if agrees(own, formula, *samples((3, 5), (4, 5), (2, 5), (4, 2))) else None


class _Product:
    def __init__(self, weight: Tensor) -> None:
        self.weight = weight

    def __call__(self, x: Tensor) -> Tensor:
        return x @ self.weight.t()


def _is_vanilla(module: Any) -> bool:
    return not (module.disable_adapters or module.merged or getattr(module, "lora_variant", None))


def _forward(module: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    names = module.active_adapters
    if not (args or kwargs) and len(names) == 1 and rowwise.applies(x) and _is_vanilla(module):
        children, name = _compat.own_modules(module), names[0]
        base, tables = children["base_layer"], (children["lora_A"], children["lora_B"])
        if name in tables[0] and (operands := _operands(x, base, tables[0][name], tables[1][name])):
            return lora_linear(x, children["lora_dropout"][name](x), *operands, module.scaling[name])
    return type(module).forward(module, x, *args, **kwargs)


def _operands(x: Tensor, base: Any, down: Any, up: Any) -> tuple[Tensor, Tensor | None, bool, Tensor, Tensor] | None:
    """Those of `lora_linear`, if the three layers are plain and the base is frozen."""
    transposed = type(base) is not nn.Linear
    if (transposed and not HF_LAYERS.is_transposed(base)) or not type(down) is type(up) is nn.Linear:
        return None
    if not (all(map(may_skip_call, (base, down, up))) and down.bias is up.bias is None):
        return None
    weight, bias, factors = base.weight, base.bias, (down.weight, up.weight)
    frozen = (weight,) if bias is None else (weight, bias)
    if not (is_plain(x, weight) and is_readable(*frozen, *factors)) or any(each.requires_grad for each in frozen):
        return None
    is_valid = factors[0].dtype == factors[1].dtype and x.shape[-1] == factors[0].shape[1]
    if is_valid and (torch.is_autocast_enabled("cpu") or all(each.dtype == x.dtype for each in frozen)):
        return weight, bias, transposed, *factors
    return None
