"""Profiles a real step: its timeline beside the simulator's prediction, and the costs that schedule `auto` uses."""

import json
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, UntypedStorage
from torch.utils.weak import WeakIdKeyDictionary

from rankwise import _compat
from rankwise.distributed.group import Group
from rankwise.ops.wgrad_store import WeightGradStore
from rankwise.parallel.pipeline.tracing import storages, tracing
from rankwise.schedules import Action, Costs, Schedule, simulate

_PASS_NAMES = {"F": "forward", "B": "backward", "W": "weight gradient"}


class Interval(NamedTuple):
    """When an action ran, in seconds since the epoch."""

    action: Action
    start: float
    end: float


class ActionTimer:
    """Times actions by the host's clock, or by events on an accelerator's stream. Only a read synchronizes."""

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

    def intervals(self) -> list[Interval]:
        return [Interval(action, self._read(start), self._read(end)) for action, start, end in self._marks]

    def idle_seconds(self) -> float:
        intervals = self.intervals()
        busy = sum(end - start for _, start, end in intervals)
        return max(0.0, intervals[-1].end - self._epoch - busy) if intervals else 0.0


@dataclass(frozen=True)
class Report:
    """One real step: its schedule, and the intervals of each pipeline rank."""

    schedule: Schedule
    intervals: Sequence[Sequence[Interval]]

    @property
    def measured_bubble(self) -> float:
        """The share of the step for which the average rank was idle."""
        span = max(row[-1].end for row in self.intervals) - min(row[0].start for row in self.intervals)
        busy = sum(interval.end - interval.start for row in self.intervals for interval in row)
        return max(0.0, 1 - busy / len(self.intervals) / span)

    @property
    def predicted_bubble(self) -> float:
        """The same by the simulator, from each pass's median time, with no delay between ranks."""
        times = defaultdict(list)
        for action, start, end in (interval for row in self.intervals for interval in row):
            times[action.kind, action.stage].append(end - start)
        stages = range(len(self.schedule.stage_ranks))
        forward, backward, weight = ([median(times[kind, stage] or [0.0]) for stage in stages] for kind in "FBW")
        return simulate(self.schedule, Costs(forward, backward, weight)).bubble_rate

    def write_trace(self, path: str | os.PathLike[str]) -> None:
        """Write a timeline that https://ui.perfetto.dev opens, with a track for each rank."""
        origin = min(row[0].start for row in self.intervals)
        events: list[dict[str, Any]] = []
        for rank, row in enumerate(self.intervals):
            track = {"pid": rank, "tid": rank}
            events.append({"ph": "M", "name": "process_name", "args": {"name": f"pipeline rank {rank}"}, **track})
            for (kind, stage, microbatch), start, end in row:
                times = {"ts": (start - origin) * 1e6, "dur": (end - start) * 1e6}
                labels = {"name": f"{kind}{microbatch}", "cat": _PASS_NAMES[kind]}
                events.append(
                    {"ph": "X", **labels, **times, **track, "args": {"stage": stage, "microbatch": microbatch}}
                )
        Path(path).write_text(json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}))


class _ImmediateStore(WeightGradStore):
    """Passes each weight gradient that could be deferred to `run` at once."""

    def __init__(self, run: Callable[[Callable[[], object]], None]) -> None:
        super().__init__()
        self._run = run

    def put(self, work: Callable[[], object], weight: Tensor | None = None) -> None:
        self._run(work)


class _StageMemory:
    """One microbatch's activations in one stage: the bytes that F leaves, and those that a deferred W would keep."""

    def __init__(self) -> None:
        self._keys = WeakIdKeyDictionary()  # for each storage that the stage allocated, a key that outlives it
        self._after_forward: dict[object, int] = {}
        self._read_by_w: dict[object, int] = {}
        self.in_w = False
        self.after_f = self.kept_for_w = 0

    @contextmanager
    def measuring(self, kind: str) -> Iterator[None]:
        with tracing(self._observe):
            yield
        if kind == "F":
            self._after_forward = self._sizes(list(self._keys))
            return
        live = set(self._keys.values())  # what outlives the graph, as a cache does, is no activation
        self.after_f, self.kept_for_w = (
            sum(size for key, size in sizes.items() if key not in live)
            for sizes in (self._after_forward, self._read_by_w)
        )

    def _sizes(self, found: list[UntypedStorage]) -> dict[object, int]:
        return {self._keys[storage]: storage.nbytes() for storage in found if storage in self._keys}

    def _observe(self, operator: Any, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        if not self.in_w:
            aliased = set(map(id, storages(inputs)))
            self._keys.update({storage: object() for storage in storages(outputs) if id(storage) not in aliased})
            return
        self._read_by_w |= self._sizes(storages(inputs))
        for gradient in self._sizes(storages(outputs)) if _compat.is_mutating(operator) else ():
            self._read_by_w.pop(gradient, None)  # what W writes is no input


class CostProfiler:
    """Profiles a step whose B includes W as if the two had run apart, so that profiling holds no extra memory.

    Microbatch 0 runs cold, so it measures memory, and the others measure time.
    """

    def __init__(self, stages: int, device: torch.device) -> None:
        self._device = device
        self._memory = [_StageMemory() for _ in range(stages)]
        self._weight_gradients = ActionTimer(device)

    @contextmanager
    def measuring(self, action: Action) -> Iterator[None]:
        store = _ImmediateStore(partial(self._run_weight_gradient, action._replace(kind="W")))
        memory = nullcontext() if action.microbatch else self._memory[action.stage].measuring(action.kind)
        with store if action.kind == "F" else nullcontext(), memory:
            yield

    def _run_weight_gradient(self, action: Action, work: Callable[[], object]) -> None:
        memory = self._memory[action.stage]
        memory.in_w = True
        with self._weight_gradients.timing(action), torch.no_grad():
            work()
        memory.in_w = False

    def agreed_costs(self, intervals: Sequence[Interval], ranks: int, peers: Group) -> Costs:
        """The largest figures that any peer measured. Memory is in microbatches through an average rank's layers."""
        sizes = [[stage.after_f for stage in self._memory], [stage.kept_for_w for stage in self._memory]]
        figures = torch.tensor([*self._times(intervals), *sizes], dtype=torch.float64, device=self._device)
        peers.all_reduce(figures, dist.ReduceOp.MAX)
        forward, backward, weight, held, kept = figures.tolist()
        held = [max(size, 1.0) for size in held]
        w_memory = [after / before for after, before in zip(kept, held, strict=True)]
        return Costs(forward, backward, weight, w_memory=w_memory, memory=[size * ranks / sum(held) for size in held])

    def _times(self, intervals: Sequence[Interval]) -> list[list[float]]:
        """The quickest F, B and W of each stage: other load can only slow a pass down."""
        seconds: dict[Action, float] = defaultdict(float, {action: end - start for action, start, end in intervals})
        for action, start, end in self._weight_gradients.intervals():
            seconds[action] += end - start
            seconds[action._replace(kind="B")] -= end - start
        samples = defaultdict(list)
        for (kind, stage, microbatch), taken in seconds.items():
            if microbatch:
                samples[kind, stage].append(max(taken, 0.0))
        return [[min(samples[kind, stage], default=0.0) for stage in range(len(self._memory))] for kind in "FBW"]
