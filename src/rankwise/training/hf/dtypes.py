"""The dtype that `from_pretrained(dtype=...)` gives each tensor. Some, such as routers and RoPE tables, stay fp32."""

import copy
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from rankwise.training.hf.loading import is_transformers_model


def pretrained_dtypes(model: Any, dtype: torch.dtype, keys: Iterable[str]) -> dict[str, torch.dtype]:
    """For each of the `state_dict` `keys`, and for a stock architecture's other buffers."""
    if dtype.itemsize > 2 or not is_transformers_model(model):
        return dict.fromkeys(keys, dtype)
    built = _built_dtypes(model, dtype)
    kept = [re.compile(glob.replace("*", ".*")) for glob in model._get_dtype_plan(dtype)]
    return built | {
        key: torch.float32 if any(pattern.search(key) for pattern in kept) else built.get(key, dtype) for key in keys
    }


def match_pretrained(model: nn.Module, dtype: torch.dtype) -> None:
    """Cast buffers as `from_pretrained(dtype=dtype)` would, and mark the parameters that its constructor keeps fp32."""
    for inner in _outermost_transformers_models(model):
        stored = [name for name, _ in inner.named_buffers(remove_duplicate=False) if _is_stored(inner, name)]
        for name, wanted in pretrained_dtypes(inner, dtype, stored).items():
            path, _, attribute = name.rpartition(".")
            with suppress(AttributeError):  # the user has replaced that module
                owner = inner.get_submodule(path)
                buffer = owner._buffers.get(attribute)
                # A norm's running statistics would stop moving in bf16.
                if buffer is not None and wanted == dtype and not hasattr(owner, "track_running_stats"):
                    buffer.data = buffer.to(dtype) if buffer.is_floating_point() else buffer
                elif attribute in owner._parameters and wanted == torch.float32:
                    inner._keep_in_fp32_modules_strict = {*(inner._keep_in_fp32_modules_strict or ()), f"^{name}$"}


def _built_dtypes(model: Any, dtype: torch.dtype) -> dict[str, torch.dtype]:
    """Only the constructor knows which tensors follow the default dtype, so it runs again, on the meta device."""
    stock: Any = next(
        (kind for kind in type(model).__mro__ if kind.__module__.startswith("transformers.models.")), None
    )
    if stock is None or stock.__name__.endswith("PreTrainedModel"):
        return {}
    with torch.device("meta"), torch.random.fork_rng(devices=[]):
        built = stock._from_config(copy.deepcopy(model.config), dtype=dtype)
    tensors = (*built.named_parameters(remove_duplicate=False), *built.named_buffers(remove_duplicate=False))
    return {name: tensor.dtype for name, tensor in tensors if tensor.is_floating_point()}


def _is_stored(model: nn.Module, buffer: str) -> bool:
    path, _, attribute = buffer.rpartition(".")
    return attribute not in model.get_submodule(path)._non_persistent_buffers_set


def _outermost_transformers_models(module: nn.Module) -> Iterator[Any]:
    if hasattr(type(module), "_get_dtype_plan"):  # the class, since wrappers forward attributes
        yield module
    else:
        for child in module.children():
            yield from _outermost_transformers_models(child)
