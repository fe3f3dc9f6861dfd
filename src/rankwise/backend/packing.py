"""Packs strided tensors into contiguous copies and back, so that transports see only contiguous memory."""

from collections.abc import Callable

import torch
from torch import Tensor

from rankwise.backend.calls import Call, Kind, Parts, as_list
from rankwise.errors import InputError

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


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
    packed_output = _pack_parts(output)
    collective(call, packed_output, packed_output if input is output else _pack_parts(input))
    if call.kind == (Kind.BROADCAST if rank == call.root else Kind.REDUCE):
        return  # only read, so it may be a view that cannot be written, such as an expanded one
    for view, packed in zip(as_list(output), as_list(packed_output), strict=True):
        unpack(view, packed)


def _pack_parts(parts: Parts) -> Parts:
    return [pack(part) for part in parts] if isinstance(parts, list) else pack(parts)
