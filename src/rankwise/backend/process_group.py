"""The process group that torch.distributed calls. It checks arguments, and hands a `Call` to `Routes`."""

# torch's stubs give each method several forms and other names for its parameters.
# mypy: disable-error-code="override, assignment"

import os
import sys
import weakref
from collections.abc import Sequence
from datetime import timedelta
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rankwise import _compat
from rankwise._compat import c10d, increment_version
from rankwise.backend import NAME
from rankwise.backend.calls import Kind, Parts, Place, as_list, make_call
from rankwise.backend.rendezvous import Rendezvous
from rankwise.backend.routes import Routes
from rankwise.backend.shm.fastpath import make_fast_paths
from rankwise.backend.work import Work, refuse_forked_child
from rankwise.errors import InputError, UnsupportedError
from rankwise.limits import raise_open_file_limit

# Plain integers: looking up an enum member costs as much as a call.
ALL_REDUCE, REDUCE, REDUCE_SCATTER, ALL_GATHER, BROADCAST, GATHER, SCATTER, ALL_TO_ALL, BARRIER = map(int, Kind)
_NOTHING = torch.empty(1, dtype=torch.uint8, device="cpu")
_REDUCING, _COPYING = c10d.ReduceOptions(), c10d.BroadcastOptions()  # defaults: SUM, root 0, asynchronous


def transport(group: dist.ProcessGroup | None = None) -> str:
    """What carries the group's tensors, such as "shared memory" or "gloo". Works for any backend."""
    group = group or dist.group.WORLD
    return group.routes.name if isinstance(group, ProcessGroupRankwise) else str(dist.get_backend(group))


def check_cuda_calls() -> None:
    """Raise unless this rank's CUDA calls so far, on all groups, match their peers'. NCCL's are compared late."""
    ours = [group for group in _compat.process_groups() if isinstance(group, ProcessGroupRankwise)]
    for check in [check for group in ours for check in group.routes.start_checks()]:
        check.wait()


class ProcessGroupRankwise(dist.ProcessGroup):
    """Calls increment the version counters of the same outputs as Gloo's, so that autograd sees those writes.

    Counting any others would break programs that run on Gloo. The fast path has the same rule.
    """

    forked = False  # this is the copy in a rank's forked child

    def __init__(self, store: dist.Store, rank: int, ranks: Sequence[int], timeout: timedelta) -> None:
        if getattr(dist.group.WORLD, "forked", False):
            refuse_forked_child()
        raise_open_file_limit()
        super().__init__(rank, len(ranks))  # type: ignore[call-arg]
        self._store, self._rank, self._size = store, rank, len(ranks)
        self.routes = Routes(Rendezvous(store, rank, ranks, timeout))
        # torch keeps a group's name and device types on a C++ backend, and DDP asks for one.
        for device in ("cpu", "cuda"):
            self._register_backend(torch.device(device), self.BackendType.GLOO, self.routes.gloo)
        self._set_default_backend(self.BackendType.GLOO)
        self.oversubscribed = getattr(self.routes.cpu_transport, "oversubscribed", False)
        self._fast_path, self._try_send, self._try_recv = make_fast_paths(
            self.routes.cpu_transport, self.routes.sequencer, self.routes.headers.entries
        )
        self._finished = Work([])
        self._close = weakref.finalize(self, _close, self.routes)
        # A child never frees the group: the destructors of Gloo and the store would take down what the parent uses.
        # The reference is taken before the fork, since any earlier handler in the child may start a collection.
        reference = weakref.ref(self)
        held: list[object] = []
        os.register_at_fork(
            before=lambda: held.append(reference()),
            after_in_parent=held.pop,
            after_in_child=partial(self._after_fork, reference),
        )

    def allreduce(self, tensors: list[Tensor] | Tensor, opts: Any = _REDUCING) -> dist.Work:
        (tensor,) = tensors = tensors if isinstance(tensors, list) else [tensors]
        if self._fast_path(ALL_REDUCE, opts, tensor, tensor):
            return self._finished
        if not hasattr(opts, "reduceOp"):  # torch's short form, `group.allreduce(tensor, op)`
            opts = SimpleNamespace(reduceOp=opts, asyncOp=True)
        call = make_call(ALL_REDUCE, tensor.dtype, hash(opts.reduceOp), 0, _place(tensor))
        return self.routes.start(call, tensor, tensor, opts.asyncOp, tensors)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = _COPYING) -> dist.Work:
        if self._fast_path(ALL_GATHER, opts, output, input):
            return self._finished
        self._check_flat("all_gather", output, input)
        increment_version([output])
        call = make_call(ALL_GATHER, input.dtype, 0, 0, _place(input))
        return self.routes.start(call, output, input, opts.asyncOp, [output])

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = _REDUCING) -> dist.Work:
        if self._fast_path(REDUCE_SCATTER, opts, output, input):
            return self._finished
        self._check_flat("reduce_scatter", input, output)
        increment_version([output])
        call = make_call(REDUCE_SCATTER, input.dtype, hash(opts.reduceOp), 0, _place(input))
        return self.routes.start(call, output, input, opts.asyncOp, [output])

    def broadcast(self, tensors: list[Tensor] | Tensor, opts: Any = _COPYING) -> dist.Work:
        if not isinstance(tensors, list):  # torch's short form, `group.broadcast(tensor, root)`
            tensors, opts = [tensors], SimpleNamespace(rootRank=opts, asyncOp=True)
        (tensor,) = tensors
        if self._fast_path(BROADCAST, opts, tensor, tensor):
            return self._finished
        call = make_call(BROADCAST, tensor.dtype, 0, self._valid_rank(opts.rootRank), _place(tensor))
        return self.routes.start(call, tensor, tensor, opts.asyncOp, tensors)

    def reduce(self, tensors: list[Tensor], opts: Any = _REDUCING) -> dist.Work:
        (tensor,) = tensors
        if self._fast_path(REDUCE, opts, tensor, tensor):
            return self._finished
        call = make_call(REDUCE, tensor.dtype, hash(opts.reduceOp), self._valid_rank(opts.rootRank), _place(tensor))
        return self.routes.start(call, tensor, tensor, opts.asyncOp, tensors)

    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = _COPYING) -> dist.Work:
        (parts,), (tensor,) = outputs, inputs
        if self._fast_path(ALL_GATHER, opts, parts, tensor):
            return self._finished
        call = make_call(ALL_GATHER, tensor.dtype, 0, 0, _place(tensor))
        increment_version(parts)
        return self.routes.start(call, self._per_rank("all_gather", parts, tensor), tensor, opts.asyncOp, parts)

    def reduce_scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any = _REDUCING) -> dist.Work:
        (tensor,), (parts,) = outputs, inputs
        if self._fast_path(REDUCE_SCATTER, opts, tensor, parts):
            return self._finished
        call = make_call(REDUCE_SCATTER, tensor.dtype, hash(opts.reduceOp), 0, _place(tensor))
        increment_version([tensor])
        return self.routes.start(call, tensor, self._per_rank("reduce_scatter", parts, tensor), opts.asyncOp, outputs)

    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = _COPYING) -> dist.Work:
        if self._fast_path(GATHER, opts, outputs[0] if outputs else [], inputs[0]):
            return self._finished
        (tensor,), root = inputs, self._valid_rank(opts.rootRank)
        parts = self._per_rank("gather", outputs[0], tensor) if root == self._rank else []
        call = make_call(GATHER, tensor.dtype, 0, root, _place(tensor))
        increment_version(parts)
        return self.routes.start(call, parts, tensor, opts.asyncOp, parts)

    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any = _COPYING) -> dist.Work:
        if self._fast_path(SCATTER, opts, outputs[0], inputs[0] if inputs else []):
            return self._finished
        (tensor,), root = outputs, self._valid_rank(opts.rootRank)
        parts = self._per_rank("scatter", inputs[0], tensor) if root == self._rank else []
        call = make_call(SCATTER, tensor.dtype, 0, root, _place(tensor))
        return self.routes.start(call, tensor, parts, opts.asyncOp, outputs)

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = _COPYING) -> dist.Work:
        if self._fast_path(ALL_TO_ALL, opts, outputs, inputs):
            return self._finished
        outputs, inputs = (self._per_rank("all_to_all", parts, inputs[0]) for parts in (outputs, inputs))
        call = make_call(ALL_TO_ALL, inputs[0].dtype, 0, 0, _place(inputs[0]))
        increment_version(outputs)
        return self.routes.start(call, outputs, inputs, opts.asyncOp, outputs)

    def all_to_all_single(
        self, output: Tensor, input: Tensor, output_rows: list[int], input_rows: list[int], opts: Any = _COPYING
    ) -> dist.Work:
        shape = input.shape
        even = not (output_rows or input_rows) and shape and shape == output.shape and shape[0] % self._size == 0
        if even and self._fast_path(ALL_TO_ALL, opts, output, input):
            return self._finished
        _check_alike("all_to_all", output, input)
        call = make_call(ALL_TO_ALL, input.dtype, 0, 0, _place(input))
        sides = self._split_rows(output, output_rows), self._split_rows(input, input_rows)
        return self.routes.start(call, *sides, opts.asyncOp, [output])

    def barrier(self, opts: Any = None) -> dist.Work:
        asynchronous = opts is None or opts.asyncOp
        limited = not asynchronous and opts.timeout > timedelta()
        work = self.routes.start(make_call(BARRIER, torch.uint8), _NOTHING, _NOTHING, asynchronous or limited, [])
        if limited:
            work.wait(opts.timeout)
        return work

    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any = _REDUCING) -> dist.Work:
        return self._coalesce(ALL_REDUCE, hash(opts.reduceOp), tensors, tensors, opts)

    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = _COPYING
    ) -> dist.Work:
        for output, input in zip(outputs, inputs, strict=True):
            self._check_flat("all_gather", output, input)
        return self._coalesce(ALL_GATHER, 0, outputs, inputs, opts)

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = _REDUCING
    ) -> dist.Work:
        for output, input in zip(outputs, inputs, strict=True):
            self._check_flat("reduce_scatter", input, output)
        return self._coalesce(REDUCE_SCATTER, hash(opts.reduceOp), outputs, inputs, opts)

    def allgather_coalesced(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = _COPYING) -> dist.Work:
        by_input = zip(zip(*outputs, strict=True), inputs, strict=True)  # torch gives the outputs by rank
        lists = [self._per_rank("all_gather", parts, tensor) for parts, tensor in by_input]
        return self._coalesce(ALL_GATHER, 0, lists, inputs, opts)

    # The names that torch used before 2.13.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    alltoall_base = all_to_all_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced

    def send(self, tensors: list[Tensor], peer: int, tag: int = 0) -> dist.Work:
        (tensor,) = tensors
        return self._try_send(tensor, self._valid_rank(peer), tag) or self.routes.send(tensor, peer, tag)

    def recv(self, tensors: list[Tensor], peer: int, tag: int = 0) -> dist.Work:
        (tensor,) = tensors
        return self._try_recv(tensor, self._valid_rank(peer), tag) or self.routes.recv(tensor, peer, tag)

    def recv_anysource(self, tensors: list[Tensor], tag: int = 0) -> dist.Work:
        (tensor,) = tensors
        return self.routes.recv(tensor, None, tag)

    def rank(self) -> int:
        """torch.distributed asks in every send, gather and scatter, and the base class takes 0.8 µs to answer."""
        return self._rank

    def getBackendName(self) -> str:
        return NAME

    def get_group_store(self) -> dist.Store:
        return self._store

    def set_timeout(self, timeout: timedelta) -> None:
        _compat.set_backend_timeout(self.routes.gloo, timeout)

    def shutdown(self) -> None:
        self._close()

    def abort(self) -> None:
        self.routes.close(abort=True)

    @staticmethod
    def _after_fork(reference: "weakref.ref[ProcessGroupRankwise]") -> None:
        """A forked child shares the rank's memory and sockets, so peers would take its calls for the rank's."""
        if (self := reference()) is None:
            return
        self.forked = True
        self._fast_path = self._try_send = self._try_recv = refuse_forked_child
        vars(self.routes).update(dict.fromkeys(("start", "send", "recv"), refuse_forked_child))

    def _coalesce(self, kind: int, op: int, outputs: Sequence[Parts], inputs: list[Tensor], opts: Any) -> dist.Work:
        """Calls run in order and a failure is final, so the last one's handle stands for them all."""
        result = [tensor for parts in outputs for tensor in as_list(parts)]
        last = len(inputs) - 1
        calls = [make_call(kind, input.dtype, op, 0, _place(input), last - index) for index, input in enumerate(inputs)]
        if kind != ALL_REDUCE:
            increment_version(result)
        work: dist.Work = Work(result)
        for call, output, input in zip(calls, outputs, inputs, strict=True):
            work = self.routes.start(call, output, input, opts.asyncOp, result)
        return work

    def _valid_rank(self, rank: int) -> int:
        if not 0 <= rank < self._size:
            raise InputError(f"There is no rank {rank} in this group of {self._size}. Use 0 to {self._size - 1}.")
        return rank

    def _check_flat(self, name: str, whole: Tensor, part: Tensor) -> None:
        _check_alike(name, whole, part)
        if whole.numel() != part.numel() * self._size:
            raise InputError(
                f"{name} over {self._size} ranks with parts of {part.numel()} elements "
                f"needs a whole of {part.numel() * self._size}, not {whole.numel()}."
            )

    def _per_rank(self, name: str, parts: Sequence[Tensor], like: Tensor) -> list[Tensor]:
        if len(parts) != self._size:
            raise InputError(f"{name} needs a list of {self._size} tensors, one for each rank, not {len(parts)}.")
        for part in parts:
            _check_alike(name, part, like)
        return list(parts)

    def _split_rows(self, tensor: Tensor, rows: list[int]) -> Parts:
        held = tensor.shape[0] if tensor.dim() else 1
        if not rows and held % self._size == 0:
            return tensor
        if len(rows) != self._size or sum(rows) != held or min(rows) < 0:
            wanted = f"parts of {list(rows)} rows" if rows else "equal parts"
            raise InputError(f"all_to_all cannot split {held} rows into {wanted}, one for each of {self._size} ranks.")
        return list(tensor.detach().split_with_sizes(rows))


def _place(tensor: Tensor) -> int:
    """Whether it is a dense CPU tensor, a CUDA one or a sparse one."""
    if tensor.is_sparse:
        return Place.SPARSE
    if tensor.is_cpu:
        return 0
    if tensor.is_cuda:
        return Place.CUDA
    raise UnsupportedError(f"rankwise carries CPU and CUDA tensors, and this one is on {tensor.device}.")


def _check_alike(name: str, first: Tensor, second: Tensor) -> None:
    if first.dtype != second.dtype or first.is_cpu != second.is_cpu:
        raise InputError(
            f"{name} needs tensors of one dtype on one device, "
            f"not {first.dtype} on {first.device} and {second.dtype} on {second.device}."
        )


def _close(routes: Routes) -> None:
    """A rank that is exiting with an exception aborts. Any other first finishes its pending calls."""
    error = sys.exception() or (None if hasattr(sys, "ps1") else getattr(sys, "last_value", None))
    routes.close(abort=error is not None and not (isinstance(error, SystemExit) and not error.code))
