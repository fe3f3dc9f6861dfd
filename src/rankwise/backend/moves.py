"""Every collective as one or two of three moves. The network, CUDA IPC and NCCL each provide the moves."""

from typing import Protocol

import torch
from torch import Tensor

from rankwise.backend.calls import Call, Kind, Parts, Reduction, split_by_peer


class Mover(Protocol):
    """Lists hold a flat tensor for each rank, which may be empty. This rank's own part may already be in place."""

    def reduce_scatter_v(self, op: Reduction, output: Tensor, sends: list[Tensor]) -> None:
        """Each rank's output becomes the reduction of what all ranks send to it."""

    def all_gather_v(self, receives: list[Tensor], own: Tensor) -> None:
        """Every rank gets every rank's bytes."""

    def all_to_all_v(self, receives: list[Tensor], sends: list[Tensor]) -> None:
        """Each rank sends other bytes to each."""


def run_as_moves(mover: Mover, call: Call, output: Parts, input: Parts, rank: int, size: int) -> None:
    if call.kind == Kind.BARRIER:
        return
    with torch.inference_mode():  # the only mode in which every kind of tensor may be written
        receives, sends = split_by_peer(call, untracked(output), untracked(input), rank, size)
        if call.kind == Kind.ALL_REDUCE:
            parts = list(sends[0].tensor_split(size))
            mover.reduce_scatter_v(call.op, parts[rank], parts)
            mover.all_gather_v([as_bytes(part) for part in parts], as_bytes(parts[rank]))
            return
        if call.kind == Kind.ALL_TO_ALL or receives[rank].data_ptr() != sends[rank].data_ptr():
            sends = _apart_from(receives, sends)
        if call.reduces:
            mover.reduce_scatter_v(call.op, receives[rank], sends)
        elif call.kind in (Kind.ALL_GATHER, Kind.BROADCAST):
            mover.all_gather_v([as_bytes(part) for part in receives], as_bytes(sends[rank]))
        else:
            mover.all_to_all_v([as_bytes(part) for part in receives], [as_bytes(part) for part in sends])


def untracked(parts: Parts) -> Parts:
    """Views whose writes autograd does not count, as with torch's own backends."""
    return [part.data for part in parts] if isinstance(parts, list) else parts.data


def as_bytes(tensor: Tensor) -> Tensor:
    """The tensor must be contiguous."""
    return tensor.data.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def copy_unless_in_place(target: Tensor, source: Tensor) -> None:
    if target.numel() and target.data_ptr() != source.data_ptr():
        target.copy_(source)


def _apart_from(receives: list[Tensor], sends: list[Tensor]) -> list[Tensor]:
    """Copies of the sends that lie among the receives, and so might be overwritten before they leave."""
    written = [(part.data_ptr(), part.data_ptr() + part.nbytes) for part in receives if part.numel()]
    if not written:
        return sends
    start, stop = min(start for start, _ in written), max(stop for _, stop in written)
    copies = {part: part.clone() for part in set(sends) if start - part.nbytes < part.data_ptr() < stop}
    return [copies.get(part, part) for part in sends]
