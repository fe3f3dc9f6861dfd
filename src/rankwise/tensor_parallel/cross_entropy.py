"""Cross-entropy over a vocabulary that may be split, fused with the head's product where there is one.

Forward reads the logits once, for two numbers a token, and only those cross between ranks. Backward turns the logits
into their own gradient in place. Both work through blocks that stay in cache, so no fp32 copy is ever whole.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rankwise.split_backward import WeightGradStore, active_store, add_product, deliver, product
from rankwise.tensor_parallel.layers import Vocabulary
from rankwise.tensor_parallel.peers import Transform

IGNORED = -100
KEPT_LOGIT_BYTES = 256 << 20
"""The most logits that exist at once. Those of any further tokens are made in chunks, and made again in backward."""
_CPU_BLOCK_ELEMENTS = 1 << 18
_ACCELERATOR_BLOCK_ELEMENTS = 1 << 25


@dataclass(frozen=True)
class Logits:
    """This rank's logits: `source @ weight.T + bias`, or without a weight `source`, and then each of `steps`."""

    source: Tensor
    vocabulary: Vocabulary
    weight: Tensor | None = None
    bias: Tensor | None = None
    steps: tuple[Transform, ...] = ()


def cross_entropy(logits: Logits, targets: Tensor) -> Tensor:
    """The fp32 sum over the targets that are not ignored, the same on every rank."""
    source, targets = logits.source.reshape(targets.numel(), logits.source.shape[-1]), targets.reshape(-1)
    if logits.weight is not None and source.is_cpu:
        # Prompts and padding then cost nothing. On an accelerator, this would wait for the device.
        counted = (targets != IGNORED).nonzero().squeeze(1)
        source, targets = source.index_select(0, counted), targets[counted]
    with torch.autocast(source.device.type, enabled=False):
        return _CrossEntropy.apply(source, logits.weight, logits.bias, targets, logits.vocabulary, logits.steps)


def _spans(count: int, most: int) -> list[slice]:
    """As few equal spans as cover `count`, and at least one."""
    spans = max(-(-count // max(most, 1)), 1)
    return [slice(count * index // spans, count * (index + 1) // spans) for index in range(spans)]


def _chunks(source: Tensor, weight: Tensor | None) -> list[slice]:
    if weight is None:
        return [slice(0, len(source))]
    return _spans(len(source), KEPT_LOGIT_BYTES // (len(weight) * source.element_size()))


def _blocks(raw: Tensor, *per_token: Tensor) -> Iterator[tuple[Tensor, ...]]:
    if raw.is_cpu:  # softmax gives each thread whole rows
        rows = max(_CPU_BLOCK_ELEMENTS // raw.shape[1], 1) * torch.get_num_threads()
    else:
        rows = max(_ACCELERATOR_BLOCK_ELEMENTS // raw.shape[1], 1)
    return zip(*(tensor.split(rows) for tensor in (raw, *per_token)), strict=True)


def _project(source: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    return source if weight is None else product(source, weight.t(), bias)


def _adjust(raw: Tensor, steps: tuple[Transform, ...]) -> Tensor:
    for step in steps:
        raw = step(raw)
    return raw.to(torch.promote_types(raw.dtype, torch.float32))


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        source: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        targets: Tensor,
        vocabulary: Vocabulary,
        steps: tuple[Transform, ...],
    ) -> Tensor:
        counted = (targets != IGNORED)[:, None]
        columns, held = vocabulary.locate(targets[:, None].long().where(counted, 0))
        matrix = None if weight is None else weight.to(source.dtype)
        normalisers, chosen = [], []
        for chunk in _chunks(source, weight):
            ctx.raw = None  # free one chunk before making the next
            ctx.raw = _project(source[chunk], matrix, bias)
            for raw, block_columns in _blocks(ctx.raw, columns[chunk]):
                block = _adjust(raw, steps)
                # This is logsumexp, which torch computes in several slower passes.
                normalisers.append(block.amax(1, keepdim=True) - block.log_softmax(1).amax(1, keepdim=True))
                chosen.append(block.gather(1, block_columns))
            del raw, block
        everyone = vocabulary.peers.stack(torch.stack([torch.cat(normalisers), torch.cat(chosen).where(held, 0)]))
        normaliser = everyone[:, 0].logsumexp(0)
        mass_here = (everyone[vocabulary.peers.rank, 0] - normaliser).exp()
        ctx.save_for_backward(source, weight, bias, columns, held, counted, mass_here)
        ctx.weight, ctx.steps, ctx.store = weight, steps, active_store()
        if weight is None:
            ctx.raw = None
        return (normaliser - everyone[:, 1].sum(0)).where(counted, 0).sum()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        source, weight, bias, columns, held, counted, mass_here = ctx.saved_tensors
        scale = upstream * counted
        per_token = (scale * mass_here, columns, -scale * held)
        if weight is None:
            return _logit_gradient(source, torch.empty_like(source), ctx.steps, per_token), *[None] * 5
        needs_source, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        matrix, chunks = weight.to(source.dtype), _chunks(source, weight)
        # Deferring several chunks would hold all the logits after all.
        store = ctx.store if len(chunks) == 1 else None
        source_gradient = torch.empty_like(source) if needs_source else None
        weight_gradient = bias_gradient = None
        for chunk in reversed(chunks):
            raw, ctx.raw = _project(source[chunk], matrix, bias) if ctx.raw is None else ctx.raw, None
            _logit_gradient(raw, raw, ctx.steps, tuple(tensor[chunk] for tensor in per_token))
            if source_gradient is not None:
                source_gradient[chunk] = product(raw, matrix)
            if needs_weight:
                weight_gradient = _add(weight_gradient, _weight_gradient(ctx.weight, store, raw.t(), source[chunk]))
            if needs_bias:
                bias_gradient = _add(bias_gradient, raw.sum(0))
            del raw
        return source_gradient, weight_gradient, bias_gradient, None, None, None


def _logit_gradient(logits: Tensor, out: Tensor, steps: tuple[Transform, ...], per_token: tuple[Tensor, ...]) -> Tensor:
    """Write softmax less one-hot, scaled and carried back through `steps`, to `out`, which may be `logits`."""
    for raw, out_block, softmax_scale, columns, target_term in _blocks(logits, out, *per_token):
        with torch.set_grad_enabled(bool(steps)):
            leaf = raw.detach().requires_grad_(bool(steps))
            block = _adjust(leaf, steps)
        gradient = block.softmax(1).mul_(softmax_scale).scatter_add_(1, columns, target_term)
        out_block.copy_(torch.autograd.grad(block, leaf, gradient)[0] if steps else gradient)
    return out


def _weight_gradient(weight: Tensor, store: WeightGradStore | None, left: Tensor, right: Tensor) -> Tensor | None:
    return deliver(weight, store, partial(add_product, weight, left, right), partial(product, left, right))


def _add(total: Tensor | None, part: Tensor | None) -> Tensor | None:
    return part if total is None or part is None else total.add_(part)
