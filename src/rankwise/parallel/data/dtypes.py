"""The dtype in which each parameter is computed, and that of its master."""

import re
from collections.abc import Iterator

import torch
from torch import nn

# What PEFT inserts into the name of a layer that it wraps.
_PEFT_INFIX = re.compile(r"\.(base_layer|original_module|modules_to_save\.\w+)(?=\.)")


def compute_dtypes(model: nn.Module, compute_dtype: torch.dtype | None) -> dict[int, torch.dtype]:
    """For the `id` of each parameter, the dtype that forward and backward use."""
    dtypes = {id(p): (_is_castable(p) and compute_dtype) or p.dtype for p in model.parameters()}
    for module in model.modules() if compute_dtype else ():
        # Its statistics are buffers, which are never cast, and its kernels want its weights to match them.
        if isinstance(module, nn.modules.batchnorm._NormBase):
            dtypes.update({id(parameter): parameter.dtype for parameter in module.parameters()})
        dtypes.update({id(parameter): torch.float32 for parameter in _kept_in_fp32(module)})
    return dtypes


def master_dtype(parameter: nn.Parameter, dtype: torch.dtype) -> torch.dtype:
    """fp32 or wider for a trained parameter that is computed in `dtype`; for a frozen one, what loses nothing."""
    if not _is_castable(parameter):
        return parameter.dtype
    return torch.promote_types(parameter.dtype, torch.float32 if parameter.requires_grad else dtype)


def _is_castable(parameter: nn.Parameter) -> bool:
    return parameter.is_floating_point() and parameter.itemsize > 1


def _kept_in_fp32(module: nn.Module) -> Iterator[nn.Parameter]:
    """The parameters, such as routers, that a transformers model's `from_pretrained` loads in fp32 under bf16."""
    if globs := getattr(module, "_keep_in_fp32_modules_strict", None):
        pattern = re.compile("|".join(glob.replace("*", ".*") for glob in globs))
        for name, parameter in module.named_parameters(remove_duplicate=False):
            if _is_castable(parameter) and pattern.search(_PEFT_INFIX.sub("", name)):
                yield parameter
