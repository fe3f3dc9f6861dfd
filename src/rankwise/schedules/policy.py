"""A policy, 25 numbers that steer the dispatcher: its schedule for one placement, and the search for a good one."""

import random
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from rankwise.schedules.actions import Action
from rankwise.schedules.bounds import earliest_starts, tight_bound
from rankwise.schedules.costs import ROUNDING, StageCosts
from rankwise.schedules.dispatch import QUEUE, RANK, B, F, W, dispatch
from rankwise.schedules.placements import Placement, stages_by_rank
from rankwise.schedules.schedule import Schedule

# A "corner" field has four values: for the first and the last stage of the first and the last rank. Queues between
# them get a blend, so a policy has the same size for any pipeline.
POLICY = np.dtype(
    [
        ("offset", "f8", (3, 4)),  # of F, B and W at each corner, in microbatches
        ("cap", "f8", 4),  # at each corner, in microbatches beyond the stage's fair share of memory
        ("depth", "f8"),  # how much a pass's place in its microbatch's forward and backward path adds to its offset
        ("pace", "f8", 2),  # of F and of B, in average actions; this and the rest are explained in dispatch.py
        ("idle_share", "f8", 3),
        ("slack", "f8"),  # from the lower bound to the deadline
        ("margin", "f8"),
        ("min_gain", "f8"),
    ]
)
# Effort is counted in actions simulated, never in seconds, so that every machine finds the same schedule.
_EFFORT = 6_000_000  # for each of the three rounds
_MAX_TRIALS = 600
_SHORT_STEP_MICROBATCHES = 4  # for each rank: enough for a warm-up, a steady state and a cool-down
_FIRST_POLICIES = 8  # policies that every placement gets
_CLIMB_STARTS = 4
_MEAN_WEIGHT = 0.2  # ending other ranks sooner is progress, even while the last one stays put
_IN_MICROBATCHES = 16  # a policy's first numbers, offsets and caps, matter on a scale that grows with the ranks


class Evaluator:
    """Simulates policies on one placement. `fused` makes schedules whose B includes W."""

    def __init__(
        self, placement: Placement, microbatches: int, costs: StageCosts, limits: Sequence[float], fused: bool
    ) -> None:
        self.placement, self.microbatches, self.ranks = placement, microbatches, len(limits)
        self._limits, self._fused = limits, fused
        self._costs = costs = costs.fused() if fused else costs
        self._local = stages_by_rank(placement)
        self._period = max(costs.latency, *map(costs.work, self._local)) or 1.0
        self.bound = tight_bound(placement, microbatches, costs, limits)
        self._passes = [(kind, stage) for stages in self._local for stage in stages for kind in "FBW"]
        self._starts = {each: start / self._period for each, start in earliest_starts(placement, costs).items()}
        self._queues = self._link_queues()
        self._ranks = self._describe_ranks()
        self._corners = np.array([self._corner_weights(stage) for _, stage in self._passes])
        self._kinds = self._queues["kind"][:-1].copy()
        self._depths = np.array([self._starts["F" if kind == "F" else "B", stage] for kind, stage in self._passes])
        self._shares = np.concatenate([self._fair_shares(rank) for rank in range(self.ranks)]).repeat(3)
        path = self._starts["B", 0] + (costs.backward[0] + costs.weight[0]) / self._period
        self._tails = np.where(self._kinds == W, -np.inf, path - self._depths)
        self._ends = np.zeros((len(self._queues), microbatches))
        self._order = np.zeros(len(self._passes) * microbatches, np.int32)

    def shortened(self, microbatches: int) -> "Evaluator":
        """The same pipeline with at most this many microbatches, which is quicker to simulate."""
        if microbatches >= self.microbatches:
            return self
        return Evaluator(self.placement, microbatches, self._costs, self._limits, self._fused)

    def _link_queues(self) -> np.ndarray:
        queues = np.zeros(len(self._passes) + 1, QUEUE)
        queues["ready"], queues["consumer"] = np.inf, -1
        queues["done"][-1] = self.microbatches
        durations, changes = self._costs.durations(), self._costs.memory_changes()
        queues["kind"][:-1] = ["FBW".index(kind) for kind, _ in self._passes]
        queues["rank"][:-1] = [self.placement[stage] for _, stage in self._passes]
        queues["duration"][:-1] = [durations[kind][stage] / self._period for kind, stage in self._passes]
        queues["change"][:-1] = [changes[kind][stage] for kind, stage in self._passes]
        queues["producer"] = np.arange(len(queues)) - 1  # right for W, which lies after its B
        indices = {each: index for index, each in enumerate(self._passes)}
        path = np.array([indices[each] for each in self._starts])
        queues["producer"][path] = [len(self._passes), *path[:-1]]
        queues["consumer"][path[:-1]] = path[1:]
        queues["delay"][path[1:]] = (np.diff(queues["rank"][path]) != 0) * self._costs.latency / self._period
        queues["ready"][path[0]] = 0
        return queues

    def _describe_ranks(self) -> np.ndarray:
        ranks = np.zeros(self.ranks, RANK)
        counts = [3 * len(stages) for stages in self._local]
        ranks["stop"] = np.cumsum(counts)
        ranks["first"] = ranks["stop"] - counts
        ranks["limit"] = np.multiply(self._limits, (1 + ROUNDING) / 2)  # stricter than the simulator's check
        ranks["headroom"] = [self._costs.headroom(stages) for stages in self._local]
        ranks["work"] = [self.microbatches * self._costs.work(stages) / self._period for stages in self._local]
        return ranks

    def _corner_weights(self, stage: int) -> list[float]:
        rank = self.placement[stage]
        chunk = self._local[rank].index(stage) / max(1, len(self._local[rank]) - 1)
        along = rank / max(1, self.ranks - 1)
        return [(1 - chunk) * (1 - along), (1 - chunk) * along, chunk * (1 - along), chunk * along]

    def _fair_shares(self, rank: int) -> np.ndarray:
        """Microbatches in flight for each stage, in proportion to how long it holds one (Little's law)."""
        stages = self._local[rank]
        held_for = np.array(
            [self._starts["B", s] + self._costs.backward[s] / self._period - self._starts["F", s] for s in stages]
        )
        demand = held_for @ [self._costs.memory[stage] for stage in stages]
        if not demand or not np.isfinite(self._ranks["limit"][rank]):
            return np.full(len(stages), float(self.microbatches))
        return held_for * (self._ranks["limit"][rank] / demand)

    def run(self, policy: np.ndarray) -> np.ndarray:
        """The time at which each rank ends."""
        queues, ranks = self._queues.copy(), self._ranks.copy()
        live = queues[:-1]
        offsets = (self._corners * policy["offset"][self._kinds]).sum(axis=1)
        live["offset"] = offsets + policy["depth"] * self._depths
        live["cap"] = np.maximum(1, np.floor(self._shares + self._corners @ policy["cap"]))
        live["pace"] = np.where(self._kinds == F, policy["pace"][F], policy["pace"][B]) * len(ranks) / len(live)
        live["tail"] = self._tails + (self.microbatches - 1) * live["pace"]
        ranks["deadline"] = self.bound / self._period * ROUNDING + policy["slack"]
        for field in ("idle_share", "margin", "min_gain"):
            ranks[field] = policy[field]
        dispatch(queues, ranks, self._ends, self._order)
        return ranks["clock"] * self._period

    def schedule(self, policy: np.ndarray) -> Schedule:
        self.run(policy)
        rows: list[list[Action]] = [[] for _ in self._local]
        done: Counter[int] = Counter()
        for queue in self._order.tolist():
            kind, stage = self._passes[queue]
            if kind != "W" or not self._fused:
                rows[self.placement[stage]].append(Action(kind, stage, done[queue]))
                done[queue] += 1
        return Schedule(rows, "auto")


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
