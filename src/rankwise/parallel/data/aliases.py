"""Refuses distinct tensors that share memory, which moving them into buckets would untie."""

from collections.abc import Iterable
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from rankwise.errors import UnsupportedError


class _Extent(NamedTuple):
    start: int
    stop: int
    name: str
    tensor: Tensor


def require_no_aliases(model: nn.Module) -> None:
    """No trained parameter may overlap another parameter or a buffer."""
    reaching: list[_Extent] = []
    for extent in sorted(_extents(model), key=lambda each: each.start):
        reaching = [other for other in reaching if other.stop > extent.start]
        for other in reaching:
            if (extent.tensor.requires_grad or other.tensor.requires_grad) and _overlap(other, extent):
                refuse_alias(extent.name, other.name)
        reaching.append(extent)


def refuse_alias(name: str, other: str) -> NoReturn:
    raise UnsupportedError(
        f"{name} and {other} are different tensors in the same memory, as after `b.weight.data = a.weight.data`, and "
        "would not stay tied. Before wrapping, tie them with `b.weight = a.weight`, or separate them with clone()."
    )


def _extents(model: nn.Module) -> Iterable[_Extent]:
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        is_dense = not nn.parameter.is_lazy(tensor) and type(tensor.data) is Tensor and tensor.layout == torch.strided
        if is_dense and tensor.numel() and not tensor.is_meta:
            last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
            yield _Extent(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize, name, tensor)


def _overlap(first: _Extent, second: _Extent) -> bool:
    """Column blocks of one matrix, such as a fused QKV weight that was split, interleave without overlapping."""
    if first.tensor.device != second.tensor.device:
        return False
    marks = torch.zeros(max(first.stop, second.stop) - first.start, dtype=torch.bool, device="cpu")

    def bytes_of(extent: _Extent) -> Tensor:
        tensor, size = extent.tensor, extent.tensor.itemsize
        strides = [stride * size for stride in tensor.stride()]
        return marks.as_strided((*tensor.shape, size), (*strides, 1), extent.start - first.start)

    bytes_of(first).fill_(True)
    return bool(bytes_of(second).any())
