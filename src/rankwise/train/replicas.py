"""Keeps the weights that several tp ranks hold bit-equal, by giving all of them the owner's gradient.

Each rank computes that gradient for itself. They differ in the last bits where a kernel is not deterministic, as CUDA's
attention is not, or where the ranks' data-parallel groups add in different orders.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from math import prod

import torch
from torch import Tensor

from rankwise.checkpoint.sharded_state import LocalShard
from rankwise.distributed.group import Group
from rankwise.shards import Shard, whole_box, within

_BATCH_ELEMENTS = 1 << 24  # bounds the temporary buffers


class ReplicatedGradients:
    """`shards` are the cuts over `tp`. `sliced_over` gives the group over which ZeRO slices a parameter, if any."""

    def __init__(
        self,
        parameters: Sequence[LocalShard],
        shards: Mapping[str, Shard],
        tp: Group,
        sliced_over: Callable[[str], Group | None],
    ) -> None:
        self._shards, self._tp = shards, tp
        self._broadcast: dict[torch.dtype, list[LocalShard]] = defaultdict(list)
        self._summed: dict[tuple[torch.dtype, Group | None], list[LocalShard]] = defaultdict(list)
        cuts = tp.all_gather_object({local.name: shards[local.name] for local in parameters})
        # Uneven cuts shift the buckets, so that ZeRO gives tp peers different slices of a replicated weight.
        is_even = len({tuple(shard.local_shape for shard in each.values()) for each in cuts}) == 1
        for local in sorted(parameters, key=lambda local: local.name):
            copies, group = [each[local.name] for each in cuts], sliced_over(local.name)
            if tp.size == 1 or all(shard.owned == shard.ranges for shard in copies):
                continue
            if all(shard.ranges == copies[0].ranges for shard in copies) and (is_even or group is None):
                self._broadcast[local.tensor.dtype].append(local)
            else:
                self._summed[local.tensor.dtype, group].append(local)

    @torch.no_grad()
    def equalize(self) -> None:
        """Collective. Call it once the gradients are reduced over the data-parallel ranks."""
        for parameters in self._broadcast.values():
            for batch in _batches(parameters, lambda local: local.tensor.numel()):
                self._take_first_ranks(batch)
        for (_, group), parameters in self._summed.items():
            for batch in _batches(parameters, lambda local: prod(local.shard.shape)):
                self._take_owners(batch, group)

    def _take_first_ranks(self, batch: list[LocalShard]) -> None:
        gradients = [_gradient(local).view(-1) for local in batch]
        self._tp.broadcast(joined := torch.cat(gradients))
        for gradient, first in zip(gradients, joined.split([len(each) for each in gradients]), strict=True):
            gradient.copy_(first)

    def _take_owners(self, batch: list[LocalShard], sliced_over: Group | None) -> None:
        """Each element has one owner, so a sum over the ranks adds only zeros to it."""
        sizes = [prod(local.shard.shape) for local in batch]
        joined = batch[0].tensor.new_zeros(sum(sizes))

        def views(owned_only: bool) -> Iterator[tuple[Tensor, Tensor]]:
            for local, whole in zip(batch, joined.split(sizes), strict=True):
                shard = self._shards[local.name]
                for box, view in shard.boxes(_gradient(local), local.start, owned_only):
                    yield view, whole.view(shard.shape)[within(box, whole_box(shard.shape))]

        for own, in_whole in views(owned_only=True):
            in_whole.copy_(own)
        for group in filter(None, (self._tp, sliced_over)):
            group.all_reduce(joined)
        for own, in_whole in views(owned_only=False):
            own.copy_(in_whole)


def _gradient(local: LocalShard) -> Tensor:
    return torch.zeros_like(local.tensor) if local.tensor.grad is None else local.tensor.grad


def _batches(parameters: list[LocalShard], size: Callable[[LocalShard], int]) -> Iterator[list[LocalShard]]:
    batch: list[LocalShard] = []
    held = 0
    for local in (local for local in parameters if local.tensor.requires_grad):
        if batch and held + size(local) > _BATCH_ELEMENTS:
            yield batch
            batch, held = [], 0
        batch.append(local)
        held += size(local)
    if batch:
        yield batch
