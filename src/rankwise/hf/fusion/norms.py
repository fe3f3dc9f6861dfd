"""Finds RMSNorms, with Llama's weight or Gemma's `1 + weight`."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from rankwise import _compat
from rankwise.hf.fusion.probes import Dtypes, agrees, result_dtypes, samples, stand_in
from rankwise.ops import rowwise
from rankwise.ops.patch import Forward
from rankwise.ops.rms_norm import rms_norm, rms_norm_formula

_EPS_NAMES = ("variance_epsilon", "eps")
_MAGNITUDES = (1e-6, 1e-3, 1.0, 1e4)  # the small ones show eps, and the large a clamp


def norm_kernel(module: Any) -> Forward | None:
    name = next((name for name in _EPS_NAMES if isinstance(vars(module).get(name), float)), None)
    tensors = {key: each for key, each in _compat.own_parameters(module).items() if each is not None}
    is_leaf = not (_compat.own_modules(module) or _compat.own_buffers(module))
    if not (name and is_leaf and list(tensors) == ["weight"] and tensors["weight"].dim() == 1):
        return None

    def own(x: Tensor, weight: Tensor) -> Tensor:
        return type(module).forward(stand_in(module, weight=weight), x)

    x, weight = samples((2, len(_MAGNITUDES), len(module.weight)), module.weight.shape)
    x *= x.new_tensor(_MAGNITUDES)[:, None]
    for offset in (0.0, 1.0):
        formula = partial(rms_norm_formula, eps=getattr(module, name), offset=offset, dtype=torch.float32)
        if agrees(own, formula, x, weight):
            return partial(_forward, name, offset, result_dtypes(own, x, weight))
    return None


def _forward(eps_name: str, offset: float, dtypes: Dtypes, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    x, weight = args[0] if len(args) == 1 and not kwargs else None, module.weight
    if isinstance(x, Tensor) and rowwise.applies(x, weight) and weight.shape == x.shape[-1:]:
        return rms_norm(x, weight, getattr(module, eps_name), offset, dtypes[x.dtype, weight.dtype])
    return type(module).forward(module, *args, **kwargs)
