"""The schedules that have names."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

from rankwise.errors import InputError
from rankwise.schedules import v_shapes
from rankwise.schedules.actions import Action, check_size
from rankwise.schedules.placements import Placement, looped, zigzag
from rankwise.schedules.schedule import Schedule


def _alternating(
    ranks: int, microbatches: int, stages_per_rank: int, *, lead: int | None, lag: int | None
) -> Iterator[list[Action]]:
    """Stage s sits on rank s mod p. Each rank warms up with forwards, then alternates F and B.

    A rank runs `lead` more warm-up forwards than the next rank, or all of them if that is None. Its W trails its B by
    `lag` more than on the rank before, or is part of B if that is None.
    """
    # Microbatches go round in groups of at least p. A short last group is filled with passes that are dropped again.
    groups = max(1, microbatches // ranks)
    size = -(-microbatches // groups)
    visits = [
        (lap, microbatch)
        for first in range(0, microbatches, size)
        for lap in range(stages_per_rank)
        for microbatch in range(first, first + size)
    ]
    for rank in range(ranks):
        warmup = len(visits) if lead is None else (stages_per_rank - 1) * size + lead * (ranks - 1 - rank)
        turns = []
        for turn, (lap, microbatch) in enumerate(visits):
            if microbatch < microbatches:
                returning = (stages_per_rank - 1 - lap) * ranks + rank
                turns.append((turn, 0, Action("F", lap * ranks + rank, microbatch)))
                turns.append((turn + warmup, 1, Action("B", returning, microbatch)))
                if lag is not None:
                    turns.append((turn + warmup + lag * rank, 2, Action("W", returning, microbatch)))
        yield [action for _, _, action in sorted(turns)]


class Recipe(NamedTuple):
    build: Callable[[int, int, int], Iterable[list[Action]]]
    shape: Callable[[int, int], Placement]
    stages_per_rank: int
    flexible: bool  # whether it takes another number of stages a rank
    fused: bool = False  # whether B includes W

    def takes(self, stages_per_rank: int) -> bool:
        return self.flexible or stages_per_rank == self.stages_per_rank


RECIPES = {
    "gpipe": Recipe(partial(_alternating, lead=None, lag=None), looped, 1, flexible=True, fused=True),
    "1f1b": Recipe(partial(_alternating, lead=1, lag=None), looped, 1, flexible=False, fused=True),
    "interleaved": Recipe(partial(_alternating, lead=2, lag=None), looped, 2, flexible=True, fused=True),
    "zb-h1": Recipe(partial(_alternating, lead=1, lag=1), looped, 1, flexible=True),
    "zb-h2": Recipe(partial(_alternating, lead=2, lag=2), looped, 1, flexible=True),
    "zb-v": Recipe(lambda ranks, microbatches, _: v_shapes.zb_v(ranks, microbatches), zigzag, 2, flexible=False),
    "v-half": Recipe(lambda ranks, microbatches, _: v_shapes.v_half(ranks, microbatches), zigzag, 2, flexible=False),
}
KINDS = tuple(RECIPES)


def named(kind: str, ranks: int, microbatches: int, stages_per_rank: int | None = None) -> Schedule:
    """One of KINDS, for any number of ranks and microbatches."""
    if kind not in RECIPES:
        raise InputError(f"There is no schedule named {kind!r}. Use auto, {', '.join(KINDS)}.")
    recipe = RECIPES[kind]
    if stages_per_rank is None:
        stages_per_rank = recipe.stages_per_rank
    check_size(ranks, microbatches, stages_per_rank)
    if not recipe.takes(stages_per_rank):
        raise InputError(
            f"{kind} is defined only for stages per rank = {recipe.stages_per_rank}, not {stages_per_rank}. "
            "Leave that setting out, or use interleaved or auto."
        )
    return Schedule(list(recipe.build(ranks, microbatches, stages_per_rank)), kind)
