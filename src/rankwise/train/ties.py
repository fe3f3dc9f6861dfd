"""Sums, once a step, the gradients of the weights that several pipeline ranks hold."""

from collections.abc import Iterable, Mapping

import torch
import torch.distributed as dist

from rankwise import _compat
from rankwise.checkpoint.sharded_state import LocalShard
from rankwise.distributed.mesh import Mesh


class TiedGradients:
    def __init__(self, holders: Mapping[str, tuple[int, ...]], local_shards: Iterable[LocalShard], mesh: Mesh) -> None:
        self._device = _compat.object_collective_device()
        trained = {local.name: local.tensor for local in local_shards if local.tensor.requires_grad}
        self._sets = []
        for positions in sorted(set(holders.values())):
            group = mesh.subgroup("pp", positions)
            tensors = [trained[name] for name in sorted(trained) if holders.get(name) == positions]
            if tensors:
                self._sets.append((group, tensors))

    def sum_gradients(self) -> None:
        for group, tensors in self._sets:
            users = torch.tensor(
                [tensor.grad is not None for tensor in tensors], dtype=torch.int32, device=self._device
            )
            dist.all_reduce(users, group=group)
            for tensor, used in zip(tensors, users.tolist(), strict=True):
                if used:
                    if tensor.grad is None:
                        tensor.grad = torch.zeros_like(tensor)
                    dist.all_reduce(tensor.grad, group=group)
