"""What a transport of CUDA tensors provides, and those that use a plain copy, host memory and NCCL."""

from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from rankwise import _compat
from rankwise._compat import c10d
from rankwise.backend.calls import Call, Kind, Parts, Reduction, as_list, make_call, map_parts, pack, unpack
from rankwise.backend.cuda.bootstrap import Bootstrap
from rankwise.backend.cuda.device import Device
from rankwise.backend.primitives import as_bytes, copy_unless_in_place, reduce_in_order, run_as_primitives, untracked

_FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
_INTEGERS = (torch.int8, torch.uint8, torch.int32, torch.int64)
_NATIVE = {
    Reduction.SUM: _FLOATS + _INTEGERS,
    Reduction.PRODUCT: _FLOATS + _INTEGERS,
    Reduction.AVG: _FLOATS,
    Reduction.MIN: _FLOATS + _INTEGERS,
    Reduction.MAX: _FLOATS + _INTEGERS,
}
_DROP_NAN = (Reduction.MIN, Reduction.MAX)


class Transfer(NamedTuple):
    is_send: bool
    tensor: Tensor
    peer: int


class CudaTransport:
    name: str
    waits_for_peers = True  # on the host, so that an asynchronous call needs another thread

    def collective(self, call: Call, output: Parts, input: Parts) -> None:
        """Queue the call on the current stream. Its tensors are contiguous."""
        raise NotImplementedError

    def abort(self) -> None:
        """Stop what is queued, if that can be done. Callable from any thread."""

    def close(self) -> None:
        """Release everything. What was queued has finished."""


class SingleRank(CudaTransport):
    """For a group of one rank."""

    name = "device copies"
    waits_for_peers = False

    def collective(self, call: Call, output: Parts, input: Parts) -> None:
        (target,), (source,) = as_list(untracked(output)), as_list(untracked(input))
        copy_unless_in_place(target.view(-1), source.view(-1))


class ThroughHost(CudaTransport):
    """The last resort. It makes the host wait for the GPU."""

    name = "host memory"

    def __init__(self, device: Device, bootstrap: Bootstrap) -> None:
        self._device, self._bootstrap = device, bootstrap

    def collective(self, call: Call, output: Parts, input: Parts) -> None:
        on_host = partial(torch.empty_like, device="cpu", memory_format=torch.contiguous_format)
        host_input = map_parts(on_host, input)
        host_output = host_input if output is input else map_parts(on_host, output)
        _copy(host_input, input)
        self._device.current_stream().synchronize()
        self._bootstrap.collective(call, host_output, host_input)
        _copy(output, host_output)


def _copy(targets: Parts, sources: Parts) -> None:
    for target, source in zip(as_list(untracked(targets)), as_list(sources), strict=True):
        target.copy_(source)


class Nccl(CudaTransport):
    """For ranks that each have a GPU. It has one communicator. What NCCL lacks is reduced here.

    Which NCCL call is made depends only on what the headers cover, never on a rank's choice of list or tensor.
    """

    name = "NCCL"
    waits_for_peers = False

    def __init__(self, device: Device, bootstrap: Bootstrap) -> None:
        self._rank, self._size = bootstrap.rank, bootstrap.size
        store = dist.PrefixStore("nccl", bootstrap.store)
        self._backend = device.new_nccl(store, bootstrap.rank, bootstrap.ranks, bootstrap.host.watchdog.timeout)
        self._options: dict[int, Any] = {}  # by opcode
        first = torch.zeros(1, device=device.place)  # the first call makes the communicator, and waits for every rank
        self.collective(make_call(Kind.ALL_REDUCE, first.dtype), first, first)

    def launch(self, call: Call, output: Parts, input: Parts) -> Any:
        """NCCL's work, if one of its calls on these contiguous tensors is all that it takes. Otherwise None."""
        return None if _loses_nan(call) else self._launch(call, output, input)

    def collective(self, call: Call, output: Parts, input: Parts) -> None:
        if not _loses_nan(call):
            self._run(call, output, input)
            return
        # A second reduction, of a byte for each element, finds where any rank had a NaN.
        sent = map_parts(lambda part: part.isnan().view(torch.uint8), input)
        found = sent if input is output else map_parts(partial(torch.empty_like, dtype=torch.uint8), output)
        self._run(call, output, input)
        self._run(make_call(call.kind, torch.uint8, Reduction.MAX, call.root), found, sent)
        if call.kind != Kind.REDUCE or call.root == self._rank:
            assert isinstance(output, Tensor) and isinstance(found, Tensor)
            output.data.masked_fill_(found.view(torch.bool), torch.nan)

    def exchange(self, transfers: list[Transfer]) -> None:
        """Sends and receives as one NCCL group call, so that they may cross."""
        packed = [(each, pack(each.tensor)) for each in transfers if each.tensor.numel()]
        if not packed:
            return
        _compat.start_coalescing(self._backend)
        for each, tensor in packed:
            (self._backend.send if each.is_send else self._backend.recv)([as_bytes(tensor)], each.peer, 0)
        _compat.end_coalescing(self._backend).wait()
        for each, tensor in packed:
            if not each.is_send:
                unpack(each.tensor, tensor)

    def _run(self, call: Call, output: Parts, input: Parts) -> None:
        if (work := self._launch(call, output, input)) is None:
            run_as_primitives(self, call, output, input, self._rank, self._size)
        else:
            work.wait()

    def _launch(self, call: Call, output: Parts, input: Parts) -> Any:
        if isinstance(output, list) or isinstance(input, list) or not output.numel():
            return None
        kind, backend = call.kind, self._backend
        if kind == Kind.ALL_GATHER and self._is_apart_or_in_place(output, input):
            return _compat.all_gather_base(backend, as_bytes(output), as_bytes(input))
        if kind == Kind.BROADCAST:
            return backend.broadcast([as_bytes(output)], self._options_for(call, c10d.BroadcastOptions))
        if call.dtype not in _NATIVE.get(call.op, ()):
            return None
        if kind == Kind.ALL_REDUCE:
            return backend.allreduce([output.data], self._options_for(call, c10d.AllreduceOptions))
        if kind == Kind.REDUCE_SCATTER and self._is_apart_or_in_place(input, output):
            options = self._options_for(call, c10d.ReduceScatterOptions)
            return _compat.reduce_scatter_base(backend, output.data.view(-1), input.data.view(-1), options)
        if kind == Kind.REDUCE:
            return backend.reduce([output.data], self._options_for(call, c10d.ReduceOptions))
        return None

    def _is_apart_or_in_place(self, whole: Tensor, part: Tensor) -> bool:
        offset, nbytes = part.data_ptr() - whole.data_ptr(), part.nbytes
        return offset == self._rank * nbytes or not -nbytes < offset < self._size * nbytes

    def _options_for(self, call: Call, make: type) -> Any:
        if (options := self._options.get(call.opcode)) is None:
            options = self._options[call.opcode] = _reducing(make(), call.op) if call.reduces else make()
            if call.kind in (Kind.REDUCE, Kind.BROADCAST):
                options.rootRank = call.root
        return options

    def reduce_scatter_v(self, op: Reduction, output: Tensor, sends: list[Tensor]) -> None:
        if not any(map(len, sends)):
            return
        if output.dtype in _NATIVE.get(op, ()) and _are_equally_long(sends):
            whole = _joined(sends)
            options = _reducing(c10d.ReduceScatterOptions(), op)
            _compat.reduce_scatter_base(
                self._backend, output, torch.cat(sends) if whole is None else whole, options
            ).wait()
            return
        terms = list(output.new_empty(self._size, len(output)))
        self.all_to_all_v([as_bytes(term) for term in terms], [as_bytes(part) for part in sends])
        reduce_in_order(op, output, terms, self._size)

    def all_gather_v(self, receives: list[Tensor], own: Tensor) -> None:
        if not _are_equally_long(receives):
            self.all_to_all_v(receives, [own] * self._size)
        elif len(own):
            whole = _joined(receives)
            whole = own.new_empty(self._size * len(own)) if whole is None else whole
            _compat.all_gather_base(self._backend, whole, own).wait()
            for part, gathered in zip(receives, whole.view(self._size, -1), strict=True):
                copy_unless_in_place(part, gathered)

    def all_to_all_v(self, receives: list[Tensor], sends: list[Tensor]) -> None:
        copy_unless_in_place(receives[self._rank], sends[self._rank])
        receives, sends = list(receives), list(sends)
        receives[self._rank] = sends[self._rank] = sends[self._rank][:0]
        self._backend.alltoall(receives, sends).wait()

    def abort(self) -> None:
        self._backend.abort()

    def close(self) -> None:
        self._backend.shutdown()


def _reducing(options: Any, op: Reduction) -> Any:
    options.reduceOp = getattr(dist.ReduceOp, op.name)
    return options


def _loses_nan(call: Call) -> bool:
    return call.op in _DROP_NAN and call.dtype.is_floating_point


def _are_equally_long(parts: list[Tensor]) -> bool:
    return len(set(map(len, parts))) == 1


def _joined(parts: list[Tensor]) -> Tensor | None:
    """One view of equally long parts, if they lie end to end in one storage."""
    first = parts[0]
    for index, part in enumerate(parts):
        same_storage = part.untyped_storage().data_ptr() == first.untyped_storage().data_ptr()
        if not same_storage or part.data_ptr() != first.data_ptr() + index * first.nbytes:
            return None
    return first.as_strided((len(parts) * len(first),), (1,))
