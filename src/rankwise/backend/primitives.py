"""Every collective as one or two of three primitives, which the network, CUDA IPC and NCCL each provide."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from rankwise.backend.calls import Call, Kind, Parts, Reduction, split_by_peer

_COMBINE: dict[Reduction, Callable[..., Tensor]] = {
    Reduction.SUM: torch.add,
    Reduction.AVG: torch.add,
    Reduction.PRODUCT: torch.mul,
    Reduction.MIN: torch.minimum,
    Reduction.MAX: torch.maximum,
    Reduction.BAND: torch.bitwise_and,
    Reduction.BOR: torch.bitwise_or,
    Reduction.BXOR: torch.bitwise_xor,
}
_WITHOUT_ARITHMETIC = (torch.uint16, torch.uint32, torch.uint64)
_TOP_BIT = -(2**63)


class Primitives(Protocol):
    """Lists hold a flat tensor for each rank, which may be empty. This rank's own part may already be in place."""

    def reduce_scatter_v(self, op: Reduction, output: Tensor, sends: list[Tensor]) -> None:
        """Each rank's output becomes the reduction of what all ranks send to it."""

    def all_gather_v(self, receives: list[Tensor], own: Tensor) -> None:
        """Every rank gets every rank's bytes."""

    def all_to_all_v(self, receives: list[Tensor], sends: list[Tensor]) -> None:
        """Each rank sends other bytes to each."""


def run_as_primitives(primitives: Primitives, call: Call, output: Parts, input: Parts, rank: int, size: int) -> None:
    if call.kind == Kind.BARRIER:
        return
    with torch.inference_mode():  # the only mode in which every kind of tensor may be written
        receives, sends = split_by_peer(call, untracked(output), untracked(input), rank, size)
        if call.kind == Kind.ALL_REDUCE:
            parts = list(sends[0].tensor_split(size))
            primitives.reduce_scatter_v(call.op, parts[rank], parts)
            primitives.all_gather_v([as_bytes(part) for part in parts], as_bytes(parts[rank]))
            return
        if call.kind == Kind.ALL_TO_ALL or receives[rank].data_ptr() != sends[rank].data_ptr():
            sends = _copy_if_overlapping(receives, sends)
        if call.reduces:
            primitives.reduce_scatter_v(call.op, receives[rank], sends)
        elif call.kind in (Kind.ALL_GATHER, Kind.BROADCAST):
            primitives.all_gather_v([as_bytes(part) for part in receives], as_bytes(sends[rank]))
        else:
            primitives.all_to_all_v([as_bytes(part) for part in receives], [as_bytes(part) for part in sends])


def untracked(parts: Parts) -> Parts:
    """Views whose writes autograd does not count, as with torch's own backends."""
    return [part.data for part in parts] if isinstance(parts, list) else parts.data


def as_bytes(tensor: Tensor) -> Tensor:
    """The tensor must be contiguous."""
    return tensor.data.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def copy_unless_in_place(target: Tensor, source: Tensor) -> None:
    if target.numel() and target.data_ptr() != source.data_ptr():
        target.copy_(source)


def _copy_if_overlapping(receives: list[Tensor], sends: list[Tensor]) -> list[Tensor]:
    """Copies of the sends that lie among the receives, and so might be overwritten before they leave."""
    written = [(part.data_ptr(), part.data_ptr() + part.nbytes) for part in receives if part.numel()]
    if not written:
        return sends
    start, stop = min(start for start, _ in written), max(stop for _, stop in written)
    copies = {part: part.clone() for part in set(sends) if start - part.nbytes < part.data_ptr() < stop}
    return [copies.get(part, part) for part in sends]


def reduce_in_order(op: Reduction, output: Tensor, terms: list[Tensor], count: int) -> None:
    """Combine the terms first to last in at least 32 bits, and round once: the same bits as the shared-memory kernels.

    `output` may be one of the terms. An average divides by `count`.
    """
    dtype = output.dtype
    if dtype.is_complex:
        reduce_in_order(op, torch.view_as_real(output), [torch.view_as_real(term) for term in terms], count)
        return
    if dtype.is_floating_point:
        wide = torch.promote_types(dtype, torch.float32)
    else:
        wide = torch.int64 if op == Reduction.AVG or dtype in _WITHOUT_ARITHMETIC else dtype
    if dtype in _WITHOUT_ARITHMETIC:
        terms = [term.to(wide) for term in terms]
    # With the top bit flipped, int64 has the same order as uint64.
    flipped = dtype == torch.uint64 and op in (Reduction.MIN, Reduction.MAX)
    if flipped:
        terms = [term ^ _TOP_BIT for term in terms]

    total = terms[0].to(wide, copy=True)
    for term in terms[1:]:
        _COMBINE[op](total, term, out=total)
    if op == Reduction.AVG:  # given a plain number, CUDA would multiply by its rounded reciprocal
        total.div_(total.new_full((), count), rounding_mode=None if dtype.is_floating_point else "trunc")
    output.copy_(total ^ _TOP_BIT if flipped else total)
