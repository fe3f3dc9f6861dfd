"""The search for the shortest step within a memory limit."""

from collections.abc import Sequence

from rankwise.errors import InputError
from rankwise.schedules.costs import Costs
from rankwise.schedules.recipes import RECIPES, named
from rankwise.schedules.schedule import Schedule
from rankwise.schedules.simulator import simulate


def search(
    ranks: int,
    microbatches: int,
    costs: Costs | None = None,
    memory_limit: float | Sequence[float] | None = None,
    stages_per_rank: int | None = None,
    *,
    stage_ranks: Sequence[int] | None = None,
) -> Schedule:
    """The quickest named schedule that fits."""
    costs = costs or Costs()
    stages = len(stage_ranks) if stage_ranks else costs.stages
    counts = [stages // ranks] if stages else [stages_per_rank] if stages_per_rank else [1, 2]
    if memory_limit is None:
        memory, laps = costs.per_stage(ranks, ranks * counts[0]).memory, counts[0]
        memory_limit = max(min(ranks - r, microbatches) * sum(memory[r * laps : (r + 1) * laps]) for r in range(ranks))
    limits = memory_limit if isinstance(memory_limit, Sequence) else [memory_limit] * ranks
    candidates = [named(k, ranks, microbatches, v) for v in counts for k in RECIPES if RECIPES[k].takes(v)]
    timelines = [
        simulate(each, costs) for each in candidates if not stage_ranks or each.stage_ranks == tuple(stage_ranks)
    ]
    fitting = [timeline for timeline in timelines if not timeline.first_excess(limits)]
    if not fitting:
        raise InputError(f"No schedule fits in a memory limit of {memory_limit}. Raise the limit.")
    return Schedule(min(fitting, key=lambda timeline: timeline.makespan).schedule.ranks, "auto")
