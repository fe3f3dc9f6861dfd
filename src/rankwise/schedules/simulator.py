"""Times a schedule: every action starts as soon as its rank is free and its input has arrived."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from rankwise.schedules.actions import Action, prerequisite
from rankwise.schedules.bounds import lower_bound
from rankwise.schedules.costs import ROUNDING, Amount, Costs, limits_by_rank
from rankwise.schedules.schedule import Schedule


class Span(NamedTuple):
    """When an action runs, and the activation memory that its rank holds after it."""

    action: Action
    start: float
    end: float
    memory: float


@dataclass(frozen=True, repr=False)
class Timeline:
    """One simulated step.

    Attributes:
        spans: each rank's actions with their times.
        makespan: the step time, from the first F's start to the last pass's end.
        busy: the time that each rank spends working.
        peaks: the most activation memory that each rank holds.
        lower_bound: no order of these stages on these ranks is quicker, whatever its memory.
    """

    schedule: Schedule
    spans: Sequence[Sequence[Span]]
    makespan: float
    busy: Sequence[float]
    peaks: Sequence[float]
    lower_bound: float

    @property
    def peak_memory(self) -> float:
        return max(self.peaks)

    @property
    def bubble_rate(self) -> float:
        """The share of the step for which the average rank is idle."""
        return self._idle_share(self.makespan)

    @property
    def overlapped_bubble_rate(self) -> float:
        """The bubble rate if a rank could start its next step without waiting for the others, as in Qi et al."""
        return self._idle_share(max(row[-1].end - row[0].start for row in self.spans))

    def _idle_share(self, period: float) -> float:
        return max(0.0, 1 - sum(self.busy) / len(self.busy) / period) if period else 0.0

    def first_excess(self, memory_limit: Amount) -> tuple[int, Span] | None:
        """The lowest rank that goes over its memory limit and the action that takes it there, or None if all fit."""
        for rank, limit in enumerate(limits_by_rank(memory_limit, len(self.spans))):
            if self.peaks[rank] > limit * ROUNDING:
                return rank, next(span for span in self.spans[rank] if span.memory > limit * ROUNDING)
        return None

    def __repr__(self) -> str:
        figures = f"step {self.makespan:g}, bubble {self.bubble_rate:.1%}, peak memory {self.peak_memory:g}"
        return f"<Timeline of {self.schedule.name}: {figures}>"


def simulate(schedule: Schedule, costs: Costs | None = None) -> Timeline:
    """Time one step. By default F, B and W take 1 each and there is no latency."""
    stage_ranks = schedule.stage_ranks
    ranks, stages = len(schedule.ranks), len(stage_ranks)
    split = (costs or Costs()).per_stage(ranks, stages)
    actual = split if schedule.splits_backward else split.fused()
    durations, changes = actual.durations(), actual.memory_changes()
    spans: list[list[Span]] = [[] for _ in range(ranks)]
    clock, held, busy = [0.0] * ranks, [0.0] * ranks, [0.0] * ranks
    ends: dict[Any, float] = {}
    for action in schedule.order:
        kind, stage, _ = action
        rank = stage_ranks[stage]
        start = clock[rank]
        if needed := prerequisite(action, stages):
            start = max(start, ends[needed] + (0.0 if stage_ranks[needed[1]] == rank else actual.latency))
        ends[action] = clock[rank] = start + durations[kind][stage]
        busy[rank] += durations[kind][stage]
        held[rank] += changes[kind][stage]
        spans[rank].append(Span(action, start, clock[rank], held[rank]))
    peaks = [max(span.memory for span in row) for row in spans]
    return Timeline(schedule, spans, max(clock), busy, peaks, lower_bound(stage_ranks, schedule.microbatches, split))
