"""A mixture's operators: sorting tokens by expert, a grouped linear layer, and the weighted sum of the results."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from rankwise.ops.gradients import add_grouped_matmul, route_gradient
from rankwise.ops.linear import is_plain
from rankwise.ops.matmul import matmul, matmul_into
from rankwise.ops.wgrad_store import active_store


class Permutation:
    """Sorts the slots of `index`, [tokens, slots], into `groups`. A slot that holds `groups` itself is left out.

    Attributes:
        counts: how many rows each group has.
        slots, tokens: for each row, its place in the flattened `index`, and its token.
    """

    def __init__(self, index: Tensor, groups: int) -> None:
        flat = index.reshape(-1)
        *self.counts, _ = torch.bincount(flat, minlength=groups + 1).tolist()
        if len(self.counts) > groups:
            raise IndexError(f"A token is routed to expert {len(self.counts)}, but there are only {groups}.")
        self.slots = flat.argsort(stable=True)[: sum(self.counts)]
        self.tokens = self.slots // index.shape[1]
        self._by_token = self.slots.argsort()
        rows_of_token = (index < groups).sum(1)
        self._offsets = rows_of_token.cumsum(0) - rows_of_token

    def permute(self, x: Tensor) -> Tensor:
        """A copy of a token's row of `x` for each of its slots, sorted by group."""
        return _Permute.apply(x, self)

    def unpermute(self, rows: Tensor, weights: Tensor | None = None) -> Tensor:
        """For each token the sum of its `rows`, times `weights`, which are shaped like `index`."""
        return _Unpermute.apply(rows, None if weights is None else weights.reshape(-1)[self.slots], self)

    def sum_by_token(self, rows: Tensor, weights: Tensor | None = None) -> Tensor:
        """One pass that sums in fp32 and in a fixed order, neither of which `index_add_` does."""
        if not len(rows):
            return rows.new_zeros(len(self._offsets), rows.shape[1])
        scales = None if weights is None else weights[self._by_token].to(rows.dtype)
        return functional.embedding_bag(
            self._by_token, _untracked(rows).contiguous(), self._offsets, mode="sum", per_sample_weights=scales
        )


def _untracked(tensor: Tensor) -> Tensor:
    """`embedding_bag` prepares for backward whenever its table requires a gradient, even with gradients off."""
    return tensor if torch.is_grad_enabled() else tensor.detach()


class _Permute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, permutation: Permutation) -> Tensor:
        ctx.permutation = permutation
        return x.index_select(0, permutation.tokens)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.permutation.unpermute(grad), None


class _Unpermute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weights: Tensor | None, permutation: Permutation) -> Tensor:
        ctx.permutation = permutation
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, weights)
        return permutation.sum_by_token(rows, weights)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        rows, weights = ctx.saved_tensors
        grad = ctx.permutation.permute(grad)
        weights_grad = None if rows is None else (grad * rows).sum(1).to(weights.dtype)
        if weights is not None:
            scales = weights.to(grad.dtype).unsqueeze(1)
            grad = grad * scales if torch.is_grad_enabled() else grad.mul_(scales)
        return grad, weights_grad, None


def is_plain_grouped(x: Tensor, weight: Tensor) -> bool:
    """Whether `grouped_linear` runs its own kernels, and defers the weight's gradient."""
    return not torch.is_autocast_enabled(x.device.type) and len(weight) > 0 and is_plain(x, weight.detach()[0])


def grouped_linear(
    x: Tensor, weight: Tensor, counts: Sequence[int], bias: Tensor | None = None, transposed: bool = False
) -> Tensor:
    """`linear` with `weight[i]` and `bias[i]` for the next `counts[i]` rows of `x`. Any count may be 0."""
    if is_plain_grouped(x, weight):
        return _GroupedLinear.apply(x, weight, bias, counts, transposed)
    return _multiply(x, weight if transposed else weight.mT, counts, bias, by_torch=True)


def _multiply(x: Tensor, matrices: Tensor, counts: Sequence[int], bias: Tensor | None, by_torch: bool) -> Tensor:
    parts = x.split(list(counts))
    if by_torch:
        biases = [None] * len(parts) if bias is None else bias.unbind()
        return torch.cat(list(map(functional.linear, parts, matrices.mT.unbind(), biases)))
    out = x.new_empty(len(x), matrices.shape[2])
    for group, target in enumerate(out.split(list(counts))):
        if counts[group] and bias is None:
            matmul_into(target, parts[group], matrices[group], add=False)
        elif counts[group] and bias is not None:
            target.copy_(matmul(parts[group], matrices[group], bias[group]))
    return out


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, counts: Sequence[int], transposed: bool
    ) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        ctx.weight, ctx.store, ctx.counts, ctx.transposed = weight, active_store(), list(counts), transposed
        return _multiply(x, weight if transposed else weight.mT, counts, bias, by_torch=False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        x_grad = weight_grad = bias_grad = None
        if ctx.needs_input_grad[0]:
            x_grad = _multiply(grad, weight.mT if ctx.transposed else weight, ctx.counts, None, torch.is_grad_enabled())
        if ctx.needs_input_grad[1]:
            left, right = (x, grad) if ctx.transposed else (grad, x)
            factors = left.t().split(ctx.counts, 1), right.split(ctx.counts)
            write, compute = partial(add_grouped_matmul, ctx.weight, *factors), partial(_stacked_products, *factors)
            weight_grad = route_gradient(ctx.weight, ctx.store, write, compute)
        if ctx.needs_input_grad[2]:
            bias_grad = torch.stack([part.sum(0) for part in grad.split(ctx.counts)])
        return x_grad, weight_grad, bias_grad, None, None


def _stacked_products(lefts: Sequence[Tensor], rights: Sequence[Tensor]) -> Tensor:
    if torch.is_grad_enabled():
        return torch.stack(list(map(torch.mm, lefts, rights)))
    out = rights[0].new_empty(len(rights), len(lefts[0]), rights[0].shape[1])
    for matrix, left, right in zip(out, lefts, rights, strict=True):
        if len(right):
            matmul_into(matrix, left, right, add=False)
        else:
            matrix.zero_()
    return out
