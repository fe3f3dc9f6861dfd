"""Modules over the split operations, and the conversion of an unmodified model to them."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rankwise.ops.linear import embedding, linear

_STOCK_MODULES = (nn.Linear.__module__, nn.Embedding.__module__, "transformers.pytorch_utils")


class SplitLinear(nn.Linear):
    """nn.Linear to the bit, except that inside a `WeightGradStore` its weight gradient waits for `pop`."""

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias, exact=True)


class SplitConv1D(nn.Module):
    """The same for GPT-2's Conv1D, a linear layer from `nx` to `nf` features whose weight is stored transposed."""

    def __init__(self, nf: int, nx: int) -> None:
        super().__init__()
        self.nf, self.nx = nf, nx
        self.weight = nn.Parameter(nn.init.normal_(torch.empty(nx, nf), std=0.02))
        self.bias = nn.Parameter(torch.zeros(nf))

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias, transposed=True, exact=True)

    def extra_repr(self) -> str:
        return f"nf={self.nf}, nx={self.nx}"


def is_conv1d(module: nn.Module) -> bool:
    kind = type(module)
    return kind is SplitConv1D or (kind.__module__, kind.__name__) == ("transformers.pytorch_utils", "Conv1D")


def convert(model: nn.Module) -> None:
    """Give each stock Linear, Conv1D and Embedding a split forward, in place, keeping classes, names and hooks."""
    for module in model.modules():
        if "forward" in vars(module):
            continue
        if is_conv1d(module) or type(module).forward is nn.Linear.forward:
            module.forward = partial(_linear_forward, module, is_conv1d(module))
        elif isinstance(module, nn.Embedding) and type(module).forward is nn.Embedding.forward:
            module.forward = partial(_embedding_forward, module)  # type: ignore[method-assign]


def _has_stock_forward(module: nn.Module) -> bool:
    """False once the module's class, or that class's `forward`, has been replaced, before conversion or after."""
    return getattr(type(module).forward, "__globals__", {}).get("__name__") in _STOCK_MODULES


def _linear_forward(module: Any, transposed: bool, input: Tensor) -> Tensor:
    if not _has_stock_forward(module):
        return type(module).forward(module, input)
    return linear(input, module.weight, module.bias, transposed)


def _embedding_forward(module: nn.Embedding, input: Tensor) -> Tensor:
    if module.sparse or module.scale_grad_by_freq or module.max_norm is not None or not _has_stock_forward(module):
        return type(module).forward(module, input)
    return embedding(input, module.weight, module.padding_idx)
