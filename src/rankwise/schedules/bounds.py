"""Step times that no schedule can beat."""

import math
from collections.abc import Sequence

from rankwise.schedules.costs import ROUNDING, StageCosts
from rankwise.schedules.placements import Placement, stages_by_rank


def earliest_starts(placement: Placement, costs: StageCosts) -> dict[tuple[str, int], float]:
    """When each F and B starts for a microbatch that has the pipeline to itself, in the order in which they run."""
    stages, durations = range(len(placement)), costs.durations()
    starts = {}
    clock, previous = 0.0, placement[0]
    for kind, stage in [*(("F", stage) for stage in stages), *(("B", stage) for stage in reversed(stages))]:
        starts[kind, stage] = clock + (0.0 if placement[stage] == previous else costs.latency)
        clock, previous = starts[kind, stage] + durations[kind][stage], placement[stage]
    return starts


def lower_bound(placement: Placement, microbatches: int, costs: StageCosts) -> float:
    """A rank has all of its work still to do when the first F reaches it."""
    starts = earliest_starts(placement, costs)
    return max(starts["F", stages[0]] + microbatches * costs.work(stages) for stages in stages_by_rank(placement))


def tight_bound(placement: Placement, microbatches: int, costs: StageCosts, limits: Sequence[float]) -> float:
    """The lower bound, raised by two more facts about each rank.

    When the first B reaches it, it has done only the forwards that fit in its memory. And after its last B, that
    microbatch has still to go back to the first stage.
    """
    starts = earliest_starts(placement, costs)
    path = starts["B", 0] + costs.backward[0] + costs.weight[0]
    bounds = [lower_bound(placement, microbatches, costs)]
    for stages, limit in zip(stages_by_rank(placement), limits, strict=True):
        warmup = _forward_time_within(limit, stages, microbatches, costs)
        bounds.append(starts["B", stages[-1]] + microbatches * costs.work(stages) - warmup)
        passes = microbatches * sum(costs.forward[stage] + costs.backward[stage] for stage in stages)
        cooldown = path - starts["B", stages[0]] - costs.backward[stages[0]]
        bounds.append(starts["F", stages[0]] + passes + cooldown)
    return max(bounds)


def _forward_time_within(limit: float, stages: Sequence[int], microbatches: int, costs: StageCosts) -> float:
    """At least the time of any set of forwards that fits: a knapsack, fractional unless the items are all one size."""
    sizes = {costs.memory[stage] for stage in stages}
    if len(sizes) == 1 and 0 < limit < (size := min(sizes)) * microbatches * len(stages):
        limit = size * math.floor(limit * ROUNDING / size)
    time = 0.0
    timed = [(costs.memory[stage], costs.forward[stage]) for stage in stages if costs.forward[stage]]
    for memory, duration in sorted(timed, key=lambda item: item[0] / item[1]):
        count = min(microbatches, limit / memory) if memory else microbatches
        time += count * duration
        limit -= count * memory
    return time
