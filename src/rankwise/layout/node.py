"""One node of a layout, and the arithmetic of its groups."""

from collections.abc import Iterator
from dataclasses import dataclass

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
