"""The transport for ranks on several hosts. Where shared memory cannot be had, every rank is a host of its own."""

import math

import torch

from rankwise._compat import disable_dispatch_modes
from rankwise.backend.calls import Call, Kind, Parts, Reduction
from rankwise.backend.errors import CollectiveError, reentered
from rankwise.backend.gloo import Connections, Gloo
from rankwise.backend.headers import Checksum, Header, brief_header, make_header, mismatched_collective, sizes_of
from rankwise.backend.internode.heartbeat import Heartbeat
from rankwise.backend.internode.hierarchical import Hierarchical
from rankwise.backend.internode.p2p import Network
from rankwise.backend.primitives import as_bytes, run_as_primitives
from rankwise.backend.rendezvous import Rendezvous
from rankwise.backend.shm.connect import Topology
from rankwise.backend.watchdog import Monitor, Watchdog

_MONITOR_SECONDS = 0.05
_CLOSING_SECONDS = 0.5


class InternodeTransport:
    def __init__(self, gloo: Gloo, rendezvous: Rendezvous, topology: Topology) -> None:
        self._rank, self._ranks, self._size = rendezvous.rank, rendezvous.ranks, len(rendezvous.ranks)
        self.name = "shared memory + gloo" if len(topology.hosts) < self._size else "gloo"
        connections, local = Connections(gloo), topology.transport
        self._local, self.oversubscribed = local, bool(local and local.oversubscribed)
        heartbeat = Heartbeat(connections, self._rank, self._ranks, local.watchdog if local else None)
        self.watchdog = watchdog = Watchdog(heartbeat, rendezvous.timeout.total_seconds())
        if local:
            local.watchdog.timeout = math.inf  # a rank on this host may be late only because it waits for another host
            local.watchdog.status.outer_call = heartbeat.describe_last_call
        self._network = Network(connections, watchdog)
        self._by_host = Hierarchical(self._network, local, topology.hosts)
        self._by_rank = Hierarchical(self._network, local, [[rank] for rank in range(self._size)])
        self._checksum = Checksum(self._rank, self._size)
        self.send, self.recv = self._network.send, self._network.recv

        def disconnect() -> None:
            # A reply proves that the peer has all that was sent before, which closing the connection could discard.
            heartbeat.ping(heartbeat.peers, _CLOSING_SECONDS)
            connections.close()

        self._monitor = Monitor(watchdog, "rankwise-watchdog", _MONITOR_SECONDS, watchdog.check_pending, disconnect)

    def collective(self, call: Call, output: Parts, input: Parts, moves_data: bool = True) -> None:
        self.watchdog.check()
        header, status = brief_header(call, output, input), self.watchdog.status
        if status.busy:
            self.watchdog.fail(reentered(self._ranks[self._rank]))
        status.busy, status.last_call, status.calls = True, header, status.calls + 1
        # One host's sum of integers may overflow though the average does not, so each rank sends its own term.
        by_rank = call.op == Reduction.AVG and not (call.dtype.is_floating_point or call.dtype.is_complex)
        algorithm = self._by_rank if by_rank else self._by_host
        try:
            with disable_dispatch_modes():  # the caller's FLOP counters and checkpoint policies must not see this work
                if self._by_host.all_reduce_int(self._checksum(call, sizes_of(output), sizes_of(input))):
                    self.watchdog.fail(self._mismatch(make_header(call, output, input, self._rank, self._size)))
                if moves_data and call.kind == Kind.ALL_REDUCE and algorithm.is_small(header.nbytes):
                    assert isinstance(output, torch.Tensor)
                    with torch.inference_mode():  # the only mode in which every kind of tensor may be written
                        algorithm.all_reduce_small(call.op, output.data.view(-1))
                elif moves_data:
                    run_as_primitives(algorithm, call, output, input, self._rank, self._size)
        except BaseException as error:
            self.watchdog.give_up(error, call.kind.name.lower())
            raise
        status.busy = False

    def agree(self, call: Call, output: Parts, input: Parts) -> None:
        self.collective(call, output, input, moves_data=False)

    def abort(self) -> None:
        self.watchdog.abort()
        if self._local:
            self._local.abort()

    def close(self) -> None:
        self.watchdog.status.announce_leaving()
        self._network.flush()
        self.watchdog.abort()
        self._monitor.stop()
        self._network.threads.close()
        if self._local:
            self._local.close()
            self._local.watchdog.status.outer_call = None  # a reference cycle would keep Gloo's sockets open

    def _mismatch(self, own: Header) -> CollectiveError:
        size, row = self._size, torch.tensor([own.opcode, own.nbytes, *own.receives, *own.sends], device="cpu")
        rows = row.new_empty(size, len(row))
        self._by_host.all_gather_v([as_bytes(each) for each in rows], as_bytes(row))
        headers = [Header(each[0], each[1], each[2 : 2 + size], each[2 + size :]) for each in rows.tolist()]
        return mismatched_collective(headers, self._ranks)
