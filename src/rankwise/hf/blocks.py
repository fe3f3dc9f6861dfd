"""Finds any model's blocks: what a pipeline divides, `recompute` checkpoints and ZeRO-3 gathers one at a time.

For a transformers model it also finds which other weights are used before them.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from rankwise import _compat
from rankwise.distributed import rng
from rankwise.hf.models import NO_CACHE, is_causal_language_model
from rankwise.module_names import is_within
from rankwise.ops import patch
from rankwise.ops.patch import Forward

collected_outputs = _compat.collected_outputs  # for `Plan.collected`


def find_blocks(model: nn.Module) -> str | None:
    """`Plan.blocks`: the path of the ModuleList with the most parameters, if any, or "" for an nn.Sequential.

    A list that fits the text config comes first, since a vision or audio tower may be larger.
    """
    if isinstance(model, nn.Sequential):
        return ""
    config: Any = getattr(model, "config", None)
    text = config.get_text_config() if hasattr(config, "get_text_config") else None

    def priority(path: str) -> int:
        if len(_compat.own_modules(model.get_submodule(path))) != getattr(text, "num_hidden_layers", None):
            return 0
        owner = model.get_submodule(path.rpartition(".")[0])
        return 2 if type(getattr(owner, "config", None)) is type(text) else 1

    sizes = {path: _numel(module) for path, module in model.named_modules() if isinstance(module, nn.ModuleList)}
    return max(filter(sizes.get, sizes), key=lambda path: (priority(path), sizes[path]), default=None)


def find_all_blocks(model: nn.Module) -> list[nn.Module]:
    """The outermost members of any list that hold some of the model's parameters, but at most half.

    Without a plan, ZeRO-3 gathers these, so an encoder's blocks count as well as a decoder's.
    """
    return list(dict.fromkeys(_list_members(model, _numel(model) // 2)))


def _list_members(module: nn.Module, most: int) -> Iterator[nn.Module]:
    is_list = isinstance(module, nn.ModuleList | nn.ModuleDict | nn.Sequential)
    for child in module.children():
        if is_list and type(child).forward is not nn.Module.forward and 0 < _numel(child) <= most:
            yield child
        else:
            yield from _list_members(child, most)


def _numel(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters() if not nn.parameter.is_lazy(parameter))


def find_places(model: nn.Module, blocks: str | None) -> dict[str, str]:
    """`Plan.pp` for a language model: "first" for each module that runs before the blocks, and "last" for the rest.

    The order in which modules were registered does not say: OPT's final norm comes before its blocks, and Gemma 3n's
    per-layer embeddings after them. So the forward runs as far as the first block, on weights that take no memory.
    Only a causal language model's input is known, so any other model is left to that order.
    """
    if not blocks or not is_causal_language_model(model):
        return {}
    weighted = {
        name: module
        for name, module in model.named_modules(remove_duplicate=False)
        if (_compat.own_parameters(module) or _compat.own_buffers(module))
        and not (is_within(name, blocks) or is_within(blocks, name))
    }
    early = _called_before(model, model.get_submodule(blocks))
    return {name: "first" if module in early else "last" for name, module in weighted.items()}


def _called_before(model: nn.Module, blocks: nn.Module) -> set[nn.Module]:
    called: set[nn.Module] = set()
    stops = set(blocks.children())

    def note(module: nn.Module, call: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if module in stops:
            raise patch.StopForward
        called.add(module)
        return call(*args, **kwargs)

    with rng.fork():
        run_on_zeros(model, note)
    return called


def run_on_zeros(model: nn.Module, handler: Callable[..., Any]) -> None:
    """A causal language model's forward on a few tokens, with `patch.intercepted`, on weights that take no memory."""
    tensors = [*model.named_parameters(), *model.named_buffers()]
    zeros = {name: torch.zeros((), dtype=tensor.dtype).expand(tensor.shape) for name, tensor in tensors}
    ids = torch.ones((1, 8), dtype=torch.long)
    inputs = {"input_ids": ids, "labels": ids, **NO_CACHE}
    with torch.no_grad(), patch.intercepted(model.modules(), handler):
        torch.func.functional_call(model, zeros, (), inputs)
