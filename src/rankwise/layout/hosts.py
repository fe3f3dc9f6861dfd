"""Which groups cross hosts."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from rankwise.layout.node import Node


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
