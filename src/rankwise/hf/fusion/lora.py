"""PEFT's plain LoRA layer, with the adapter's product added straight into the frozen layer's output.

PEFT makes three more tensors of the output's size, and with fp32 adapters casts the input and the output too.
"""

from typing import Any

import torch
from torch import Tensor, nn

from rankwise.hf.fusion.probes import agrees, may_skip_call, samples, stand_in
from rankwise.ops import rowwise
from rankwise.ops.eligibility import is_readable
from rankwise.ops.linear import add_low_rank, is_plain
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
    if not (args or kwargs) and rowwise.applies(x) and _is_vanilla(module) and may_skip_call(module.base_layer):
        names = [name for name in module.active_adapters if name in module.lora_A]
        if all(_is_plain_factor(x, factors[name]) for name in names for factors in (module.lora_A, module.lora_B)):
            out = module.base_layer(x).contiguous()
            for name in names:
                down, up = module.lora_A[name].weight, module.lora_B[name].weight
                out = add_low_rank(out, module.lora_dropout[name](x), down, up, module.scaling[name])
            return out
    return type(module).forward(module, x, *args, **kwargs)


def _is_plain_factor(x: Tensor, layer: nn.Module) -> bool:
    if type(layer) is not nn.Linear or layer.bias is not None:
        return False
    return may_skip_call(layer) and is_plain(x, layer.weight) and is_readable(layer.weight)
