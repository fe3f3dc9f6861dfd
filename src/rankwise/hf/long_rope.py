"""LongRoPE and dynamic RoPE pick frequencies by the batch's largest position. Each packed document picks its own."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rankwise._compat import tree_map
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
    # Dynamic RoPE keeps the longest length that it has seen, until it sees a short one. So start and end with one.
    up_to(0)
    tables = up_to(limit - 1)
    for position in last[last >= limit].unique().tolist():
        tables = tree_map(partial(torch.where, (last == position)[..., None]), up_to(position), tables)
    up_to(0)
    return tables
