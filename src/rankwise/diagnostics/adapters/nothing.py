"""A backend that does nothing. Its time is what torch.distributed costs before any backend is reached."""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from rankwise.diagnostics.collectives import Case
from rankwise.diagnostics.communicators import Torch


class _Done(dist.Work):
    def wait(self, timeout: timedelta | None = None) -> bool:
        return True


class _IdleGroup(dist.ProcessGroup):
    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg]
        self._rank, self._done = rank, _Done()

    def rank(self) -> int:
        return self._rank

    def allreduce(self, *arguments: Any) -> dist.Work:
        return self._done

    # With the names that torch used before 2.13.
    all_gather_single = _allgather_base = reduce_scatter_single = _reduce_scatter_base = allreduce  # type: ignore[assignment]
    gather = scatter = send = recv = allreduce  # type: ignore[assignment]


class Nothing(Torch):
    collectives = ("all_reduce", "all_gather", "reduce_scatter", "gather", "scatter", "sendrecv")

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        dist.Backend.register_backend("nothing", _IdleGroup, devices=["cpu", "cuda"])
        super().__init__(dist.new_group(backend="nothing"), device)

    def transport(self, case: Case) -> str:
        return "none"
