"""Linear layers for a few tokens at a time on one CPU core, where the cost is reading each weight from memory once.

A core reads fastest from several places at once, and from huge pages. torch's products do neither.
"""

from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from rankwise import _compat
from rankwise.ops import patch
from rankwise.ops.jit import compile_kernel
from rankwise.ops.layers import is_conv1d
from rankwise.ops.linear import is_plain, linear

_DTYPES = (torch.float32, torch.bfloat16)
_CACHE_LINE = 64
_MOST_TOKENS = 24  # beyond this, arithmetic is the cost, and a matrix product does it better


def suits_kernel(device: torch.device) -> bool:
    """A rank with several threads is better served by torch's products, which use them all."""
    return device.type == "cpu" and torch.get_num_threads() == 1


@cache
def load_kernel() -> Callable[..., None]:
    from rankwise.parallel.tensor.matvec import multiply

    return compile_kernel(multiply)


def use_kernel(model: nn.Module) -> None:
    """A layer with its own forward or a computed weight is left alone."""
    for module in model.modules():
        is_linear = patch.is_stock(module) and (is_conv1d(module) or type(module).forward is nn.Linear.forward)
        if is_linear and {"weight", "bias"} <= _compat.own_parameters(module).keys():
            patch.set_kernel(module, partial(_forward, load_kernel(), is_conv1d(module)))


def homes(model: nn.Module, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    """Room for each parameter, laid out as the kernel reads it, in one array for which numpy asks for huge pages."""
    parameters = dict(model.named_parameters())
    transposed = {module.weight for module in model.modules() if is_conv1d(module)}
    sizes = [-(-parameter.numel() * dtype.itemsize // _CACHE_LINE) * _CACHE_LINE for parameter in parameters.values()]
    memory = torch.from_numpy(np.empty(sum(sizes) + _CACHE_LINE, np.uint8))
    starts = accumulate(sizes, initial=-memory.data_ptr() % _CACHE_LINE)
    for (name, parameter), start in zip(parameters.items(), starts, strict=False):
        flat = memory[start : start + parameter.numel() * dtype.itemsize].view(dtype)
        yield name, flat.view(parameter.shape[::-1]).t() if parameter in transposed else flat.view(parameter.shape)


def _fits_kernel(input: Tensor, matrix: Tensor, bias: Tensor | None) -> bool:
    """The kernel reads raw memory, and knows nothing of autograd, autocast or tensor subclasses."""
    if not (is_plain(input, matrix) and input.is_cpu and matrix.is_cpu and matrix.dim() == 2 and input.dim()):
        return False
    width = matrix.shape[1]
    return (
        input.shape[-1] == width
        and 0 < input.numel() <= _MOST_TOKENS * width
        and input.dtype == matrix.dtype in _DTYPES
        and (bias is None or bias.dtype == matrix.dtype)
        and matrix.is_contiguous()
        and not (torch.is_grad_enabled() and (input.requires_grad or matrix.requires_grad))
        and not torch.is_autocast_enabled("cpu")
        and forward_ad.unpack_dual(input).tangent is None
    )


def _forward(kernel: Callable[..., None], transposed: bool, module: Any, input: Tensor) -> Tensor:
    weight, bias = _compat.own_parameters(module)["weight"], _compat.own_parameters(module)["bias"]
    matrix = weight.t() if transposed else weight
    if not _fits_kernel(input, matrix, bias):
        return linear(input, weight, bias, transposed)
    rows, width = matrix.shape
    vectors, count = input.float().contiguous(), input.numel() // width
    out = vectors.new_empty((*input.shape[:-1], rows))
    kernel(matrix.data_ptr(), matrix.itemsize, rows, width, count, vectors.data_ptr(), out.data_ptr())
    if bias is not None:
        out += bias
    return out if vectors is input else out.to(input.dtype)
