"""Hierarchical collectives: shared memory within each host, and each byte over the network once a host.

A rank's rail peer on another host is the one with the same local rank. It sends the rank its host's partial result of
a reduction, and passes the rank's bytes on within its host. So all of a host's ranks use the network at once.

Headers and small messages are limited by latency instead. The hosts' first ranks pass them in log2(hosts) rounds.
"""

from collections.abc import Callable, Mapping
from itertools import accumulate

import torch
from torch import Tensor

from rankwise.backend.calls import Kind, Parts, Reduction, as_list, make_call
from rankwise.backend.errors import CollectiveError
from rankwise.backend.gloo import COLLECTIVE_TAG, GlooRequest
from rankwise.backend.headers import to_int64
from rankwise.backend.internode.p2p import Network
from rankwise.backend.primitives import copy_unless_in_place, reduce_in_order
from rankwise.backend.transport import Transport
from rankwise.backend.watchdog import PendingOp

_TERMS_BYTES = 2 << 20  # held at a time by a rank that reduces
_SMALLEST_TERM_BYTES = 128 << 10
_SCATTERED_BROADCAST_BYTES = 1 << 20
_SMALL_BYTES = 512 << 10  # the most that a host collects in a log-round exchange
_WIDER = {torch.float16: torch.float32, torch.complex32: torch.complex64}  # one host's sum could overflow


class Hierarchical:
    """`hosts` lists the group's ranks by host. Where each has one rank, this is a plain pairwise algorithm."""

    def __init__(self, network: Network, local: Transport | None, hosts: list[list[int]]) -> None:
        self._network, self._watchdog, self._local, self._hosts = network, network.watchdog, local, hosts
        self._rank = rank = network.watchdog.status.rank
        self._host = next(host for host in hosts if rank in host)
        self._local_rank, self._host_index = self._host.index(rank), hosts.index(self._host)
        self._size = sum(map(len, hosts))

    def all_reduce_int(self, number: int) -> int:
        """The sum of every rank's number, modulo 2**64."""
        total = torch.tensor([to_int64(number)], device="cpu")
        self.all_reduce_small(Reduction.SUM, total)
        return int(total)

    def is_small(self, nbytes: int) -> bool:
        """Whether a reduction of that many bytes should take few rounds, at the price of more traffic."""
        return nbytes * len(self._hosts) <= _SMALL_BYTES

    def all_reduce_small(self, op: Reduction, tensor: Tensor) -> None:
        """In place, with the same bits as `reduce_scatter_v`."""
        if not len(tensor):
            return
        partial = self._widened(tensor)
        if len(self._host) > 1:
            self._within_host(Kind.REDUCE, partial, partial, Reduction.SUM if op == Reduction.AVG else op)
        if self._local_rank == 0:
            reduce_in_order(op, tensor, self._among_hosts(partial, [len(partial)] * len(self._hosts)), self._size)
        if len(self._host) > 1:
            self._within_host(Kind.BROADCAST, tensor, tensor)

    def reduce_scatter_v(self, op: Reduction, output: Tensor, sends: list[Tensor]) -> None:
        """Each host reduces in rank order, and then the hosts' results are reduced in host order."""
        lengths = [len(part) for part in sends]
        if self.is_small(sum(lengths) * output.itemsize):
            self.all_reduce_small(op, whole := torch.cat(sends))
            output.copy_(whole.narrow(0, sum(lengths[: self._rank]), len(output)))
            return
        length = max(_TERMS_BYTES // len(self._hosts), _SMALLEST_TERM_BYTES) // output.itemsize
        for start in range(0, max(lengths), length):
            partials = self._reduce_within_host(op, [self._widened(part[start : start + length]) for part in sends])
            result, own = output[start : start + length], partials.pop(self._rank)
            terms = {
                self._rail_peer(host): own if host is self._host else torch.empty_like(own) for host in self._hosts
            }
            self._between_hosts({peer: term for peer, term in terms.items() if peer != self._rank}, partials)
            reduce_in_order(op, result, list(terms.values()), len(sends))

    def all_gather_v(self, receives: list[Tensor], own: Tensor) -> None:
        copy_unless_in_place(receives[self._rank], own)
        sources = [rank for rank, part in enumerate(receives) if len(part)]
        nbytes = sum(map(len, receives))
        if len(self._hosts) > 2 and 0 < nbytes <= _SMALL_BYTES:
            self._all_gather_small(receives)
        elif len(sources) == 1 and len(self._hosts) > 2 and len(receives[sources[0]]) >= _SCATTERED_BROADCAST_BYTES:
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

    def _widened(self, tensor: Tensor) -> Tensor:
        return tensor.to(_WIDER[tensor.dtype]) if tensor.dtype in _WIDER and len(self._hosts) < self._size else tensor

    def _all_gather_small(self, parts: list[Tensor]) -> None:
        self._all_gather_within_host(near := [parts[rank] for rank in self._host])
        by_host = [parts[rank] for host in self._hosts for rank in host]
        if self._local_rank == 0:
            lengths = [sum(len(parts[rank]) for rank in host) for host in self._hosts]
            whole = torch.cat(self._among_hosts(torch.cat(near), lengths))
        else:
            whole = near[0].new_empty(sum(map(len, parts)))
        if len(self._host) > 1:
            self._within_host(Kind.BROADCAST, whole, whole)
        for part, gathered in zip(by_host, whole.split([len(part) for part in by_host]), strict=True):
            if len(part) and part is not parts[self._rank]:
                part.copy_(gathered)

    def _among_hosts(self, own: Tensor, lengths: list[int]) -> list[Tensor]:
        """Every host's block, by Bruck's all-gather: in each round a host doubles the run of blocks that it holds."""
        count, index = len(self._hosts), self._host_index
        lengths = lengths[index:] + lengths[:index]
        starts = list(accumulate(lengths, initial=0))
        blocks = own.new_empty(starts[-1])
        blocks[: len(own)] = own
        for held in (1 << power for power in range((count - 1).bit_length())):
            moved = min(held, count - held)
            source, target = (self._hosts[(index + step) % count][0] for step in (held, -held))
            self._between_hosts(
                {source: blocks[starts[held] : starts[held + moved]]}, {target: blocks[: starts[moved]]}
            )
        rotated = blocks.split(lengths)
        return [*rotated[count - index :], *rotated[: count - index]]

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

    def _between_hosts(self, receives: Mapping[int, Tensor], sends: Mapping[int, Tensor]) -> None:
        step, connections = self._new_step(list(receives)), self._network.connections
        requests: list[GlooRequest] = []

        def post() -> Callable[[], None] | None:
            for start, parts in ((connections.recv, receives), (connections.send, sends)):
                requests.extend(start(part, peer, COLLECTIVE_TAG) for peer, part in parts.items() if part.numel())
            return wait_for_each if requests else None

        def wait_for_each() -> None:
            for request in requests:
                if request.peer is not None:
                    step.peers = [request.peer]
                request.wait()
                step.deadline.restart()

        self._network.run(step, post)
        step.wait()

    def _new_step(self, peers: list[int]) -> PendingOp:
        step = PendingOp(self._watchdog, [], peers, self._watchdog.status.describe_last_call)
        step.in_collective, step.deadline.seconds = True, self._watchdog.timeout
        return step
