"""Catches tp or pp peers that were given different inputs, in a step or when the user calls the model directly."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from rankwise import _compat
from rankwise.distributed import rng
from rankwise.distributed.mesh import Mesh
from rankwise.distributed.roles import ROLE_AXES
from rankwise.errors import InputError
from rankwise.hf.models import unwrapped
from rankwise.ops.fingerprint import fingerprint
from rankwise.scoped import assigned
from rankwise.train.model_call import Batch

_SAMPLES = 4096


def fingerprints(batch: Batch, mesh: Mesh) -> Tensor:
    """A number for this rank's batch, in a row of zeros. Summed over the ranks, the row shows everyone's."""
    row = torch.zeros(mesh.size(), dtype=torch.float64, device=mesh.device)
    tensors = [value.detach().flatten() for value in batch.values() if isinstance(value, Tensor)]
    for index, flat in enumerate(tensors):
        number = fingerprint(flat[:: len(flat) // _SAMPLES + 1], start=index * _SAMPLES) % 2**48  # exact in fp64
        row[mesh.rank()] += number.to(mesh.device, non_blocking=number.is_cpu)
    return row


def require_same_batch(of_ranks: Sequence[float], mesh: Mesh) -> None:
    for axis in ROLE_AXES["same_batch"]:
        for first, *others in mesh.layout.groups(axis) if axis in mesh.layout else ():
            for rank in (rank for rank in others if of_ranks[rank] != of_ranks[first]):
                raise InputError(
                    f"rank {first} and rank {rank} are {axis} peers, but were given different batches, so nothing was "
                    "updated. Divide the data by trainer.data_rank and trainer.data_size, not by the world rank."
                )


class DirectCallGuard:
    """Synchronises tp peers' generators and compares their inputs in calls outside the trainer, as in `generate`.

    Ranks with other dropout masks, sampled tokens or inputs would all-reduce unrelated activations.
    """

    def __init__(self, model: nn.Module, mesh: Mesh) -> None:
        self._mesh, self._group = mesh, mesh.roles.tensor
        self._in_trainer = False
        for module in {model, unwrapped(model)} if self._group.size > 1 and mesh.roles.pipeline.size == 1 else ():
            module.register_forward_pre_hook(self._before_forward, with_kwargs=True)

    def suspended(self) -> AbstractContextManager[None]:
        """The trainer's own passes have their own random stream, and their own check of the batch."""
        return assigned([(vars(self), "_in_trainer", True)])

    def _before_forward(self, _model: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        if not self._in_trainer:
            self._synchronize(dict(sorted(kwargs.items())) | {str(index): value for index, value in enumerate(args)})

    @_compat.disable_dynamo
    def _synchronize(self, inputs: dict[str, Any]) -> None:
        rng.broadcast_state(self._group, self._mesh.device)
        of_ranks = fingerprints(inputs, self._mesh)
        self._group.all_reduce(of_ranks)
        first, *others = self._group.world_ranks
        for rank in (rank for rank in others if of_ranks[rank] != of_ranks[first]):
            raise InputError(
                f"rank {first} and rank {rank} are tp peers, but called the model with different inputs. "
                "Each holds a part of every layer, so pass the same input on both."
            )
