"""What context parallelism needs to know of transformers: its inputs, its attention's masks, and its outputs."""

import inspect
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from rankwise.distributed.group import Group
from rankwise.errors import UnsupportedError
from rankwise.hf.attention import AROUND, attention_layers, is_causal_without_mask
from rankwise.hf.attention_masks import LazyMask
from rankwise.hf.experts import has_experts_interface
from rankwise.hf.models import NO_CACHE, context_length, is_transformers_model, unwrapped
from rankwise.ops import patch
from rankwise.ops.attention import Mask, causal_mask
from rankwise.parallel.context import ContextParallel, trace_model

_TOKEN_DIMS = {"last_hidden_state": 1, "hidden_states": -2, "attentions": 2, "router_logits": None}


def split_context(model: nn.Module, blocks: str | None, group: Group) -> ContextParallel:
    """For a whole model that takes token ids. `blocks` is `Plan.blocks`."""
    core = unwrapped(model)
    kind = type(model).__name__
    if blocks is None:
        raise UnsupportedError(
            f"cp={group.size} found no list of blocks in {kind}. Name it with plan=Plan(blocks=...)."
        )
    if is_transformers_model(core) and core.config.is_encoder_decoder:
        raise UnsupportedError(f"cp={group.size} cannot split {kind}, an encoder-decoder. Use tp or dp instead.")
    family = _Transformers()
    return ContextParallel(
        model, trace_model(core, list(model.get_submodule(blocks).children()), family), group, family
    )


class _Transformers:
    """A `parallel.context.plan.Family`. Any other model is given token ids alone."""

    def call(self, model: Any, ids: Tensor, has_options: bool) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if not is_transformers_model(model):
            return (ids,), {}
        inputs: dict[str, Any] = {"input_ids": ids}
        taken = inspect.signature(model.forward).parameters
        if "use_cache" in taken or any(each.kind is each.VAR_KEYWORD for each in taken.values()):
            inputs |= NO_CACHE  # as in the trainer's calls
        if hasattr(model.config.get_text_config(), "output_router_logits"):
            inputs["output_router_logits"] = True
        if has_options:
            positions = torch.arange(ids.shape[1], device=ids.device).expand_as(ids)
            options = {"attention_mask": (positions < ids.shape[1] - 1).long(), "position_ids": positions.clone()}
            inputs |= {name: value for name, value in options.items() if name in taken}
        return (), inputs

    def longest_row(self, model: nn.Module) -> int | None:
        if is_transformers_model(model):
            return context_length(model)
        tables = [module.num_embeddings for module in model.modules() if isinstance(module, nn.Embedding)]
        return min((size for size in tables if size > 8), default=None)  # one may hold positions

    def is_routed_experts(self, module: nn.Module) -> bool:
        kind = parametrize.type_before_parametrizations(module)  # LoRA on stacked experts is a parametrization
        return has_experts_interface(module) and kind.__module__.startswith("transformers.") and patch.is_stock(module)

    @contextmanager
    def around_attention(self, modules: list[nn.Module], around: Callable[..., Any]) -> Iterator[None]:
        layers = {layer for module in modules for layer in attention_layers(module)}
        for layer in layers:
            vars(layer)[AROUND] = partial(_around, around, layer)
        try:
            yield
        finally:
            for layer in layers:
                vars(layer).pop(AROUND, None)

    def collected(self, output: Any) -> Iterator[tuple[str, int | None]]:
        if isinstance(output, MutableMapping):
            yield from ((name, dim) for name, dim in _TOKEN_DIMS.items() if output.get(name) is not None)


def _around(
    around: Callable[..., Any],
    layer: nn.Module,
    plain: Callable[..., Any],
    impl: str,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    def attend(query: Tensor, key: Tensor, value: Tensor, mask: Any, queries: Tensor | None = None) -> Any:
        if queries is not None:
            is_causal = is_causal_without_mask(impl, layer, kwargs)
            mask = _rows_of(mask, queries, (len(query), 1, len(queries), key.shape[2]), is_causal)
        return plain(query, key, value, mask, *args, **kwargs)

    return around(layer, attend, query, key, value, attention_mask)


def _rows_of(mask: Any, queries: Tensor, shape: tuple[int, ...], is_causal: bool) -> Tensor | None:
    """These queries' part of a whole row's mask. `is_causal` is what no mask means."""
    if mask is None:
        return LazyMask(causal_mask(queries), None, shape, torch.bool) if is_causal else None
    if isinstance(mask, LazyMask) and mask.built is None:
        ranges = mask.ranges
        own: Mask = replace(ranges, start=ranges.start[:, queries], stop=ranges.stop[:, queries], is_triangle=False)
        return LazyMask(own, mask.rows, shape, mask.dtype)
    return mask if mask.shape[2] == 1 else mask.index_select(2, queries)
