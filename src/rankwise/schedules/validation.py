"""Checks that lists of actions are a complete schedule that cannot deadlock."""

import reprlib
from collections.abc import Sequence
from itertools import product
from typing import Any

from rankwise.errors import InputError
from rankwise.schedules.actions import Action, check_size, prerequisite

Rows = Sequence[Sequence[Action]]
_WAITS_SHOWN = 8


def parse_rows(ranks: Any) -> tuple[tuple[Action, ...], ...]:
    """Turn a user's nested lists into Actions."""
    if not isinstance(ranks, list | tuple) or not ranks:
        raise InputError(f"A schedule needs a list of actions for each rank, not {reprlib.repr(ranks)}.")
    for rank, row in enumerate(ranks):
        if not isinstance(row, list | tuple) or not row:
            raise InputError(f"Rank {rank} needs a list of one or more actions, not {reprlib.repr(row)}.")
    return tuple(
        tuple([_parse_action(entry, rank, position) for position, entry in enumerate(row)])
        for rank, row in enumerate(ranks)
    )


def _parse_action(entry: Any, rank: int, position: int) -> Action:
    if isinstance(entry, list | tuple) and len(entry) == 3:
        kind, stage, microbatch = entry
        if kind in ("F", "B", "W") and type(stage) is type(microbatch) is int and stage >= 0 and microbatch >= 0:
            return entry if type(entry) is Action else Action(kind, stage, microbatch)
    raise InputError(
        f"Action {position} of rank {rank} is {reprlib.repr(entry)}. An action is [kind, stage, microbatch]: "
        'kind is "F", "B" or "W", and the other two are whole numbers from 0.'
    )


def find_stage_ranks(rows: Rows) -> tuple[int, ...]:
    """The rank of each stage."""
    homes: dict[int, int] = {}
    for rank, row in enumerate(rows):
        for stage in {action.stage for action in row}:
            if homes.setdefault(stage, rank) != rank:
                raise InputError(
                    f"Stage {stage} appears on ranks {homes[stage]} and {rank}. Keep all of its actions on one rank."
                )
    for stage in range(len(homes)):
        if stage not in homes:
            raise InputError(
                f"No rank runs stage {stage}, though stage {max(homes)} exists. Number the stages from 0 with no gaps."
            )
    return tuple(homes[stage] for stage in range(len(homes)))


def check_complete(rows: Rows, stage_ranks: Sequence[int], microbatches: int, kinds: str) -> None:
    """Every stage must run each kind of pass on each microbatch exactly once."""
    check_size(len(stage_ranks), microbatches)
    seen: set[Action] = set()
    for rank, row in enumerate(rows):
        for position, action in enumerate(row):
            if action in seen:
                raise InputError(f"Rank {rank} runs {action} again as its action {position}. Remove one of the two.")
            seen.add(action)
    if len(seen) < len(kinds) * len(stage_ranks) * microbatches:
        wanted = map(Action._make, product(kinds, range(len(stage_ranks)), range(microbatches)))
        missing = next(action for action in wanted if action not in seen)
        raise InputError(
            f"Rank {stage_ranks[missing.stage]} never runs {missing}. Every stage needs an F and a B for each of the "
            f"{microbatches} microbatches, and a W too unless the schedule has none."
        )


def running_order(rows: Rows, stage_ranks: Sequence[int]) -> tuple[Action, ...]:
    """All actions in an order that respects each rank's list and every dependency. Raises where there is none."""
    stages = len(stage_ranks)
    done: dict[Any, None] = {}
    positions = [0] * len(rows)
    waiters: dict[Any, int] = {}
    runnable = list(range(len(rows)))
    while runnable:
        rank = runnable.pop()
        row, position = rows[rank], positions[rank]
        while position < len(row):
            action = row[position]
            needed = prerequisite(action, stages)
            if needed is not None and needed not in done:
                # Each result has at most one consumer on another rank, and a rank cannot wake itself.
                if stage_ranks[needed[1]] != rank:
                    waiters[needed] = rank
                break
            done[action] = None
            position += 1
            if action in waiters:
                runnable.append(waiters.pop(action))
        positions[rank] = position
    if len(done) < sum(map(len, rows)):
        raise InputError(_describe_deadlock(rows, stage_ranks, positions))
    return tuple(done)


def _describe_deadlock(rows: Rows, stage_ranks: Sequence[int], positions: Sequence[int]) -> str:
    """Follow who waits for whom until a rank repeats: that cycle is the cause, and other stuck ranks are victims."""
    rank = next(rank for rank, row in enumerate(rows) if positions[rank] < len(row))
    waits: dict[int, str] = {}
    while rank not in waits:
        action = rows[rank][positions[rank]]
        needed = Action._make(prerequisite(action, len(stage_ranks)) or ())
        owner = stage_ranks[needed.stage]
        waits[rank] = (
            f"  rank {rank} stops at its action {positions[rank]}, {action}: it needs {needed}, "
            f"which is action {rows[owner].index(needed)} of rank {owner}"
        )
        rank = owner
    cycle = list(waits.values())[list(waits).index(rank) :]
    if len(cycle) > _WAITS_SHOWN:
        cycle[_WAITS_SHOWN - 1 : -1] = [f"  ... and so on through {len(cycle) - _WAITS_SHOWN} more ranks ..."]
    remedy = "Move one of the needed actions ahead of the action at which its rank stops. Actions count from 0."
    return "\n".join(["The schedule would deadlock:", *cycle, remedy])
