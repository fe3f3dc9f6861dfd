"""Gives every rank the same initial weights: rank 0's for a real model, the files' for one on the meta device."""

from pathlib import Path

import torch
from torch import nn

from rankwise.checkpoint.sharded_state import ShardedState
from rankwise.checkpoint.tensor_files import TensorFiles
from rankwise.distributed.agreement import on_all_ranks
from rankwise.distributed.roles import Roles
from rankwise.errors import InputError
from rankwise.hf.loading import compute_buffers, find_weights
from rankwise.parallel.data import ZeroEngine


class InitialWeights:
    """Build this on the whole model, before it is split."""

    def __init__(self, model: nn.Module, weights: str | Path | TensorFiles | None, roles: Roles) -> None:
        self._model, self._files = model, TensorFiles({})
        on_all_ranks(lambda: self._open(weights))
        # The engine does the same over each parameter's reduction group, once the model is smaller.
        for tensor in (*model.parameters(), *model.buffers()) if roles.same_batch.size > 1 else ():
            if not tensor.is_meta:
                tensor.data = tensor.data.contiguous()
                roles.same_batch.broadcast(tensor.data)

    def _open(self, weights: str | Path | TensorFiles | None) -> None:
        missing = [name for name, parameter in self._model.named_parameters() if parameter.is_meta]
        if weights is None and missing:
            raise InputError(
                f"{missing[0]} is on the meta device, so it has no values. "
                "Pass weights=, a safetensors file, a model folder or a model's name."
            )
        if weights is not None and not missing:
            raise InputError("weights= fills a model on the meta device, and this one has values. Leave it out.")
        if weights is not None:
            self._files = weights if isinstance(weights, TensorFiles) else find_weights(self._model, weights)
            compute_buffers(self._model)

    def place_buffers(self, device: torch.device) -> None:
        self._files.fill_buffers(self._model, device)

    def fill(self, sharded_state: ShardedState, engine: ZeroEngine) -> None:
        """Reads all that the files hold, since some constructors make a real tensor even on the meta device."""
        if self._files.tensors:
            with engine.editing():
                for local in sharded_state.parameters:
                    if local.name in self._files.tensors:
                        self._files.read(local.name, local.shard, local.tensor, local.start)
