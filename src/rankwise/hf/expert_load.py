"""Counts the tokens that a mixture's routers send to each expert."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rankwise import _compat
from rankwise.distributed.group import Group
from rankwise.hf.experts import has_experts_interface


class ExpertLoad:
    """Build this before the model is split."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._layers: list[Any] = [module for module in model.modules() if has_experts_interface(module)]
        self._experts = [layer.num_experts for layer in self._layers]
        self._counts = torch.zeros(sum(self._experts), dtype=torch.int64, device=device)

    @contextmanager
    def counting(self) -> Iterator[None]:
        """Count anew."""
        with ExitStack() as hooks:
            for layer, counts in zip(self._layers, self._counts.zero_().split(self._experts or 1), strict=False):
                hooks.enter_context(layer.register_forward_pre_hook(partial(_count, counts)))
            yield

    def busiest(self, world: Group) -> float | None:
        """Collective: the largest, over all layers, of an expert's tokens over its layer's mean. 1 is even.

        As a ratio it is the same however often the batch ran: on tp peers, or again for backward.
        """
        if not self._layers:
            return None
        layers = world.all_reduce(self._counts).cpu().split(self._experts)
        return max(len(counts) * int(counts.max()) / max(int(counts.sum()), 1) for counts in layers)


def _count(counts: Tensor, module: nn.Module, args: tuple[Tensor, ...]) -> None:
    if not module.training:  # one of the first step's own checks, on other tokens
        return
    with _compat.disable_dispatch_modes():  # a pipeline's trace would take this for state that a later stage needs
        index = args[1].reshape(-1)
        counts.index_add_(0, index, torch.ones_like(index, dtype=counts.dtype))
