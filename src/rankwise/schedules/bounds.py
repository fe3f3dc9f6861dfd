"""Step times that no schedule can beat."""

import math
from collections.abc import Sequence

from rankwise.schedules.costs import ROUNDING, StageCosts
from rankwise.schedules.placements import Placement, stages_by_rank


def lone_starts(placement: Placement, costs: StageCosts) -> dict[tuple[str, int], float]:
    """When each F and B starts for a microbatch that has the pipeline to itself, in the order in which they run."""
    stages, durations = range(len(placement)), costs.durations()
    starts = {}
    clock, previous = 0.0, placement[0]
    for kind, stage in [*(("F", stage) for stage in stages), *(("B", stage) for stage in reversed(stages))]:
        starts[kind, stage] = clock + (0.0 if placement[stage] == previous else costs.latency)
        clock, previous = starts[kind, stage] + durations[kind][stage], placement[stage]
    return starts


def lower_bound(
    placement: Placement, microbatches: int, costs: StageCosts, limits: Sequence[float] | None = None
) -> float:
    """A rank has all of its work still to do when the first F reaches it.

    Given memory limits: when the first B reaches it, it has done only the forwards whose activations fit.
    """
    starts = lone_starts(placement, costs)
    bound = 0.0
    for rank, stages in enumerate(stages_by_rank(placement)):
        work = microbatches * costs.work(stages)
        bound = max(bound, starts["F", stages[0]] + work)
        if limits is not None:
            head_start = _forward_time_within(limits[rank], stages, microbatches, costs)
            bound = max(bound, starts["B", stages[-1]] + work - head_start)
    return bound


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
