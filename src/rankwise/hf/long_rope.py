"""LongRoPE and dynamic RoPE pick frequencies by the batch's largest position. Here each document picks its own."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rankwise._compat import tree_map
from rankwise.hf.attention_masks import current_rows
from rankwise.hf.models import unscaled_context
from rankwise.ops import patch
from rankwise.ops.attention import document_starts
from rankwise.ops.patch import Level
from rankwise.scoped import setting

_POSITIONS: ContextVar[Tensor | None] = ContextVar("positions", default=None)


def scale_by_document(model: nn.Module) -> None:
    if limit := unscaled_context(model):
        for module in (each for each in model.modules() if hasattr(each, "rope_type")):
            patch.wrap(module, Level.PACKING, partial(_embed, limit))


def reading_documents(batch: Mapping[str, Any]) -> AbstractContextManager[None]:
    """In this block the batch's `position_ids` mark documents, even one to a row, unless it has a 4-D mask."""
    has_own_mask = getattr(batch.get("attention_mask"), "ndim", 2) != 2
    return setting(_POSITIONS, None if has_own_mask else batch.get("position_ids"))


def _embed(
    limit: int, forward: Callable[..., Any], /, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any
) -> Any:
    """The cosines and sines. Documents of up to `limit` tokens share one set of frequencies."""
    if torch.compiler.is_compiling():
        return forward(x, position_ids, *args, **kwargs)
    given = rows.positions if (rows := current_rows()) else _POSITIONS.get()
    if given is None or position_ids.shape != given.shape or given.dim() != 2:
        return forward(x, position_ids, *args, **kwargs)

    def up_to(position: int) -> Any:
        return forward(x, position_ids.clamp(max=position), *args, **kwargs)

    starts = document_starts(position_ids)
    last = torch.zeros_like(starts).scatter_reduce(1, starts, position_ids.long(), "amax").gather(1, starts)
    # Dynamic RoPE keeps the longest length that it has seen, until it sees a short one. So start and end with one.
    up_to(0)
    tables = up_to(limit - 1)
    for position in last[last >= limit].unique().tolist():
        tables = tree_map(partial(torch.where, (last == position)[..., None]), up_to(position), tables)
    up_to(0)
    return tables
