"""The ranks that share a layer, and the collectives between them with their gradients."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import forward_ad

from rankwise.errors import UnsupportedError
from rankwise.parallel.tensor.partition import Cut, even_range
from rankwise.shards import Shard

Transform = Callable[[Tensor], Tensor]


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


def _unchanged(tensor: Tensor) -> Tensor:
    return tensor


@dataclass
class Peers:
    """Without a group nothing is sent, and only the shapes of results are right, which is enough for a dry run."""

    group: dist.ProcessGroup | None = None
    rank: int = 0
    size: int = 1
    wait_seconds: float = 0.0

    def sum(self, partial_result: Tensor) -> Tensor:
        """Add up the ranks' partial results, which the caller gives up."""
        if _needs_gradient(partial_result):
            # detach(): were the input itself returned, the caller could not change it in place.
            return _Conjugates.apply(partial_result, lambda part: self.sum(part.detach()), _unchanged)
        return self._sum_in_place(partial_result.contiguous())

    def sum_gradient(self, replicated: Tensor) -> Tensor:
        """Mark a replicated tensor of whose gradient each rank will find only a part."""
        return _apply(replicated, _unchanged, self._sum_of_copy)

    def sum_copied_gradient(self, weight: Tensor, cut: Cut) -> Tensor:
        """The same for a key/value head, among just the ranks that hold a copy of it."""
        return _apply(weight, _unchanged, partial(self._sum_copied_head, cut=cut))

    def count_once(self, bias: Tensor) -> Tensor:
        """Zeros on all ranks but one, ahead of a sum. Every rank still finds the whole gradient."""
        return bias if self.rank == 0 else _apply(bias, torch.zeros_like, _unchanged)

    def gather(self, features: Tensor, width: int) -> Tensor:
        """Join the ranks' slices of a last dimension of `width`."""
        return _apply(features, partial(self._join, width=width), self._own_slice)

    def gather_weight(self, weight: Tensor, shard: Shard) -> Tensor:
        """The whole of a weight of which this rank holds `shard`, for a computation that every rank repeats."""
        return _apply(weight, partial(self._join_shards, shard=shard), shard.take)

    def scatter(self, features: Tensor) -> Tensor:
        """Keep this rank's slice of the last dimension."""
        return _apply(features, self._own_slice, partial(self._join, width=features.shape[-1]))

    def stack(self, tensor: Tensor) -> Tensor:
        """Every rank's tensor, along a new first dimension. Not differentiable."""
        if self.group is None or self.size == 1:
            return tensor.expand(self.size, *tensor.shape)
        stacked = tensor.new_empty((self.size, *tensor.shape))
        self._timed(dist.all_gather, list(stacked), tensor.contiguous())
        return stacked

    def _timed(self, collective: Callable[..., object], *tensors: Any) -> None:
        if forward_ad.unpack_dual(tensors[-1]).tangent is not None:
            raise UnsupportedError(f"Forward-mode AD cannot cross the collectives of tp={self.size}. Use tp=1.")
        start = perf_counter()
        collective(*tensors, group=self.group)
        self.wait_seconds += perf_counter() - start

    def _sum_in_place(self, tensor: Tensor) -> Tensor:
        if self.group is not None:
            self._timed(dist.all_reduce, tensor)
        return tensor

    def _sum_of_copy(self, tensor: Tensor) -> Tensor:
        return self._sum_in_place(tensor.clone(memory_format=torch.contiguous_format))

    def _sum_copied_head(self, gradient: Tensor, cut: Cut) -> Tensor:
        gradient = gradient.clone()
        copies = [gradient.narrow(cut.dim, start, stop - start) for start, stop in cut.copied]
        heads = gradient.new_zeros((cut.key_value_heads, len(copies), *copies[0].shape))
        torch.stack(copies, out=heads[cut.copied_head])
        for copy, total in zip(copies, self._sum_in_place(heads)[cut.copied_head], strict=True):
            copy.copy_(total)
        return gradient

    def _join_shards(self, weight: Tensor, shard: Shard) -> Tensor:
        whole = weight.new_zeros(shard.shape)
        parts = weight.split([stop - start for start, stop in shard.ranges], shard.dim)
        for (start, stop), part in zip(shard.ranges, parts, strict=True):
            if (start, stop) in shard.owned:
                whole.narrow(shard.dim, start, stop - start).copy_(part)
        return self._sum_in_place(whole)

    def _own_slice(self, features: Tensor) -> Tensor:
        start, stop = even_range(features.shape[-1], self.rank, self.size)
        return features[..., start:stop].contiguous()

    def _join(self, features: Tensor, width: int) -> Tensor:
        widths = [stop - start for start, stop in (even_range(width, rank, self.size) for rank in range(self.size))]
        padded = self.stack(F.pad(features, (0, widths[0] - features.shape[-1])))
        return torch.cat([part[..., :used] for part, used in zip(padded, widths, strict=True)], dim=-1)
