"""Attention from torch's own kernels, for GPUs, AMX and ARM: a block of queries at a time, on the keys that it sees."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rankwise.ops.attention.mask import Mask

_CPU_BLOCK, _GPU_BLOCK = 256, 1024


def blockwise_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Mask | None,
    scale: float,
    softcap: float | None,
    sinks: Tensor | None,
    dropout: float,
) -> Tensor:
    length, keys = query.shape[2], key.shape[2]
    is_fused = softcap is None and sinks is None
    is_linear = is_fused and not (query.is_cpu and (dropout or key.shape[3] != value.shape[3]))
    if is_linear and (mask is None or mask.is_triangle):
        return _fused(query, key, value, None, scale, dropout, causal=mask is not None).transpose(1, 2)

    def attend(queries: slice, span: range, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        seen = None if mask is None else mask.dense(queries, span)
        key, value = key[:, :, span.start : span.stop], value[:, :, span.start : span.stop]
        if is_fused:
            return _fused(query, key, value, seen, scale, dropout)
        return unfused_attention(query, key, value, seen, scale, softcap, sinks, dropout)

    size, blocks = _CPU_BLOCK if query.is_cpu else _GPU_BLOCK, []
    for first, block in zip(range(0, max(length, 1), size), query.split(size, 2), strict=True):
        queries, span = slice(first, first + size), range(keys)
        if mask is not None and length > size:
            start = min(max(min(mask.bounds[0][queries]), 0), keys - 1)
            span = range(start, max(min(max(mask.bounds[1][queries]), keys), start + 1))
        run = partial(attend, queries, span)
        if length > size and torch.is_grad_enabled():  # so that the blocks' masks and scores never all exist at once
            run = partial(checkpoint, run, use_reentrant=False)
        blocks.append(run(block, key, value))
    return torch.cat([block.transpose(1, 2) for block in blocks], 1)


def _fused(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    seen: Tensor | None,
    scale: float,
    dropout: float,
    causal: bool = False,
) -> Tensor:
    group = query.shape[1] // key.shape[1]
    is_flash = seen is None and query.itemsize == 2 and key.shape[3] == value.shape[3] <= 256
    if group > 1 and not (query.is_cpu or is_flash):  # a GPU's other fused kernel takes no grouped heads
        key, value, group = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1), 1
    return F.scaled_dot_product_attention(
        query, key, value, seen, dropout, is_causal=causal, scale=scale, enable_gqa=group > 1
    )


def unfused_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    seen: Tensor | None,
    scale: float,
    softcap: float | None,
    sinks: Tensor | None,
    dropout: float,
) -> Tensor:
    key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (key, value))
    scores = (query @ key.mT).to(torch.promote_types(query.dtype, torch.float32)) * scale
    if softcap is not None:
        scores = torch.tanh(scores / softcap) * softcap
    if seen is not None:
        scores = scores.masked_fill(~seen, -torch.inf)
    # Without sinks, this column takes the weight of a query that sees no key.
    extra = scores.new_full((), torch.finfo(scores.dtype).min) if sinks is None else sinks.to(scores).view(-1, 1, 1)
    weights = torch.cat([scores, extra.expand(*scores.shape[:3], 1)], -1).softmax(-1)[..., :-1]
    return F.dropout(weights, dropout).to(value.dtype) @ value
