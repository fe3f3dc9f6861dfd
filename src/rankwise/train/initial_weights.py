"""Gives every rank the same initial weights: rank 0's for a real model, the files' for one on the meta device."""

from pathlib import Path

from torch import nn

from rankwise.checkpoint.tensor_files import TensorFiles
from rankwise.distributed.agreement import on_all_ranks
from rankwise.distributed.group import Group
from rankwise.errors import InputError
from rankwise.hf.loading import compute_buffers, find_weights


def open_weights(model: nn.Module, weights: str | Path | TensorFiles | None, same_batch: Group) -> TensorFiles:
    """Collective, on the whole model before it is split. Returns the files that its shards are later read from."""
    files = TensorFiles({})

    def open_files() -> None:
        nonlocal files
        missing = [name for name, parameter in model.named_parameters() if parameter.is_meta]
        if weights is None and missing:
            raise InputError(
                f"{missing[0]} is on the meta device, so it has no values. "
                "Pass weights=, a safetensors file, a model folder or a model's name."
            )
        if weights is not None and not missing:
            raise InputError("weights= fills a model on the meta device, and this one has values. Leave it out.")
        if weights is not None:
            files = weights if isinstance(weights, TensorFiles) else find_weights(model, weights)
            compute_buffers(model)

    on_all_ranks(open_files)
    # The engine does the same over each parameter's reduction group, once the model is smaller.
    for tensor in (*model.parameters(), *model.buffers()) if same_batch.size > 1 else ():
        if not tensor.is_meta:
            tensor.data = tensor.data.contiguous()
            same_batch.broadcast(tensor.data)
    return files
