"""Finds a good policy: a grid search, then random hill climbing from the best."""

import random
from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from rankwise.schedules.costs import ROUNDING
from rankwise.schedules.dispatch import F, W
from rankwise.schedules.policy import POLICY, Evaluator
from rankwise.schedules.schedule import Schedule

# Effort is counted in actions simulated, never in seconds, so that every machine finds the same schedule.
_EFFORT = 6_000_000  # for each of the three rounds
_MAX_TRIALS = 600
_SHORT_STEP_MICROBATCHES = 4  # for each rank: enough for a warm-up, a steady state and a cool-down
_FIRST_POLICIES = 8  # policies that every placement gets
_CLIMB_STARTS = 4
_MEAN_WEIGHT = 0.2  # ending other ranks sooner is progress, even while the last one stays put
_IN_MICROBATCHES = 16  # a policy's first numbers, offsets and caps, matter on a scale that grows with the ranks


class Trial(NamedTuple):
    evaluator: Evaluator
    policy: np.ndarray
    makespan: float
    score: float

    @property
    def optimal(self) -> bool:
        return self.makespan <= self.evaluator.bound * ROUNDING


def tune(evaluators: Sequence[Evaluator]) -> Schedule:
    """The quickest schedule found on any of the evaluators' placements. Most of the work is on a shortened step."""
    rng = random.Random(0)
    full_size = {full.shortened(max(32, _SHORT_STEP_MICROBATCHES * full.ranks)): full for full in evaluators}
    trials = _improve(_grid_search(list(full_size)), _CLIMB_STARTS, rng)
    full_trials = [_try(full_size[trial.evaluator], trial.policy) for trial in _best(trials, _CLIMB_STARTS)]
    full_trials = _improve(full_trials, 1, rng)
    best = min(full_trials, key=lambda trial: (trial.makespan, len(trial.evaluator.placement)))
    return best.evaluator.schedule(best.policy)


def _trial_budget(evaluator: Evaluator) -> int:
    """How many trials a round can afford. Each action also scans all ranks and the queues of its own."""
    stages = len(evaluator.placement)
    effort = 3 * stages * evaluator.microbatches * (0.5 + evaluator.ranks / 128 + stages / evaluator.ranks / 8)
    return min(_MAX_TRIALS, int(_EFFORT / effort))


def _can_win(evaluator: Evaluator, trials: Sequence[Trial]) -> bool:
    return all(evaluator.bound * ROUNDING < trial.makespan for trial in trials)


def _best(trials: Sequence[Trial], count: int) -> list[Trial]:
    """The quickest trial, and then those with the best scores. Equal scores mean, nearly always, equal schedules."""
    quickest = min(trials, key=lambda trial: (trial.makespan, len(trial.evaluator.placement), trial.score))
    ordered = [quickest, *sorted(trials, key=lambda trial: trial.score)]
    return list({(trial.evaluator, trial.score): trial for trial in ordered}.values())[:count]


def _grid_search(evaluators: Sequence[Evaluator]) -> list[Trial]:
    """Try the first few policies on every placement, and then the rest of the grid on the most promising first."""
    policies, budget = list(_grid(evaluators[0].ranks)), min(map(_trial_budget, evaluators))
    first = max(1, min(_FIRST_POLICIES, budget // len(evaluators)))
    trials: list[Trial] = []
    for evaluator, policy in product(sorted(evaluators, key=lambda evaluator: evaluator.bound), policies[:first]):
        if _can_win(evaluator, trials):
            trials.append(_try(evaluator, policy))
    promising = dict.fromkeys(trial.evaluator for trial in sorted(trials, key=lambda trial: trial.score))
    for evaluator, policy in product(promising, policies[first:]):
        if len(trials) < budget and _can_win(evaluator, trials):
            trials.append(_try(evaluator, policy))
    return trials


def _improve(trials: list[Trial], starts: int, rng: random.Random) -> list[Trial]:
    for start in _best(trials, starts):
        if _can_win(start.evaluator, trials):
            trials = [*trials, *_climb(start, _trial_budget(start.evaluator) // starts, rng)]
    return trials


def _try(evaluator: Evaluator, policy: np.ndarray) -> Trial:
    ends = evaluator.run(policy)
    return Trial(evaluator, policy, ends.max(), ends.max() + _MEAN_WEIGHT * ends.mean())


def _grid(ranks: int) -> Iterator[np.ndarray]:
    """W goes last, and a rank idles in warm-up rather than delay the first microbatch. The rest varies."""
    for cap, depth, idle_share, margin, forward_lead, pace in product(
        (0, 1), (0, 1), (0, 0.3), (1, 0, -1e9), (1, 0), (1, 2)
    ):
        policy = np.zeros((), POLICY)
        policy["offset"][F], policy["offset"][W] = -forward_lead * ranks, 4 * ranks
        policy["cap"] = (cap, cap, ranks, ranks)
        policy["idle_share"] = (1, idle_share, idle_share)
        policy["depth"], policy["margin"], policy["pace"], policy["slack"] = depth, margin, pace, 1
        yield policy


def _climb(current: Trial, steps: int, rng: random.Random) -> Iterator[Trial]:
    """Yield each trial that is no worse than the last. Accepting the equal ones crosses plateaus."""
    ranks = current.evaluator.ranks
    for _ in range(steps):
        policy = current.policy.copy()
        numbers = policy.reshape(1).view("f8")
        for index in rng.sample(range(len(numbers)), rng.randint(1, 4)):
            size = (4 * ranks) ** rng.random() / 2
            numbers[index] += rng.gauss(0, size if index < _IN_MICROBATCHES else size / ranks)
        trial = _try(current.evaluator, policy)
        if trial.score <= current.score or trial.optimal:
            current = trial
            yield trial
            if trial.optimal:
                return
