"""Finds the modules that draw random numbers, so that only they need be in evaluation mode for a comparison."""

import pickle
import random
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from torch import nn

from rankwise.distributed import rng


@contextmanager
def evaluating(model: nn.Module, paths: Collection[str]) -> Iterator[None]:
    """Put these modules, but not their children, in evaluation mode."""
    modes = {module: module.training for path, module in model.named_modules() if path in paths}
    try:
        for module in modes:
            module.training = False
        yield
    finally:
        for module, training in modes.items():
            module.training = training


def random_modules(model: nn.Module, run: Callable[[], object], device: torch.device) -> set[str]:
    """The paths of the modules whose own code draws during `run`."""
    found: set[str] = set()
    running: list[str] = []
    state = _generator_states(device)

    def cross(entered: str | None) -> None:
        nonlocal state
        earlier, state = state, _generator_states(device)
        if state != earlier:
            found.update(running[-1:])
        if entered is None:
            running.pop()
        else:
            running.append(entered)

    with ExitStack() as hooks:
        for path, module in model.named_modules():
            hooks.enter_context(module.register_forward_pre_hook(lambda *_, path=path: cross(path), prepend=True))
            hooks.enter_context(module.register_forward_hook(lambda *_: cross(None)))
        run()
    return found


def _generator_states(device: torch.device) -> object:
    states = [generator.get_state().numpy().tobytes() for generator in rng.generators(device).values()]
    return states, random.getstate(), pickle.dumps(np.random.get_state())
