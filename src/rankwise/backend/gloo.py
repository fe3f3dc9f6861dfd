"""The transport that works anywhere: pairwise Gloo messages, with sums done here.

Gloo's own collectives lack dtypes, lose NaNs, round at every hop and cannot say which peer failed.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import reduce

import torch
import torch.distributed as dist
from torch import Tensor

from rankwise.backend.calls import Call, Kind, Op, Parts, split_by_peer
from rankwise.backend.errors import CollectiveError, DeadRankError, StalledRankError
from rankwise.backend.headers import Header, find_mismatch, make_header
from rankwise.backend.packing import unpack
from rankwise.backend.rendezvous import Rendezvous
from rankwise.backend.work import Work

_COLLECTIVE_TAG = 2**31 - 1
_COMBINE = {
    Op.SUM: torch.add,
    Op.AVG: torch.add,
    Op.PRODUCT: torch.mul,
    Op.MIN: torch.minimum,
    Op.MAX: torch.maximum,
    Op.BAND: torch.bitwise_and,
    Op.BOR: torch.bitwise_or,
    Op.BXOR: torch.bitwise_xor,
}


class GlooTransport:
    name = "gloo"

    def __init__(self, rendezvous: Rendezvous) -> None:
        self.rank, self.ranks, self.size = rendezvous.rank, rendezvous.ranks, len(rendezvous.ranks)
        self.timeout = rendezvous.timeout.total_seconds()
        store = dist.PrefixStore("gloo", rendezvous.store)
        self.backend = dist.ProcessGroupGloo(store, self.rank, self.size, rendezvous.timeout)
        self._failure: CollectiveError | None = None
        self._awaited: list[int] = []
        self._sending: list[_Transfer] = []

    def collective(self, call: Call, output: Parts, input: Parts) -> None:
        self.agree(call, output, input)
        receives, sends = split_by_peer(call, output, input, self.rank, self.size)
        if call.kind == Kind.ALL_REDUCE:
            parts = list(sends[0].tensor_split(self.size))
            self._reduce(call.op, parts[self.rank], parts)
            self._exchange(parts, [parts[self.rank]] * self.size)
        elif call.reduces:
            self._reduce(call.op, receives[0], sends)
        else:
            self._exchange(receives, sends if call.kind == Kind.BROADCAST else _apart_from(receives, sends))

    def agree(self, call: Call, output: Parts, input: Parts) -> None:
        own = make_header(call, output, input, self.rank, self.size)
        rows = torch.empty(self.size, 2 + 2 * self.size, dtype=torch.int64)
        self._exchange(list(rows), [torch.tensor([own.word, own.nbytes, *own.receives, *own.sends])] * self.size)
        headers = [Header(row[0], row[1], row[2 : 2 + self.size], row[2 + self.size :]) for row in rows.tolist()]
        if mismatch := find_mismatch(headers, self.ranks):
            self._failure = mismatch
            raise mismatch

    def all_reduce_sparse(self, call: Call, tensor: Tensor) -> None:
        options = dist.AllreduceOptions()
        options.reduceOp = getattr(dist.ReduceOp, call.op.name)
        self.backend.allreduce([tensor], options).wait()

    def waiting_for(self) -> list[int]:
        return self._awaited

    def send(self, tensor: Tensor, peer: int, tag: int) -> Work:
        with self.blaming(peer):
            transfer = _Transfer(self, self.backend.send([_as_bytes(tensor)], peer, tag), tensor, peer, None)
        self._sending = [*(earlier for earlier in self._sending if not earlier.done), transfer]
        return transfer

    def recv(self, tensor: Tensor, peer: int | None, tag: int, view: Tensor | None = None) -> Work:
        buffers = [_as_bytes(tensor)]
        with self.blaming(peer):
            work = self.backend.recv_anysource(buffers, tag) if peer is None else self.backend.recv(buffers, peer, tag)
        return _Transfer(self, work, tensor, peer, view)

    def abort(self) -> None:
        self._failure = self._failure or CollectiveError("The group was aborted.")

    def close(self) -> None:
        while self._sending and not self._failure:
            self._sending.pop().thread.join()
        self.abort()

    @contextmanager
    def blaming(self, peer: int | None) -> Iterator[None]:
        """Turn an error of Gloo's into one that names the peer, and fail from then on."""
        if self._failure:
            raise self._failure
        try:
            yield
        except RuntimeError as error:
            blamed = [] if peer is None else [self.ranks[peer]]
            who = f"rank {blamed[0]}" if blamed else "every other rank"
            if "Timed out" in str(error):
                failure: CollectiveError = StalledRankError(f"{who} was silent for {self.timeout:g} s.", blamed)
            else:
                failure = DeadRankError(f"The connection to {who} was lost.", blamed)
            self._failure = self._failure or failure
            raise self._failure from error

    def _reduce(self, op: Op, output: Tensor, sends: list[Tensor]) -> None:
        terms = list(output.new_empty(self.size, output.numel()))
        self._exchange(terms, sends)
        output.detach().copy_(reduce_in_order(op, terms))

    def _exchange(self, receives: list[Tensor], sends: list[Tensor]) -> None:
        works = []
        for peer in range(self.size):
            with self.blaming(peer):
                for start, part in ((self.backend.recv, receives[peer]), (self.backend.send, sends[peer])):
                    if peer != self.rank and part.numel():
                        works.append((peer, start([_as_bytes(part)], peer, _COLLECTIVE_TAG)))
        if receives[self.rank].data_ptr() != sends[self.rank].data_ptr():
            _as_bytes(receives[self.rank]).copy_(_as_bytes(sends[self.rank]))
        for peer, work in works:
            self._awaited = [self.ranks[peer]]
            with self.blaming(peer):
                work.wait(timedelta(seconds=self.timeout))


def reduce_in_order(op: Op, terms: list[Tensor]) -> Tensor:
    """Combine the terms first to last in at least 32 bits, as the shared-memory kernels do. The caller rounds."""
    dtype = terms[0].dtype
    if dtype.is_complex:
        return torch.view_as_complex(reduce_in_order(op, [torch.view_as_real(term) for term in terms]))
    if dtype.is_floating_point:
        wide = torch.promote_types(dtype, torch.float32)
    else:
        wide = torch.int64 if op == Op.AVG or dtype in (torch.uint16, torch.uint32, torch.uint64) else dtype
    # torch has no arithmetic on uint64. Flipping the top bit gives int64 the same order.
    flip = -(2**63) if dtype == torch.uint64 and op in (Op.MIN, Op.MAX) else 0
    total = reduce(_COMBINE[op], (term.detach().to(wide) ^ flip if flip else term.detach().to(wide) for term in terms))
    if op == Op.AVG:
        return total.div(len(terms), rounding_mode=None if dtype.is_floating_point else "trunc")
    return total ^ flip if flip else total


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.data.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _apart_from(receives: list[Tensor], sends: list[Tensor]) -> list[Tensor]:
    """Copies of the sends that share storage with a receive, and so might be overwritten before they leave."""
    written = {part.untyped_storage().data_ptr() for part in receives}
    copies = {id(part): part.clone() for part in set(sends) if part.untyped_storage().data_ptr() in written}
    return [copies.get(id(part), part) for part in sends]


class _Transfer(Work):
    """Gloo's sends and receives cannot be polled and give no future, so a thread waits for each."""

    done = False

    def __init__(
        self, transport: GlooTransport, work: dist.Work, tensor: Tensor, peer: int | None, view: Tensor | None
    ) -> None:
        super().__init__([tensor if view is None else view])
        self.thread = threading.Thread(target=self._await, args=(transport, work, tensor, peer), daemon=True)
        self._blamed = [] if peer is None else [transport.ranks[peer]]
        self.thread.start()

    def block(self, seconds: float | None) -> None:
        self.thread.join(seconds)
        if not self.done:
            who = f"rank {self._blamed[0]}" if self._blamed else "every other rank"
            raise StalledRankError(f"{who} was silent for {seconds:g} s.", self._blamed)

    def _await(self, transport: GlooTransport, work: dist.Work, tensor: Tensor, peer: int | None) -> None:
        try:
            with transport.blaming(peer):
                work.wait(timedelta(seconds=transport.timeout))
            self.source = work._source_rank() if peer is None else peer
            unpack(self.tensors[0], tensor)
        except Exception as error:
            self.finish(error)
        else:
            self.finish()
