"""Times and weighs a step whose B includes W, as if the two had run apart. So measuring holds no extra memory."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from rankwise.distributed.group import Group
from rankwise.ops.wgrad_store import WeightGradStore
from rankwise.parallel.pipeline.timing import Lap, Stopwatch
from rankwise.parallel.pipeline.watching import storages, watching
from rankwise.schedules import Action, Costs

Work = Callable[[], object]


class _ImmediateStore(WeightGradStore):
    """Sees each weight gradient that could wait, and has it run at once."""

    def __init__(self, run: Callable[[Work], None]) -> None:
        super().__init__()
        self._run = run

    def put(self, work: Work, weight: Tensor | None = None) -> None:
        self._run(work)


class _Scales:
    """Weighs one microbatch's activations in one stage: those that F leaves, and those that W reads."""

    def __init__(self) -> None:
        self._made = WeakIdKeyDictionary()
        self._after_forward: dict[object, int] = {}
        self._read_by_weights: dict[object, int] = {}
        self.in_weight_gradient = False
        self.held = self.kept = 0

    @contextmanager
    def weighing(self, kind: str) -> Iterator[None]:
        with watching(self._note):
            yield
        alive = {token: storage.nbytes() for storage, token in self._made.items()}
        if kind == "F":
            self._after_forward = alive
        else:  # what outlives B, such as a cache, is no activation
            self.held, self.kept = (
                sum(size for token, size in sizes.items() if token not in alive)
                for sizes in (self._after_forward, self._read_by_weights)
            )

    def _note(self, operator: Any, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        if not self.in_weight_gradient:
            old = set(map(id, storages(inputs)))
            self._made.update({storage: object() for storage in storages(outputs) if id(storage) not in old})
            return
        self._read_by_weights |= {self._made[each]: each.nbytes() for each in storages(inputs) if each in self._made}
        for gradient in storages(outputs) if operator._schema.is_mutable else ():
            self._read_by_weights.pop(self._made.pop(gradient, None), None)


class Measurement:
    """Microbatch 0 runs cold, so it is weighed, and the others are timed."""

    def __init__(self, stages: int, device: torch.device) -> None:
        self._device = device
        self._scales = [_Scales() for _ in range(stages)]
        self._weight_gradients = Stopwatch(device)

    @contextmanager
    def measuring(self, action: Action) -> Iterator[None]:
        store = _ImmediateStore(partial(self._run_weight_gradient, action._replace(kind="W")))
        weighing = nullcontext() if action.microbatch else self._scales[action.stage].weighing(action.kind)
        with store if action.kind == "F" else nullcontext(), weighing:
            yield

    def _run_weight_gradient(self, action: Action, work: Work) -> None:
        scales = self._scales[action.stage]
        scales.in_weight_gradient = True
        with self._weight_gradients.timing(action), torch.no_grad():
            work()
        scales.in_weight_gradient = False

    def agreed_costs(self, laps: Sequence[Lap], ranks: int, peers: Group) -> Costs:
        """The largest figures that any peer measured. Memory is in microbatches through an average rank's layers."""
        sizes = [[scales.held for scales in self._scales], [scales.kept for scales in self._scales]]
        figures = torch.tensor([*self._times(laps), *sizes], dtype=torch.float64, device=self._device)
        peers.all_reduce(figures, dist.ReduceOp.MAX)
        forward, backward, weight, held, kept = figures.tolist()
        held = [max(size, 1.0) for size in held]
        shares = [after / before for after, before in zip(kept, held, strict=True)]
        return Costs(forward, backward, weight, w_memory=shares, memory=[size * ranks / sum(held) for size in held])

    def _times(self, laps: Sequence[Lap]) -> list[list[float]]:
        """The quickest F, B and W of each stage: whatever else the machine does can only slow a pass down."""
        seconds: dict[Action, float] = defaultdict(float, {action: end - start for action, start, end in laps})
        for action, start, end in self._weight_gradients.laps():
            seconds[action] += end - start
            seconds[action._replace(kind="B")] -= end - start
        samples = defaultdict(list)
        for (kind, stage, microbatch), taken in seconds.items():
            if microbatch:
                samples[kind, stage].append(max(taken, 0.0))
        return [[min(samples[kind, stage], default=0.0) for stage in range(len(self._scales))] for kind in "FBW"]
