"""Whether one of torch's operators treats each token alone, whatever its place in the row and the row's length.

The length is a prime that divides none of the model's sizes, so a dimension holds tokens if the length divides it.
An operator that these rules do not know counts as mixing tokens, which costs speed and never correctness.
"""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from rankwise import _compat

_FILLS = frozenset(
    """empty empty_like empty_strided new_empty new_empty_strided zeros zeros_like new_zeros ones ones_like new_ones
    full full_like new_full rand rand_like randn randn_like""".split()  # noqa: SIM905
)
_RESHAPES = frozenset({"view", "unsafe_view", "reshape", "reshape_alias"})
# Each of these mixes tokens only if a result loses the token dimension, or an operand has two.
_KEEPS_TOKENS = frozenset(
    """alias detach clone copy to_copy t transpose permute squeeze unsqueeze expand stack view_as_real view_as_complex
    fill zero bernoulli uniform normal exponential native_dropout masked_fill where log_sigmoid_forward prelu_kernel
    mm bmm addmm baddbmm mv native_layer_norm native_group_norm fused_rms_norm floor_divide hardtanh leaky_relu
    embedding hardswish complex polar""".split()  # noqa: SIM905
)


def name_of(operator: Any) -> str:
    """Without the overload, and the underscores of private and in-place operators."""
    return operator.__name__.partition(".")[0].strip("_")


def token_dims(tensor: Tensor, length: int) -> list[int]:
    """A dimension that holds pairs of tokens is listed twice."""
    sizes = list(enumerate(tensor.shape))
    return [dim for dim, size in sizes for unit in (length, length**2) if size and size % unit == 0]


def is_elementwise(operator: Any) -> bool:
    """Whether the numbers among its arguments are values, and not sizes or dimensions."""
    return torch.Tag.pointwise in operator.tags or name_of(operator) in ("full", "new_full", "full_like", "fill")


def is_tokenwise(
    operator: Any, args: Any, kwargs: dict[str, Any], inputs: Sequence[Tensor], outputs: Sequence[Tensor], length: int
) -> bool:
    name, operands = name_of(operator), [tensor for tensor in inputs if token_dims(tensor, length)]
    counts = [len(token_dims(tensor, length)) for tensor in (*operands, *outputs)]
    if not any(counts):
        return True
    if name in _FILLS or (name == "expand" and not operands):
        return max(counts) == 1
    if not operands or set(counts) != {1}:  # such as arange, a table's first rows, a sum, or scores of pairs
        return False
    if name in _KEEPS_TOKENS or torch.Tag.pointwise in operator.tags:
        return True
    if name in _RESHAPES:
        return bool(_token_strides(inputs[0], length) & _token_strides(outputs[0], length))
    if name.startswith("scaled_dot_product"):  # every query may see the same keys
        return not any(token_dims(tensor, length) for tensor in inputs[1:3])

    dims = token_dims(inputs[0], length)
    if name == "index":
        return not dims or (len(operands) == 1 and all(each is None for each in args[1][dims[0] : dims[0] + 1]))
    if name == "repeat":
        return args[1][dims[0] - inputs[0].dim()] == 1
    if name == "slice" and outputs[0].shape == inputs[0].shape:
        return True
    named = _compat.named_arguments(operator, args, kwargs)
    along = named.get("dim", named.get("dims"))
    along = [along] if isinstance(along, int) else along or []
    source = operands[0] if name == "cat" else inputs[0]
    return bool(along) and not any(dim % max(source.dim(), 1) in token_dims(source, length) for dim in along)


def _token_strides(tensor: Tensor, length: int) -> set[int]:
    """The strides that the token index may have in row-major order, if other dimensions were merged with it."""
    (dim,) = token_dims(tensor, length)
    merged, inner = tensor.shape[dim] // length, prod(tensor.shape[dim + 1 :])
    return {inner * factor for factor in range(1, merged + 1) if merged % factor == 0}
