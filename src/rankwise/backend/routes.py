"""Sets up a group's transports, and chooses one for each call."""

import logging
import os
from functools import cache

import torch
import torch.distributed as dist
from torch import Tensor

from rankwise.backend.calls import Call, Parts, Place
from rankwise.backend.gloo import GlooTransport
from rankwise.backend.packing import is_packed, pack, run_packed
from rankwise.backend.rendezvous import Rendezvous
from rankwise.backend.sequencer import Sequencer
from rankwise.backend.shm.connect import connect
from rankwise.backend.transport import Transport
from rankwise.backend.work import Work
from rankwise.errors import UnsupportedError

_log = logging.getLogger("rankwise")


class Routes:
    def __init__(self, rendezvous: Rendezvous) -> None:
        neighbours = connect(rendezvous)
        self.gloo = GlooTransport(rendezvous)
        self.host: Transport = self.gloo
        if neighbours.transport and len(neighbours.hosts) == 1:
            self.host = neighbours.transport
        elif neighbours.transport:
            neighbours.transport.close()
        elif rendezvous.rank == 0:
            _say_once(f"rankwise is using Gloo, since shared memory cannot be had. {neighbours.obstacle}")
        self.sequencer = Sequencer(self.host.waiting_for)
        self._finished = Work([])
        self._process = os.getpid()

    @property
    def name(self) -> str:
        return self.host.name

    def start(self, call: Call, output: Parts, input: Parts, asynchronous: bool, result: list[Tensor]) -> dist.Work:
        if not call.place and is_packed(output) and (input is output or is_packed(input)):
            job = self.host.collective
        else:
            job = self._unusual
        if asynchronous:
            return self.sequencer.submit(job, call, output, input, result)
        self.sequencer.run(job, call, output, input)
        return self._finished

    def send(self, tensor: Tensor, peer: int, tag: int) -> dist.Work:
        return self._between_two(tensor).send(pack(tensor), peer, tag)

    def recv(self, tensor: Tensor, peer: int | None, tag: int) -> dist.Work:
        packed = pack(tensor)
        return self._between_two(tensor).recv(packed, peer, tag, None if packed is tensor else tensor)

    def set_timeout(self, seconds: float) -> None:
        self.host.timeout = self.gloo.timeout = seconds

    def close(self, abort: bool) -> None:
        if os.getpid() != self._process:  # a forked child must not speak for its parent
            return
        if abort:
            self.host.abort()
        self.sequencer.close()
        self.host.close()
        self.gloo.close()

    def _unusual(self, call: Call, output: Parts, input: Parts) -> None:
        if call.place == Place.CPU:
            run_packed(self.host.collective, self.gloo.rank, call, output, input)
        elif call.place == Place.SPARSE and isinstance(output, Tensor):
            shape_only = torch.empty(output.shape, dtype=output.dtype, device="meta")
            self.host.agree(call, shape_only, shape_only)
            self.gloo.all_reduce_sparse(call, output)
        else:
            raise UnsupportedError("This group carries only CPU tensors.")

    def _between_two(self, tensor: Tensor) -> Transport:
        if not tensor.is_cpu:
            raise UnsupportedError("This group carries only CPU tensors.")
        return self.host


@cache
def _say_once(message: str) -> None:
    _log.warning(message)
