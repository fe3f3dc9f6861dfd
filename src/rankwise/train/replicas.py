"""The gradients of weights that several ranks hold, beside those that data parallelism reduces."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import compress
from math import prod

import torch
from torch import Tensor

from rankwise.batching import batched_by_size
from rankwise.checkpoint.sharded_state import LocalShard
from rankwise.distributed.group import Group
from rankwise.distributed.mesh import Mesh
from rankwise.shards import Shard, whole_box, within

_BATCH_ELEMENTS = 1 << 24  # bounds the temporary buffers


class TiedGradients:
    """Sums, once a step, the gradients of the weights that several pipeline ranks hold. `holders` has those ranks."""

    def __init__(self, holders: Mapping[str, tuple[int, ...]], parameters: Sequence[LocalShard], mesh: Mesh) -> None:
        trained = {local.name: local for local in parameters if local.tensor.requires_grad}
        self._tied: list[tuple[Group, list[LocalShard]]] = []
        for positions in sorted(set(holders.values())):
            group = Group(mesh.subgroup("pp", positions), mesh.device)
            if tied := [trained[name] for name in sorted(trained) if holders.get(name) == positions]:
                self._tied.append((group, tied))

    def sum_gradients(self) -> None:
        for group, tied in self._tied:
            has_gradient = [local.tensor.grad is not None for local in tied]
            users = torch.tensor(has_gradient, dtype=torch.int32, device="cpu").to(group.device, non_blocking=True)
            group.all_reduce(users)
            sums = [group.all_reduce(_gradient(local)) for local in tied]
            # Only a rank that lacks a gradient has to read whether a peer had one, which waits for a GPU.
            is_used = has_gradient if all(has_gradient) else users.tolist()
            for local, total in compress(zip(tied, sums, strict=True), is_used):
                local.tensor.grad = total


class ReplicatedGradients:
    """Keeps the weights that several tp ranks hold bit-equal, by giving all of them the owner's gradient.

    Each rank's own differs in the last bits where a kernel is not deterministic, as CUDA's attention is not, or where
    the ranks' data-parallel groups add in different orders.
    `shards` are the cuts over `tp`. `sliced_over` gives the group over which ZeRO slices a parameter, if any.
    """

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
            for batch in batched_by_size(_trained(parameters), lambda local: local.tensor.numel(), _BATCH_ELEMENTS):
                self._tp.broadcast_coalesced([_gradient(local) for local in batch])
        for (_, group), parameters in self._summed.items():
            for batch in batched_by_size(_trained(parameters), lambda local: prod(local.shard.shape), _BATCH_ELEMENTS):
                self._take_owners(batch, group)

    def _take_owners(self, batch: list[LocalShard], sliced_over: Group | None) -> None:
        """Each element has one owner, so a sum over the ranks adds only zeros to it."""
        sizes = [prod(local.shard.shape) for local in batch]
        joined = batch[0].tensor.new_zeros(sum(sizes))

        def views(owned_only: bool) -> Iterator[tuple[Tensor, Tensor]]:
            for local, whole in zip(batch, joined.split(sizes), strict=True):
                shard = self._shards[local.name]
                for box, view in shard.boxes(_gradient(local), local.start, owned_only):
                    yield view, whole.view(shard.shape)[within(box, whole_box(shard.shape))]

        for held, in_whole in views(owned_only=True):
            in_whole.copy_(held)
        for group in filter(None, (self._tp, sliced_over)):
            group.all_reduce(joined)
        for held, in_whole in views(owned_only=False):
            held.copy_(in_whole)


def _gradient(local: LocalShard) -> Tensor:
    return torch.zeros_like(local.tensor) if local.tensor.grad is None else local.tensor.grad


def _trained(parameters: list[LocalShard]) -> list[LocalShard]:
    return [local for local in parameters if local.tensor.requires_grad]
