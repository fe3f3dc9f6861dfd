"""The sum of squares behind a global gradient norm."""

from collections.abc import Iterable

import torch
from torch import Tensor

from rankwise.parallel.data.buckets import ALIGNMENT


@torch.no_grad()
def sum_of_squares(tensors: Iterable[Tensor], device: torch.device | str = "cpu") -> Tensor:
    """The sum of the squares of all elements as a 0-dim fp64 tensor, in one pass and with no host synchronisation."""
    tensors = [torch.view_as_real(tensor) if tensor.is_complex() else tensor for tensor in tensors if tensor.numel()]
    if not tensors:
        return torch.zeros((), dtype=torch.float64, device=device)
    if tensors[0].is_cpu:
        return torch.cat([norms for tensor in tensors for norms in _row_norms(tensor)]).double().square_().sum()
    return torch.stack([norm.double() for norm in torch._foreach_norm(tensors)]).square_().sum()


def _row_norms(tensor: Tensor) -> list[Tensor]:
    """Short rows keep fp32 accurate, and are the same rows however buckets slice the tensor."""
    if tail := tensor.numel() % ALIGNMENT:
        flat = tensor.reshape(-1)
        parts = [flat[:-tail].view(-1, ALIGNMENT), flat[None, -tail:]]
    else:
        parts = [tensor.reshape(-1, ALIGNMENT)]
    dtype = torch.float64 if tensor.dtype == torch.float64 else torch.float32
    return [torch.linalg.vector_norm(rows, dim=1, dtype=dtype) for rows in parts]
