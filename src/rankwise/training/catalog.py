"""What the whole model holds, recorded before it is split."""

from dataclasses import dataclass
from typing import Self

from torch import Tensor, nn


@dataclass(frozen=True)
class Catalog:
    names: dict[str, str]
    """Each key of the model's `state_dict()`, and the name that it is stored under: a tie's first."""
    shapes: dict[str, tuple[int, ...]]
    """The whole shape for each stored name."""

    @classmethod
    def of(cls, model: nn.Module) -> Self:
        tensors = {key: value for key, value in model.state_dict(keep_vars=True).items() if isinstance(value, Tensor)}
        first_names: dict[Tensor, str] = {}
        names = {key: first_names.setdefault(tensor, key) for key, tensor in tensors.items()}
        return cls(names, {name: tuple(tensor.shape) for tensor, name in first_names.items()})
