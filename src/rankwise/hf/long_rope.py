"""LongRoPE and dynamic RoPE pick frequencies by the batch's largest position. Each packed document picks its own."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rankwise._compat import tree_leaves
from rankwise.hf.attention_masks import current_rows
from rankwise.hf.models import rope_parameters
from rankwise.ops import patch
from rankwise.ops.attention import document_starts
from rankwise.ops.patch import Level


def scale_by_document(model: Any) -> None:
    limits = [
        each["original_max_position_embeddings"]
        if each["rope_type"] == "longrope"
        else model.config.get_text_config().max_position_embeddings
        for each in rope_parameters(model)
        if each["rope_type"] in ("longrope", "dynamic")
    ]
    for module in (each for each in model.modules() if limits and hasattr(each, "rope_type")):
        patch.wrap(module, Level.PACKING, partial(_embed, min(limits)))


def _embed(
    limit: int, forward: Callable[..., Any], /, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any
) -> Any:
    """The cosines and sines. Documents of up to `limit` tokens share one set of frequencies."""
    rows = None if torch.compiler.is_compiling() else current_rows()
    if rows is None or position_ids.shape != rows.positions.shape:
        return forward(x, position_ids, *args, **kwargs)

    def up_to(position: int) -> Any:
        return forward(x, position_ids.clamp(max=position), *args, **kwargs)

    starts = document_starts(position_ids, rows.visible)
    last = torch.zeros_like(starts).scatter_reduce(1, starts, position_ids.long(), "amax").gather(1, starts)
    tables, long_lasts = up_to(limit - 1), last[last >= limit].unique().tolist()
    for position in long_lasts:
        pairs = zip(tree_leaves(up_to(position)), tree_leaves(tables), strict=True)
        tables = tuple(torch.where((last == position)[..., None], *pair) for pair in pairs)
    if long_lasts:
        up_to(0)  # dynamic RoPE keeps the longest length that it has seen, until it sees a short one
    return tables
