"""The search for the shortest step within a memory limit."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import accumulate, product
from operator import attrgetter

from rankwise.errors import InputError
from rankwise.schedules.actions import Action, check_size
from rankwise.schedules.bounds import tight_bound
from rankwise.schedules.costs import ROUNDING, Amount, Costs, StageCosts, limits_by_rank
from rankwise.schedules.placements import Placement, loop_counts, regular_placements, stages_by_rank, subdivided
from rankwise.schedules.recipes import RECIPES
from rankwise.schedules.schedule import Schedule
from rankwise.schedules.simulator import simulate

MAX_STAGES_PER_RANK = 64
_STRICT = 1 + 1e-13  # tighter than the dispatcher's allowance for rounding, so that what passes here cannot stall there


def search(
    ranks: int,
    microbatches: int,
    costs: Costs | None = None,
    memory_limit: Amount | None = None,
    stages_per_rank: int | None = None,
    *,
    stage_ranks: Sequence[int] | None = None,
) -> Schedule:
    """The quickest schedule found that fits, never slower than a named one that does. The same call gives the same one.

    Args:
        memory_limit: for all ranks or for each, in the units of `costs.memory`. By default, 1F1B's peak.
        stages_per_rank: by default what per-stage costs imply, or else the better of 1 and 2.
        stage_ranks: fixes the rank of each stage, which the search otherwise chooses.
    """
    costs = costs or Costs()
    placements = _placements(ranks, microbatches, costs, stages_per_rank, stage_ranks)
    options = {placement: costs.per_stage(ranks, len(placement)) for placement in placements}
    if memory_limit is None:
        memory_limit = _default_limit(ranks, microbatches, options)
    limits = limits_by_rank(memory_limit, ranks)
    options = _that_fit(options, limits)
    best = simulate(_tuned(options, microbatches, limits), costs)
    for (placement, split), fused in product(options.items(), (False, True)):
        actual = split.fused() if fused else split
        if tight_bound(placement, microbatches, actual, limits) * ROUNDING < best.makespan:
            candidates = (_if_it_fits(rows, actual, limits) for rows in _named_on(placement, microbatches, fused))
            best = min([best, *(simulate(each, costs) for each in candidates if each)], key=attrgetter("makespan"))
    return best.schedule


def _placements(
    ranks: int, microbatches: int, costs: Costs, stages_per_rank: int | None, stage_ranks: Sequence[int] | None
) -> list[Placement]:
    check_size(ranks, microbatches, 1 if stages_per_rank is None else stages_per_rank)
    if stage_ranks is not None:
        if set(stage_ranks) != set(range(ranks)):
            raise InputError(f"stage_ranks is {list(stage_ranks)}: it must use each rank from 0 to {ranks - 1}.")
        if stages_per_rank and stages_per_rank * ranks != len(stage_ranks):
            raise InputError(f"stage_ranks does not have {stages_per_rank} stages a rank. Give only one of the two.")
        check_size(len(stage_ranks), microbatches)
        _check_depth(max(map(len, stages_by_rank(tuple(stage_ranks)))))
        return [tuple(stage_ranks)]
    if costs.stages and costs.stages % ranks:
        raise InputError(f"{ranks} ranks cannot share {costs.stages} stages equally. Give stage_ranks.")
    counts = [stages_per_rank] if stages_per_rank else [costs.stages // ranks] if costs.stages else [1, 2]
    check_size(ranks, microbatches, counts[-1])
    _check_depth(counts[-1])
    return [placement for count in counts for placement in regular_placements(ranks, count)]


def _check_depth(stages_per_rank: int) -> None:
    if stages_per_rank > MAX_STAGES_PER_RANK:
        raise InputError(f"auto takes at most {MAX_STAGES_PER_RANK} stages a rank, not {stages_per_rank}. Use fewer.")


def _default_limit(ranks: int, microbatches: int, options: dict[Placement, StageCosts]) -> float:
    """1F1B's peak if these stages were dealt out in order, but never too little for one microbatch."""
    placement, costs = next(iter(options.items()))
    in_order = stages_by_rank(tuple(sorted(placement)))
    peak = max(min(ranks - rank, microbatches) * costs.held(stages) for rank, stages in enumerate(in_order))
    return max(peak, min(max(map(costs.held, stages_by_rank(each))) for each, costs in options.items()))


def _that_fit(options: dict[Placement, StageCosts], limits: Sequence[float]) -> dict[Placement, StageCosts]:
    """A microbatch holds all of a rank's stages at once, and a schedule that runs one at a time needs no more."""

    def worst(placement: Placement) -> tuple[float, int, list[int]]:
        local = enumerate(stages_by_rank(placement))
        excesses = [(options[placement].held(stages) - limits[rank] * _STRICT, rank, stages) for rank, stages in local]
        return max(excesses, key=lambda excess: excess[0])

    fitting = {placement: costs for placement, costs in options.items() if worst(placement)[0] <= 0}
    if not fitting:
        nearest = min(options, key=worst)
        _, rank, stages = worst(nearest)
        need = options[nearest].held(stages)
        raise InputError(
            f"No schedule fits a memory limit of {limits[rank]:g}: rank {rank} holds {need:g} after "
            f"{Action('F', stages[-1], 0)}, even with one microbatch at a time. Raise the limit to {need:g} or more."
        )
    return fitting


def _tuned(options: dict[Placement, StageCosts], microbatches: int, limits: Sequence[float]) -> Schedule:
    # Imported here so that named schedules never wait for Numba and NumPy.
    from rankwise.schedules.policy import Evaluator, tune

    evaluators = []
    for placement, costs in options.items():
        local = stages_by_rank(placement)
        needs = [costs.held(stages) + costs.headroom(stages) for stages in local]
        if all(need <= limit * _STRICT for need, limit in zip(needs, limits, strict=True)):
            evaluators.append(Evaluator(placement, microbatches, costs, limits, fused=False))
        if any(map(costs.headroom, local)):  # splitting B costs memory, so it may not pay
            evaluators.append(Evaluator(placement, microbatches, costs, limits, fused=True))
    return tune(evaluators)


def _named_on(placement: Placement, microbatches: int, fused: bool) -> Iterator[Iterable[list[Action]]]:
    """The named schedules that have this placement, or would if each of their stages were cut into neighbours."""
    ranks = max(placement) + 1
    stages_per_rank = len(placement) // ranks
    for loops in loop_counts(stages_per_rank):
        parts = stages_per_rank // loops
        for recipe in RECIPES.values():
            if (
                recipe.fused == fused
                and recipe.takes(loops)
                and subdivided(recipe.shape(ranks, loops), parts) == placement
            ):
                yield map(partial(_cut, parts=parts), recipe.build(ranks, microbatches, loops))


def _cut(row: list[Action], parts: int) -> list[Action]:
    if parts == 1:
        return row
    offsets = {"F": range(parts), "B": range(parts)[::-1], "W": range(parts)[::-1]}
    return [Action(kind, stage * parts + offset, index) for kind, stage, index in row for offset in offsets[kind]]


def _if_it_fits(rows: Iterable[list[Action]], costs: StageCosts, limits: Sequence[float]) -> Schedule | None:
    """Most candidates overflow on their first rank, and then the other ranks' rows are never built."""
    changes, fitting = costs.memory_changes(), []
    for row, limit in zip(rows, limits, strict=True):
        if max(accumulate(changes[kind][stage] for kind, stage, _ in row)) > limit * ROUNDING:
            return None
        fitting.append(row)
    return Schedule(fitting, "auto")
