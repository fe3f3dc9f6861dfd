"""What the commands call collectives on: a torch.distributed group, an adapter, or a user's own object."""

import importlib
import os
import sys
from collections.abc import Callable, Collection
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from rankwise import _compat
from rankwise.backend.process_group import transport
from rankwise.diagnostics.collectives import BETWEEN_TWO, COLLECTIVES, Case
from rankwise.diagnostics.data import Buffers
from rankwise.diagnostics.names import DTYPES, OPS
from rankwise.errors import InputError
from rankwise.tables import dtype_name

NOTHING = "nothing"
ADAPTERS = {
    "deepspeed": "rankwise.diagnostics.adapters.deepspeed:DeepSpeed",
    "mpi": "rankwise.diagnostics.adapters.mpi:Mpi",
    NOTHING: "rankwise.diagnostics.adapters.nothing:Nothing",
    "pynccl": "rankwise.diagnostics.adapters.vllm:PyNccl",
    "vllm": "rankwise.diagnostics.adapters.vllm:tensor_parallel_group",
}
REDUCE_OPS = {op: getattr(dist.ReduceOp, "PRODUCT" if op == "prod" else op.upper()) for op in OPS}

BoundCall = Callable[[], Any]


class MalformedResult(NamedTuple):
    """A communicator returned something of the wrong type, shape, dtype or device."""

    got: str
    wanted: str


class Communicator:
    """Turns a case into a call. Arguments are bound beforehand, so that a timing includes no wrapper."""

    library: str  # the transport, where it is the same for every case
    collectives: Collection[str] = COLLECTIVES
    ops: Collection[str] = OPS
    dtypes: Collection[torch.dtype] = tuple(DTYPES.values())

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        self.group, self.device = group, device
        self.rank, self.world = dist.get_rank(group), dist.get_world_size(group)

    def supports(self, case: Case) -> bool:
        return case.collective in self.collectives and case.op in self.ops and case.dtype in self.dtypes

    def transport(self, case: Case) -> str:
        return self.library

    def bind(self, buffers: Buffers) -> BoundCall:
        """Return the call. If the case is asynchronous it may return something to `wait()` for."""
        raise NotImplementedError

    def result(self, buffers: Buffers, returned: Any) -> torch.Tensor | MalformedResult:
        """The [blocks, count] output of a finished call on a rank that receives one."""
        return buffers.output.view(-1, buffers.case.count)

    def close(self) -> None:
        """Called on every rank once all communicators are done with, and only if all went well."""


class Torch(Communicator):
    """Any torch.distributed backend, through the public functions."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        super().__init__(group, device)
        self._is_gloo = dist.get_backend(group) == "gloo"
        if self._is_gloo and device.type == "cuda":  # Its send and recv take any pointer to be host memory.
            self.collectives = [name for name in COLLECTIVES if name not in BETWEEN_TWO]

    def supports(self, case: Case) -> bool:
        averages_integers = case.op == "avg" and not case.dtype.is_floating_point
        return super().supports(case) and not (self._is_gloo and averages_integers)

    def transport(self, case: Case) -> str:
        return transport(self.group)

    def bind(self, buffers: Buffers) -> BoundCall:
        case, source, target = buffers.case, buffers.input, buffers.output
        op, common = REDUCE_OPS[case.op], (self.group, case.asynchronous)
        root = dist.get_global_rank(self.group, case.root)
        match case.collective:
            case "all_reduce":
                return partial(dist.all_reduce, source, op, *common)
            case "reduce":
                return partial(dist.reduce, source, root, op, *common)
            case "broadcast":
                return partial(dist.broadcast, source, root, *common)
            case "reduce_scatter":
                return partial(_compat.reduce_scatter_single, target, source, op, *common)
            case "all_gather":
                return partial(_compat.all_gather_single, target, source, *common)
            case "gather":
                return partial(dist.gather, source, self._parts_at_root(case, target), root, *common)
            case "scatter":
                return partial(dist.scatter, target, self._parts_at_root(case, source), root, *common)
            case "all_to_all":
                return partial(dist.all_to_all_single, target, source, None, None, *common)
            case "send" if self.rank == case.root:
                return partial(dist.send, source, dist.get_global_rank(self.group, case.peer), self.group)
            case "send":
                return partial(dist.recv, target, root, self.group) if self.rank == case.peer else no_op
            case "sendrecv":
                return self._ring(source, target)
        return partial(dist.barrier, *common)

    def _parts_at_root(self, case: Case, flat: torch.Tensor) -> list[torch.Tensor] | None:
        return list(flat.chunk(self.world)) if self.rank == case.root else None

    def _ring(self, source: torch.Tensor, target: torch.Tensor) -> BoundCall:
        transfers = [
            dist.P2POp(dist.isend, source, group=self.group, group_peer=(self.rank + 1) % self.world),
            dist.P2POp(dist.irecv, target, group=self.group, group_peer=(self.rank - 1) % self.world),
        ]

        def exchange() -> None:
            for work in dist.batch_isend_irecv(transfers):
                work.wait()

        return exchange


class Plugin(Communicator):
    """An object whose methods return new tensors. The signatures are those of vLLM's GroupCoordinator."""

    ops = ("sum",)

    def __init__(self, group: dist.ProcessGroup, device: torch.device, target: Any) -> None:
        super().__init__(group, device)
        self._target, self.library = target, type(target).__name__
        self.dtypes = getattr(target, "dtypes", self.dtypes)
        methods = {name: (name, "recv") if name == "send" else (name,) for name in COLLECTIVES if name != "sendrecv"}
        self.collectives = [name for name in methods if all(hasattr(target, method) for method in methods[name])]

    def bind(self, buffers: Buffers) -> BoundCall:
        case, method = buffers.case, getattr(self._target, buffers.case.collective)
        source = buffers.input.view(case.input_shape(self.world))
        if case.collective == "send" and self.rank != case.root:
            receive = partial(self._target.recv, source.shape, case.dtype, case.root)
            return receive if self.rank == case.peer else no_op
        arguments: dict[str, tuple[Any, ...]] = {
            "all_gather": (source, case.dim),
            "reduce_scatter": (source, case.dim),
            "gather": (source, case.root, case.dim),
            "send": (source, case.peer),
            "barrier": (),
        }
        return partial(method, *arguments.get(case.collective, (source, case.root) if case.entry.rooted else (source,)))

    def result(self, buffers: Buffers, returned: Any) -> torch.Tensor | MalformedResult:
        case = buffers.case
        wanted = (case.joined_shape(self.world if case.entry.gathers else 1), case.dtype, buffers.output.device)
        if not isinstance(returned, torch.Tensor):
            return MalformedResult(type(returned).__name__, _describe(*wanted))
        if (got := (returned.shape, returned.dtype, returned.device)) != wanted:
            return MalformedResult(_describe(*got), _describe(*wanted))
        return case.split(returned.detach())


def _describe(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> str:
    return f"{dtype_name(dtype)} {list(shape)} on {device}"


def no_op() -> None:
    """The call of a rank that is neither end of a send."""


def names_a_communicator(name: str) -> bool:
    return name in ADAPTERS or ":" in name


def make_communicator(name: str, group: dist.ProcessGroup, device: torch.device) -> Communicator:
    """Import and build an adapter or a `module:factory`. Do it in the ranks: a library may not survive a fork."""
    factory = _import_factory(name)
    try:
        made = factory(group, device) if name in ADAPTERS else factory(group)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"The communicator {name} could not be made: {summary(error)}.") from error
    if isinstance(made, Communicator):
        return made
    if isinstance(made, dist.ProcessGroup):
        return Torch(made, device)
    if not (hasattr(made, "all_reduce") and hasattr(made, "all_gather")):
        raise InputError(
            f"The factory {name} returned a {type(made).__name__}. "
            "It must return an object with all_reduce(x) and all_gather(x, dim)."
        )
    return Plugin(group, device, made)


def _import_factory(name: str) -> Callable[..., Any]:
    module, _, attribute = ADAPTERS.get(name, name).partition(":")
    if not (module and attribute):
        raise InputError(f"The communicator {name!r} is unknown. Use module:factory, or one of {', '.join(ADAPTERS)}.")
    if name not in ADAPTERS and os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        return attrgetter(attribute)(importlib.import_module(module))
    except Exception as error:
        remedy = "Install its package on every host" if name in ADAPTERS else "It must be installed or in this folder"
        raise InputError(f"The communicator {name} does not import: {summary(error)}. {remedy}.") from error


def summary(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0].rstrip(".")
    return f"{type(error).__name__}: {first_line}"
