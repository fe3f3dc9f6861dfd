"""Sets up a group's transports, and chooses one for each call."""

import os
import threading
import weakref
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from rankwise.backend.calls import Call, Kind, Parts, Place, as_list, is_packed, pack, run_packed
from rankwise.backend.cuda.bootstrap import Bootstrap
from rankwise.backend.cuda.device import Device
from rankwise.backend.cuda.header_log import HeaderLog
from rankwise.backend.cuda.route import CudaRoute
from rankwise.backend.errors import warn_once
from rankwise.backend.gloo import connect_gloo
from rankwise.backend.internode.transport import InternodeTransport
from rankwise.backend.rendezvous import Rendezvous
from rankwise.backend.sequencer import Job, Sequencer
from rankwise.backend.shm.connect import connect
from rankwise.backend.transport import Transport
from rankwise.backend.work import Work
from rankwise.errors import InputError, UnsupportedError
from rankwise.limits import open_file_shortage

_SPARE_FILES = 16  # beside a socket for each peer: the segment, Gloo's listener and the store, and some for set-up


class Routes:
    def __init__(self, rendezvous: Rendezvous) -> None:
        # A rank that ran out of descriptors half-way would raise alone, and leave its peers waiting.
        own, shortage = rendezvous.ranks[rendezvous.rank], open_file_shortage(len(rendezvous.ranks) + _SPARE_FILES)
        rendezvous.raise_first("files", shortage and f"rank {own} cannot make another group: {shortage}")
        topology = connect(rendezvous)
        self.gloo = connect_gloo(rendezvous)
        self.cpu_transport: Transport
        if topology.transport and len(topology.hosts) == 1:
            self.cpu_transport = topology.transport
        else:
            self.cpu_transport = InternodeTransport(self.gloo, rendezvous, topology)
        self.gloo.watchdog = weakref.proxy(self.cpu_transport.watchdog)
        if topology.fallback_reason and rendezvous.rank == 0:
            warn_once(f"rankwise is using Gloo, since shared memory cannot be had. {topology.fallback_reason}")
        self.sequencer = Sequencer(self.cpu_transport.watchdog.late_ranks)
        rank, ranks, hosts = rendezvous.rank, rendezvous.ranks, topology.hosts
        leaders = [leader for _, leader in sorted((member, host[0]) for host in hosts for member in host)]
        self._bootstrap = Bootstrap(
            self.cpu_transport, self.cpu_transport.collective, rendezvous.store, rank, ranks, leaders
        )
        self._strided = partial(run_packed, self.cpu_transport.collective, rank)
        self.headers = HeaderLog(self.cpu_transport, self.sequencer, rank, len(ranks))
        self._cuda: CudaRoute | None = None
        self._making_cuda = threading.Lock()
        self._finished = Work([])
        self._process = os.getpid()

    @property
    def name(self) -> str:
        choice = self._cuda and self._cuda.choice
        return f"{self.cpu_transport.name}; CUDA tensors: {choice.name}" if choice else self.cpu_transport.name

    def start(self, call: Call, output: Parts, input: Parts, asynchronous: bool, result: list[Tensor]) -> dist.Work:
        job: Job
        if not call.place and is_packed(output) and (input is output or is_packed(input)):
            job = self.cpu_transport.collective
        elif call.place == Place.CUDA:
            return self.cuda(*as_list(output), *as_list(input)).start(call, output, input, asynchronous, result)
        else:
            job = self._sparse if call.place == Place.SPARSE else self._strided
        if self.headers.entries:
            self.headers.compare_all()
        if asynchronous:
            return self.sequencer.submit(job, call, output, input, result)
        self.sequencer.run(job, call, output, input)
        return self._finished

    def send(self, tensor: Tensor, peer: int, tag: int) -> dist.Work:
        if not tensor.is_cpu:
            return self.cuda(tensor).send(tensor, peer, tag)
        return self.cpu_transport.send(pack(tensor), peer, tag)

    def recv(self, tensor: Tensor, peer: int | None, tag: int) -> dist.Work:
        if not tensor.is_cpu:
            return self.cuda(tensor).recv(tensor, peer, tag)
        packed = pack(tensor)
        return self.cpu_transport.recv(packed, peer, tag, None if packed is tensor else tensor)

    def cuda(self, *tensors: Tensor) -> CudaRoute:
        if not self._cuda:
            with self._making_cuda:
                device = Device(tensors[0].device)
                self._cuda = self._cuda or CudaRoute(device, self._bootstrap, self.sequencer, self.headers)
        for tensor in tensors:
            if tensor.device != self._cuda.device.place:
                raise InputError(
                    f"This rank has used the group with {self._cuda.device.place}, and now gives it a tensor on "
                    f"{tensor.device}. A rank has one GPU in a group: move the tensor, or make another group."
                )
        if self._cuda.device.is_capturing():
            raise UnsupportedError(
                "A rankwise call cannot be captured in a CUDA graph, since a replay would skip its part on the host. "
                "Keep it outside the graph, or use the nccl backend for that group."
            )
        return self._cuda

    def start_checks(self) -> list[Work]:
        """Works that end once the CUDA calls so far are known to match the peers', or raise if they do not."""
        if not self._cuda:
            return []
        self._cuda.tracker.raise_fault()
        return [] if self.cpu_transport.watchdog.failure else [self.headers.compare_all(), *self._cuda.p2p.checks]

    def close(self, abort: bool) -> None:
        if os.getpid() != self._process:  # in a forked child, this would close the parent's group
            return
        if abort:
            self.cpu_transport.abort()
        self.headers.compare_all()
        self.sequencer.close()
        if self._cuda:  # complete what has been started, while the host's transport is still open
            self._cuda.p2p.flush()
            self._cuda.tracker.close()
        self.cpu_transport.close()
        if self._cuda:
            self._cuda.p2p.close()

    def _sparse(self, call: Call, output: Parts, input: Parts) -> None:
        if call.kind != Kind.ALL_REDUCE or not isinstance(output, Tensor):
            raise UnsupportedError(f"{call.kind.name.lower()} cannot take sparse tensors. Use to_dense() first.")
        shape_only = torch.empty(output.shape, dtype=output.dtype, device="meta")
        self.cpu_transport.agree(call, shape_only, shape_only)
        options = dist.AllreduceOptions()
        options.reduceOp = getattr(dist.ReduceOp, call.op.name)
        self.gloo.allreduce([output], options).wait()
