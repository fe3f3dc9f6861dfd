"""The optimizer's parameter groups and its scheduler, which differ between pipeline ranks, across layouts."""

from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from rankwise.checkpoint.sharded_state import ShardedState
from rankwise.checkpoint.values import decode, encode
from rankwise.errors import CheckpointError

OptimizerSettings = dict[str, Any]
_UNSAVED_OPTIONS = ("params", "param_names", "fused", "foreach", "capturable")


def describe(
    optimizer: torch.optim.Optimizer, scheduler: LRScheduler | None, sharded_state: ShardedState
) -> OptimizerSettings:
    names = {local.tensor: local.name for local in sharded_state.parameters}
    groups = [
        {
            "names": [names[tensor] for tensor in group["params"] if tensor in names],
            "options": {key: encode(value) for key, value in group.items() if key not in _UNSAVED_OPTIONS},
        }
        for group in optimizer.param_groups
    ]
    return {"groups": groups, "scheduler": encode(scheduler and scheduler.state_dict())}


def closest(saved: list[OptimizerSettings], own: OptimizerSettings) -> OptimizerSettings:
    """Of the settings that the saving ranks had, those whose groups hold most of the same parameters as ours."""

    def options(settings: OptimizerSettings) -> list[set[str]]:
        return [set(group["options"]) - {"initial_lr"} for group in settings["groups"]]

    def shared_names(settings: OptimizerSettings) -> int:
        pairs = zip(settings["groups"], own["groups"], strict=True)
        return sum(len(set(theirs["names"]) & set(ours["names"])) for theirs, ours in pairs)

    alike = [settings for settings in saved if len(settings["groups"]) == len(own["groups"])]
    # Another torch release may add an option, but another optimizer lacks some and adds others.
    same_kind = [s for s in alike if all(a <= b or b <= a for a, b in zip(options(s), options(own), strict=True))]
    if not same_kind:
        theirs, ours = ([sorted(keys) for keys in options(settings)] for settings in (saved[0], own))
        raise CheckpointError(
            f"The checkpoint's optimizer has groups with the options {theirs}, and this one {ours}. "
            "Nothing was loaded. Resume with the optimizer that was saved."
        )
    return max(same_kind, key=shared_names)


def restore(
    settings: OptimizerSettings,
    states: dict[torch.Tensor, Any],
    optimizer: torch.optim.Optimizer,
    scheduler: LRScheduler | None,
) -> None:
    tensors = [tensor for group in optimizer.param_groups for tensor in group["params"]]
    current = optimizer.state_dict()
    groups = [
        group | {key: decode(value) for key, value in saved["options"].items()}
        for group, saved in zip(current["param_groups"], settings["groups"], strict=True)
    ]
    state = {index: states[tensor] for index, tensor in enumerate(tensors) if states.get(tensor)}
    optimizer.load_state_dict(current | {"state": state, "param_groups": groups})
    if scheduler is not None and settings["scheduler"] is not None:
        scheduler.load_state_dict(decode(settings["scheduler"]))
