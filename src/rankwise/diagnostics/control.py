"""The Gloo group that carries settings, timings and findings, apart from the communicator under test."""

import socket
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from rankwise.diagnostics.names import size_name
from rankwise.distributed.agreement import require_same
from rankwise.distributed.group import Group
from rankwise.errors import InputError
from rankwise.limits import available_memory


class Control(Group):
    def __init__(self, settings: Any, timeout: timedelta | None = None) -> None:
        super().__init__(dist.new_group(backend="gloo", timeout=timeout), torch.empty(0, device=settings.device).device)
        self.hosts = self.all_gather_object(socket.gethostname())
        # Ranks started by hand may have been given different flags, which would look like a fault.
        template = "The ranks differ in {name}: rank {first_rank} has {first} and rank {other_rank} has {other}."
        require_same(vars(settings), "Give all ranks the same flags.", self, template)

    def require_memory(self, needed: int, what: str, remedy: str) -> None:
        """Refuse, on every rank, work that needs more than `needed` bytes a rank where they cannot be had."""
        shares = self.all_gather_object(self._free_memory())
        for name, free in shares:
            sharers = sum(name == other for other, _ in shares)
            if needed * sharers > free:
                raise InputError(
                    f"{what} cannot fit in memory: it needs {size_name(needed * sharers)} on {name} "
                    f"({sharers} x {size_name(needed)}), where {size_name(free)} is free. {remedy}"
                )

    def _free_memory(self) -> tuple[str, int]:
        """The name of this rank's host or GPU, and its free bytes."""
        host = self.hosts[self.rank]
        if self.device.type != "cuda":
            return host, available_memory()
        uuid = torch.cuda.get_device_properties(self.device).uuid
        return f"{host}, GPU {uuid}", torch.cuda.mem_get_info(self.device)[0]
