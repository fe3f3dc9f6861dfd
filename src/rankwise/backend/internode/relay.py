"""Moves in which each byte crosses the network once a host.

A rank's courier on another host is the rank at the same place there. It brings the rank its host's share of a
reduction, and takes the rank's bytes to its host. So all of a host's ranks use the network at once.
"""

import torch
from torch import Tensor

from rankwise.backend.arithmetic import reduce_in_order
from rankwise.backend.calls import Kind, Op
from rankwise.backend.internode.steps import Steps
from rankwise.backend.moves import copy_unless_in_place

_TERMS_BYTES = 2 << 20  # held at a time by a rank that reduces
_SMALLEST_TERM_BYTES = 128 << 10
_RELAYED_BROADCAST_BYTES = 1 << 20


class Relay:
    """`hosts` lists the group's ranks by host. Where each has one rank, this is plain pairwise exchange."""

    def __init__(self, steps: Steps, rank: int, hosts: list[list[int]]) -> None:
        self._steps, self._rank, self._hosts = steps, rank, hosts
        self._home = next(host for host in hosts if rank in host)
        self._place = self._home.index(rank)

    def add_up(self, number: int) -> int:
        """The sum of every rank's number, which must fit in 63 bits."""
        total = torch.tensor([number], device="cpu")
        if len(self._home) > 1:
            self._steps.within_host(Kind.ALL_REDUCE, total, total)
        if self._place == 0:
            others = [host[0] for host in self._hosts if host is not self._home]
            theirs = total.new_empty(len(others), 1)
            self._steps.between_hosts(dict(zip(others, theirs, strict=True)), dict.fromkeys(others, total), True)
            total = total + theirs.sum()
        if len(self._home) > 1:
            self._steps.within_host(Kind.BROADCAST, total, total)
        return int(total)

    def reduce(self, op: Op, output: Tensor, sends: list[Tensor]) -> None:
        """Each host reduces in rank order, and then the hosts' results are reduced in host order."""
        length = max(_TERMS_BYTES // len(self._hosts), _SMALLEST_TERM_BYTES) // output.itemsize
        for start in range(0, max(map(len, sends)), length):
            partials = self._reduce_at_home(op, [part[start : start + length] for part in sends])
            result = output[start : start + length]
            terms = {
                self._courier(host): partials.pop(self._rank) if host is self._home else torch.empty_like(result)
                for host in self._hosts
            }
            self._steps.between_hosts({peer: term for peer, term in terms.items() if peer != self._rank}, partials)
            reduce_in_order(op, result, list(terms.values()), len(sends))

    def spread(self, receives: list[Tensor], own: Tensor) -> None:
        copy_unless_in_place(receives[self._rank], own)
        sources = [rank for rank, part in enumerate(receives) if len(part)]
        if len(sources) == 1 and len(self._hosts) > 2 and len(receives[sources[0]]) >= _RELAYED_BROADCAST_BYTES:
            self._broadcast(sources[0], receives[sources[0]])
        else:
            self._spread_among(self._hosts, dict(enumerate(receives)))

    def exchange(self, receives: list[Tensor], sends: list[Tensor]) -> None:
        if len(self._home) > 1:
            near = [[parts[rank] for rank in self._home] for parts in (receives, sends)]
            self._steps.within_host(Kind.ALL_TO_ALL, near[0], near[1])
        else:
            copy_unless_in_place(receives[self._rank], sends[self._rank])
        far = [rank for host in self._hosts if host is not self._home for rank in host]
        self._steps.between_hosts({rank: receives[rank] for rank in far}, {rank: sends[rank] for rank in far})

    def _courier(self, host: list[int]) -> int:
        return host[self._place % len(host)]

    def _rounds(self, hosts: list[list[int]]) -> list[list[int]]:
        """Lists of ranks, in which the one at each place has the rank at that place of this host as its courier."""
        width = len(self._home)
        return [host[start : start + width] for host in hosts for start in range(0, len(host), width)]

    def _padded(self, parts: list[Tensor]) -> list[Tensor]:
        return parts + [parts[0][:0]] * (len(self._home) - len(parts))

    def _reduce_at_home(self, op: Op, sends: list[Tensor]) -> dict[int, Tensor]:
        """This host's share of the result, for each rank that this one is the courier of."""
        if len(self._home) == 1:
            return dict(enumerate(sends))
        partials = {}
        for ranks in self._rounds(self._hosts):
            parts = self._padded([sends[rank] for rank in ranks])
            partial = torch.empty_like(parts[self._place])
            if any(map(len, parts)):
                self._steps.within_host(Kind.REDUCE_SCATTER, partial, parts, Op.SUM if op == Op.AVG else op)
            if self._place < len(ranks):
                partials[ranks[self._place]] = partial
        return partials

    def _spread_among(self, hosts: list[list[int]], parts: dict[int, Tensor]) -> None:
        others = [host for host in hosts if host is not self._home]
        self._steps.between_hosts(
            {rank: parts[rank] for host in others for rank in host[self._place :: len(self._home)]},
            {self._courier(host): parts[self._rank] for host in others},
        )
        for ranks in self._rounds(hosts):
            self._share_at_home([parts[rank] for rank in ranks])

    def _share_at_home(self, parts: list[Tensor]) -> None:
        """The rank at each place has that part, and gives it to the others."""
        if len(self._home) > 1 and any(map(len, parts)):
            parts = self._padded(parts)
            self._steps.within_host(Kind.ALL_GATHER, parts, parts[self._place])

    def _broadcast(self, root: int, whole: Tensor) -> None:
        """The root deals its bytes out to the other hosts, which pass them round, so it sends them only once."""
        others = [host for host in self._hosts if root not in host]
        ranks = [rank for host in others for rank in host]
        parts = dict(zip(ranks, whole.tensor_split(len(ranks)), strict=True))
        if root not in self._home:
            self._steps.between_hosts({root: parts[self._rank]}, {})
            self._spread_among(others, parts)
            return
        self._share_at_home([whole if rank == root else whole[:0] for rank in self._home])
        if self._rank == root:
            self._steps.between_hosts({}, parts)
