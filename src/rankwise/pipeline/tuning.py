"""Schedule `auto`: the first real step is measured, and the rest run the best schedule for what it showed."""

from collections.abc import Sequence
from dataclasses import dataclass

from rankwise.errors import InputError
from rankwise.pipeline.balance import balance, stage_totals
from rankwise.schedules import Costs, Schedule, search


@dataclass(frozen=True)
class Tuner:
    """Finds schedules for one cut of a model.

    Attributes:
        work: the estimate before the blocks, for each block, and after the blocks.
        shares: the blocks of each stage.
        homes: the rank of each stage.
    """

    work: Sequence[int]
    shares: Sequence[range]
    homes: Sequence[int]
    microbatches: int
    memory_limit: float | None

    def opening(self, sizes: Sequence[float]) -> Schedule:
        """For stages of these estimated sizes. No W waits, since what it would hold is not yet known."""
        found = self._search(Costs(sizes, [2 * size for size in sizes], 0, w_memory=0, memory=sizes), sizes)
        return Schedule([[action for action in row if action.kind != "W"] for row in found.ranks], "auto")

    def best(self, costs: Costs, opening: Schedule) -> Schedule:
        try:
            return self._search(costs, costs.per_stage(len(opening.ranks), len(self.homes)).memory)
        except InputError:  # the limit was met by the estimate and is just missed by the measurement
            return opening

    def _search(self, costs: Costs, memory: Sequence[float]) -> Schedule:
        ranks, limit = max(self.homes) + 1, self.memory_limit
        if limit is None and len(self.homes) > ranks:
            limit = self._peak_of_1f1b(memory, ranks)
        return search(ranks, self.microbatches, costs, limit, stage_ranks=self.homes)

    def _peak_of_1f1b(self, memory: Sequence[float], ranks: int) -> float:
        """On the cut that 1F1B would get, which is not this one. Never too little for one microbatch."""
        straight = stage_totals(self._by_block(memory), balance(self.work, range(ranks)))
        peaks = [min(ranks - rank, self.microbatches) * held for rank, held in enumerate(straight)]
        alone = [sum(held for home, held in zip(self.homes, memory, strict=True) if home == r) for r in range(ranks)]
        return max(*peaks, *alone)

    def _by_block(self, memory: Sequence[float]) -> list[float]:
        """Memory laid out like `work`. The middle stages show what the blocks of an end stage hold."""
        sizes = [sum(self.work[1 + block] for block in blocks) for blocks in self.shares]
        rate = sum(memory[1:-1]) / max(sum(sizes[1:-1]), 1)
        inner = [min(memory[0], rate * sizes[0]), *memory[1:-1], min(memory[-1], rate * sizes[-1])]
        spread = [
            held * self.work[1 + block] / max(size, 1)
            for held, size, blocks in zip(inner, sizes, self.shares, strict=True)
            for block in blocks
        ]
        return [memory[0] - inner[0], *spread, memory[-1] - inner[-1]]
