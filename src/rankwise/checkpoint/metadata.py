"""What the whole model holds, recorded before it is split."""

from dataclasses import dataclass
from typing import Self

from torch import Tensor, nn


@dataclass(frozen=True)
class StateMetadata:
    names: dict[str, str]
    """Each key of the model's `state_dict()`, and the name that it is stored under: its first attribute path."""
    shapes: dict[str, tuple[int, ...]]
    """The whole shape for each stored name."""
    parameters: dict[str, tuple[int, ...]]
    """The whole shape of each parameter, even one that a hook hides from `state_dict()`."""
    modules: tuple[str, ...]

    @classmethod
    def of(cls, model: nn.Module) -> Self:
        tensors = {key: value for key, value in model.state_dict(keep_vars=True).items() if isinstance(value, Tensor)}
        # A key is not always a path: checkpoint_wrapper, for one, hides its child's name.
        first_names = {tensor: name for name, tensor in (*model.named_buffers(), *model.named_parameters())}
        names = {key: first_names.setdefault(tensor, key) for key, tensor in tensors.items()}
        shapes = {names[key]: tuple(tensor.shape) for key, tensor in tensors.items()}
        parameters = {name: tuple(weight.shape) for name, weight in model.named_parameters()}
        return cls(names, shapes, parameters, tuple(name for name, _ in model.named_modules(remove_duplicate=False)))
