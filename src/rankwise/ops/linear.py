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
from rankwise.ops.matmul import matmul, matmul_into, widens_bf16
from rankwise.ops.wgrad_store import active_store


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
    return _linear(x, weight, bias, dtype, transposed, exact)


def add_low_rank(out: Tensor, x: Tensor, down: Tensor, up: Tensor, scale: float) -> Tensor:
    """Add `scale * x @ down.T @ up.T` to the dense `out` in place, as LoRA does. The operands are `is_plain`."""
    device = x.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else down.dtype
    return _linear(_linear(x, down, None, dtype) * scale, up, None, dtype, into=out)


def _linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    transposed: bool = False,
    exact: bool = False,
    into: Tensor | None = None,
) -> Tensor:
    """Computes in `dtype`, whatever those of `x` and `weight`."""
    if x.dtype != dtype and (exact or not widens_bf16(x, weight if transposed else weight.t(), dtype)):
        x = x.to(dtype)
    if torch.is_grad_enabled():
        return _Linear.apply(into, x, weight, bias, dtype, transposed, exact)
    return _affine(into, x, weight, bias, dtype, transposed, exact)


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


def _multiply(left: Tensor, right: Tensor, bias: Tensor | None, dtype: torch.dtype, result: torch.dtype) -> Tensor:
    """In `dtype`, unless the matmul can skip the casts to it and the caller's cast to `result`."""
    if not left.dtype == right.dtype == dtype == result and widens_bf16(left, right, dtype):
        return matmul(left, right, bias, result)
    return matmul(left.to(dtype), right.to(dtype), bias)


def _affine(
    into: Tensor | None,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    transposed: bool,
    exact: bool,
) -> Tensor:
    if into is not None:
        matmul_into(into.view(-1, len(weight)), x.reshape(-1, x.shape[-1]), weight.t().to(dtype), add=True)
        return into
    if not exact:
        return _multiply(x, weight if transposed else weight.t(), bias, dtype, dtype)
    weight = weight.to(dtype)
    if transposed:
        flat = functional.linear(x.reshape(-1, x.shape[-1]), weight.t(), bias)
        return flat.view(*x.shape[:-1], weight.shape[1])
    return functional.linear(x, weight, bias)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        into: Tensor | None,  # first, where autograd requires a view that is changed in place to be
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        dtype: torch.dtype,
        transposed: bool,
        exact: bool,
    ) -> Tensor:
        # What is saved must not depend on the store: activation checkpointing repeats forward outside it.
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        ctx.weight, ctx.store, ctx.x_shape = weight, active_store(), x.shape
        ctx.transposed, ctx.exact, ctx.dtype, ctx.x_dtype = transposed, exact, dtype, x.dtype
        ctx.weight_edge = 1 if into is None else 2
        ctx.x_by_columns = x.dim() == 2 and x.stride() == (1, x.shape[0])
        # Unless it can view the input as a matrix, torch adds the bias to the whole batch, and so sums it that way.
        ctx.sums_batch = exact and not (transposed or x.is_contiguous())
        out = _affine(into, x, weight, bias, dtype, transposed, exact)
        if into is not None:
            ctx.mark_dirty(into)
            return into
        return out.detach() if _compat.is_view(out) else out  # a view made in here could not be changed in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        rows = grad.reshape(ctx.x_shape[:-1].numel(), grad.shape[-1])
        x_grad = weight_grad = bias_grad = None
        needs_into, needs_x, needs_weight, needs_bias = ctx.needs_input_grad[:4]
        if needs_x:
            x_grad = _input_gradient(ctx, grad, rows, weight.t() if ctx.transposed else weight)
        if needs_weight:
            weight_grad = _weight_gradient(ctx, rows, x.reshape(rows.shape[0], x.shape[-1]))
        if needs_bias:
            bias_grad = grad.sum_to_size(grad.shape[-1]) if ctx.sums_batch else rows.sum(0)
        return grad if needs_into else None, x_grad, weight_grad, bias_grad, None, None, None


def _input_gradient(ctx: Any, grad: Tensor, rows: Tensor, matrix: Tensor) -> Tensor:
    if not (ctx.exact or torch.is_grad_enabled()):
        return _multiply(grad, matrix, None, ctx.dtype, ctx.x_dtype)
    matrix, rows = matrix.to(ctx.dtype), rows.to(ctx.dtype)
    return (matrix.t().mm(rows.t()).t() if ctx.x_by_columns else rows.mm(matrix)).view(ctx.x_shape)


def _weight_gradient(ctx: Any, rows: Tensor, x: Tensor) -> Tensor | None:
    weight, exact, versions = ctx.weight, ctx.exact, (_compat.version(x), _compat.version(rows))
    left, right = (x.t(), rows) if ctx.transposed else (rows.t(), x)

    def write() -> None:
        if (_compat.version(x), _compat.version(rows)) != versions:
            raise TrainingError(
                "A layer's input or output gradient was changed in place while its weight gradient was deferred. "
                "Call pop() before you reuse that tensor, or give the layer a copy."
            )
        add_matmul(weight, left, right, exact)

    def compute() -> Tensor:
        if exact or torch.is_grad_enabled():
            return left.to(ctx.dtype).mm(right.to(ctx.dtype))
        return _multiply(left, right, None, ctx.dtype, weight.dtype)

    return route_gradient(weight, ctx.store, write, compute, ctx.next_functions[ctx.weight_edge][0])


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
