"""DeepSpeed's inference all-reduce (shared memory on a CPU), and the all-gather and reduce-scatter of its ZeRO."""

import io
import os
import secrets
import socket
import warnings
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import deepspeed.comm
import torch
import torch.distributed as dist

from rankwise.diagnostics.collectives import Case
from rankwise.diagnostics.communicators import BoundCall, Communicator
from rankwise.diagnostics.data import Buffers
from rankwise.distributed.group import Group


class DeepSpeed(Communicator):
    collectives = ("all_reduce", "all_gather", "reduce_scatter")
    ops = ("sum",)
    dtypes = (torch.bfloat16, torch.float16, torch.float32)  # Its kernel silently leaves any other unreduced.

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        super().__init__(group, device)
        control = Group(dist.new_group(backend="gloo"))
        hosts = control.all_gather_object(socket.gethostname())
        job = control.broadcast_object(secrets.token_hex(8))
        self._one_host = len(set(hosts)) == 1
        if not deepspeed.comm.is_initialized():
            _initialize(control, self._one_host and device.type == "cpu", job)

    def transport(self, case: Case) -> str:
        return "DeepSpeed shm" if self._takes_shared_memory(case) else f"DeepSpeed on {dist.get_backend(self.group)}"

    def bind(self, buffers: Buffers) -> BoundCall:
        case, source, target = buffers.case, buffers.input, buffers.output
        if self._takes_shared_memory(case):
            return partial(torch.ops.deepspeed.inference_all_reduce_.default, source)
        if case.collective == "all_reduce":
            # On a CPU the inference form assumes one host, and crashes on several.
            reduce = deepspeed.comm.all_reduce if source.is_cpu else deepspeed.comm.inference_all_reduce
            return partial(reduce, source, group=self.group)
        gathers = case.collective == "all_gather"
        function = deepspeed.comm.all_gather_into_tensor if gathers else deepspeed.comm.reduce_scatter_tensor
        return partial(function, target, source, group=self.group, async_op=case.asynchronous)

    def _takes_shared_memory(self, case: Case) -> bool:
        """DeepSpeed's own conditions: the whole world, on one host, with AVX2 for float32 and AVX-512 for the rest."""
        level = getattr(deepspeed.comm.comm.cdb, "shm_vector_kernel_level", 0)
        fits = self.device.type == "cpu" and self._one_host and 1 < self.world == dist.get_world_size()
        return case.collective == "all_reduce" and fits and level >= (1 if case.dtype == torch.float32 else 2)


def _initialize(control: Group, shares_memory: bool, job: str) -> None:
    """DeepSpeed names its segments after MASTER_PORT and never removes them: use a new name, and remove ours."""
    if shares_memory:
        os.environ.update(LOCAL_SIZE=str(dist.get_world_size()), MASTER_PORT=job)
    warnings.filterwarnings("ignore", ".*_tensor` is deprecated", FutureWarning)  # DeepSpeed calls torch's old names.
    with redirect_stdout(io.StringIO()):
        deepspeed.comm.init_distributed(dist.get_backend(), auto_mpi_discovery=False, verbose=False)
    control.barrier()
    for segment in Path("/dev/shm").glob(f"deepspeed_allreduce_buffer_*_{job}_{dist.get_rank()}"):
        segment.unlink()
