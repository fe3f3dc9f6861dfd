"""What to measure."""

import itertools
from dataclasses import dataclass

import torch

from rankwise.diagnostics.collectives import BETWEEN_TWO, COLLECTIVES, Case
from rankwise.diagnostics.names import parse_size
from rankwise.errors import InputError

_MAX_SIZES = 1000


@dataclass(frozen=True)
class BenchSettings:
    backend: str
    device: str
    sizes: tuple[int, ...]
    collectives: tuple[str, ...] = ("all_reduce",)
    dtypes: tuple[torch.dtype, ...] = (torch.float32,)
    ops: tuple[str, ...] = ("sum",)
    communicator: str | None = None
    against: tuple[str, ...] = ()
    iterations: int | None = None
    warmup: int = 3
    shared: bool = False
    in_place: bool = False
    asynchronous: bool = False
    pairs: bool = False
    overlap: bool = False

    def cases(self, world: int) -> list[Case]:
        """Without repeats: a copy has no operator, a barrier no size, and small sizes round to one count."""
        names = [name for name in self.collectives if world > 1 or name not in BETWEEN_TWO]
        if not names or (self.pairs and world == 1):
            raise InputError("Sending needs 2 ranks or more, and there is 1. Use --ranks 2.")
        if self.pairs:
            send = self._case("send", self.dtypes[0], "sum", self.sizes[-1], world)
            pairs = itertools.permutations(range(world), 2)
            return [Case("send", send.dtype, send.shape, root=root, peer=peer) for root, peer in pairs]
        grid = itertools.product(names, self.dtypes, self.ops, self.sizes)
        return list(dict.fromkeys(self._case(*point, world) for point in grid))

    def iterations_for(self, size: int) -> int:
        return self.iterations or min(200, max(20, (64 << 20) // max(size, 1)))

    def _case(self, name: str, dtype: torch.dtype, op: str, size: int, world: int) -> Case:
        if name == "barrier":
            return Case(name, self.dtypes[0], (0,), asynchronous=self.asynchronous)
        entry = COLLECTIVES[name]
        return Case(
            name,
            dtype,
            (max(1, size // (dtype.itemsize * entry.blocks(world))),),
            kind="float" if dtype.is_floating_point else "int",
            op=op if entry.reduces else "sum",
            peer=1,
            in_place=self.in_place and name == "all_gather",
            asynchronous=self.asynchronous and name not in BETWEEN_TWO,
        )


def size_range(begin: str | None, end: str | None, factor: float) -> tuple[int, ...]:
    """The sizes of nccl-tests' -b, -e and -f. A missing end is 1K or 16M, as far as the other allows."""
    last = parse_size("-e", end) if end else None
    first = parse_size("-b", begin) if begin else min(1 << 10, last or 1 << 10)
    last = last or max(first, 16 << 20)
    if first > last:
        raise InputError(f"-b {begin} is larger than -e {end}. Swap them.")
    if not 1 < factor <= 1e9:
        raise InputError(f"-f is {factor:g}, so the sizes would not reach -e. Use a factor above 1, such as 2.")
    sizes = [float(first)]
    while sizes[-1] * factor <= last:
        sizes.append(sizes[-1] * factor)
        if len(sizes) > _MAX_SIZES:
            raise InputError(f"-f {factor} gives more than {_MAX_SIZES} sizes. Use a larger factor.")
    return tuple(round(size) for size in sizes)
