"""Runs other code's bf16 matmuls on our GEMM. Without bf16 instructions torch's own are many times slower."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from rankwise.ops.eligibility import is_eager
from rankwise.ops.linear import linear
from rankwise.ops.matmul import has_fast_bf16, matmul, widens_bf16


def widening_bf16(device: torch.device) -> AbstractContextManager[object]:
    """Meanwhile `functional.linear` is ours, and without gradients so are `@` and `torch.addmm` of bf16 matrices."""
    return _Widening() if device.type == "cpu" and is_eager() and not has_fast_bf16() else nullcontext()


class _Widening(TorchFunctionMode):
    only_observes = True  # so that other kernels stay on

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.linear and not kwargs:
            return linear(*args)
        if func is Tensor.matmul and not kwargs and _widens(args):
            return matmul(*args)
        alpha, beta = kwargs.get("alpha", 1), kwargs.get("beta", 1)
        if func is torch.addmm and kwargs.keys() <= {"alpha", "beta"} and beta and _widens(args[1:]):
            product = matmul(args[1], args[2], dtype=torch.float32).mul_(alpha)
            return product.add_(args[0], alpha=beta).bfloat16()
        return func(*args, **kwargs)


def _widens(factors: Sequence[Any]) -> bool:
    is_bf16 = len(factors) == 2 and all(isinstance(each, Tensor) and each.dtype == torch.bfloat16 for each in factors)
    return is_bf16 and not torch.is_grad_enabled() and widens_bf16(factors[0], factors[1], torch.bfloat16)
