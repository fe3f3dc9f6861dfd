"""Schedule `auto`: the first real step is measured, and the rest run the best schedule for what it showed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from rankwise.errors import InputError
from rankwise.parallel.pipeline.balance import balance, neighbours, shift_tails, stage_totals
from rankwise.schedules import Costs, Schedule, search, simulate
from rankwise.schedules.bounds import lower_bound
from rankwise.schedules.placements import stages_by_rank

# Each candidate costs a search, and among more ranks one block counts for less.
_MAX_RANKS_TO_REBALANCE = 4
_MAX_CANDIDATES = 6
_WORTHWHILE = 0.995  # a candidate must beat the best step time by this factor
_WORTH_AN_INNER_CUT = 0.96  # which sends more, and lets a rank hold more activations


@dataclass(frozen=True)
class ScheduleTuner:
    """Finds schedules for one cut of a model, which gives each stage its blocks and its rank."""

    work: Sequence[int]  # the estimate before the blocks, for each block, and after the blocks
    stage_blocks: Sequence[range]
    stage_ranks: tuple[int, ...]
    microbatches: int
    memory_limit: float | None
    has_inner_cuts: bool = False  # `work` and `stage_blocks` then count pieces of blocks

    @property
    def ranks(self) -> int:
        return max(self.stage_ranks) + 1

    @property
    def estimate(self) -> Costs:
        """Time and memory in proportion to each stage's work."""
        sizes = self._sizes()
        return Costs(sizes, sizes, sizes, memory=sizes)

    def _sizes(self) -> list[float]:
        return [load * self.ranks / max(sum(self.work), 1) for load in stage_totals(self.work, self.stage_blocks)]

    def rebalance(self) -> "ScheduleTuner":
        """The quickest of this V and its neighbours. One that is less even may fit more microbatches in memory."""
        if len(self.stage_ranks) == self.ranks or self.ranks > _MAX_RANKS_TO_REBALANCE:
            return self
        return self._quickest([replace(self, stage_blocks=each) for each in neighbours(self.stage_blocks)], _WORTHWHILE)

    def is_uneven(self) -> bool:
        """Whether the busiest rank has so much more work than the mean that an inner cut might pay."""
        return self.microbatches > 1 and max(self._by_rank(self._sizes())) * _WORTH_AN_INNER_CUT > 1

    def cut_inside(self, work: Sequence[int], counts: Sequence[int]) -> "ScheduleTuner":
        """A cut of blocks that have `counts` pieces, with this `work`, if one is clearly quicker; or else this cut."""
        nearby = [self.stage_blocks]
        if len(self.stage_ranks) > self.ranks <= _MAX_RANKS_TO_REBALANCE:
            held = self._by_rank(list(map(len, self.stage_blocks)))
            nearby += [each for each in neighbours(self.stage_blocks) if self._by_rank(list(map(len, each))) == held]
        finer = replace(self, work=work, has_inner_cuts=True)
        cuts = [shift_tails(work, counts, each, self.stage_ranks) for each in nearby]
        return self._quickest([replace(finer, stage_blocks=each) for each in cuts], _WORTH_AN_INNER_CUT)

    def _quickest(self, others: Sequence["ScheduleTuner"], margin: float) -> "ScheduleTuner":
        best, *short = (replace(each, microbatches=min(self.microbatches, 4 * self.ranks)) for each in (self, *others))
        candidates = sorted(filter(ScheduleTuner.uses_every_rank, short), key=ScheduleTuner.bound)
        to_beat = best.estimated_step() * margin
        for candidate in candidates[:_MAX_CANDIDATES]:
            if candidate.bound() < to_beat and (step := candidate.estimated_step()) < to_beat:
                best, to_beat = candidate, step * _WORTHWHILE
        return replace(best, microbatches=self.microbatches)

    def first_schedule(self) -> Schedule:
        """The schedule of the profiled step. It defers no W, since the memory that W would keep is not yet known."""
        sizes = self._sizes()
        found = self._search(Costs(sizes, [2 * size for size in sizes], 0, w_memory=0, memory=sizes))
        return Schedule([[action for action in row if action.kind != "W"] for row in found.ranks], "auto")

    def best(self, costs: Costs, fallback: Schedule) -> Schedule:
        try:
            return self._search(costs)
        except InputError:  # the limit was met by the estimate and is just missed by the measured costs
            return fallback

    def uses_every_rank(self) -> bool:
        return all(self._by_rank(self._sizes()))

    def _by_rank(self, amounts: Sequence[float]) -> list[float]:
        return [sum(amounts[stage] for stage in stages) for stages in stages_by_rank(self.stage_ranks)]

    def bound(self) -> float:
        return lower_bound(
            self.stage_ranks, self.microbatches, self.estimate.per_stage(self.ranks, len(self.stage_ranks))
        )

    def estimated_step(self) -> float:
        try:
            return simulate(self._search(self.estimate), self.estimate).makespan
        except InputError:  # this cut cannot meet the limit
            return math.inf

    def _search(self, costs: Costs) -> Schedule:
        limit = self.memory_limit
        if limit is None and len(self.stage_ranks) > self.ranks:
            limit = self._peak_of_1f1b(costs.per_stage(self.ranks, len(self.stage_ranks)).memory)
        return search(self.ranks, self.microbatches, costs, limit, stage_ranks=self.stage_ranks)

    def _peak_of_1f1b(self, memory: Sequence[float]) -> float:
        """On the cut that 1F1B would get, which is not this one. Never too little for one microbatch."""
        straight = stage_totals(self._by_block(memory), balance(self.work, range(self.ranks)))
        peaks = [min(self.ranks - rank, self.microbatches) * held for rank, held in enumerate(straight)]
        return max(*peaks, *self._by_rank(memory))

    def _by_block(self, memory: Sequence[float]) -> list[float]:
        """Memory laid out like `work`. The middle stages show what the blocks of an end stage hold."""
        sizes = [sum(self.work[1 + block] for block in blocks) for blocks in self.stage_blocks]
        rate = sum(memory[1:-1]) / max(sum(sizes[1:-1]), 1)
        inner = [min(memory[0], rate * sizes[0]), *memory[1:-1], min(memory[-1], rate * sizes[-1])]
        if self.has_inner_cuts:  # else the limit could fall just short of two microbatches in the middle stages
            inner = [rate * size for size in sizes]
        by_block = [
            held * self.work[1 + block] / max(size, 1)
            for held, size, blocks in zip(inner, sizes, self.stage_blocks, strict=True)
            for block in blocks
        ]
        return [max(memory[0] - inner[0], 0), *by_block, max(memory[-1] - inner[-1], 0)]
