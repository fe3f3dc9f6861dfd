"""Every use of torch's default random number generators: forking, seeding, and the streams of a parallel step.

Three streams nest. `RNGTracker` gives each dp and pp rank its own for the whole step, `seeded_passes` reseeds it for
each pipeline stage and microbatch, and `enter_rank_stream` sets tp ranks apart where activations are sharded.
"""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from rankwise.distributed.agreement import on_first_rank
from rankwise.distributed.group import Group

_CPU = torch.device("cpu")


def generators(device: torch.device) -> dict[str, torch.Generator]:
    """The default generators of the CPU and of `device`, by device type."""
    found = {"cpu": torch.default_generator}
    if device.type == "cuda":
        torch.cuda.init()
        index = torch.cuda.current_device() if device.index is None else device.index
        found["cuda"] = torch.cuda.default_generators[index]
    return found


def snapshot(device: torch.device) -> Callable[[], None]:
    """A function that puts the generators back as they are now."""
    states = {generator: generator.get_state() for generator in generators(device).values()}

    def restore() -> None:
        for generator, state in states.items():
            generator.set_state(state)

    return restore


@contextmanager
def fork(device: torch.device = _CPU, seed: int | None = None) -> Iterator[None]:
    """Undo the draws of the block, which starts from `seed` if one is given."""
    restore = snapshot(device)
    try:
        if seed is not None:
            _manual_seed(device, seed)
        yield
    finally:
        restore()


def broadcast_state(group: Group, device: torch.device) -> None:
    """Collective. Give every rank the first rank's generator states."""
    for generator in generators(device).values():
        group.broadcast(state := generator.get_state())
        generator.set_state(state)


def enter_rank_stream(rank: int, device: torch.device) -> Callable[[], object]:
    """Switch to this tp rank's own stream, and return the function that switches back.

    The seed is drawn from the shared stream, so activation checkpointing and a resumed run, which restore only that
    stream, repeat this one too.
    """
    seed, generator = _draw_seed(), generators(device)[device.type]
    shared = generator.get_state()
    generator.manual_seed(seed + rank)
    return lambda: generator.set_state(shared)


@contextmanager
def seeded_passes(device: torch.device) -> Iterator[Callable[[int, int], None]]:
    """Yields `reseed(stage, microbatch)`, which makes a pass's draws independent of the schedule's order.

    The enclosing stream advances by one draw.
    """
    step_seed = _draw_seed()
    with fork(device):
        yield lambda stage, microbatch: _manual_seed(device, hash((step_seed, stage, microbatch)) % 2**63)


def _draw_seed() -> int:
    return int(torch.randint(2**62, (), device="cpu"))


def _manual_seed(device: torch.device, seed: int) -> None:
    for generator in generators(device).values():
        generator.manual_seed(seed)


class RNGTracker:
    """The step's own generator states, so that what user code draws on one rank cannot make tp peers diverge.

    Ranks with the same `coordinates` draw the same numbers. One process draws exactly what plain PyTorch would.
    """

    def __init__(self, coordinates: tuple[int, ...], device: torch.device, single_process: bool) -> None:
        self._coordinates, self._generators = coordinates, generators(device)
        self._swapped = {} if single_process else self._generators
        self.reseed(on_first_rank(torch.initial_seed), steps=0)

    def reseed(self, seed: int, steps: int) -> None:
        digest = hashlib.sha256(repr((seed, steps, self._coordinates)).encode()).digest()
        self.seed = seed
        self._states = {
            kind: torch.Generator(generator.device).manual_seed(int.from_bytes(digest[:7])).get_state()
            for kind, generator in self._generators.items()
        }

    @contextmanager
    def active(self) -> Iterator[None]:
        """Draw from the step's stream instead of the user's."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    @contextmanager
    def fork(self) -> Iterator[None]:
        """Undo the block's draws from both streams."""
        state = self.state_dict()
        try:
            yield
        finally:
            self.load_state_dict(state)

    def state_dict(self) -> dict[str, Tensor]:
        step = {f"{kind}.step": state for kind, state in self._states.items()}
        return step | {f"{kind}.global": generator.get_state() for kind, generator in self._generators.items()}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        for kind, generator in self._generators.items():
            if f"{kind}.step" in state:
                self._states[kind] = state[f"{kind}.step"].clone()
                generator.set_state(state[f"{kind}.global"].clone())

    def _swap(self) -> None:
        for kind, generator in self._swapped.items():
            previous = generator.get_state()
            generator.set_state(self._states[kind])
            self._states[kind] = previous
