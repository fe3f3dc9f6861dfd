"""The dtype that `from_pretrained(dtype=...)` gives each tensor. Some, such as routers and RoPE tables, stay fp32."""

import copy
import re
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from rankwise import _compat
from rankwise.distributed import rng
from rankwise.hf.models import is_transformers_model


def pretrained_dtypes(model: Any, dtype: torch.dtype, keys: Iterable[str]) -> dict[str, torch.dtype]:
    """For each of these `state_dict` keys."""
    if dtype.itemsize > 2 or not is_transformers_model(model):
        return dict.fromkeys(keys, dtype)
    built = _built_dtypes(model, dtype)
    return {key: torch.float32 if _is_kept(model, dtype, key) else built.get(key, dtype) for key in keys}


def match_pretrained(model: nn.Module, dtype: torch.dtype, *, training: bool = True) -> None:
    """Cast buffers as `from_pretrained(dtype=dtype)` would, and mark the parameters that its constructor keeps fp32.

    Buffers have no fp32 master. So for `training`, only tables and masks are cast: stored vectors and scalars, such as
    a router's bias, would lose digits in checkpoints and exports.
    """
    for inner in _outermost_transformers_models(model) if dtype.itemsize == 2 else ():
        for name, built in _built_dtypes(inner, dtype).items():
            path, _, attribute = name.rpartition(".")
            try:
                owner = inner.get_submodule(path)
            except AttributeError:  # the user has replaced that module
                continue
            buffer = _compat.own_buffers(owner).get(attribute)
            if buffer is not None and built == dtype:
                is_stored = attribute not in _compat.non_persistent_buffers(owner)
                if not (is_stored and (_is_kept(inner, dtype, name) or (training and buffer.dim() < 2))):
                    buffer.data = buffer.to(dtype)
            elif attribute in _compat.own_parameters(owner) and built == torch.float32:
                _compat.add_strict_fp32_glob(inner, f"^{name}$")


def widened(tensor: torch.Tensor) -> torch.Tensor:
    """In fp32, if it is a narrower float."""
    return tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor


def _is_kept(model: Any, dtype: torch.dtype, key: str) -> bool:
    return any(re.search(glob.replace("*", ".*"), key) for glob in _compat.dtype_plan(model, dtype))


def _built_dtypes(model: Any, dtype: torch.dtype) -> dict[str, torch.dtype]:
    """Only the constructor knows which tensors follow the default dtype, so it runs again, on the meta device."""
    stock: Any = next(
        (kind for kind in type(model).__mro__ if kind.__module__.startswith("transformers.models.")), None
    )
    if stock is None or stock.__name__.endswith("PreTrainedModel"):
        return {}
    with torch.device("meta"), rng.fork():
        built = _compat.build_from_config(stock, copy.deepcopy(model.config), dtype)
    tensors = (*built.named_parameters(remove_duplicate=False), *built.named_buffers(remove_duplicate=False))
    return {name: tensor.dtype for name, tensor in tensors if tensor.is_floating_point()}


def _outermost_transformers_models(module: nn.Module) -> Iterator[Any]:
    if _compat.is_pretrained_class(type(module)):  # the class, since wrappers forward attributes
        yield module
    else:
        for child in module.children():
            yield from _outermost_transformers_models(child)
