"""The one table of collectives: where each block of each rank's output comes from, and the bus factor.

Ranks here count within the group under test.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch

Kind = Literal["int", "float"]


class Route(NamedTuple):
    """The origin of one output block: this block of a sender's input, or of all inputs reduced if `sender` is None."""

    sender: int | None
    block: int = 0


@dataclass(frozen=True)
class Case:
    """One call, described well enough for any rank to regenerate every rank's input and result."""

    collective: str
    dtype: torch.dtype
    shape: tuple[int, ...]  # of one block; an input or output is one block, or one for each rank
    kind: Kind = "int"
    draw: int = 0  # picks the data
    op: str = "sum"
    root: int = 0
    peer: int = 0  # the receiver of a `send` from `root`
    dim: int = 0  # along which output blocks are joined
    misalign: int = 0  # elements by which the tensors lie off an allocation's start
    in_place: bool = False  # an all-gather's input is a slice of its output
    asynchronous: bool = False

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def entry(self) -> "Collective":
        return COLLECTIVES[self.collective]

    def routes(self, rank: int, world: int) -> list[Route]:
        return self.entry.routes(self, rank, world)

    def input_blocks(self, world: int) -> int:
        return world if self.entry.scatters else 1

    def nbytes(self, world: int) -> int:
        """The size as nccl-tests gives it: that of the larger of input and output."""
        return self.count * self.entry.blocks(world) * self.dtype.itemsize

    def joined_shape(self, blocks: int) -> tuple[int, ...]:
        shape = list(self.shape)
        shape[self.dim] *= blocks
        return tuple(shape)

    def input_shape(self, world: int) -> tuple[int, ...]:
        return self.joined_shape(self.input_blocks(world))

    def join(self, blocks: torch.Tensor) -> torch.Tensor:
        """Arrange a [blocks, count] tensor as a caller of the collective sees its output."""
        return torch.cat(blocks.view(-1, *self.shape).unbind(), self.dim)

    def split(self, output: torch.Tensor) -> torch.Tensor:
        """The inverse of `join`."""
        dim = self.dim % len(self.shape)
        return output.unflatten(dim, (-1, self.shape[dim])).movedim(dim, 0).contiguous().view(-1, self.count)


@dataclass(frozen=True)
class Collective:
    routes: Callable[[Case, int, int], list[Route]]  # (case, rank, world) -> the blocks of that rank's output
    bus_factor: Callable[[int], float] = lambda world: 1.0  # bus bandwidth over algorithm bandwidth, as in nccl-tests
    reduces: bool = False
    scatters: bool = False  # the input has a block for each rank
    gathers: bool = False  # the output has a block for each rank
    overwrites: bool = False  # one tensor is both input and output
    rooted: bool = False

    def blocks(self, world: int) -> int:
        return world if self.scatters or self.gathers else 1


def _remote_share(world: int) -> float:
    return (world - 1) / world


def _from_each(world: int, block: int = 0) -> list[Route]:
    return [Route(sender, block) for sender in range(world)]


COLLECTIVES = {
    "all_reduce": Collective(
        lambda case, rank, world: [Route(None)], lambda world: 2 * _remote_share(world), reduces=True, overwrites=True
    ),
    "reduce_scatter": Collective(
        lambda case, rank, world: [Route(None, rank)], _remote_share, reduces=True, scatters=True
    ),
    "all_gather": Collective(lambda case, rank, world: _from_each(world), _remote_share, gathers=True),
    "broadcast": Collective(lambda case, rank, world: [Route(case.root)], overwrites=True, rooted=True),
    "reduce": Collective(
        lambda case, rank, world: [Route(None)] if rank == case.root else [], reduces=True, overwrites=True, rooted=True
    ),
    "gather": Collective(
        lambda case, rank, world: _from_each(world) if rank == case.root else [],
        _remote_share,
        gathers=True,
        rooted=True,
    ),
    "scatter": Collective(
        lambda case, rank, world: [Route(case.root, rank)], _remote_share, scatters=True, rooted=True
    ),
    "all_to_all": Collective(
        lambda case, rank, world: _from_each(world, rank), _remote_share, scatters=True, gathers=True
    ),
    "send": Collective(lambda case, rank, world: [Route(case.root)] if rank == case.peer else [], rooted=True),
    "sendrecv": Collective(lambda case, rank, world: [Route((rank - 1) % world)]),  # all ranks, round a ring
    "barrier": Collective(lambda case, rank, world: []),
}
BETWEEN_TWO = ("send", "sendrecv")  # these need a second rank
