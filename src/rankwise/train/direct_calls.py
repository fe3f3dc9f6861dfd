"""Keeps tp ranks in agreement when the user calls the split model directly, as `generate` does."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from rankwise import _compat
from rankwise.distributed.group import Group
from rankwise.distributed.mesh import Mesh
from rankwise.errors import InputError
from rankwise.hf.models import unwrapped
from rankwise.parallel.tensor import SplitModel
from rankwise.train.same_batch import fingerprints


class DirectCalls:
    """Ranks that drew other dropout masks or tokens, or were given other inputs, would sum unrelated activations."""

    def __init__(self, model: nn.Module, split: SplitModel, mesh: Mesh, group: Group) -> None:
        self._split, self._mesh, self._group = split, mesh, group
        self._in_trainer = False
        for module in {model, unwrapped(model)} if group.size > 1 else ():
            module.register_forward_pre_hook(self._before_forward, with_kwargs=True)

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """The trainer's own passes have their own random stream, and their own check of the batch."""
        self._in_trainer = True
        try:
            yield
        finally:
            self._in_trainer = False

    def _before_forward(self, _model: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        if not self._in_trainer:
            self._agree(dict(sorted(kwargs.items())) | {str(index): value for index, value in enumerate(args)})

    @_compat.disable_dynamo
    def _agree(self, inputs: dict[str, Any]) -> None:
        self._split.share_random_state(self._mesh.device)
        of_ranks = fingerprints(inputs, self._mesh)
        self._group.all_reduce(of_ranks)
        first, *others = self._group.world_ranks
        for rank in (rank for rank in others if of_ranks[rank] != of_ranks[first]):
            raise InputError(
                f"rank {first} and rank {rank} are tp peers, but called the model with different inputs. "
                "Each holds a part of every layer, so pass the same input on both."
            )
