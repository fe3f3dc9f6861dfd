"""Runs the kernels that pass once over the rows of tensors: norms, activations, rotary, softmax and AdamW."""

from array import array
from collections.abc import Callable, Sequence
from enum import IntEnum, auto
from functools import cache
from typing import Any

import torch
from torch import Tensor

from rankwise.ops.eligibility import has_avx2, is_eager, is_readable, loads
from rankwise.ops.jit import compile_kernel
from rankwise.ops.threads import run_tasks

_MIN_ELEMENTS = 1 << 14  # below this, torch's own calls are as quick
_TASK_ELEMENTS = 1 << 17  # fixed, so that sums over rows do not depend on the number of threads


class Kernel(IntEnum):
    """Each is the function of that name in `kernels.py`."""

    RMS_NORM = auto()
    RMS_NORM_BACKWARD = auto()
    ACTIVATION = auto()
    ACTIVATION_BACKWARD = auto()
    ROTARY = auto()
    SOFTMAX_STATISTICS = auto()
    SCALED_EXP = auto()
    ADAMW = auto()


@cache
def load_rowwise() -> Any:
    from rankwise.ops import simd
    from rankwise.ops.rowwise.kernels import dispatch

    return compile_kernel(dispatch, for_c=True, uses=(simd,))


def is_available() -> bool:
    return has_avx2() and loads(load_rowwise)


def applies(x: Tensor, *others: Tensor) -> bool:
    """Whether a kernel may stand in for torch's operators on these tensors, and `x` is large enough to gain."""
    return is_eager() and x.numel() >= _MIN_ELEMENTS and is_readable(x, *others) and is_available()


def applies_backward(grad: Tensor) -> bool:
    """False for a backward that is itself differentiated, batched or traced."""
    return not torch.is_grad_enabled() and applies(grad)


def backward_by_torch(
    formula: Callable[..., Tensor], inputs: Sequence[Tensor | None], needs: Sequence[bool], grad: Tensor
) -> list[Tensor | None]:
    """The gradients of `formula(*inputs)`, for where `applies_backward` is false."""
    is_recorded = torch.is_grad_enabled()
    with torch.enable_grad():
        views: list[Any] = [None if each is None else each.view_as(each) for each in inputs]  # two may be one tensor
        wanted = [each for each, needed in zip(views, needs, strict=False) if needed]
        found = iter(torch.autograd.grad(formula(*views), wanted, grad, create_graph=is_recorded))
    return [next(found) if needed else None for needed in needs]


def as_rows(tensor: Tensor) -> Tensor:
    """A matrix whose rows are dense. It is a view wherever the strides allow."""
    rows = tensor.reshape(-1, tensor.shape[-1])
    return rows if rows.stride(1) == 1 else rows.contiguous()


def task_count(rows: int, width: int) -> int:
    return -(-rows // _task_rows(width))


def run(kernel: Kernel, rows: int, width: int, *arguments: Tensor | float | None) -> None:
    """Run `kernel` on `rows` rows. A tensor's first dimension counts its rows, each of which is dense."""
    table = array("q", (kernel, width))
    for each in arguments:
        if isinstance(each, Tensor):
            table.extend((each.data_ptr(), each.itemsize, each.stride(0) * each.itemsize))
        elif isinstance(each, float):
            table.frombytes(array("d", (each, 0, 0)).tobytes())
        else:
            table.extend((each or 0, 0, 0))
    address, size = table.buffer_info()[0], _task_rows(width)
    tasks = [(address, first // size, first, min(size, rows - first)) for first in range(0, rows, size)]
    run_tasks(load_rowwise(), tasks)


def _task_rows(width: int) -> int:
    return max(_TASK_ELEMENTS // width, 1)
