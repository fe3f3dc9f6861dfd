"""Refuses the transformers and PEFT methods that would save or merge one rank's part of a model as the whole."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from rankwise.checkpoint.metadata import StateMetadata
from rankwise.distributed.roles import Roles
from rankwise.errors import UnsupportedError
from rankwise.hf.adapters import Adapter, meta_copy

_SAVING = ("save_pretrained", "push_to_hub", "get_adapter_state_dict")
_MERGING = ("merge_and_unload", "merge_adapter", "unmerge_adapter", "unload", "add_weighted_adapter")


def refuse_partial_saves(
    model: nn.Module,
    metadata: StateMetadata,
    adapter: Adapter | None,
    roles: Roles,
    zero: int,
    compute_dtype: torch.dtype | None,
) -> None:
    """Unless the modules hold the whole trained weights, as under plain data parallelism."""
    causes = {
        f"tp={roles.tensor.size}": roles.tensor.size > 1,
        f"pp={roles.pipeline.size}": roles.pipeline.size > 1,
        "zero=3": zero == 3,
        'precision="bf16"': compute_dtype is not None,  # the modules hold rounded copies
    }
    if not (cause := next((setting for setting, applies in causes.items() if applies), None)):
        return
    for module in model.modules():
        kind = type(module)
        if hasattr(kind, "save_pretrained") or hasattr(kind, "merge_and_unload"):
            for method in (name for name in (*_SAVING, *_MERGING) if hasattr(kind, name)):
                vars(module)[method] = partial(_refuse, method, cause)
    if hasattr(type(model), "save_pretrained"):
        vars(model)["save_pretrained"] = partial(_save_given_weights, model, metadata, adapter, cause)


def _refuse(method: str, cause: str, /, *_args: Any, **_kwargs: Any) -> NoReturn:
    then = "" if method == "save_pretrained" else f", load that folder, and call {method}() on the result"
    raise UnsupportedError(
        f"{method}() needs the whole trained weights, and with {cause} this rank's model does not hold them. "
        f"Call trainer.export(path) on every rank{then}."
    )


def _save_given_weights(
    model: Any, metadata: StateMetadata, adapter: Adapter | None, cause: str, /, *args: Any, **kwargs: Any
) -> None:
    """`save_pretrained(path, state_dict=trainer.full_state_dict())` is right on any layout."""
    state = kwargs.get("state_dict")
    if state is not None and kwargs.get("is_main_process") is False:
        return
    if state is None or not _is_whole(state, metadata):
        _refuse("save_pretrained", cause)
    type(model).save_pretrained(meta_copy(adapter.meta_model, state) if adapter else model, *args, **kwargs)


def _is_whole(state: Mapping[str, Tensor], metadata: StateMetadata) -> bool:
    return all(key in state and state[key].shape == metadata.shapes[name] for key, name in metadata.names.items())
