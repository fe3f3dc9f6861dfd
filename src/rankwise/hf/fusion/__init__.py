"""Gives transformers' and PEFT's modules fused kernels, each only once it is seen to compute the kernel's formula.

No module is known by its model's name. Each keeps its own forward for whatever the kernel does not take.
"""

import torch
from torch import nn

from rankwise.hf.fusion.lora import lora_kernel
from rankwise.hf.fusion.mlp import activation_kernel, mlp_kernel
from rankwise.hf.fusion.norms import norm_kernel
from rankwise.hf.fusion.rotary import rotary_kernel
from rankwise.ops import patch
from rankwise.ops.patch import Level

_FINDERS = (norm_kernel, activation_kernel, mlp_kernel, rotary_kernel, lora_kernel)


def fuse(model: nn.Module) -> None:
    with torch.inference_mode(False), torch.autocast("cpu", enabled=False):
        for module in model.modules():
            is_theirs = type(module).forward.__module__.startswith(("transformers.", "peft."))
            if is_theirs and patch.is_stock(module) and Level.KERNEL not in patch.levels(module):
                kernel = next(filter(None, (find(module) for find in _FINDERS)), None)
                if kernel is not None:
                    patch.set_kernel(module, kernel)
