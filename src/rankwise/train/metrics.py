"""The user's own metrics in `Trainer.evaluate`: sums over the microbatches of all ranks."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from rankwise.distributed.agreement import gather_from_all
from rankwise.errors import InputError

Metrics = Callable[[Any, Mapping[str, Any]], Mapping[str, Any]]
"""From the model's output and its microbatch, to numbers or tensors that are sums over that microbatch."""


class MetricSums:
    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self._by_microbatch: dict[int, Any] = {}

    def observe(self, index: int, output: Any, batch: Mapping[str, Any]) -> None:
        """A microbatch that runs again replaces its earlier result."""
        self._by_microbatch[index] = self._metrics(output, batch)

    def totals(self, is_counted: bool) -> dict[str, Any]:
        """Collective. Of ranks that saw the same output, only one `is_counted`."""
        local = [_as_tensors(found) for found in self._by_microbatch.values()] if is_counted else []
        totals: dict[str, torch.Tensor] = {}
        for found in (found for of_rank in gather_from_all(local) for found in of_rank):
            if found is None:
                raise InputError('metrics= must return a dict of numbers or tensors, such as {"correct": count}.')
            for name, value in found.items():
                if name in totals and totals[name].shape != value.shape:
                    raise InputError(f"The metric {name!r} changes shape between microbatches. Return a sum.")
                totals[name] = totals.get(name, 0) + value
        return {name: total if total.dim() else total.item() for name, total in totals.items()}


def _as_tensors(found: Any) -> dict[str, torch.Tensor] | None:
    try:
        return {name: torch.as_tensor(value, dtype=torch.float64, device="cpu") for name, value in found.items()}
    except (AttributeError, TypeError, ValueError):
        return None
