"""Keeps the NaNs and infinities of a diverged run out of checkpoints and exports."""

import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from rankwise._compat import tree_leaves
from rankwise.checkpoint.sharded_state import ShardedState
from rankwise.distributed.agreement import on_all_ranks
from rankwise.errors import TrainingError


def require_finite(sharded_state: ShardedState, optimizer: torch.optim.Optimizer | None = None) -> None:
    """Collective: raise `TrainingError` on every rank if a weight, a buffer or `optimizer`'s state is not finite."""
    for name in filter(None, on_all_ranks(lambda: next(_non_finite(sharded_state, optimizer), None))):
        raise _diverged(name)


def require_finite_part(contents: Mapping[str, Tensor], states: Mapping[str, Any], untrained: Collection[str]) -> None:
    """The same for what one rank is about to write, with its share of the manifest's `optimizer_state`."""
    for key, values in contents.items():
        kind, _, name = key.rpartition("#")[0].partition("/")
        if not _is_finite(values) and (kind != "model" or name not in untrained or values.float().isnan().any()):
            raise _diverged(name if kind == "model" else f"The optimizer's {name}")
    for name, state in states.items():
        if not all(map(_is_finite, tree_leaves(state))):
            raise _diverged(f"The optimizer's state for {name}")


def _diverged(name: str) -> TrainingError:
    return TrainingError(
        f"{name} holds NaN or infinity: training has diverged. Nothing was written, and what was saved before "
        "is unchanged. Resume from the last checkpoint with a lower learning rate."
    )


def _non_finite(sharded_state: ShardedState, optimizer: torch.optim.Optimizer | None) -> Iterator[str]:
    for local in sharded_state.local_shards:
        values = local.replica_part(local.tensor)[0]
        # A tensor that is not trained may hold infinities on purpose, as a mask does.
        if not _is_finite(values) and (local.tensor.requires_grad or values.float().isnan().any()):
            yield local.name
    for local in sharded_state.parameters:
        for key, value in optimizer.state.get(local.tensor, {}).items() if optimizer else ():
            if not all(map(_is_finite, tree_leaves(value))):
                yield f"The optimizer's {key} for {local.name}"


def _is_finite(value: Any) -> bool:
    if isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex()):
        values = value.detach().float() if value.itemsize == 1 else value.detach()  # float8 has no sum
        # A finite sum proves it in one pass. Only a sum that overflows needs the second.
        return bool(values.sum().isfinite() or values.isfinite().all())
    return not isinstance(value, float) or math.isfinite(value)
