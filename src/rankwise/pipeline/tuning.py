"""Schedule `auto`: the first real step is measured, and the rest run the best schedule for what it showed."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from rankwise.errors import InputError
from rankwise.pipeline.timing import Lap, typical_times
from rankwise.pipeline.watching import storages, watching
from rankwise.schedules import Action, Costs, Schedule, search


def opening_schedule(homes: Sequence[int], microbatches: int, estimate: Costs, memory_limit: float | None) -> Schedule:
    """A schedule in which B and W can be timed apart. Each W follows at once, since its memory is not yet known."""
    found = search(max(homes) + 1, microbatches, replace(estimate, w_memory=0), memory_limit, stage_ranks=homes)
    passes = {"F": "F", "B": "BW", "W": ""}
    rows = [[action._replace(kind=kind) for action in row for kind in passes[action.kind]] for row in found.ranks]
    return Schedule(rows, "auto")


class Scales:
    """Weighs the activations of microbatch 0: what each stage holds after F, and after B."""

    def __init__(self, stages: int) -> None:
        self.held = {kind: [0.0] * stages for kind in "FB"}
        self._made: dict[int, WeakIdKeyDictionary] = defaultdict(WeakIdKeyDictionary)
        self._alive: dict[tuple[str, int], dict[object, int]] = {}

    @contextmanager
    def weighing(self, action: Action) -> Iterator[None]:
        if action.microbatch:
            yield
            return
        made = self._made[action.stage]

        def note(operator: Any, inputs: list[Tensor], outputs: list[Tensor]) -> None:
            old = set(map(id, storages(inputs)))
            made.update({storage: object() for storage in storages(outputs) if id(storage) not in old})

        with watching(note):
            yield
        alive = self._alive[action[:2]] = {token: storage.nbytes() for storage, token in made.items()}
        if action.kind == "W":
            # What outlives W, such as a gradient's buffer, is no activation.
            for kind, held in self.held.items():
                held[action.stage] = sum(
                    n for token, n in self._alive[kind, action.stage].items() if token not in alive
                )


def agreed_costs(
    laps: Sequence[Lap], scales: Scales, ranks: int, peers: dist.ProcessGroup | None, device: torch.device
) -> Costs:
    """The largest figures that any peer measured. Memory is in microbatches through an average rank's layers."""
    # Microbatch 0 ran cold, and was being weighed.
    times = typical_times([lap for lap in laps if lap.action.microbatch], len(scales.held["F"]))
    figures = torch.tensor([*times, scales.held["F"], scales.held["B"]], dtype=torch.float64, device=device)
    dist.all_reduce(figures, dist.ReduceOp.MAX, peers)
    forward, backward, weight, held, kept = figures.tolist()
    held = [max(size, 1.0) for size in held]
    shares = [after / before for after, before in zip(kept, held, strict=True)]
    return Costs(forward, backward, weight, w_memory=shares, memory=[size * ranks / sum(held) for size in held])


def best_schedule(opening: Schedule, costs: Costs, memory_limit: float | None) -> Schedule:
    try:
        return search(len(opening.ranks), opening.microbatches, costs, memory_limit, stage_ranks=opening.stage_ranks)
    except InputError:  # the limit was met by the estimate and is just missed by the measurement
        return opening
