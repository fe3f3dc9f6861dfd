"""Cross-entropy over a vocabulary that may be split, fused with the head's matmul where there is one.

Logits exist a chunk of tokens at a time, and are made only once. They are read for two numbers a token, which are all
that crosses between ranks, and then turned into their own gradient in place. Both passes are kernels, or else work
through blocks that stay in cache, so no fp32 copy is ever whole.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, Protocol

import torch
from torch import Tensor

from rankwise.ops import rowwise
from rankwise.ops.gradients import add_matmul, route_gradient
from rankwise.ops.matmul import matmul
from rankwise.ops.rowwise import Kernel
from rankwise.ops.wgrad_store import WeightGradStore, active_store

IGNORED = -100
_CHUNK_BYTES = 64 << 20
_MIN_PART = 128  # tokens; with fewer, the matmuls would wait for memory
_CPU_BLOCK_ELEMENTS = 1 << 18
_ACCELERATOR_BLOCK_ELEMENTS = 1 << 25


class VocabularyGroup(Protocol):
    """What the loss needs of `distributed.group.Group`, which is in a higher layer."""

    rank: int
    size: int

    def all_gather_stacked(self, tensor: Tensor) -> Tensor: ...


class Vocabulary(Protocol):
    """`size` tokens, sharded over `group`."""

    @property
    def size(self) -> int: ...

    @property
    def group(self) -> VocabularyGroup: ...

    def locate(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's row on this rank, and whether this rank holds it."""


@dataclass(frozen=True)
class Logits:
    """This rank's logits: `source @ weight.T + bias`, or without a weight `source`, and then each of `steps`."""

    source: Tensor
    vocabulary: Vocabulary
    weight: Tensor | None = None
    bias: Tensor | None = None
    steps: tuple[Callable[[Tensor], Tensor], ...] = ()
    parts: int = 1
    """How many ranks share these rows of tokens. Each then holds that much less of the logits at once."""


def cross_entropy(
    logits: Logits, targets: Tensor, extra: Tensor, scale: Tensor | float, may_defer: bool = True
) -> Tensor:
    """`scale` times the sum of `extra` and of the losses of the targets that are not ignored. Equal on every rank.

    With `may_defer`, several chunks and a backward due, that does all the work, and only then completes the result.
    """
    source, targets = logits.source.reshape(targets.numel(), logits.source.shape[-1]), targets.reshape(-1)
    if logits.weight is not None and source.is_cpu:
        # Prompts and padding then cost nothing. On an accelerator, this would wait for the device.
        counted = (targets != IGNORED).nonzero().squeeze(1)
        source, targets = source.index_select(0, counted), targets[counted]
    defers = may_defer and torch.is_grad_enabled()
    spec = _LossSpec(targets, logits.vocabulary, logits.steps, scale, defers, logits.parts)
    with torch.autocast(source.device.type, enabled=False):
        return _CrossEntropy.apply(source, logits.weight, logits.bias, extra, spec)


def shifted_labels(labels: Tensor) -> Tensor:
    """The target of each position's logits: the next label of its row."""
    return torch.nn.functional.pad(labels[:, 1:], (0, 1), value=IGNORED)


def chunks_of(tokens: int, rows: int, width: int, itemsize: int, parts: int = 1) -> list[slice]:
    """Equal spans of `tokens`, at least one, for a head whose weight has the shape (`rows`, `width`).

    Each chunk passes over that weight and its gradient, so logits smaller than those would cost time and save little.
    """
    most = max(_CHUNK_BYTES // (rows * itemsize), width)
    count = max(-(-tokens // max(most // parts, min(most, _MIN_PART))), 1)
    return [slice(*bounds) for bounds in pairwise(-(-tokens * index // count) for index in range(count + 1))]


@dataclass(frozen=True)
class _LossSpec:
    targets: Tensor
    vocabulary: Vocabulary
    steps: tuple[Callable[[Tensor], Tensor], ...]
    scale: Tensor | float
    defers: bool
    parts: int

    def spans(self, source: Tensor, weight: Tensor | None) -> list[slice]:
        if weight is None:
            return [slice(None)]
        rows = -(-self.vocabulary.size // self.vocabulary.group.size)  # not this rank's: all ranks need the same chunks
        return chunks_of(len(source), rows, source.shape[1], source.element_size(), self.parts)


class _Chunk:
    """The logits of a span of tokens, and their loss. Making one is collective."""

    def __init__(
        self, source: Tensor, matrix: Tensor | None, bias: Tensor | None, spec: _LossSpec, span: slice
    ) -> None:
        self._raw = source if matrix is None else matmul(source[span], matrix.t(), bias)
        self._steps, self._owns_logits, group = spec.steps, matrix is not None, spec.vocabulary.group
        targets = spec.targets[span, None].long()
        self._counted = targets != IGNORED
        self._columns, self._held = spec.vocabulary.locate(targets.where(self._counted, 0))
        is_untouched = all(step is Tensor.float for step in self._steps)
        self._is_fused = is_untouched and rowwise.applies(self._raw) and self._raw.is_contiguous()
        normalisers, chosen = self._fused_statistics() if self._is_fused else self._statistics()
        gathered = group.all_gather_stacked(torch.stack([normalisers, chosen.where(self._held, 0)]))
        normaliser = gathered[:, 0].logsumexp(0)
        self._local_mass = (gathered[group.rank, 0] - normaliser).exp()
        self.loss = (normaliser - gathered[:, 1].sum(0)).where(self._counted, 0).sum()

    def _statistics(self) -> tuple[Tensor, Tensor]:
        """Each token's logsumexp, and its target's logit."""
        normalisers, chosen = [], []
        for raw, columns in _blocks(self._raw, self._columns):
            block = self._adjusted(raw)
            # This is logsumexp, which torch computes in several slower passes.
            normalisers.append(block.amax(1, keepdim=True) - block.log_softmax(1).amax(1, keepdim=True))
            chosen.append(block.gather(1, columns))
        return torch.cat(normalisers), torch.cat(chosen)

    def _fused_statistics(self) -> tuple[Tensor, Tensor]:
        self._chosen = self._raw.gather(1, self._columns).float()
        self._maxima, self._sums = torch.empty_like(self._chosen), torch.empty_like(self._chosen)
        rowwise.run(Kernel.SOFTMAX_STATISTICS, len(self._raw), self._raw.shape[1], self._maxima, self._sums, self._raw)
        return self._maxima + self._sums.log(), self._chosen

    def into_gradient(self, upstream: Tensor) -> Tensor:
        """Softmax less one-hot, scaled and carried back through the steps. May overwrite the chunk's logits."""
        out = self._raw if self._owns_logits else torch.empty_like(self._raw)
        scale = upstream.to(self._local_mass.dtype) * self._counted
        if self._is_fused:
            scales = scale * self._local_mass / self._sums
            rowwise.run(Kernel.SCALED_EXP, len(out), out.shape[1], out, self._raw, self._maxima, scales)
            # The target's entry cancels when it is likely, so it is not rounded before the subtraction.
            at_target = (self._chosen - self._maxima).exp() * scales - scale * self._held
            # In bf16, `scatter_` would copy all of `out` to fp32 and back.
            out[torch.arange(len(out), device=out.device)[:, None], self._columns] = at_target.to(out.dtype)
            return out
        per_token = (scale * self._local_mass, self._columns, -scale * self._held)
        for raw, out_block, softmax_scale, columns, target_term in _blocks(self._raw, out, *per_token):
            with torch.set_grad_enabled(bool(self._steps)):
                leaf = raw.detach().requires_grad_(bool(self._steps))
                block = self._adjusted(leaf)
            gradient = block.softmax(1).mul_(softmax_scale).scatter_add_(1, columns, target_term)
            out_block.copy_(torch.autograd.grad(block, leaf, gradient)[0] if self._steps else gradient)
        return out

    def _adjusted(self, raw: Tensor) -> Tensor:
        for step in self._steps:
            raw = step(raw)
        return raw.to(torch.promote_types(raw.dtype, torch.float32))


def _blocks(raw: Tensor, *per_token: Tensor) -> Iterator[tuple[Tensor, ...]]:
    if raw.is_cpu:  # softmax gives each thread whole rows
        rows = max(_CPU_BLOCK_ELEMENTS // raw.shape[1], 1) * torch.get_num_threads()
    else:
        rows = max(_ACCELERATOR_BLOCK_ELEMENTS // raw.shape[1], 1)
    return zip(*(tensor.split(rows) for tensor in (raw, *per_token)), strict=True)


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, source: Tensor, weight: Tensor | None, bias: Tensor | None, extra: Tensor, spec: _LossSpec
    ) -> Tensor:
        ctx.save_for_backward(source, weight, bias)
        ctx.weight, ctx.spec, ctx.store, ctx.chunk, ctx.incomplete = weight, spec, active_store(), None, None
        total = extra.to(torch.promote_types(source.dtype, torch.float32)) * spec.scale
        spans = spec.spans(source, weight)
        if len(spans) > 1 and spec.defers and any(ctx.needs_input_grad):
            ctx.incomplete = total.detach()
            return total
        matrix = None if weight is None else weight.to(source.dtype)
        for span in reversed(spans):  # the chunk that is kept must be the first that backward needs
            ctx.chunk = None  # free one before making the next
            ctx.chunk = _Chunk(source, matrix, bias, spec, span)
            total += ctx.chunk.loss * spec.scale
        return total

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (source, weight, bias), spec = ctx.saved_tensors, ctx.spec
        needs_source, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        upstream, spans = upstream * spec.scale, spec.spans(source, weight)
        incomplete, ctx.incomplete = ctx.incomplete, None
        matrix = None if weight is None else weight.to(source.dtype)

        def logit_gradient(span: slice) -> Tensor:
            chunk, ctx.chunk = ctx.chunk or _Chunk(source, matrix, bias, spec, span), None
            if incomplete is not None:
                incomplete.add_(chunk.loss * spec.scale)
            return chunk.into_gradient(upstream)

        if matrix is None:
            return logit_gradient(spans[0]), None, None, upstream, None
        store = ctx.store if len(spans) == 1 else None  # deferring several chunks would hold all the logits after all
        source_parts, weight_gradient, bias_gradient = [], None, None
        for span in spans:
            gradient = logit_gradient(span)
            if needs_source:
                source_parts.append(matmul(gradient, matrix))
            if needs_weight:
                part = _weight_gradient(ctx.weight, store, gradient.t(), source[span])
                weight_gradient = _add(weight_gradient, part)
            if needs_bias:
                bias_gradient = _add(bias_gradient, gradient.sum(0))
            del gradient
        return torch.cat(source_parts) if needs_source else None, weight_gradient, bias_gradient, upstream, None


def _weight_gradient(weight: Tensor, store: WeightGradStore | None, left: Tensor, right: Tensor) -> Tensor | None:
    return route_gradient(weight, store, partial(add_matmul, weight, left, right), partial(matmul, left, right))


def _add(total: Tensor | None, part: Tensor | None) -> Tensor | None:
    return part if total is None or part is None else total.add_(part)
