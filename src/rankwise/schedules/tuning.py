"""Finds a good policy: try a grid of sensible ones, then climb from the best by random steps."""

import random
from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from rankwise.schedules.costs import ROUNDING
from rankwise.schedules.dispatch import F, W
from rankwise.schedules.policy import POLICY, Player
from rankwise.schedules.schedule import Schedule

# Effort is counted in actions played, never in seconds, so that every machine finds the same schedule.
_EFFORT = 25_000_000
_MAX_STEPS = 1200
_CLIMBERS = 4
_MEAN_WEIGHT = 0.2  # ending other ranks sooner is progress, even while the last one stays put
_IN_MICROBATCHES = 16  # a policy's first numbers, offsets and caps, matter on a scale that grows with the ranks


class Trial(NamedTuple):
    player: Player
    policy: np.ndarray
    makespan: float
    score: float

    @property
    def optimal(self) -> bool:
        return self.makespan <= self.player.bound * ROUNDING


def tune(players: Sequence[Player]) -> Schedule:
    """The quickest schedule found on any of the players' placements."""
    plays = _EFFORT // max(map(_effort, players))
    trials: list[Trial] = []
    for player in sorted(players, key=lambda player: player.bound):
        for policy, _ in zip(_grid(max(player.placement) + 1), range(max(4, plays // len(players))), strict=False):
            if trials and min(trial.makespan for trial in trials) <= player.bound * ROUNDING:
                break
            trials.append(_try(player, policy))
    rng = random.Random(0)
    steps = min(_MAX_STEPS, plays)
    for climbers in (_CLIMBERS, 1):
        record = min(trial.makespan for trial in trials)
        hopeful = {(t.player, t.score): t for t in trials if t.player.bound * ROUNDING < record}
        for start in sorted(hopeful.values(), key=lambda trial: trial.score)[:climbers]:
            trials.extend(_climb(start, steps // 2 // climbers, rng))
            if trials[-1].optimal:
                break
    best = min(trials, key=lambda trial: (trial.makespan, len(trial.player.placement)))
    return best.player.schedule(best.policy)


def _effort(player: Player) -> int:
    """Of one play, in actions. Each action also scans all ranks and the streams of its own."""
    stages, ranks = len(player.placement), max(player.placement) + 1
    return round(3 * stages * player.microbatches * (0.5 + ranks / 128 + stages / ranks / 8))


def _try(player: Player, policy: np.ndarray) -> Trial:
    ends = player.play(policy)
    return Trial(player, policy, ends.max(), ends.max() + _MEAN_WEIGHT * ends.mean())


def _grid(ranks: int) -> Iterator[np.ndarray]:
    """W goes last, and a rank idles in warm-up rather than delay the first microbatch. The rest varies."""
    for cap, depth, patience, margin, forward_lead, pace in product(
        (0, 1), (0, 1), (0, 0.3), (1, 0, -1e9), (1, 0), (1, 2)
    ):
        policy = np.zeros((), POLICY)
        policy["offset"][F], policy["offset"][W] = -forward_lead * ranks, 4 * ranks
        policy["cap"] = (cap, cap, ranks, ranks)
        policy["patience"] = (1, patience, patience)
        policy["depth"], policy["margin"], policy["pace"], policy["slack"] = depth, margin, pace, 1
        yield policy


def _climb(current: Trial, steps: int, rng: random.Random) -> Iterator[Trial]:
    """Yield each trial that is no worse than the last. Accepting the equal ones crosses plateaus."""
    ranks = max(current.player.placement) + 1
    for _ in range(steps):
        policy = current.policy.copy()
        numbers = policy.reshape(1).view("f8")
        for index in rng.sample(range(len(numbers)), rng.randint(1, 4)):
            size = (4 * ranks) ** rng.random() / 2
            numbers[index] += rng.gauss(0, size if index < _IN_MICROBATCHES else size / ranks)
        trial = _try(current.player, policy)
        if trial.score <= current.score or trial.optimal:
            current = trial
            yield trial
            if trial.optimal:
                return
