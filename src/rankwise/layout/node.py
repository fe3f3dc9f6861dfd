"""One node of a layout, the arithmetic of its groups, and which of them cross hosts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from rankwise.errors import InputError

WORLD = "world"


@dataclass(frozen=True)
class Node:
    """One axis, or a run of neighbouring axes. Each of its groups is `size` ranks that lie `stride` apart."""

    name: str
    size: int
    stride: int
    children: tuple["Node", ...] = ()

    @property
    def span(self) -> int:
        """How many consecutive ranks `stride` interleaved groups fill."""
        return self.size * self.stride

    def coordinate(self, rank: int) -> int:
        return rank // self.stride % self.size

    def group_of(self, rank: int) -> range:
        first = rank - self.coordinate(rank) * self.stride
        return range(first, first + self.span, self.stride)

    def group_at(self, index: int) -> range:
        """A group by its number. Groups are numbered in the order of their lowest ranks."""
        return self.group_of(index // self.stride * self.span + index % self.stride)

    def groups(self, world_size: int) -> list[list[int]]:
        return [list(self.group_at(index)) for index in range(world_size // self.size)]

    def group_number(self, rank: int) -> int:
        return rank // self.span * self.stride + rank % self.stride

    def walk(self) -> Iterator["Node"]:
        yield self
        for child in self.children:
            yield from child.walk()

    def coordinates(self, rank: int) -> dict[str, int]:
        """Of the root: a rank's coordinate at every node."""
        if not 0 <= rank < self.size:
            raise InputError(f"There is no rank {rank}: this layout has ranks 0 to {self.size - 1}.")
        return {node.name: node.coordinate(rank) for node in self.walk()}


@dataclass(frozen=True)
class Hosts:
    """The host of each world rank: a name, or a number."""

    of_rank: Sequence[str | int]

    @classmethod
    def evenly(cls, world_size: int, ranks_per_host: int) -> "Hosts":
        """Consecutive ranks fill one host after another, as torchrun and srun place them."""
        return cls([rank // ranks_per_host for rank in range(world_size)])

    @cached_property
    def ranks(self) -> dict[str | int, list[int]]:
        """The world ranks on each host."""
        ranks: dict[str | int, list[int]] = {}
        for rank, host in enumerate(self.of_rank):
            ranks.setdefault(host, []).append(rank)
        return ranks

    def count(self, group: range) -> int:
        """How many hosts a group has ranks on."""
        return len(set(self.of_rank[group.start : group.stop : group.step]))

    def counts(self, node: Node) -> list[int]:
        """The `count` of each of a node's groups."""
        return [
            len(set(self.of_rank[first : block + node.span : node.stride]))
            for block in range(0, len(self.of_rank), node.span)
            for first in range(block, block + node.stride)
        ]
