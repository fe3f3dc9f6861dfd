"""vLLM's tensor-parallel group, with whichever all-reduce kernels it picks, and its NCCL wrapper alone."""

import os
import secrets
import socket
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from vllm.distributed import parallel_state
from vllm.distributed.device_communicators.pynccl import PyNcclCommunicator
from vllm.platforms import current_platform

from rankwise.diagnostics.communicators import REDUCE_OPS, BoundCall, Communicator, no_op
from rankwise.diagnostics.data import Buffers
from rankwise.distributed.group import Group
from rankwise.errors import InputError


def _sibling_groups(group: dist.ProcessGroup) -> list[list[int]]:
    """The members of every rank's `group`. Groups can be made only by all ranks together, in one order."""
    members = Group(dist.new_group(backend="gloo")).all_gather_object(tuple(dist.get_process_group_ranks(group)))
    return [list(ranks) for ranks in sorted(set(members))]


def tensor_parallel_group(group: dist.ProcessGroup, device: torch.device) -> Any:
    """Build the group as vLLM's `initialize_model_parallel` does. Only one named "tp" gets its custom all-reduce."""
    if current_platform.device_type != device.type:
        raise InputError(
            f"vLLM runs on {current_platform.device_type or 'no device'} here, and --device is {device.type}. "
            "Make the two equal; VLLM_TARGET_DEVICE=cpu puts vLLM on the CPU."
        )
    backend, local_rank = current_platform.dist_backend, device.index or 0
    # Its CPU build shares memory among ranks that have the same identifier, and fails without one.
    job = Group(dist.new_group(backend="gloo")).broadcast_object(secrets.token_hex(8))
    os.environ["VLLM_DIST_IDENT"] = f"{job}-{socket.gethostname()}"
    parallel_state.init_distributed_environment(
        dist.get_world_size(), dist.get_rank(), local_rank=local_rank, backend=backend
    )
    coordinator = parallel_state.init_model_parallel_group(_sibling_groups(group), local_rank, backend, group_name="tp")
    coordinator.dtypes = (torch.bfloat16, torch.float16, torch.float32)  # those of a model's activations
    return coordinator


class PyNccl(Communicator):
    library = "pynccl"
    collectives = ("all_reduce", "reduce_scatter", "all_gather", "broadcast", "send")

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        super().__init__(group, device)
        if device.type != "cuda" or self.world == 1:
            raise InputError("The pynccl communicator needs --device cuda and groups of 2 ranks or more, a GPU each.")
        host_group, _ = dist.new_subgroups_by_enumeration(_sibling_groups(group), backend="gloo")
        self._nccl = PyNcclCommunicator(host_group, device)
        if self._nccl.disabled:  # It would return from every call having done nothing.
            raise InputError("vLLM has disabled pynccl. Unset VLLM_DISABLE_PYNCCL, and see that it can load NCCL.")

    def bind(self, buffers: Buffers) -> BoundCall:
        case, source, target, nccl = buffers.case, buffers.input, buffers.output, self._nccl
        match case.collective:
            case "all_reduce":
                return partial(nccl.all_reduce, source, target, op=REDUCE_OPS[case.op])
            case "reduce_scatter":
                return partial(nccl.reduce_scatter, target, source, op=REDUCE_OPS[case.op])
            case "all_gather":
                return partial(nccl.all_gather, target, source)
            case "broadcast":
                return partial(nccl.broadcast, source, case.root)
        if self.rank == case.root:
            return partial(nccl.send, source, case.peer)
        return partial(nccl.recv, target, case.root) if self.rank == case.peer else no_op
