"""The named schedules. In the V shapes rank r holds stages r and 2p-1-r; in the others stage s is on rank s mod p."""

from collections import Counter, deque
from collections.abc import Callable, Container, Iterable, Iterator
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

from rankwise.errors import InputError
from rankwise.schedules.actions import Action, check_size, prerequisite
from rankwise.schedules.placements import Placement, looped, zigzag
from rankwise.schedules.schedule import Schedule


def _zb_v(ranks: int, microbatches: int, _stages_per_rank: int) -> Iterator[list[Action]]:
    """ZB-V (Qi et al., Zero Bubble Pipeline Parallelism): no bubble when F = B = W, within 1F1B's memory."""
    for rank in range(ranks):
        down, up = rank, 2 * ranks - 1 - rank
        f0, b0, w0, f1, b1, w1 = ((kind, stage) for stage in (down, up) for kind in "FBW")
        # The pattern needs 2p-1 microbatches. Dropping the surplus from a valid schedule leaves it valid.
        padded = max(microbatches, 2 * ranks - 1)
        warmup = 2 * (ranks - rank) - 1
        steady = padded - warmup - rank
        passes = [f0] * warmup + [f1, f0] * rank + [f1, b1, w1] * (ranks - rank)
        passes += [f0, b0, w0, f1, b1, w1] * steady + [b0, w0, f1, b1, w1] * (ranks - 1 - rank)
        passes += [b0, b1] * rank + [b0, w0] * (ranks - rank) + [w1] * rank + [w0] * rank
        counts: Counter[tuple[str, int]] = Counter()
        row = []
        for each in passes:
            if counts[each] < microbatches:
                row.append(Action(*each, counts[each]))
                counts[each] += 1
        yield row


def _v_half(ranks: int, microbatches: int, _stages_per_rank: int) -> list[list[Action]]:
    """V-Half (Qi et al., Pipeline Parallelism with Controllable Memory): about half of 1F1B's memory and bubble."""
    return _compact([_v_half_row(rank, ranks, microbatches) for rank in range(ranks)])


def _v_half_row(rank: int, ranks: int, microbatches: int) -> list[Action]:
    """Repeat one microbatch's six passes every six slots. A pass takes two slots a rank going down, one coming up."""
    down, up = rank, 2 * ranks - 1 - rank
    turn = 3 * ranks + (0 if ranks % 2 else 3)  # the pause keeps B's slots off F's
    slots = {
        ("F", down): 2 * rank,
        ("F", up): 3 * ranks - rank - 2,
        ("B", up): turn + 2 * rank - 1,
        ("B", down): turn + 3 * ranks - rank - 2,
    }
    for stage in (up, down):
        taken = {slot % 6 for slot in slots.values()}
        after = slots["B", stage]
        slots["W", stage] = next(slot for slot in range(after, after + 6) if slot % 6 not in taken)
    timed = [(slot + 6 * index, Action(*each, index)) for each, slot in slots.items() for index in range(microbatches)]
    return [action for _, action in sorted(timed)]


def _compact(rows: list[list[Action]]) -> list[list[Action]]:
    """Replay in equal time slots, filling idle ones with later actions, without raising the peak of memory."""
    change = {"F": 1, "B": 0, "W": -1}
    peak = max(max(accumulate(change[action.kind] for action in row)) for row in rows)
    pending = [_PendingActions(row, peak, stages=2 * len(rows)) for row in rows]
    done: set[Any] = {None}
    while any(each.queues for each in pending):
        done.update([each.take(done) for each in pending])
    return [each.taken for each in pending]


class _PendingActions:
    """What one rank has yet to run, as a queue for each kind of pass on each stage."""

    def __init__(self, row: list[Action], peak: int, stages: int) -> None:
        self.queues: dict[tuple[str, int], deque[tuple[int, int, Any, Action]]] = {}
        self.taken: list[Action] = []
        self._forwards_left = self._weights_done = 0
        for position, action in enumerate(row):
            self._forwards_left += action.kind == "F"
            # An F runs early only if there is room for it and for every F that it overtakes.
            weights_needed = self._forwards_left - peak if action.kind == "F" else 0
            entry = (position, weights_needed, prerequisite(action, stages), action)
            self.queues.setdefault(action[:2], deque()).append(entry)

    def take(self, done: Container[Any]) -> Action | None:
        """The earliest action that can run. Once no F needs its memory, a W gives way to a B."""
        heads = sorted([queue[0] for queue in self.queues.values()])
        ready = [action for _, weights, needed, action in heads if weights <= self._weights_done and needed in done]
        if not ready:
            return None
        action = ready[0] if self._forwards_left else min(ready, key=lambda action: action.kind == "W")
        self.queues[action[:2]].popleft()
        if not self.queues[action[:2]]:
            del self.queues[action[:2]]
        self._forwards_left -= action.kind == "F"
        self._weights_done += action.kind == "W"
        self.taken.append(action)
        return action


def _alternating(
    ranks: int, microbatches: int, stages_per_rank: int, *, lead: int | None, lag: int | None
) -> Iterator[list[Action]]:
    """Each rank warms up with forwards, then alternates F and B.

    A rank runs `lead` more warm-up forwards than the next rank, or all of them if that is None. Its W trails its B by
    `lag` more than on the rank before, or is part of B if that is None.
    """
    # Microbatches go round in groups of at least p. A short last group is filled with passes that are dropped again.
    groups = max(1, microbatches // ranks)
    size = -(-microbatches // groups)
    visits = [
        (chunk, microbatch)
        for first in range(0, microbatches, size)
        for chunk in range(stages_per_rank)
        for microbatch in range(first, first + size)
    ]
    for rank in range(ranks):
        warmup = len(visits) if lead is None else (stages_per_rank - 1) * size + lead * (ranks - 1 - rank)
        turns = []
        for turn, (chunk, microbatch) in enumerate(visits):
            if microbatch < microbatches:
                returning = (stages_per_rank - 1 - chunk) * ranks + rank
                turns.append((turn, 0, Action("F", chunk * ranks + rank, microbatch)))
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
    "zb-v": Recipe(_zb_v, zigzag, 2, flexible=False),
    "v-half": Recipe(_v_half, zigzag, 2, flexible=False),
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
