"""Random numbers that depend on the step, stage and microbatch, and not on the order in which a schedule runs them."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from rankwise.parallel.pipeline.arrangement import Stage
from rankwise.parallel.pipeline.executor import Forward
from rankwise.parallel.pipeline.replay import Tape


def keeping_random_state(device: torch.device) -> AbstractContextManager[None]:
    return torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type)


@contextmanager
def seeding(forward: Forward, stages: int, device: torch.device) -> Iterator[Forward]:
    """`forward`, seeded anew for each pass. The caller's generator moves on by one draw a step."""
    if stages == 1:
        yield forward
        return
    step_seed = int(torch.randint(2**62, (), device="cpu"))

    def seeded(stage: Stage, microbatch: int, tape: Tape) -> Any:
        seed = hash((step_seed, stage.index, microbatch)) % 2**63
        torch.default_generator.manual_seed(seed)
        if device.type != "cpu":
            torch.get_device_module(device).manual_seed(seed)
        return forward(stage, microbatch, tape)

    with keeping_random_state(device):
        yield seeded
