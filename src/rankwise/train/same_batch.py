"""Catches tp or pp peers that were given different batches, which would otherwise train on silently."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rankwise.distributed.mesh import Mesh
from rankwise.distributed.roles import ROLE_AXES
from rankwise.errors import InputError
from rankwise.ops.fingerprint import fingerprint
from rankwise.train.microbatches import Batch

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
