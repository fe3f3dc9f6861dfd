"""Times each action of a real step, and reports it beside the simulator's prediction."""

import json
import os
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import torch

from rankwise.schedules import Action, Costs, Schedule, simulate

_PASS_NAMES = {"F": "forward", "B": "backward", "W": "weight gradient"}


class Lap(NamedTuple):
    """When an action ran, in seconds since the epoch."""

    action: Action
    start: float
    end: float


class Stopwatch:
    """Marks times on the host, or on an accelerator's stream, which only reading them waits for."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._epoch = device, time.time()
        self._origin = self._mark()
        self._marks: list[tuple[Action, Any, Any]] = []

    def _mark(self) -> Any:
        if self._device.type == "cpu":
            return time.perf_counter()
        event = torch.Event(self._device, enable_timing=True)
        event.record()
        return event

    def _read(self, mark: Any) -> float:
        if self._device.type == "cpu":
            return self._epoch + (mark - self._origin)
        mark.synchronize()
        return self._epoch + self._origin.elapsed_time(mark) / 1000

    @contextmanager
    def timing(self, action: Action) -> Iterator[None]:
        start = self._mark()
        yield
        self._marks.append((action, start, self._mark()))

    def laps(self) -> list[Lap]:
        return [Lap(action, self._read(start), self._read(end)) for action, start, end in self._marks]

    def idle_seconds(self) -> float:
        laps = self.laps()
        return max(0.0, laps[-1].end - self._epoch - sum(lap.end - lap.start for lap in laps)) if laps else 0.0


def typical_times(laps: Sequence[Lap], stages: int) -> list[list[float]]:
    """The median seconds of F, of B and of W, for each stage; 0 where there is no lap."""
    times = defaultdict(list)
    for action, start, end in laps:
        times[action[:2]].append(end - start)
    return [[median(times[kind, stage] or [0.0]) for stage in range(stages)] for kind in "FBW"]


@dataclass(frozen=True)
class Report:
    """One real step: its schedule, and the laps of each pipeline rank."""

    schedule: Schedule
    laps: Sequence[Sequence[Lap]]

    @property
    def measured_bubble(self) -> float:
        """The share of the step for which the average rank was idle."""
        span = max(row[-1].end for row in self.laps) - min(row[0].start for row in self.laps)
        busy = sum(lap.end - lap.start for row in self.laps for lap in row)
        return max(0.0, 1 - busy / len(self.laps) / span)

    @property
    def predicted_bubble(self) -> float:
        """The same by the simulator, from each pass's median time, with no delay between ranks."""
        forward, backward, weight = typical_times(
            [lap for row in self.laps for lap in row], len(self.schedule.stage_ranks)
        )
        return simulate(self.schedule, Costs(forward, backward, weight)).bubble_rate

    def write_trace(self, path: str | os.PathLike[str]) -> None:
        """Write a timeline that https://ui.perfetto.dev opens, with a track for each rank."""
        origin = min(row[0].start for row in self.laps)
        events: list[dict[str, Any]] = []
        for rank, row in enumerate(self.laps):
            track = {"pid": rank, "tid": rank}
            events.append({"ph": "M", "name": "process_name", "args": {"name": f"pipeline rank {rank}"}, **track})
            for (kind, stage, microbatch), start, end in row:
                times = {"ts": (start - origin) * 1e6, "dur": (end - start) * 1e6}
                labels = {"name": f"{kind}{microbatch}", "cat": _PASS_NAMES[kind]}
                events.append(
                    {"ph": "X", **labels, **times, **track, "args": {"stage": stage, "microbatch": microbatch}}
                )
        Path(path).write_text(json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}))
