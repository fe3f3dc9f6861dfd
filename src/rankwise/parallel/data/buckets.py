"""Which parameters share a flat buffer, and where each lies in it. A pure function of the model's shapes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

# Parameters and slices start at multiples of this many elements. Vectorised kernels then handle every element in the
# same SIMD lane whatever the bucket size, so that it cannot change the bits.
ALIGNMENT = 64
BUCKET_MB = 25


@dataclass(frozen=True)
class BucketKind:
    """What all the parameters of one bucket have in common."""

    dtype: torch.dtype
    master_dtype: torch.dtype  # of gradients, and of what the optimizer updates
    trainable: bool
    scope: int
    block: int | None  # at zero=3, the block whose forward needs them
    group: int  # which of the engine's reduction groups shards them and reduces their gradients

    @property
    def has_master(self) -> bool:
        return self.master_dtype != self.dtype


@dataclass(frozen=True)
class Bucket:
    """`parameters[i]` lies at `bounds[i]` of a flat buffer of `numel` elements, which splits evenly over the ranks."""

    parameters: tuple[str, ...]
    bounds: tuple[tuple[int, int], ...]
    numel: int
    kind: BucketKind

    @property
    def nbytes(self) -> int:
        return self.numel * self.kind.master_dtype.itemsize

    def __repr__(self) -> str:
        lines = (f"\n  {name} {list(bounds)}" for name, bounds in zip(self.parameters, self.bounds, strict=True))
        return f"{self.nbytes} bytes of {self.kind.master_dtype}{''.join(lines)}"


class Buckets(tuple[Bucket, ...]):
    def __repr__(self) -> str:
        return "\n".join(f"bucket {index}: {bucket}" for index, bucket in enumerate(self))


class ClassifiedParameter(NamedTuple):
    name: str
    parameter: torch.nn.Parameter
    kind: BucketKind


def plan_buckets(entries: Sequence[ClassifiedParameter], bucket_mb: float, slice_counts: Sequence[int]) -> list[Bucket]:
    """Fill buckets from the last parameter to the first, and list them in the order that backward completes them.

    `slice_counts` says, for each reduction group, into how many equal parts its buckets must split. A subgroup's
    parameter is alone in its bucket, so that all ranks number the buckets alike even if their parts differ in size.
    """
    filled: list[list[int]] = []
    filling: dict[BucketKind, tuple[list[int], float]] = {}
    for position, (_, parameter, kind) in reversed(list(enumerate(entries))):
        nbytes = parameter.numel() * kind.master_dtype.itemsize
        positions, room = filling.get(kind, ([], -1.0))
        if nbytes > room or kind.group:
            positions, room = [], bucket_mb * 2**20
            filled.append(positions)
        positions.append(position)
        filling[kind] = positions, room - nbytes
    filled.sort(key=lambda positions: -positions[-1])
    return [_lay_out([entries[position] for position in positions], slice_counts) for positions in filled]


def _lay_out(entries: Sequence[ClassifiedParameter], slice_counts: Sequence[int]) -> Bucket:
    bounds, start, kind = [], 0, entries[0].kind
    for entry in entries:
        bounds.append((start, start + entry.parameter.numel()))
        start += _round_up(entry.parameter.numel(), ALIGNMENT)
    names = tuple(entry.name for entry in entries)
    return Bucket(names, tuple(bounds), _round_up(start, ALIGNMENT * slice_counts[kind.group]), kind)


def _round_up(number: int, step: int) -> int:
    return -(-number // step) * step
