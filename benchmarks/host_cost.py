"""What one rank's host spends on a collective, from 8 to 512 ranks, by simulation. It needs no GPU and no network.

    python -m benchmarks.host_cost

One real rank, on a host of 8, runs our code. NCCL, CUDA's streams, shared memory and Gloo are stubs that cost nothing,
so the figures are our own Python alone. A CUDA collective's includes its share of comparing headers, 100 at a time.
"""

import time
from collections import Counter
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import torch

from rankwise.backend import process_group, routes
from rankwise.backend.calls import Kind, Place, make_call
from rankwise.backend.cuda import route
from rankwise.backend.cuda.bootstrap import Bootstrap
from rankwise.backend.cuda.choice import TransportChoice
from rankwise.backend.cuda.header_log import HeaderLog
from rankwise.backend.cuda.transports import Nccl
from rankwise.backend.headers import Checksum
from rankwise.backend.internode.hierarchical import Hierarchical
from rankwise.backend.internode.transport import InternodeTransport
from rankwise.backend.sequencer import Sequencer
from rankwise.backend.watchdog import PeerStatus, Watchdog

RANKS_A_HOST, CALLS = 8, 100


class Free:
    """Stands for a stream, an event, NCCL and its works."""

    def same(self, *_):
        return self

    allreduce = _allgather_base = _reduce_scatter_base = wait = wait_event = record_event = query = shutdown = same


class AlikePeers(Hierarchical):
    """Every other rank has made the same calls."""

    def _within_host(self, *_):
        self.steps["shared memory"] += 1

    def _between_hosts(self, *_):
        self.steps["network"] += 1

    def all_reduce_int(self, number):
        return super().all_reduce_int(number) * 0


def host_transport(size):
    status = PeerStatus(0, list(range(size)))
    status.published, status.gone, status.busy, status.calls = lambda: None, lambda *_: [], False, 0
    host = object.__new__(InternodeTransport)
    host.watchdog, host._rank, host._size, host._checksum = Watchdog(status, 60), 0, size, Checksum(0, size)
    hosts = [list(range(first, first + RANKS_A_HOST)) for first in range(0, size, RANKS_A_HOST)]
    host._by_host = AlikePeers(host, None, hosts)
    host._by_host.steps = Counter()
    return host


class AlikeHeaders(HeaderLog):
    def _all_reduce(self, call, count, square, _checksum):
        super()._all_reduce(call, count, square, 0)
        return [count * self._size, square * self._size, 0]


def cuda_group(size):
    free, host, cpu = Free(), host_transport(size), torch.device("cpu")
    device = SimpleNamespace(place=cpu, is_capturing=bool, on=lambda _: nullcontext())
    device.new_stream = device.current_stream = device.new_nccl = free.same
    bootstrap = Bootstrap(host, host.collective, torch.distributed.HashStore(), 0, list(range(size)), [])
    own = object.__new__(routes.Routes)
    own.sequencer = Sequencer(list)
    own.headers = AlikeHeaders(host, own.sequencer, 0, size)
    own._cuda = route.CudaRoute(device, bootstrap, own.sequencer, own.headers)
    own._cuda._nccl = nccl = Nccl(device, bootstrap)
    own._cuda.choice = TransportChoice(nccl, nccl)
    group = process_group.ProcessGroupRankwise.__new__(process_group.ProcessGroupRankwise)
    group.routes, group._size, group._fast_path = own, size, lambda *_: False
    return group


def microseconds(work):
    def once():
        start = time.process_time()
        work()
        return time.process_time() - start

    return min(once() for _ in range(15)) * 1e6


def cuda_costs(size):
    group, own, whole = cuda_group(size), torch.empty(64), torch.empty(64 * size)

    def cost(collective, *tensors):
        def calls():
            for _ in range(CALLS):
                collective(*tensors).wait()
            group.routes.headers.compare_all().wait()

        return microseconds(calls) / CALLS

    with mock.patch.object(process_group, "_place", lambda _: Place.CUDA):
        costs = [cost(group.allreduce, [whole]), cost(group.all_gather_single, whole, own)]
        costs.append(cost(group.reduce_scatter_single, own, whole))
    group.routes._cuda.tracker.close()
    group.routes.sequencer.close()
    return costs


def cpu_cost(size):
    """The time and the network rounds of an all-reduce of 16 bytes, with its header."""
    host, numbers = host_transport(size), torch.zeros(2, dtype=torch.int64)
    call = make_call(Kind.ALL_REDUCE, numbers.dtype)
    host.collective(call, numbers, numbers)
    rounds = host._by_host.steps["network"]
    return microseconds(lambda: host.collective(call, numbers, numbers)), rounds


def main():
    columns = ["CUDA all-reduce", "all-gather", "reduce-scatter", "small CPU all-reduce", "its network rounds"]
    print("ranks", *columns, sep="  ")
    for size in (8, 64, 512):
        *times, rounds = *cuda_costs(size), *cpu_cost(size)
        cells = [*(f"{each:.0f} µs" for each in times), str(rounds)]
        print(f"{size:5}", *(cell.rjust(len(name)) for cell, name in zip(cells, columns, strict=True)), sep="  ")


if __name__ == "__main__":
    main()
