"""LongRoPE picks its short or long frequencies by the batch's largest position. Each packed document picks its own."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rankwise._compat import tree_leaves
from rankwise.hf.attention_masks import current_rows
from rankwise.hf.models import rope_parameters
from rankwise.ops import patch
from rankwise.ops.attention import document_starts
from rankwise.ops.patch import Level


def scale_by_document(model: nn.Module) -> None:
    for parameters in rope_parameters(model):
        if parameters.get("rope_type") == "longrope":
            for module in (each for each in model.modules() if hasattr(each, "rope_type")):
                patch.wrap(module, Level.PACKING, partial(_embed, parameters["original_max_position_embeddings"]))


def _embed(
    limit: int, forward: Callable[..., Any], /, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any
) -> Any:
    """The cosines and sines."""
    tables = forward(x, position_ids, *args, **kwargs)
    rows = None if torch.compiler.is_compiling() else current_rows()
    if rows is None or position_ids.shape != rows.positions.shape:
        return tables
    starts = document_starts(position_ids, rows.visible)
    last = torch.zeros_like(starts).scatter_reduce(1, starts, position_ids.long(), "amax").gather(1, starts)
    short = forward(x, position_ids.clamp(max=limit - 1), *args, **kwargs)
    is_long = (last >= limit)[..., None]
    return tuple(torch.where(is_long, *pair) for pair in zip(tree_leaves(tables), tree_leaves(short), strict=True))
