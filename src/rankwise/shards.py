"""Which part of a whole parameter a rank holds. Clipping, checkpoints and loading all read this one record.

A *shard* is what tensor or expert parallelism leaves on a rank. ZeRO then gives each replica a flat *slice* of it.
An element that several ranks *hold* is *owned* by exactly one of them.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

Range = tuple[int, int]
Box = tuple[Range, ...]


@dataclass(frozen=True)
class Shard:
    """The `ranges` of a tensor of `shape` along `dim`, joined in order. Fused projections have several.

    Where ranks hold the same elements, only one of them has those in `owned`, to count them and to save them.
    A tensor that is cut along a second dimension too, as by both ep and tp, has that cut in `outer`.
    """

    shape: tuple[int, ...]
    dim: int
    ranges: tuple[Range, ...]
    owned: tuple[Range, ...]
    outer: "Shard | None" = None

    @classmethod
    def whole(cls, shape: Sequence[int], owner: bool = True) -> Self:
        everything = ((0, shape[0] if shape else 1),)
        return cls(tuple(shape), 0, everything, everything if owner else ())

    @property
    def local_shape(self) -> tuple[int, ...]:
        held = sum(stop - start for start, stop in self.ranges)
        shape = self.outer.local_shape if self.outer else self.shape
        return tuple(held if dim == self.dim else size for dim, size in enumerate(shape))

    def cut(self, inner: "Shard") -> "Shard":
        """The part of the whole that `inner`, a shard of this one's local tensor, is."""
        if inner.local_shape == inner.shape:
            return self if inner.owned else replace(self, owned=())
        assert inner.dim != self.dim
        return replace(inner, shape=self.shape, outer=self)

    def take(self, whole: Tensor) -> Tensor:
        """This rank's part of `whole`: the tensor itself where that is all of it, otherwise a copy."""
        whole = self.outer.take(whole) if self.outer else whole
        if not self.shape or self.ranges == ((0, self.shape[self.dim]),):
            return whole
        parts = [whole.narrow(self.dim, start, stop - start) for start, stop in self.ranges]
        return torch.cat(parts or [whole.narrow(self.dim, 0, 0)], self.dim)

    def shrink(self, parameter: Tensor) -> None:
        """Keep only this rank's part of a whole parameter. It stays the same object, so ties survive."""
        kept, parameter.grad = self.take(parameter.data), None
        # A change of dtype on the way makes autograd forget the old shape, which it otherwise keeps while any earlier
        # output of the model is alive.
        parameter.data = kept.new_empty(0, dtype=torch.complex64)
        parameter.data = kept

    def boxes(self, values: Tensor, start: int, owned_only: bool = False) -> Iterator[tuple[Box, Tensor]]:
        """Cut `values`, the flattened local tensor from `start` on, into views that are each a box of the whole."""
        flat = values.view(-1)
        if not self.shape:
            if len(flat) and (self.owned or not owned_only):
                yield (), flat.view(())
            return
        offset = 0
        for local in _boxes_of_flat_range(self.local_shape, start, start + len(flat)):
            view = flat[offset : offset + volume(local)].view(extents(local))
            offset += view.numel()
            yield from self.in_whole(local, view, owned_only)

    def in_whole(self, local: Box, values: Tensor, owned_only: bool) -> Iterator[tuple[Box, Tensor]]:
        """Cut `values`, the box `local` of this rank's tensor, into boxes of the whole."""
        for whole_range, first in self._locate(local[self.dim], self.owned if owned_only else self.ranges):
            box = (*local[: self.dim], whole_range, *local[self.dim + 1 :])
            view = values.narrow(self.dim, first, whole_range[1] - whole_range[0])
            yield from self.outer.in_whole(box, view, owned_only) if self.outer else [(box, view)]

    def _locate(self, local: Range, wanted: tuple[Range, ...]) -> Iterator[tuple[Range, int]]:
        """The parts of a `local` range that lie in `wanted`: each as a whole range, and its offset in `local`."""
        position = 0
        for start, stop in self.ranges:
            shift = start - position
            for part in wanted:
                if common := _common((start, stop), part, (local[0] + shift, local[1] + shift)):
                    yield common, common[0] - shift - local[0]
            position += stop - start


def extents(box: Box) -> tuple[int, ...]:
    return tuple(stop - start for start, stop in box)


def volume(box: Box) -> int:
    return math.prod(extents(box))


def whole_box(shape: Sequence[int]) -> Box:
    return tuple((0, size) for size in shape)


def overlap(first: Box, second: Box) -> Box | None:
    sides = [_common(*pair) for pair in zip(first, second, strict=True)]
    return tuple(side for side in sides if side) if all(sides) else None


def within(inner: Box, outer: Box) -> tuple[slice, ...]:
    """The index of `inner` in a tensor that holds `outer`."""
    return tuple(slice(start - base, stop - base) for (start, stop), (base, _) in zip(inner, outer, strict=True))


def _common(*ranges: Range) -> Range | None:
    start, stop = max(start for start, _ in ranges), min(stop for _, stop in ranges)
    return (start, stop) if start < stop else None


def _boxes_of_flat_range(shape: tuple[int, ...], start: int, stop: int) -> Iterator[Box]:
    """A run of a row-major tensor is the end of a row, some whole rows and the start of a row, recursively."""
    if start >= stop:
        return
    if not shape:
        yield ()
        return
    stride = math.prod(shape[1:])
    while start < stop:
        row, offset = divmod(start, stride)
        if offset == 0 and (rows := (stop - start) // stride):
            yield ((row, row + rows), *whole_box(shape[1:]))
            start += rows * stride
        else:
            end = min(stride, stop - row * stride)
            yield from (((row, row + 1), *rest) for rest in _boxes_of_flat_range(shape[1:], offset, end))
            start += end - offset
