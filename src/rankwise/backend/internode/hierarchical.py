"""Hierarchical collectives: shared memory within each host, and each byte over the network once a host.

A rank's rail peer on another host is the one with the same local rank. It sends the rank its host's partial result of
a reduction, and passes the rank's bytes on within its host. So all of a host's ranks use the network at once.
"""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from rankwise.backend.calls import Kind, Parts, Reduction, as_list, make_call
from rankwise.backend.errors import CollectiveError
from rankwise.backend.gloo import COLLECTIVE_TAG, Request
from rankwise.backend.internode.p2p import Network
from rankwise.backend.primitives import copy_unless_in_place, reduce_in_order
from rankwise.backend.transport import Transport
from rankwise.backend.watchdog import PendingOp

_TERMS_BYTES = 2 << 20  # held at a time by a rank that reduces
_SMALLEST_TERM_BYTES = 128 << 10
_SCATTERED_BROADCAST_BYTES = 1 << 20


class Hierarchical:
    """`hosts` lists the group's ranks by host. Where each has one rank, this is a plain pairwise algorithm."""

    def __init__(self, network: Network, local: Transport | None, hosts: list[list[int]]) -> None:
        self._network, self._watchdog, self._local, self._hosts = network, network.watchdog, local, hosts
        self._rank = rank = network.watchdog.status.rank
        self._host = next(host for host in hosts if rank in host)
        self._local_rank = self._host.index(rank)

    def all_reduce_int(self, number: int) -> int:
        """The sum of every rank's number, which must fit in 63 bits."""
        total = torch.tensor([number], device="cpu")
        if len(self._host) > 1:
            self._within_host(Kind.ALL_REDUCE, total, total)
        if self._local_rank == 0:
            others = [host[0] for host in self._hosts if host is not self._host]
            theirs = total.new_empty(len(others), 1)
            self._between_hosts(dict(zip(others, theirs, strict=True)), dict.fromkeys(others, total), barrier=True)
            total = total + theirs.sum()
        if len(self._host) > 1:
            self._within_host(Kind.BROADCAST, total, total)
        return int(total)

    def reduce_scatter_v(self, op: Reduction, output: Tensor, sends: list[Tensor]) -> None:
        """Each host reduces in rank order, and then the hosts' results are reduced in host order."""
        length = max(_TERMS_BYTES // len(self._hosts), _SMALLEST_TERM_BYTES) // output.itemsize
        for start in range(0, max(map(len, sends)), length):
            partials = self._reduce_within_host(op, [part[start : start + length] for part in sends])
            result = output[start : start + length]
            terms = {
                self._rail_peer(host): partials.pop(self._rank) if host is self._host else torch.empty_like(result)
                for host in self._hosts
            }
            self._between_hosts({peer: term for peer, term in terms.items() if peer != self._rank}, partials)
            reduce_in_order(op, result, list(terms.values()), len(sends))

    def all_gather_v(self, receives: list[Tensor], own: Tensor) -> None:
        copy_unless_in_place(receives[self._rank], own)
        sources = [rank for rank, part in enumerate(receives) if len(part)]
        if len(sources) == 1 and len(self._hosts) > 2 and len(receives[sources[0]]) >= _SCATTERED_BROADCAST_BYTES:
            self._broadcast(sources[0], receives[sources[0]])
        else:
            self._all_gather_among(self._hosts, dict(enumerate(receives)))

    def all_to_all_v(self, receives: list[Tensor], sends: list[Tensor]) -> None:
        if len(self._host) > 1:
            near = [[parts[rank] for rank in self._host] for parts in (receives, sends)]
            self._within_host(Kind.ALL_TO_ALL, near[0], near[1])
        else:
            copy_unless_in_place(receives[self._rank], sends[self._rank])
        far = [rank for host in self._hosts if host is not self._host for rank in host]
        self._between_hosts({rank: receives[rank] for rank in far}, {rank: sends[rank] for rank in far})

    def _rail_peer(self, host: list[int]) -> int:
        return host[self._local_rank % len(host)]

    def _rounds(self, hosts: list[list[int]]) -> list[list[int]]:
        """The hosts' ranks in lists of at most this host's size. Entry i has this host's rank i as its rail peer."""
        width = len(self._host)
        return [host[start : start + width] for host in hosts for start in range(0, len(host), width)]

    def _padded(self, parts: list[Tensor]) -> list[Tensor]:
        return parts + [parts[0][:0]] * (len(self._host) - len(parts))

    def _reduce_within_host(self, op: Reduction, sends: list[Tensor]) -> dict[int, Tensor]:
        """This host's partial result, for each rank whose rail peer this one is."""
        if len(self._host) == 1:
            return dict(enumerate(sends))
        partials = {}
        for ranks in self._rounds(self._hosts):
            parts = self._padded([sends[rank] for rank in ranks])
            partial = torch.empty_like(parts[self._local_rank])
            if any(map(len, parts)):
                self._within_host(Kind.REDUCE_SCATTER, partial, parts, Reduction.SUM if op == Reduction.AVG else op)
            if self._local_rank < len(ranks):
                partials[ranks[self._local_rank]] = partial
        return partials

    def _all_gather_among(self, hosts: list[list[int]], parts: dict[int, Tensor]) -> None:
        others = [host for host in hosts if host is not self._host]
        self._between_hosts(
            {rank: parts[rank] for host in others for rank in host[self._local_rank :: len(self._host)]},
            {self._rail_peer(host): parts[self._rank] for host in others},
        )
        for ranks in self._rounds(hosts):
            self._all_gather_within_host([parts[rank] for rank in ranks])

    def _all_gather_within_host(self, parts: list[Tensor]) -> None:
        """Local rank i holds part i."""
        if len(self._host) > 1 and any(map(len, parts)):
            parts = self._padded(parts)
            self._within_host(Kind.ALL_GATHER, parts, parts[self._local_rank])

    def _broadcast(self, root: int, whole: Tensor) -> None:
        """Scatter to the other hosts' ranks, which then all-gather. So the root sends each byte only once."""
        others = [host for host in self._hosts if root not in host]
        ranks = [rank for host in others for rank in host]
        parts = dict(zip(ranks, whole.tensor_split(len(ranks)), strict=True))
        if root not in self._host:
            self._between_hosts({root: parts[self._rank]}, {})
            self._all_gather_among(others, parts)
            return
        self._all_gather_within_host([whole if rank == root else whole[:0] for rank in self._host])
        if self._rank == root:
            self._between_hosts({}, parts)

    def _within_host(self, kind: Kind, output: Parts, input: Parts, op: Reduction = Reduction.SUM) -> None:
        """A collective among this host's ranks, rooted at the first."""
        assert self._local
        self._watchdog.begin(step := self._new_step([]))
        try:
            self._local.collective(make_call(kind, as_list(input)[0].dtype, op), output, input)
        except CollectiveError as error:
            self._watchdog.fail(error)
        self._watchdog.end(step)

    def _between_hosts(
        self, receives: Mapping[int, Tensor], sends: Mapping[int, Tensor], barrier: bool = False
    ) -> None:
        """Exchange tensors with other ranks. In a `barrier`, no peer can be finished while this rank still waits."""
        step, connections = self._new_step(list(receives)), self._network.connections
        requests: list[Request] = []

        def post() -> Callable[[], None] | None:
            for start, parts in ((connections.recv, receives), (connections.send, sends)):
                requests.extend(start(part, peer, COLLECTIVE_TAG) for peer, part in parts.items() if part.numel())
            return wait_for_each if requests else None

        def wait_for_each() -> None:
            for request in requests:
                if not barrier and request.peer is not None:
                    step.peers = [request.peer]
                request.wait()
                step.deadline.restart()

        self._network.run(step, post)
        step.wait()

    def _new_step(self, peers: list[int]) -> PendingOp:
        step = PendingOp(self._watchdog, [], peers, self._watchdog.status.describe_last_call)
        step.in_collective, step.deadline.seconds = True, self._watchdog.timeout
        return step
