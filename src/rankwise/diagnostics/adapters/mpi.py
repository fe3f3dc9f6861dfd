"""MPI through mpi4py, at its best: in place, on raw buffers, with nothing but the library's own call left to time."""

from functools import partial
from typing import Any

import mpi4py
import torch
import torch.distributed as dist

from rankwise.diagnostics.collectives import Case
from rankwise.diagnostics.communicators import BoundCall, Communicator, no_op
from rankwise.diagnostics.data import Buffers
from rankwise.errors import InputError

mpi4py.rc.thread_level = "serialized"  # The default, "multiple", makes MPI take locks that we do not need.
mpi4py.rc.finalize = False  # At the exit of a rank that has failed, it would wait for ever for the others.
from mpi4py import MPI  # noqa: E402

_OPS = {"sum": MPI.SUM, "prod": MPI.PROD, "min": MPI.MIN, "max": MPI.MAX}
_TYPES = {
    torch.float32: MPI.FLOAT,
    torch.float64: MPI.DOUBLE,
    torch.uint8: MPI.UINT8_T,
    torch.int8: MPI.INT8_T,
    torch.int32: MPI.INT32_T,
    torch.int64: MPI.INT64_T,
}


class Mpi(Communicator):
    ops = tuple(_OPS)

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        super().__init__(group, device)
        if device.type != "cpu":
            raise InputError("The mpi communicator takes CPU tensors only, as MPI knows no streams. Use --device cpu.")
        if MPI.COMM_WORLD.size != dist.get_world_size():
            raise InputError(
                f"MPI sees {MPI.COMM_WORLD.size} of the {dist.get_world_size()} ranks. "
                "Start them with mpirun or srun, or with --ranks and no other launcher."
            )
        vendor, version = MPI.get_vendor()
        self.library = f"{vendor} {'.'.join(map(str, version))}"
        self._comm = MPI.COMM_WORLD.Split(dist.get_global_rank(group, 0), self.rank)

    def supports(self, case: Case) -> bool:
        return super().supports(case) and (case.dtype in _TYPES or not case.entry.reduces)

    def close(self) -> None:
        if not MPI.Is_finalized():
            MPI.Finalize()

    def bind(self, buffers: Buffers) -> BoundCall:
        case, comm, op = buffers.case, self._comm, _OPS[buffers.case.op]
        source, target, at_root = _message(buffers.input), _message(buffers.output), self.rank == case.root
        match case.collective:
            case "all_reduce":
                return partial(comm.Allreduce, MPI.IN_PLACE, target, op)
            case "reduce":
                return partial(
                    comm.Reduce, MPI.IN_PLACE if at_root else source, target if at_root else None, op, case.root
                )
            case "broadcast":
                return partial(comm.Bcast, source, case.root)
            case "reduce_scatter":
                return partial(comm.Reduce_scatter, source, target, [case.count] * self.world, op)
            case "all_gather":
                return partial(comm.Allgather, MPI.IN_PLACE if case.in_place else source, target)
            case "gather":
                return partial(comm.Gather, source, target, case.root)
            case "scatter":
                return partial(comm.Scatter, source, target, case.root)
            case "all_to_all":
                return partial(comm.Alltoall, source, target)
            case "send" if at_root:
                return partial(comm.Send, source, case.peer)
            case "send":
                return partial(comm.Recv, target, case.root) if self.rank == case.peer else no_op
            case "sendrecv":
                after, before = (self.rank + 1) % self.world, (self.rank - 1) % self.world
                return partial(comm.Sendrecv, source, after, 0, target, before)
        return comm.Barrier


def _message(tensor: torch.Tensor) -> list[Any]:
    """MPI has no 16-bit floats, but copies them as well as any other 16 bits."""
    return [MPI.buffer.fromaddress(tensor.data_ptr(), tensor.nbytes), _TYPES.get(tensor.dtype, MPI.INT16_T)]
