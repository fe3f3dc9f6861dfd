"""Which tokens of a row each rank holds, and the differentiable collectives between a row and its parts."""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, cached_property, partial
from typing import Any

import torch
from torch import Tensor

from rankwise import _compat
from rankwise.distributed.group import Group


class Zigzag:
    """`rows` rows of `length` tokens, each cut into 2 * size equal chunks. Rank r holds the r-th from each end.

    That gives all ranks the same causal work. Copies of the last token fill the last chunks, and `gather` drops them.
    """

    def __init__(self, group: Group, rows: int, length: int) -> None:
        self.group, self.rows, self.length = group, rows, length
        self._chunk = -(-length // (2 * group.size))
        self.local_length = 2 * self._chunk

    @cached_property
    def index(self) -> Tensor:
        """The place in the row of each of this rank's tokens."""
        chunks = torch.arange(self.local_length * self.group.size, device=self.group.device).view(-1, self._chunk)
        return torch.cat([chunks[self.group.rank], chunks[-1 - self.group.rank]]).clamp(max=self.length - 1)

    def cut(self, whole: Tensor, dim: int) -> Tensor:
        return whole.index_select(dim, self.index.to(whole.device))

    def gather(self, local: Tensor, dim: int) -> Tensor:
        """All-gather forward and reduce-scatter backward: every rank's loss may depend on every token."""
        return _Gather.apply(local, self, dim)

    def all_gather(self, local: Tensor, dim: int) -> Tensor:
        halves = [part.chunk(2, dim) for part in self.group.all_gather_stacked(local)]
        chunks = [early for early, _ in halves] + [late for _, late in reversed(halves)]
        sizes = (min(max(self.length - number * self._chunk, 0), self._chunk) for number in range(len(chunks)))
        kept = [chunk.narrow(dim, 0, size) for chunk, size in zip(chunks, sizes, strict=True)]
        return torch.cat(kept, dim).contiguous()

    def reduce_scatter(self, whole: Tensor, dim: int) -> Tensor:
        size = self.group.size
        parts = whole.new_zeros((size, *whole.shape[:dim], self.local_length, *whole.shape[dim + 1 :]))
        for number, chunk in enumerate(whole.split(self._chunk, dim)):
            rank, start = (number, 0) if number < size else (2 * size - 1 - number, self._chunk)
            parts[rank].narrow(dim, start, chunk.shape[dim]).copy_(chunk)
        own = torch.empty_like(parts[0])
        self.group.wait(self.group.reduce_bucket(own.view(-1), parts.view(-1), average=False))
        return own

    @contextmanager
    def gathered(self, tensors: Sequence[Tensor], dim: int) -> Iterator[list[Tensor]]:
        """Whole rows, which the block does not keep for backward. It keeps `tensors`, and backward gathers again."""
        # Hooks do not nest, and those outside may be activation checkpointing's.
        keep, fetch = _compat.top_saved_tensors_hooks(True) or (Tensor.detach, lambda kept: kept)
        wholes = [self.gather(tensor, dim) for tensor in tensors]
        sources = {whole.untyped_storage().data_ptr(): local for whole, local in zip(wholes, tensors, strict=True)}
        kept: dict[int, Callable[[], Tensor]] = {}

        def pack(tensor: Tensor) -> Callable[[], Tensor]:
            address = tensor.untyped_storage().data_ptr() if type(tensor) is Tensor else 0
            if address not in sources:
                return partial(fetch, keep(tensor))
            if address not in kept:  # one gather serves all saved views, and is freed with the last of them
                local = keep(sources[address])
                kept[address] = cache(lambda: self.all_gather(fetch(local).detach(), dim))
            whole, geometry = kept[address], (tensor.shape, tensor.stride(), tensor.storage_offset())
            return lambda: whole().as_strided(*geometry)

        try:
            with torch.autograd.graph.saved_tensors_hooks(pack, operator.call):
                yield wholes
        finally:  # the graph holds `pack`, and with it these tables
            sources.clear()
            kept.clear()


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, zigzag: Zigzag, dim: int) -> Tensor:
        ctx.zigzag, ctx.dim = zigzag, dim
        return zigzag.all_gather(local, dim)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.zigzag.reduce_scatter(gradient, ctx.dim), None, None
