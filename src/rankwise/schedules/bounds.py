"""Step times that no schedule can beat."""

from collections.abc import Sequence

from rankwise.schedules.costs import StageCosts


def lower_bound(stage_ranks: Sequence[int], microbatches: int, costs: StageCosts) -> float:
    """A rank has all of its work still to do when the first microbatch reaches it."""
    finish: dict[int, float] = {}
    arrival = 0.0
    for stage, rank in enumerate(stage_ranks):
        if stage and stage_ranks[stage - 1] != rank:
            arrival += costs.latency
        work = costs.forward[stage] + costs.backward[stage] + costs.weight[stage]
        finish[rank] = finish.get(rank, arrival) + microbatches * work
        arrival += costs.forward[stage]
    return max(finish.values())
