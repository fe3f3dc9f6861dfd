"""How ranks that move CUDA tensors exchange values between their hosts. Nothing here waits for a GPU."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from rankwise.backend.calls import Call, Kind, Parts, make_call, split_by_peer
from rankwise.backend.errors import CollectiveError
from rankwise.backend.primitives import copy_unless_in_place
from rankwise.backend.transport import Transport
from rankwise.errors import gather_or_raise

_UPWARD_TAG, _DOWNWARD_TAG = -1, -2  # Gloo refuses negative tags, so users have none


class IpcUnavailable(Exception):
    """Its text says why CUDA IPC cannot be used."""


@dataclass(frozen=True)
class Bootstrap:
    host: Transport
    collective: Callable[[Call, Parts, Parts], None]  # on CPU tensors, among these ranks
    store: dist.Store
    rank: int
    ranks: list[int]  # world ranks
    hosts: list[int]  # which host each is on

    @property
    def size(self) -> int:
        return len(self.ranks)

    def max(self, number: int) -> int:
        return int(self._gather_array(np.array([number], np.int64)).max())

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, which must suit JSON."""
        text = json.dumps(value).encode()
        padded = np.frombuffer(bytearray(text.ljust(self.max(len(text)))), np.uint8)
        return [json.loads(row.tobytes()) for row in self._gather_array(padded)]

    def gather_or_raise(self, work: Callable[[], Any]) -> list[Any]:
        """Every rank's result. If any rank fails, all raise the same `IpcUnavailable`."""

        def encode(error: Exception) -> str | None:
            if isinstance(error, CollectiveError):
                return None
            if isinstance(error, IpcUnavailable):
                return str(error)
            return f"On rank {self.ranks[self.rank]}: {type(error).__name__}: {error}".splitlines()[0]

        return gather_or_raise(work, self.gather, encode, IpcUnavailable)

    def pair(self, sender: int, receiver: int) -> "Bootstrap":
        """One for a pair, with the sender as rank 0. It involves neither other ranks nor the other direction."""
        pair, tag = (sender, receiver), _UPWARD_TAG if sender < receiver else _DOWNWARD_TAG
        own = pair.index(self.rank)

        def collective(call: Call, output: Parts, input: Parts) -> None:
            receives, sends = split_by_peer(call, output, input, own, 2)
            sides = (self.host.send, sends[1 - own]), (self.host.recv, receives[1 - own])
            for work in [start(part, pair[1 - own], tag) for start, part in sides if len(part)]:
                work.wait()
            copy_unless_in_place(receives[own], sends[own])

        return replace(
            self,
            collective=collective,
            rank=own,
            ranks=[self.ranks[rank] for rank in pair],
            hosts=[self.hosts[rank] for rank in pair],
        )

    def _gather_array(self, own: np.ndarray) -> np.ndarray:
        rows, part = np.empty((self.size, len(own)), own.dtype), torch.from_numpy(own)
        self.collective(make_call(Kind.ALL_GATHER, part.dtype), torch.from_numpy(rows), part)
        return rows
