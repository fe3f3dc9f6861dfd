"""Tensor parallelism's differentiable collectives. Each pairs a forward operation with its conjugate in backward."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import forward_ad

from rankwise.distributed.group import Group
from rankwise.errors import UnsupportedError
from rankwise.parallel.tensor.partition import Cut, even_range
from rankwise.shards import Shard

Transform = Callable[[Tensor], Tensor]


def copy_to_tp_region(replicated: Tensor, group: Group) -> Tensor:
    """Identity forward, all-reduce backward: each rank finds only a part of this tensor's gradient."""
    return _apply(replicated, _identity, partial(_all_reduce_copy, group=group))


def reduce_from_tp_region(partial_sum: Tensor, group: Group) -> Tensor:
    """All-reduce forward, which may overwrite `partial_sum`, and identity backward."""
    if _needs_gradient(partial_sum):
        # detach(): were the input itself returned, the caller could not change it in place.
        return _Conjugates.apply(partial_sum, lambda part: _all_reduce(part.detach().contiguous(), group), _identity)
    return _all_reduce(partial_sum.contiguous(), group)


def scatter_to_tp_region(features: Tensor, group: Group) -> Tensor:
    """Keep this rank's shard of the last dimension; all-gather backward."""
    gather = partial(_gather_last_dim, group=group, width=features.shape[-1])
    return _apply(features, partial(_split_last_dim, group=group), gather)


def gather_from_tp_region(features: Tensor, group: Group, width: int) -> Tensor:
    """All-gather the ranks' shards of a last dimension of `width`; keep this rank's shard backward."""
    return _apply(features, partial(_gather_last_dim, group=group, width=width), partial(_split_last_dim, group=group))


def copy_kv_head_to_tp_region(weight: Tensor, group: Group, cut: Cut) -> Tensor:
    """`copy_to_tp_region` for a replicated key/value head, among just the ranks that hold a copy of it."""
    return _apply(weight, _identity, partial(_all_reduce_kv_head, group=group, cut=cut))


def keep_on_first_tp_rank(bias: Tensor, group: Group) -> Tensor:
    """Zeros on the other ranks, so that an all-reduce adds `bias` once. Every rank still finds the whole gradient."""
    return bias if group.rank == 0 else _apply(bias, torch.zeros_like, _identity)


def gather_weight_from_tp_region(weight: Tensor, group: Group, shard: Shard) -> Tensor:
    """The whole of a weight of which this rank holds `shard`, for a computation that every rank repeats."""
    return _apply(weight, partial(_gather_shards, group=group, shard=shard), shard.take)


class _Conjugates(torch.autograd.Function):
    """One function of a tensor on the way forward, and another of its gradient on the way back."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, forward: Transform, backward: Transform) -> Tensor:
        ctx.backward_transform = backward
        return forward(tensor)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.backward_transform(gradient), None, None


def _needs_gradient(tensor: Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


def _apply(tensor: Tensor, forward: Transform, backward: Transform) -> Tensor:
    return _Conjugates.apply(tensor, forward, backward) if _needs_gradient(tensor) else forward(tensor)


def _identity(tensor: Tensor) -> Tensor:
    return tensor


def _refuse_tangent(tensor: Tensor, group: Group) -> Tensor:
    if forward_ad.unpack_dual(tensor).tangent is not None:
        raise UnsupportedError(f"Forward-mode AD cannot cross the collectives of tp={group.size}. Use tp=1.")
    return tensor


def _all_reduce(tensor: Tensor, group: Group) -> Tensor:
    return group.all_reduce(_refuse_tangent(tensor, group))


def _all_reduce_copy(tensor: Tensor, group: Group) -> Tensor:
    return _all_reduce(tensor.clone(memory_format=torch.contiguous_format), group)


def _all_reduce_kv_head(gradient: Tensor, group: Group, cut: Cut) -> Tensor:
    gradient = gradient.clone()
    copies = [gradient.narrow(cut.dim, start, stop - start) for start, stop in cut.copied]
    heads = gradient.new_zeros((cut.key_value_heads, len(copies), *copies[0].shape))
    torch.stack(copies, out=heads[cut.copied_head])
    for copy, total in zip(copies, _all_reduce(heads, group)[cut.copied_head], strict=True):
        copy.copy_(total)
    return gradient


def _gather_shards(weight: Tensor, group: Group, shard: Shard) -> Tensor:
    whole = weight.new_zeros(shard.shape)
    parts = weight.split([stop - start for start, stop in shard.ranges], shard.dim)
    for (start, stop), part in zip(shard.ranges, parts, strict=True):
        if (start, stop) in shard.owned:
            whole.narrow(shard.dim, start, stop - start).copy_(part)
    return _all_reduce(whole, group)


def _split_last_dim(features: Tensor, group: Group) -> Tensor:
    start, stop = even_range(features.shape[-1], group.rank, group.size)
    return features[..., start:stop].contiguous()


def _gather_last_dim(features: Tensor, group: Group, width: int) -> Tensor:
    """Shards may be uneven, so each is padded to the first rank's, which is the widest."""
    widths = [stop - start for start, stop in (even_range(width, rank, group.size) for rank in range(group.size))]
    padded = group.all_gather_stacked(_refuse_tangent(F.pad(features, (0, widths[0] - features.shape[-1])), group))
    return torch.cat([part[..., :used] for part, used in zip(padded, widths, strict=True)], dim=-1)
