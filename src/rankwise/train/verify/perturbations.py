"""Temporary changes to the plain model: tracing its random draws, a larger balancing loss, rounding noise."""

import pickle
import random
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rankwise.distributed import rng
from rankwise.hf.balancing import balancing_coefficients
from rankwise.scoped import assigned

_BALANCING_COEFFICIENT = 100.0


def random_modules(model: nn.Module, run: Callable[[], object], device: torch.device) -> set[str]:
    """The paths of the modules whose own code draws random numbers during `run`."""

    def generator_states() -> object:
        states = [generator.get_state().numpy().tobytes() for generator in rng.generators(device).values()]
        return states, random.getstate(), pickle.dumps(np.random.get_state())

    found: set[str] = set()
    call_stack: list[str] = []
    state = generator_states()

    def on_boundary(entered: str | None) -> None:
        nonlocal state
        earlier, state = state, generator_states()
        if state != earlier:
            found.update(call_stack[-1:])
        if entered is None:
            call_stack.pop()
        else:
            call_stack.append(entered)

    with ExitStack() as hooks:
        for path, module in model.named_modules():
            hooks.enter_context(module.register_forward_pre_hook(lambda *_, path=path: on_boundary(path), prepend=True))
            hooks.enter_context(module.register_forward_hook(lambda *_: on_boundary(None)))
        run()
    return found


def amplified_balancing(model: nn.Module) -> AbstractContextManager[None]:
    """Raise a router's balancing coefficient, which is usually so small that rounding would hide a wrong term."""
    return assigned([(table, key, _BALANCING_COEFFICIENT) for table, key in balancing_coefficients(model)])


@contextmanager
def rounding_noise(model: nn.Module, seed: int) -> Iterator[None]:
    """Give the output of each layer with parameters a random relative error of the size of bf16's."""

    def add_noise(index: int, _module: nn.Module, _inputs: Any, output: Any) -> Any:
        if not (isinstance(output, Tensor) and output.is_floating_point()):
            return output
        # Seeded on each call, so that activation checkpointing recomputes the same values.
        generator = torch.Generator(output.device).manual_seed(hash((seed, index)) % 2**63)
        error = torch.finfo(torch.bfloat16).eps
        return output * torch.empty_like(output).uniform_(1 - error, 1 + error, generator=generator)

    with ExitStack() as hooks:
        for index, module in enumerate(model.modules()):
            if list(module.parameters(recurse=False)):
                hooks.enter_context(module.register_forward_hook(partial(add_noise, index)))
        yield
