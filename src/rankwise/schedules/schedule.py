"""A pipeline schedule: the actions that each rank runs, in order, checked to be complete and free of deadlock."""

import json
import os
import reprlib
from collections.abc import Sequence
from itertools import product
from typing import Any

from rankwise.errors import InputError
from rankwise.schedules.actions import Action, check_size, prerequisite

MAX_FILE_BYTES = 64 * 2**20
ActionRows = Sequence[Sequence[Action]]
_WAITS_SHOWN = 8


class Schedule:
    """A list of (kind, stage, microbatch) for each rank. One that is incomplete or would deadlock cannot be made.

    Attributes:
        ranks: each rank's actions, in order.
        stage_ranks: the rank of each stage.
        microbatches: how many microbatches make one step.
        splits_backward: whether there are W actions. Without them, B computes the weight gradient too.
        order: all actions in one sequence that respects every rank's order and every dependency.
    """

    def __init__(self, ranks: Sequence[Sequence[Sequence[str | int]]], name: str = "custom") -> None:
        self.name = name
        self.ranks = _parse_rows(ranks)
        self.stage_ranks = _find_stage_ranks(self.ranks)
        self.microbatches = 1 + max(action.microbatch for row in self.ranks for action in row)
        self.splits_backward = any(action.kind == "W" for row in self.ranks for action in row)
        kinds = "FBW" if self.splits_backward else "FB"
        _check_complete(self.ranks, self.stage_ranks, self.microbatches, kinds)
        self.order = _running_order(self.ranks, self.stage_ranks)

    def to_json(self, **extra: Any) -> str:
        """JSON text with one line for each rank. `extra` adds keys, which `from_json` ignores."""
        head = {
            "name": self.name,
            "microbatches": self.microbatches,
            "stage_ranks": self.stage_ranks,
            "splits_backward": self.splits_backward,
            **extra,
        }
        fields = "".join(f" {json.dumps(key)}: {json.dumps(value)},\n" for key, value in head.items())
        rows = ",\n".join(f"  {json.dumps(row)}" for row in self.ranks)
        return f'{{\n{fields} "ranks": [\n{rows}\n ]\n}}\n'

    @classmethod
    def from_json(cls, text: str | bytes) -> "Schedule":
        """Read `{"ranks": [[["F", stage, microbatch], ...], ...]}`, with an optional "name"."""
        try:
            document = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise InputError(f"The schedule is not valid JSON: {error}.") from None
        if not isinstance(document, dict) or "ranks" not in document:
            raise InputError(
                'The schedule has no "ranks" key. Write {"ranks": [[["F", stage, microbatch], ...], ...]}.'
            )
        name = document.get("name", "custom")
        if not isinstance(name, str) or not name.isprintable() or len(name) > 80:
            raise InputError('The "name" of a schedule must be one line of printable text, at most 80 characters.')
        return cls(document["ranks"], name)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Schedule":
        """Read a JSON file."""
        try:
            with open(path, "rb") as file:
                content = file.read(MAX_FILE_BYTES + 1)
            if len(content) > MAX_FILE_BYTES:
                raise InputError(f"A schedule file has at most {MAX_FILE_BYTES >> 20} MiB, and this one is larger.")
            return cls.from_json(content)
        except OSError as error:
            raise InputError(f"Cannot read the schedule {path}: {error.strerror}.") from None
        except InputError as error:
            raise InputError(f"{path}: {error}") from None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Schedule) and self.ranks == other.ranks

    def __hash__(self) -> int:
        return hash(self.ranks)

    def __repr__(self) -> str:
        sizes = f"{len(self.ranks)} ranks, {len(self.stage_ranks)} stages, {self.microbatches} microbatches"
        return f"<Schedule {self.name}: {sizes}>"


def _parse_rows(ranks: Any) -> tuple[tuple[Action, ...], ...]:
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


def _find_stage_ranks(rows: ActionRows) -> tuple[int, ...]:
    """The rank of each stage."""
    owners: dict[int, int] = {}
    for rank, row in enumerate(rows):
        for stage in {action.stage for action in row}:
            if owners.setdefault(stage, rank) != rank:
                raise InputError(
                    f"Stage {stage} appears on ranks {owners[stage]} and {rank}. Keep all of its actions on one rank."
                )
    for stage in range(len(owners)):
        if stage not in owners:
            raise InputError(
                f"No rank runs stage {stage}, though stage {max(owners)} exists. Number the stages from 0 with no gaps."
            )
    return tuple(owners[stage] for stage in range(len(owners)))


def _check_complete(rows: ActionRows, stage_ranks: Sequence[int], microbatches: int, kinds: str) -> None:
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


def _running_order(rows: ActionRows, stage_ranks: Sequence[int]) -> tuple[Action, ...]:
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


def _describe_deadlock(rows: ActionRows, stage_ranks: Sequence[int], positions: Sequence[int]) -> str:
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
