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
_EFFORT = 6_000_000  # for each of the three rounds
_MAX_PLAYS = 600
_DRAFT_MICROBATCHES = 4  # for each rank: enough for a warm-up, a steady state and a cool-down
_FIRST_LOOK = 8  # policies that every placement gets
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
    """The quickest schedule found on any of the players' placements. Most of the work is on a shortened step."""
    rng = random.Random(0)
    drafts = {player.shortened(max(32, _DRAFT_MICROBATCHES * player.ranks)): player for player in players}
    trials = _improve(_survey(list(drafts)), _CLIMBERS, rng)
    finalists = [_try(drafts[trial.player], trial.policy) for trial in _leaders(trials, _CLIMBERS)]
    finalists = _improve(finalists, 1, rng)
    best = min(finalists, key=lambda trial: (trial.makespan, len(trial.player.placement)))
    return best.player.schedule(best.policy)


def _plays(player: Player) -> int:
    """How many plays a round can afford. Each action also scans all ranks and the streams of its own."""
    stages = len(player.placement)
    effort = 3 * stages * player.microbatches * (0.5 + player.ranks / 128 + stages / player.ranks / 8)
    return min(_MAX_PLAYS, int(_EFFORT / effort))


def _can_win(player: Player, trials: Sequence[Trial]) -> bool:
    return all(player.bound * ROUNDING < trial.makespan for trial in trials)


def _leaders(trials: Sequence[Trial], count: int) -> list[Trial]:
    """The quickest trial, and then those with the best scores. Equal scores mean, nearly always, equal schedules."""
    quickest = min(trials, key=lambda trial: (trial.makespan, len(trial.player.placement), trial.score))
    ordered = [quickest, *sorted(trials, key=lambda trial: trial.score)]
    return list({(trial.player, trial.score): trial for trial in ordered}.values())[:count]


def _survey(players: Sequence[Player]) -> list[Trial]:
    """Give every placement a look, and then the rest of the grid to the most promising first."""
    policies, plays = list(_grid(players[0].ranks)), min(map(_plays, players))
    look = max(1, min(_FIRST_LOOK, plays // len(players)))
    trials: list[Trial] = []
    for player, policy in product(sorted(players, key=lambda player: player.bound), policies[:look]):
        if _can_win(player, trials):
            trials.append(_try(player, policy))
    promising = dict.fromkeys(trial.player for trial in sorted(trials, key=lambda trial: trial.score))
    for player, policy in product(promising, policies[look:]):
        if len(trials) < plays and _can_win(player, trials):
            trials.append(_try(player, policy))
    return trials


def _improve(trials: list[Trial], climbers: int, rng: random.Random) -> list[Trial]:
    for start in _leaders(trials, climbers):
        if _can_win(start.player, trials):
            trials = [*trials, *_climb(start, _plays(start.player) // climbers, rng)]
    return trials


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
    ranks = current.player.ranks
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
