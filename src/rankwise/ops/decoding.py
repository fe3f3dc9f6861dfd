"""Linear layers for a few tokens at a time on a CPU, where the cost is reading each weight from memory once.

A core reads fastest from several streams at once, and from huge pages. torch's matmuls use neither.
"""

from collections.abc import Iterator
from functools import partial
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor, nn

from rankwise import _compat
from rankwise.ops import patch
from rankwise.ops.layers import TORCH_LAYERS, LayerKinds
from rankwise.ops.linear import is_plain, linear
from rankwise.ops.matmul import try_matvec

_CACHE_LINE = 64


def use_matvec(model: nn.Module, kinds: LayerKinds = TORCH_LAYERS) -> None:
    """A layer with its own forward or a computed weight is left alone."""
    for module in model.modules():
        if kinds.has_linear_forward(module) and {"weight", "bias"} <= _compat.own_parameters(module).keys():
            patch.set_kernel(module, partial(_forward, kinds.is_transposed(module)))


def allocate_weights(
    model: nn.Module, dtype: torch.dtype, kinds: LayerKinds = TORCH_LAYERS
) -> Iterator[tuple[str, Tensor]]:
    """A buffer for each parameter, laid out as the matvec reads it, in one array that numpy puts on huge pages."""
    parameters = dict(model.named_parameters())
    transposed = {module.weight for module in model.modules() if kinds.is_transposed(module)}
    sizes = [-(-parameter.numel() * dtype.itemsize // _CACHE_LINE) * _CACHE_LINE for parameter in parameters.values()]
    memory = torch.from_numpy(np.empty(sum(sizes) + _CACHE_LINE, np.uint8))
    starts = accumulate(sizes, initial=-memory.data_ptr() % _CACHE_LINE)
    for (name, parameter), start in zip(parameters.items(), starts, strict=False):
        flat = memory[start : start + parameter.numel() * dtype.itemsize].view(dtype)
        yield name, flat.view(parameter.shape[::-1]).t() if parameter in transposed else flat.view(parameter.shape)


def _forward(transposed: bool, module: nn.Module, input: Tensor) -> Tensor:
    parameters = _compat.own_parameters(module)  # quicker than Module.__getattr__
    weight, bias = parameters["weight"], parameters["bias"]
    matrix = weight.t() if transposed else weight
    out = try_matvec(input, matrix, bias) if is_plain(input, matrix) else None
    return linear(input, weight, bias, transposed) if out is None else out
