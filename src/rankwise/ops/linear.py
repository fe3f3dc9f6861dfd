"""`linear` and `embedding`, with the weight's gradient split off from the rest of backward."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from rankwise import _compat
from rankwise.errors import TrainingError
from rankwise.ops.eligibility import is_eager
from rankwise.ops.gradients import add_matmul, add_rows, route_gradient
from rankwise.ops.matmul import matmul, widens_bf16
from rankwise.ops.wgrad_store import WeightGradStore, active_store


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, transposed: bool = False, exact: bool = False
) -> Tensor:
    """`x @ weight.T + bias`, or with `transposed` `x @ weight + bias`.

    With `exact` every result is torch's own to the bit. Otherwise a faster kernel may round differently.
    """
    if not _is_plain_affine(x, weight, bias, transposed) or (exact and not weight.requires_grad):
        return functional.linear(x, weight.t() if transposed else weight, bias)
    dtype = weight.dtype
    if torch.is_autocast_enabled(x.device.type) and dtype != torch.float64:
        dtype = torch.get_autocast_dtype(x.device.type)
        bias = None if bias is None else bias.to(dtype)
    elif x.dtype != dtype or (bias is not None and bias.dtype != dtype):
        return functional.linear(x, weight.t() if transposed else weight, bias)  # for its error
    x = x.to(dtype) if exact else cast_input(x, weight, transposed, dtype)
    return (_Linear.apply if torch.is_grad_enabled() else _affine)(x, weight, bias, dtype, transposed, exact)


def cast_input(x: Tensor, weight: Tensor, transposed: bool, dtype: torch.dtype) -> Tensor:
    """To the `dtype` that a layer computes in, unless the matmul can read it as it is."""
    return x if x.dtype == dtype or widens_bf16(x, weight if transposed else weight.t(), dtype) else x.to(dtype)


def embedding(ids: Tensor, weight: Tensor, padding_idx: int | None = None) -> Tensor:
    """`weight[ids]`. A gradient that goes to a bucket touches only those rows, where torch fills a new table."""
    is_stock = getattr(functional.embedding, "__globals__", None) is vars(functional)
    if torch.is_grad_enabled() and weight.requires_grad and is_stock and is_plain(ids, weight):
        return _Embedding.apply(ids, weight, padding_idx)
    return functional.embedding(ids, weight, padding_idx)


def is_plain(x: Tensor, weight: Tensor) -> bool:
    """Whether a layer may bypass torch's own operators, which compilers, transforms, modes and subclasses must see."""
    return (
        is_eager()
        and type(x) is Tensor
        and type(weight) in (torch.nn.Parameter, Tensor)
        and x.layout == weight.layout == torch.strided
        and not (x.is_nested or x.is_meta or weight.is_complex())
        and weight.dim() == 2
        and functional.linear is _compat.stock_linear
    )


def _is_plain_affine(x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool) -> bool:
    return is_plain(x, weight) and (
        bias is None or (type(bias) in (torch.nn.Parameter, Tensor) and bias.shape == (weight.shape[transposed],))
    )


def multiply(left: Tensor, right: Tensor, bias: Tensor | None, dtype: torch.dtype, result: torch.dtype) -> Tensor:
    """In `dtype`, unless the matmul can skip the casts to it. The product has the dtype `result`."""
    if left.dtype == right.dtype == dtype == result:
        return matmul(left, right, bias)
    if not widens_bf16(left, right, dtype):
        left, right = left.to(dtype), right.to(dtype)
    return matmul(left, right, bias, result)


def _affine(
    x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, transposed: bool, exact: bool
) -> Tensor:
    if not exact:
        return multiply(x, weight if transposed else weight.t(), bias, dtype, dtype)
    weight = weight.to(dtype)
    if transposed:
        flat = functional.linear(x.reshape(-1, x.shape[-1]), weight.t(), bias)
        return flat.view(*x.shape[:-1], weight.shape[1])
    return functional.linear(x, weight, bias)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, transposed: bool, exact: bool
    ) -> Tensor:
        # What is saved must not depend on the store: activation checkpointing repeats forward outside it.
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        ctx.weight, ctx.store, ctx.x_shape = weight, active_store(), x.shape
        ctx.transposed, ctx.exact, ctx.dtype, ctx.x_dtype = transposed, exact, dtype, x.dtype
        ctx.x_by_columns = x.dim() == 2 and x.stride() == (1, x.shape[0])
        # Unless it can view the input as a matrix, torch adds the bias to the whole batch, and so sums it that way.
        ctx.sums_batch = exact and not (transposed or x.is_contiguous())
        out = _affine(x, weight, bias, dtype, transposed, exact)
        return out.detach() if _compat.is_view(out) else out  # a view made in here could not be changed in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        rows = grad.reshape(ctx.x_shape[:-1].numel(), grad.shape[-1])
        x_grad = weight_grad = bias_grad = None
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        if needs_x:
            x_grad = _input_gradient(ctx, grad, rows, weight.t() if ctx.transposed else weight)
        if needs_weight:
            x = x.reshape(rows.shape[0], x.shape[-1])
            left, right = (x.t(), rows) if ctx.transposed else (rows.t(), x)
            accumulator = ctx.next_functions[1][0]
            weight_grad = weight_gradient(ctx.weight, ctx.store, left, right, ctx.dtype, accumulator, ctx.exact)
        if needs_bias:
            bias_grad = grad.sum_to_size(grad.shape[-1]) if ctx.sums_batch else rows.sum(0)
        return x_grad, weight_grad, bias_grad, None, None, None


def _input_gradient(ctx: Any, grad: Tensor, rows: Tensor, matrix: Tensor) -> Tensor:
    if not (ctx.exact or torch.is_grad_enabled()):
        return multiply(grad, matrix, None, ctx.dtype, ctx.x_dtype)
    matrix, rows = matrix.to(ctx.dtype), rows.to(ctx.dtype)
    return (matrix.t().mm(rows.t()).t() if ctx.x_by_columns else rows.mm(matrix)).view(ctx.x_shape)


def weight_gradient(
    weight: Tensor,
    store: WeightGradStore | None,
    left: Tensor,
    right: Tensor,
    dtype: torch.dtype,
    accumulator: Any,
    exact: bool = False,
) -> Tensor | None:
    """`route_gradient` for `left @ right`, computed in `dtype`."""
    versions = _compat.version(left), _compat.version(right)

    def write() -> None:
        if (_compat.version(left), _compat.version(right)) != versions:
            raise TrainingError(
                "A layer's input or output gradient was changed in place while its weight gradient was deferred. "
                "Call pop() before you reuse that tensor, or give the layer a copy."
            )
        add_matmul(weight, left, right, exact)

    def compute() -> Tensor:
        if exact or torch.is_grad_enabled():
            return left.to(dtype).mm(right.to(dtype))
        return multiply(left, right, None, dtype, weight.dtype)

    return route_gradient(weight, store, write, compute, accumulator)


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor, padding_idx: int | None) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.weight, ctx.size = weight, len(weight)  # at zero=3 the weight may be a shard again by backward
        ctx.padding_idx = None if padding_idx is None else padding_idx % len(weight)
        return functional.embedding(ids, weight, padding_idx)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, ids = ctx.weight, ctx.saved_tensors[0].reshape(-1)
        rows = grad.reshape(len(ids), grad.shape[-1])
        if ctx.padding_idx is not None:
            rows = rows.masked_fill((ids == ctx.padding_idx).unsqueeze(1), 0)
        whole = partial(torch.ops.aten.embedding_dense_backward, rows, ids, ctx.size, -1, False)
        # Never deferred: it costs next to nothing, and no other rank waits for the backward that it ends.
        return None, route_gradient(weight, None, partial(add_rows, weight, ids, rows), whole), None
