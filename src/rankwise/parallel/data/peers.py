"""The ranks that hold copies of one model, and the collectives that they run together."""

import time
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rankwise.backend import memory
from rankwise.backend.rendezvous import Rendezvous
from rankwise.clock import RunningClock

# torch 2.13 renamed these two, and warns at the old names.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


class Peers:
    """A process group, or with None this rank alone. Bulk collectives are asynchronous and return their work."""

    def __init__(self, group: dist.ProcessGroup | None, device: torch.device) -> None:
        self.group, self.device = group, device
        self.wait_seconds = 0.0
        self.rank, self.size = (0, 1) if group is None else (dist.get_rank(group), dist.get_world_size(group))
        if group is not None and self.size > 1:
            self.world_ranks = dist.get_process_group_ranks(group)
            self._store = self._private_store(group)
            self._host = group if "cpu" in dist.get_backend_config(group) else self._gloo_beside()
            self._can_average = "gloo" not in dist.get_backend_config(group)

    def _private_store(self, group: dist.ProcessGroup) -> dist.Store:
        store = dist.PrefixStore("replica", dist.distributed_c10d._get_process_group_store(group))
        return Rendezvous(store, self.rank, self.world_ranks, dist.default_pg_timeout).store

    def _gloo_beside(self) -> Any:
        """Decisions travel between hosts, since reading one back from NCCL would stall the host on its GPU."""
        return dist.ProcessGroupGloo(
            dist.PrefixStore("host", self._store), self.rank, self.size, dist.default_pg_timeout
        )

    def empty(self, numel: int, dtype: torch.dtype) -> Tensor:
        """Collective: memory that peers can read in place."""
        if self.size == 1 or numel == 0:
            return torch.empty(numel, dtype=dtype, device=self.device)
        return memory.empty((numel,), dtype=dtype, group=self.group, device=self.device)

    def empty_shared(self, numel: int, dtype: torch.dtype) -> Tensor | None:
        """Collective: the same memory on every rank, if they all compute on one host's CPU."""
        return memory.empty_shared((numel,), dtype=dtype, group=self.group) if self.device.type == "cpu" else None

    def broadcast(self, tensor: Tensor) -> None:
        if self.size > 1 and tensor.numel():
            dense = tensor.to(self.device).contiguous()
            dist.broadcast(dense.view(-1).view(torch.uint8), group=self.group, group_src=0)
            if dense is not tensor:
                tensor.copy_(dense)

    def all_gather(self, whole: Tensor, own: Tensor) -> dist.Work:
        return _all_gather(whole.view(torch.uint8), own.view(torch.uint8), group=self.group, async_op=True)

    def reduce(self, own: Tensor, whole: Tensor, average: bool) -> dist.Work:
        """Sum `whole` over the ranks into `own`, which is this rank's part of it, or `whole` itself."""
        operator = dist.ReduceOp.AVG if average and self._can_average else dist.ReduceOp.SUM
        if average and not self._can_average:
            whole.div_(self.size)
        if own.numel() == whole.numel():
            return dist.all_reduce(whole, operator, group=self.group, async_op=True)
        return _reduce_scatter(own, whole, operator, group=self.group, async_op=True)

    def wait(self, work: dist.Work) -> None:
        began = time.perf_counter()
        work.wait()
        self.wait_seconds += time.perf_counter() - began

    def count(self, numbers: Sequence[int]) -> list[int]:
        """Each of `numbers` summed over the ranks, without touching the device."""
        if self.size == 1 or not numbers:
            return list(numbers)
        with torch.inference_mode(False):
            totals = torch.tensor(numbers, dtype=torch.int64, device="cpu")
            began = time.perf_counter()
            dist.all_reduce(totals, group=self._host)
            self.wait_seconds += time.perf_counter() - began
        return totals.tolist()

    def exchange(self, number: int) -> list[int]:
        """Every rank's `number`."""
        return self.count([number if rank == self.rank else 0 for rank in range(self.size)])

    def all_arrive(self, seconds: float) -> bool:
        """Whether every rank calls this within `seconds`. Unlike a barrier, giving up leaves the group usable."""
        while not self._move_arrivals(before := self._arrivals(), 1):
            pass
        clock = RunningClock()
        while (now := self._arrivals())[0] // self.size == before[0] // self.size:
            if clock.now() > seconds and self._move_arrivals(now, -1):
                return False
            time.sleep(0.002)
        return True

    def _arrivals(self) -> tuple[int, int]:
        """How many arrivals there have been, and the rank that last changed that number."""
        count, rank = self._store.compare_set("arrivals", "", "0 0").split()
        return int(count), int(rank)

    def _move_arrivals(self, seen: tuple[int, int], change: int) -> bool:
        mine = f"{seen[0] + change} {self.rank}"
        return self._store.compare_set("arrivals", f"{seen[0]} {seen[1]}", mine) == mine.encode()
