"""The Gloo group on which ranks compare notes, apart from whatever is being tested."""

import socket
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from rankwise.diagnostics.names import size_name
from rankwise.errors import InputError
from rankwise.limits import available_memory

T = TypeVar("T")


class Control:
    def __init__(self, device_type: str, timeout: timedelta | None = None) -> None:
        self.group = dist.new_group(backend="gloo", timeout=timeout)
        self.rank, self.world = dist.get_rank(), dist.get_world_size()
        self.device = torch.empty(0, device=device_type).device
        self.hosts = self.gather(socket.gethostname())

    def gather(self, note: T) -> list[T]:
        notes: list[Any] = [None] * self.world
        dist.all_gather_object(notes, note, self.group)
        return notes

    def gather_numbers(self, *numbers: int) -> list[list[int]]:
        """As `gather`, in one collective instead of two."""
        mine = torch.tensor(numbers)
        rows = [torch.empty_like(mine) for _ in range(self.world)]
        dist.all_gather(rows, mine, self.group)
        return [row.tolist() for row in rows]

    def barrier(self) -> None:
        dist.barrier(self.group)

    def require_same(self, settings: Any) -> None:
        """Ranks started by hand may have been given different flags, which would look like a fault."""
        first, *others = self.gather(vars(settings))
        for rank, theirs in enumerate(others, start=1):
            if name := next((name for name in first if first[name] != theirs.get(name)), None):
                raise InputError(
                    f"The ranks differ in {name}: rank 0 has {first[name]} and rank {rank} has {theirs.get(name)}. "
                    "Give all ranks the same flags."
                )

    def require_memory(self, needed: int, what: str, remedy: str) -> None:
        """Refuse, on every rank, work that needs more than `needed` bytes a rank where they cannot be had."""
        shares = self.gather((self._memory_name(), self._free_memory()))
        for name, free in shares:
            sharers = sum(name == other for other, _ in shares)
            if needed * sharers > free:
                raise InputError(
                    f"{what} cannot fit in memory: it needs {size_name(needed * sharers)} on {name} "
                    f"({sharers} x {size_name(needed)}), where {size_name(free)} is free. {remedy}"
                )

    def _memory_name(self) -> str:
        host = self.hosts[self.rank]
        if self.device.type == "cuda":
            return f"{host}, GPU {torch.cuda.get_device_properties(self.device).uuid}"
        return host

    def _free_memory(self) -> int:
        if self.device.type == "cuda":
            return torch.cuda.mem_get_info(self.device)[0]
        return available_memory()
