"""Where a weight's gradient goes: a bucket (`grad_sink`), else an fp32 `main_grad`, else `.grad`."""

import torch
from torch import Tensor

from rankwise.ops.matmul import product_into


def has_own_destination(weight: Tensor) -> bool:
    return getattr(weight, "grad_sink", None) is not None or getattr(weight, "main_grad", None) is not None


def _destination(weight: Tensor) -> tuple[Tensor, bool]:
    """The buffer for this weight's gradient, and whether it is fresh: holding junk that must be overwritten."""
    if (sink := getattr(weight, "grad_sink", None)) is not None:
        return sink()
    if (main_grad := getattr(weight, "main_grad", None)) is not None:
        return main_grad, False
    if weight.grad is None:
        weight.grad = torch.empty_like(weight)
        return weight.grad, True
    return weight.grad, False


def add_product(weight: Tensor, left: Tensor, right: Tensor, exact: bool = False) -> None:
    """Add `left @ right` to the weight's gradient; with `exact`, rounded just as autograd would.

    Gradients must be off, as they are in `deliver`'s `write`.
    """
    buffer, fresh = _destination(weight)
    with torch._C._DisableAutocast():  # a tenth of the cost of torch.autocast(enabled=False)
        if exact:
            (buffer.copy_ if fresh else buffer.add_)(left.mm(right))
        else:
            product_into(buffer, left, right, add=not fresh)


@torch.no_grad()
def add_rows(weight: Tensor, indices: Tensor, rows: Tensor) -> None:
    """Add each of `rows` to the row of the weight's gradient that `indices` names."""
    buffer, fresh = _destination(weight)
    if fresh:
        buffer.zero_()
    if buffer.is_cuda:
        # index_add_ uses atomics there, so its sums would differ from run to run and between replicas.
        buffer.index_put_((indices,), rows.to(buffer.dtype), accumulate=True)
    else:
        buffer.index_add_(0, indices, rows.to(buffer.dtype))
