"""Keeps the NaNs and infinities of a diverged run out of checkpoints and exports."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor

from rankwise._compat import tree_leaves
from rankwise.checkpoint.sharded_state import ShardedState
from rankwise.errors import TrainingError


def require_finite_part(contents: Mapping[str, Tensor], states: Mapping[str, Any], untrained: Collection[str]) -> None:
    """For a save: what one rank is about to write, with its share of the manifest's `optimizer_state`."""
    for key, values in contents.items():
        kind, _, name = key.rpartition("#")[0].partition("/")
        if kind == "model":
            _require_finite(name, values, is_trained=name not in untrained)
        else:
            weight, _, entry = name.rpartition("/")
            _require_finite(f"The optimizer's {entry} for {weight}", values)
    for name, state in states.items():
        for value in tree_leaves(state):
            _require_finite(f"The optimizer's state for {name}", value)


def require_finite_weights(sharded_state: ShardedState) -> None:
    """For an export: this rank's weights and buffers."""
    for local in sharded_state.local_shards:
        _require_finite(local.name, local.replica_part(local.tensor)[0], local.tensor.requires_grad)


def _require_finite(name: str, value: Any, is_trained: bool = True) -> None:
    if has_diverged(value, is_trained):
        raise TrainingError(
            f"{name} holds NaN or infinity: training has diverged. Nothing was written, and what was saved before "
            "is unchanged. Resume from the last checkpoint with a lower learning rate."
        )


def has_diverged(value: Any, is_trained: bool) -> bool:
    """A tensor that is not trained may hold infinities on purpose, as a mask does."""
    return not _is_finite(value) and (is_trained or bool(value.float().isnan().any()))


def _is_finite(value: Any) -> bool:
    if isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex()):
        values = value.detach().float() if value.itemsize == 1 else value.detach()  # float8 has no sum
        # A finite sum proves it in one pass. Only a sum that overflows needs the second.
        return bool(values.sum().isfinite() or values.isfinite().all())
    return not isinstance(value, float) or math.isfinite(value)
