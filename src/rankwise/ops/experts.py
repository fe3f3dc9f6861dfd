"""A mixture's operators: sorting tokens by expert, a grouped linear layer, and gated experts as one fused operator."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from rankwise import _compat
from rankwise.ops import rowwise
from rankwise.ops.activations import Activation, gated
from rankwise.ops.gemm import gemm_into
from rankwise.ops.gradients import destination, route_gradient
from rankwise.ops.linear import is_plain
from rankwise.ops.matmul import gemm_variant, matmul, matmul_into
from rankwise.ops.rowwise import Kernel
from rankwise.ops.wgrad_store import WeightGradStore, active_store


class Permutation:
    """Sorts the slots of `index`, [tokens, slots], into `groups`. A slot that holds `groups` itself is left out.

    Attributes:
        counts: how many rows each group has.
        slots, tokens: for each row, its place in the flattened `index`, and its token.
    """

    def __init__(self, index: Tensor, groups: int, counts: list[int] | None = None) -> None:
        flat = index.reshape(-1)
        if counts is None:  # `bincount` would wait for a GPU twice more
            bins = flat.new_zeros(groups + 2).scatter_add_(0, flat.clamp(max=groups + 1).long(), torch.ones_like(flat))
            *counts, _, beyond = bins.tolist()
            if beyond:
                raise IndexError(f"A token is routed to expert {int(flat.max())}, but there are only {groups}.")
        self.counts = counts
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
    return _multiply_by_torch(x, weight if transposed else weight.mT, counts, bias)


def _multiply_by_torch(x: Tensor, matrices: Tensor, counts: Sequence[int], bias: Tensor | None = None) -> Tensor:
    biases = [None] * len(counts) if bias is None else bias.unbind()
    return torch.cat(list(map(functional.linear, x.split(list(counts)), matrices.mT.unbind(), biases)))


def _multiply(x: Tensor, matrices: Tensor, counts: Sequence[int], bias: Tensor | None = None) -> Tensor:
    out = x.new_empty(len(x), matrices.shape[2])
    outs, parts = out.split(list(counts)), x.split(list(counts))
    if bias is None:
        _matmuls_into(outs, parts, matrices.unbind(), add=False)
    else:
        for target, part, matrix, row in zip(outs, parts, matrices, bias, strict=True):
            if part.numel():
                target.copy_(matmul(part, matrix, row))
    return out


def _matmuls_into(outs: Sequence[Tensor], lefts: Sequence[Tensor], rights: Sequence[Tensor], add: bool) -> None:
    """`matmul_into` for each group. The largest chooses the kernel for all: a choice costs as much as a small group."""
    groups = list(zip(outs, lefts, rights, strict=True))
    out, left, right = max(groups, key=lambda group: group[1].numel())
    variant = gemm_variant(left, right, out.dtype) if out.is_contiguous() else None
    for out, left, right in groups:
        if not left.numel():
            if not add and out.numel():
                out.zero_()
        elif variant:
            gemm_into(out, left, right, out if add else None, variant)
        else:
            matmul_into(out, left, right, add=add)


def _weight_gradient(
    weight: Tensor, store: WeightGradStore | None, left: Tensor, right: Tensor, counts: list[int]
) -> Tensor | None:
    """`left.T @ right` for each group's rows, as `route_gradient` returns it."""
    lefts, rights = left.t().split(counts, 1), right.split(counts)

    def write() -> None:
        buffer, fresh = destination(weight)
        with _compat.disable_autocast():
            _matmuls_into(buffer.unbind(), lefts, rights, add=not fresh)

    def compute() -> Tensor:
        if torch.is_grad_enabled():
            return torch.stack(list(map(torch.mm, lefts, rights)))
        out = right.new_empty(len(counts), left.shape[1], right.shape[1])
        _matmuls_into(out.unbind(), lefts, rights, add=False)
        return out

    return route_gradient(weight, store, write, compute)


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, counts: Sequence[int], transposed: bool
    ) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        ctx.weight, ctx.store, ctx.counts, ctx.transposed = weight, active_store(), list(counts), transposed
        return _multiply(x, weight if transposed else weight.mT, counts, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        x_grad = weight_grad = bias_grad = None
        if ctx.needs_input_grad[0]:
            multiply = _multiply_by_torch if torch.is_grad_enabled() else _multiply
            x_grad = multiply(grad, weight.mT if ctx.transposed else weight, ctx.counts)
        if ctx.needs_input_grad[1]:
            left, right = (x, grad) if ctx.transposed else (grad, x)
            weight_grad = _weight_gradient(ctx.weight, ctx.store, left, right, ctx.counts)
        if ctx.needs_input_grad[2]:
            bias_grad = torch.stack([part.sum(0) for part in grad.split(ctx.counts)])
        return x_grad, weight_grad, bias_grad, None, None


def can_fuse_experts(x: Tensor, gate_up: Tensor, down: Tensor) -> bool:
    is_plain_both = is_plain_grouped(x, gate_up) and is_plain_grouped(x, down)
    return is_plain_both and x.dtype == gate_up.dtype == down.dtype and rowwise.applies(x)


def gated_experts(
    x: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, permutation: Permutation, activation: Activation
) -> Tensor:
    """Each token's sum of gated MLPs, times its routing `weights`, where `can_fuse_experts`.

    Of the four tensors that have a row for each slot, only the first projection's result is kept for backward.
    """
    return _GatedExperts.apply(x, weights.reshape(-1)[permutation.slots], gate_up, down, permutation, activation)


def _gated_experts_formula(
    permutation: Permutation, activation: Activation, x: Tensor, scales: Tensor, gate_up: Tensor, down: Tensor
) -> Tensor:
    hidden = _multiply_by_torch(x[permutation.tokens], gate_up.mT, permutation.counts)
    rows = _multiply_by_torch(activation.formula(*hidden.chunk(2, 1)), down.mT, permutation.counts)
    out = rows.new_zeros(len(x), rows.shape[1])
    return out.index_add(0, permutation.tokens, rows * scales.to(rows.dtype).unsqueeze(1))


class _GatedExperts(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        scales: Tensor,
        gate_up: Tensor,
        down: Tensor,
        permutation: Permutation,
        activation: Activation,
    ) -> Tensor:
        hidden = _multiply(x.index_select(0, permutation.tokens), gate_up.mT, permutation.counts)
        ctx.save_for_backward(x, scales, gate_up, down, hidden)
        ctx.gate_up, ctx.down, ctx.store = gate_up, down, active_store()
        ctx.permutation, ctx.activation = permutation, activation
        gate, up = hidden.chunk(2, 1)
        return permutation.sum_by_token(_multiply(gated(gate, up, activation), down.mT, permutation.counts), scales)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, hidden = ctx.saved_tensors
        permutation, activation, counts = ctx.permutation, ctx.activation, ctx.permutation.counts
        if not rowwise.applies_backward(grad):
            formula = partial(_gated_experts_formula, permutation, activation)
            return tuple(rowwise.backward_by_torch(formula, inputs, ctx.needs_input_grad, grad))
        (x, scales, gate_up, down), (gate, up) = inputs, hidden.chunk(2, 1)
        needs_x, needs_scales, needs_gate_up, needs_down = ctx.needs_input_grad[:4]
        x_grad = scales_grad = gate_up_grad = down_grad = None

        # The scales commute with the second projection, so its result is not needed.
        rows, column = grad.index_select(0, permutation.tokens), scales.to(grad.dtype).unsqueeze(1)
        active, active_grad = gated(gate, up, activation), _multiply(rows, down, counts)
        if needs_scales:
            scales_grad = (active * active_grad).sum(1).to(scales.dtype)
        if needs_down:
            down_grad = _weight_gradient(ctx.down, ctx.store, rows, active.mul_(column), counts)
        del rows, active

        hidden_grad = torch.empty_like(hidden)
        operands = *hidden_grad.chunk(2, 1), active_grad.mul_(column), gate, up
        rowwise.run(Kernel.ACTIVATION_BACKWARD, len(gate), gate.shape[1], *operands, *activation)
        del operands, active_grad
        if needs_x:
            x_grad = permutation.sum_by_token(_multiply(hidden_grad, gate_up, counts))
        if needs_gate_up:
            rows = x.index_select(0, permutation.tokens)
            gate_up_grad = _weight_gradient(ctx.gate_up, ctx.store, hidden_grad, rows, counts)
        return x_grad, scales_grad, gate_up_grad, down_grad, None, None
