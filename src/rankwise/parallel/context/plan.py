"""Where a model's tensors are cut into this rank's tokens, and where they are gathered again."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor, nn

from rankwise._compat import is_namedtuple_instance

Place = tuple[Any, ...]
"""The keys that lead to a tensor among a module's arguments or results, and then its number of dimensions."""

Attend = Callable[..., Any]
"""`attend(query, key, value, mask, queries=None)`, on [rows, heads, tokens, width]. Given `queries`, the places of the
query's tokens in the row, it uses just those rows of the whole row's mask."""


@dataclass
class Boundary:
    """The token dimension of each argument that a module takes, and of each result that changes its form."""

    arguments: dict[Place, int] = field(default_factory=dict)
    results: dict[Place, int] = field(default_factory=dict)


@dataclass
class ContextPlan:
    entry: nn.Module
    """Calls the blocks. Its input gives the rows' length."""
    callers: list[nn.Module]
    """All the modules around the blocks, which may return what they collected from them."""
    local: dict[nn.Module, Boundary]
    """Run on this rank's tokens: the blocks, and what follows them, such as the final norm."""
    gathered: dict[nn.Module, Boundary]
    """Mix tokens outside the attention operator, and so run on whole rows."""
    attention: dict[nn.Module, list[nn.Module]]
    """The layers in each of `local` that call the attention operator on this rank's queries."""
    unseen: list[nn.Module]
    """Blocks that did not run when the model was traced."""


class Family(Protocol):
    """What context parallelism needs to know of a library of models."""

    def call(self, model: nn.Module, ids: Tensor, has_options: bool) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The model's arguments for these token ids; with `has_options`, also its padding mask and positions."""

    def longest_row(self, model: nn.Module) -> int | None: ...

    def is_routed_experts(self, module: nn.Module) -> bool:
        """Whether it is known to return, for each token of its first argument, a function of that token alone."""

    def around_attention(self, modules: list[nn.Module], around: Callable[..., Any]) -> AbstractContextManager[None]:
        """Meanwhile the attention within these modules is `around(layer, attend, query, key, value, mask)`."""

    def collected(self, output: Any) -> Iterator[tuple[str, int | None]]:
        """The fields of `output` that hold blocks' tensors, and their token dimension; None for [rows * tokens, n]."""


def map_tensors(function: Callable[[Place, Tensor], Tensor], value: Any, keys: Place = ()) -> Any:
    """Over nested tuples. Lists and dicts are left as they are, since the model may share them between modules."""
    if isinstance(value, Tensor):
        return function((*keys, value.dim()), value)
    if not isinstance(value, tuple):
        return value
    mapped = [map_tensors(function, each, (*keys, number)) for number, each in enumerate(value)]
    if all(new is old for new, old in zip(mapped, value, strict=True)):
        return value
    return type(value)(*mapped) if is_namedtuple_instance(value) else type(value)(mapped)


def map_arguments(
    function: Callable[[Place, Tensor], Tensor], args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    return map_tensors(function, args), {name: map_tensors(function, each, (name,)) for name, each in kwargs.items()}


def input_shape(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[int, ...]:
    """The rows and length of the tokens that a module is called on."""
    given = (*args[:1], *map(kwargs.get, ("input_ids", "inputs_embeds", "hidden_states")), *args, *kwargs.values())
    return next((tuple(each.shape[:2]) for each in given if isinstance(each, Tensor)), ())
