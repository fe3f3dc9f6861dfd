"""Finds a transformers model's list of blocks, and which of its other weights are used before that list."""

from typing import Any

import torch
from torch import nn

from rankwise import _compat
from rankwise.blocks import find_block_list
from rankwise.distributed import rng
from rankwise.hf.models import NO_CACHE, is_causal_language_model
from rankwise.module_names import is_within
from rankwise.ops import patch
from rankwise.ops.patch import Forward

collected_outputs = _compat.collected_outputs  # for `Plan.collected`


def find_blocks(model: nn.Module) -> str | None:
    """`Plan.blocks`. A list that fits the text config comes first, since a vision or audio tower may be larger."""
    config: Any = getattr(model, "config", None)
    text = config.get_text_config() if hasattr(config, "get_text_config") else None

    def priority(path: str) -> int:
        if len(_compat.own_modules(model.get_submodule(path))) != getattr(text, "num_hidden_layers", None):
            return 0
        owner = model.get_submodule(path.rpartition(".")[0])
        return 2 if type(getattr(owner, "config", None)) is type(text) else 1

    return find_block_list(model, priority)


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

    tensors = [*model.named_parameters(), *model.named_buffers()]
    zeros = {name: torch.zeros((), dtype=tensor.dtype).expand(tensor.shape) for name, tensor in tensors}
    ids = torch.ones((1, 8), dtype=torch.long)
    inputs = {"input_ids": ids, "labels": ids, **NO_CACHE}
    with torch.no_grad(), rng.fork(), patch.intercepted(model.modules(), note):
        torch.func.functional_call(model, zeros, (), inputs)
    return called
