"""The one attention operator, for speed, packed documents and context parallelism. Its memory is linear in length."""

import torch
from torch import Tensor

from rankwise.errors import InputError
from rankwise.ops.attention.blockwise import blockwise_attention
from rankwise.ops.attention.cpu import choose_variant, flash_attention
from rankwise.ops.attention.mask import Mask, causal_mask, document_starts
from rankwise.ops.eligibility import is_eager, is_readable

__all__ = ["Mask", "attention", "causal_mask", "document_starts"]


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Mask | None = None,
    *,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """`softmax(scale * query @ key.T) @ value`, as [rows, queries, heads, value width].

    Args:
        query: [rows, heads, queries, width].
        key: [rows, key heads, keys, width], where consecutive query heads share a key head. `value` is alike.
        mask: by default, every query sees every key.
        scale: by default `width ** -0.5`.
        softcap: scores become `softcap * tanh(score / softcap)`.
        sinks: one logit for each head, which joins the softmax and has no value.
        dropout: the share of attention weights to drop, drawn from torch's generator.
    """
    _check_shapes(query, key, value, mask, sinks)
    scale = query.shape[3] ** -0.5 if scale is None else scale
    if not 0 <= dropout <= 1:
        raise InputError(f"dropout must be from 0 to 1. Got {dropout}.")
    if torch.is_autocast_enabled(query.device.type) and query.dtype != torch.float64:
        query, key, value = (each.to(torch.get_autocast_dtype(query.device.type)) for each in (query, key, value))
    arguments = query, key, value, mask, scale, softcap or None, sinks, dropout
    operands = [each for each in (query, key, value, sinks) if each is not None]
    is_valid = query.dtype == key.dtype == value.dtype and all(each.numel() for each in operands)
    if is_valid and is_eager() and is_readable(*operands) and (mask is None or mask.is_cpu):
        torch_can_fuse = not (softcap or dropout) and sinks is None and key.shape[3] == value.shape[3]
        if variant := choose_variant(query.dtype, torch_can_fuse):
            return flash_attention(variant, *arguments)
    return blockwise_attention(*arguments)


def _check_shapes(query: Tensor, key: Tensor, value: Tensor, mask: Mask | None, sinks: Tensor | None) -> None:
    fits = query.dim() == key.dim() == value.dim() == 4 and key.shape[:3] == value.shape[:3]
    if not (fits and query.shape[::3] == key.shape[::3] and key.shape[1] and query.shape[1] % key.shape[1] == 0):
        raise InputError(
            "Attention takes [rows, heads, tokens, width], with key heads that divide the query's. "
            f"Got query {tuple(query.shape)}, key {tuple(key.shape)} and value {tuple(value.shape)}."
        )
    rows, heads, length, _ = query.shape
    if sinks is not None and sinks.numel() != heads:
        raise InputError(f"sinks needs one logit for each of the {heads} heads. Got {tuple(sinks.shape)}.")
    for part, size in ((mask.start, length), (mask.stop, length), (mask.visible, key.shape[2])) if mask else ():
        if part is not None and part.shape not in ((1, size), (rows, size)):
            raise InputError(f"mask has a tensor of shape {tuple(part.shape)}, where {(rows, size)} is needed.")
