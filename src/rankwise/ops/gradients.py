"""Where a weight's gradient goes: a bucket (`grad_sink`), else an fp32 `main_grad`, else `.grad`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from rankwise import _compat
from rankwise.ops.matmul import matmul_into
from rankwise.ops.wgrad_store import WeightGradStore


def route_gradient(
    weight: Tensor,
    store: WeightGradStore | None,
    write: Callable[[], object],
    compute: Callable[[], Tensor],
    accumulator: Any = None,
) -> Tensor | None:
    """From inside a backward: defer `write`, or run it now, or return `compute()` where autograd must see it.

    A caller that has the weight's `accumulator` node at hand saves looking it up.
    """
    wants_tensor = not weight.is_leaf or _compat.gradient_hooks(weight) or torch.is_grad_enabled()
    has_buffer = getattr(weight, "grad_sink", None) is not None or getattr(weight, "main_grad", None) is not None
    if wants_tensor or (store is None and not has_buffer):
        return compute()
    try:
        accumulates = _compat.will_execute_node(accumulator or get_gradient_edge(weight).node)
    except RuntimeError:  # torch.autograd.grad() asked for this very gradient
        return compute()
    if accumulates and store is None:
        write()
    elif accumulates and store is not None:
        store.put(write, weight)
    return None


def destination(weight: Tensor) -> tuple[Tensor, bool]:
    """The buffer for this weight's gradient, and whether it is fresh: uninitialised, and so to be overwritten."""
    if (sink := getattr(weight, "grad_sink", None)) is not None:
        return sink()
    if (main_grad := getattr(weight, "main_grad", None)) is not None:
        return main_grad, False
    if weight.grad is None:
        weight.grad = torch.empty_like(weight)
        return weight.grad, True
    return weight.grad, False


def add_matmul(weight: Tensor, left: Tensor, right: Tensor, exact: bool = False) -> None:
    """Add `left @ right` to the weight's gradient; with `exact`, rounded just as autograd would.

    Gradients must be off, as they are in `route_gradient`'s `write`.
    """
    buffer, fresh = destination(weight)
    with _compat.disable_autocast():  # a tenth of the cost of torch.autocast(enabled=False)
        if exact:
            (buffer.copy_ if fresh else buffer.add_)(left.mm(right))
        else:
            matmul_into(buffer, left, right, add=not fresh)


@torch.no_grad()
def add_rows(weight: Tensor, indices: Tensor, rows: Tensor) -> None:
    """Add each of `rows` to the row of the weight's gradient that `indices` names."""
    buffer, fresh = destination(weight)
    if fresh:
        buffer.zero_()
    if buffer.is_cuda:
        # index_add_ uses atomics there, so its sums would differ from run to run and between replicas.
        buffer.index_put_((indices,), rows.to(buffer.dtype), accumulate=True)
    else:
        buffer.index_add_(0, indices, rows.to(buffer.dtype))
