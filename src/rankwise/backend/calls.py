"""What a collective call is, and which part of its tensors goes to which rank.

A call has an output and an input. Each is one tensor, or a list with a tensor for each rank:

    ALL_REDUCE, REDUCE, BROADCAST   the same tensor twice (BARRIER: an empty one)
    ALL_GATHER                      output flat or a list
    REDUCE_SCATTER                  input flat or a list
    ALL_TO_ALL                      each flat or a list
    GATHER, SCATTER                 the root's side is a list, and [] on the other ranks

Transports see only contiguous tensors: `pack` copies any other.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from functools import cache

import torch
from torch import Tensor

from rankwise.backend.opcodes import DTYPES, Kind, Pattern, Reduction, can_reduce, decode, encode, patterns
from rankwise.errors import InputError, UnsupportedError
from rankwise.tables import dtype_name

Parts = Tensor | list[Tensor]

_REDUCTIONS = (Kind.ALL_REDUCE, Kind.REDUCE, Kind.REDUCE_SCATTER)
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


class Place(IntEnum):
    CPU = 0
    CUDA = 1
    SPARSE = 2


@dataclass(frozen=True, slots=True)
class Call:
    """All that ranks must agree on, apart from sizes. `opcode` is the same facts as one integer."""

    kind: Kind
    dtype: torch.dtype
    op: Reduction
    root: int
    place: Place
    following: int  # calls left in the same coalesced batch
    opcode: int

    @property
    def reduces(self) -> bool:
        return self.kind in _REDUCTIONS

    @staticmethod
    def from_opcode(opcode: int) -> "Call":
        kind, op, dtype, place, root, following = decode(opcode)
        return make_call(kind, getattr(torch, DTYPES[dtype]), op, root, place, following)


@cache
def make_call(kind: int, dtype: torch.dtype, op: int = 0, root: int = 0, place: int = 0, following: int = 0) -> Call:
    """Refuse what cannot be done rightly. Cached, since this is on the path of every call."""
    kind, op, name = Kind(kind), Reduction(op), dtype_name(dtype)
    if name not in DTYPES:
        raise UnsupportedError(f"rankwise cannot send {name} tensors. View them as uint8.")
    if kind in _REDUCTIONS and not can_reduce(name, op):
        usable = ", ".join(other.name for other in Reduction if can_reduce(name, other))
        remedy = f"Use one of {usable}." if usable else "Convert to a wider dtype first."
        raise UnsupportedError(f"{kind.name.lower()} cannot apply {op.name} to {name} tensors. {remedy}")
    opcode = encode(kind, op, DTYPES.index(name), place, root, following)
    return Call(kind, dtype, op, root, Place(place), following, opcode)


def as_list(parts: Parts) -> list[Tensor]:
    return parts if isinstance(parts, list) else [parts]


def map_parts(function: Callable[[Tensor], Tensor], parts: Parts) -> Parts:
    return [function(part) for part in parts] if isinstance(parts, list) else function(parts)


def split_by_peer(call: Call, output: Parts, input: Parts, rank: int, size: int) -> tuple[list[Tensor], list[Tensor]]:
    """Flat views of what this rank receives from each rank, and of what it sends to each. Some may be empty."""
    nothing = (as_list(input) or as_list(output))[0].new_empty(0)

    def split(parts: Parts, pattern: int) -> list[Tensor]:
        if isinstance(parts, list):
            return [part.reshape(-1) for part in parts] or [nothing] * size
        flat = parts.reshape(-1)
        if pattern == Pattern.SPLIT:
            return list(flat.view(size, flat.numel() // size))
        if pattern == Pattern.ROOT:
            return [flat if peer == call.root else nothing for peer in range(size)]
        return [flat if pattern == Pattern.WHOLE or rank == call.root else nothing] * size

    receiving, sending = patterns(call.kind)
    return split(output, receiving), split(input, sending)


def is_packed(parts: Parts) -> bool:
    """Whether `data_ptr()` and `nbytes` say all about the values. A subclass may only wrap its data."""
    if type(parts) in _PLAIN_TYPES:
        tensor: Tensor = parts  # type: ignore[assignment]
        if not tensor.is_contiguous() or tensor.is_neg() or tensor.is_conj():
            return False
        offset = tensor.storage_offset()  # on freed storage, `data_ptr()` is just this offset
        return tensor.data_ptr() > (offset and offset * tensor.itemsize)
    return type(parts) is list and all(map(is_packed, parts))


def pack(tensor: Tensor) -> Tensor:
    if is_packed(tensor):
        return tensor
    if type(tensor) in _PLAIN_TYPES and tensor.numel() and not tensor.untyped_storage().nbytes():
        raise InputError(f"A tensor of shape {tuple(tensor.shape)} cannot be sent or filled: its storage was freed.")
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor.detach())


def unpack(view: Tensor, packed: Tensor) -> None:
    if packed is not view:
        with torch.inference_mode():  # the only mode in which every kind of tensor may be written
            view.copy_(packed)


def run_packed(
    collective: Callable[[Call, Parts, Parts], None], rank: int, call: Call, output: Parts, input: Parts
) -> None:
    packed_output = map_parts(pack, output)
    collective(call, packed_output, packed_output if input is output else map_parts(pack, input))
    if call.kind == (Kind.BROADCAST if rank == call.root else Kind.REDUCE):
        return  # only read, so it may be a view that cannot be written, such as an expanded one
    for view, packed in zip(as_list(output), as_list(packed_output), strict=True):
        unpack(view, packed)
