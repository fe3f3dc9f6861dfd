"""The random numbers of a step: equal on tensor-parallel ranks, independent everywhere else."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from rankwise.distributed.agreement import on_first_rank


class Randomness:
    """Stands in for torch's generators during a step, so that what a user draws on one rank cannot split replicas."""

    def __init__(self, position: tuple[int, ...], device: torch.device, alone: bool) -> None:
        self._position, self._alone = position, alone
        self._generators = {"cpu": torch.default_generator}
        if device.type == "cuda":
            torch.cuda.init()
            self._generators["cuda"] = torch.cuda.default_generators[device.index or 0]
        self.seed = on_first_rank(torch.initial_seed)
        self.restart(self.seed, steps=0)

    def restart(self, seed: int, steps: int) -> None:
        digest = hashlib.sha256(repr((seed, steps, self._position)).encode()).digest()
        self.seed = seed
        self._states = {
            kind: torch.Generator(generator.device).manual_seed(int.from_bytes(digest[:7])).get_state()
            for kind, generator in self._generators.items()
        }

    @contextmanager
    def in_use(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        state = self.state()
        try:
            yield
        finally:
            self.restore(state)

    def _swap(self) -> None:
        if self._alone:  # one process draws exactly what plain PyTorch would
            return
        for kind, generator in self._generators.items():
            theirs = generator.get_state()
            generator.set_state(self._states[kind])
            self._states[kind] = theirs

    def state(self) -> dict[str, Tensor]:
        own = {f"{kind}.step": state for kind, state in self._states.items()}
        return own | {f"{kind}.global": generator.get_state() for kind, generator in self._generators.items()}

    def restore(self, state: dict[str, Tensor]) -> None:
        for kind, generator in self._generators.items():
            if f"{kind}.step" in state:
                self._states[kind] = state[f"{kind}.step"].clone()
                generator.set_state(state[f"{kind}.global"].clone())
