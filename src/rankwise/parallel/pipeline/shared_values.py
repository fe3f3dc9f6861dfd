"""Finds the Python values that one stage's blocks could pass to another's through attributes, unseen by operators."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from rankwise.parallel.pipeline.structure import ModelStructure

_PLAIN = (bool, int, float, str, type(None))
_MODULE_INTERNALS = frozenset(vars(nn.Module()))


class SharedValues:
    """The attributes of the spine, and of the objects that both `blocks` and the rest of the model refer to."""

    def __init__(self, structure: ModelStructure, blocks: range) -> None:
        own = {module for number in blocks for module in structure.blocks[number][1].modules()}
        later = {module for _, block in structure.blocks[blocks.stop :] for module in block.modules()}
        seen_by_others = {id(held) for module in (*structure.spine, *later) for _, held in _referents(module)}
        self._objects = [(type(module).__name__, module) for module in (*structure.spine, *own & later)]
        self._objects += {
            id(held): (name, held) for module in own for name, held in _referents(module) if id(held) in seen_by_others
        }.values()

    def read(self) -> dict[tuple[int, str], str]:
        return {
            (number, f"{name}.{key}"): repr(value)
            for number, (name, held) in enumerate(self._objects)
            for key, value in _items(held)
            if _is_plain(value)
        }

    def changed_since(self, earlier: dict[tuple[int, str], str], arguments: list[Any]) -> list[str]:
        """Changes to a list or dict among a block's `arguments` are sent on, so they do not count."""
        sent = {id(argument) for argument in arguments if isinstance(argument, list | dict)}
        changes = (place for place, _ in self.read().items() ^ earlier.items())
        return sorted({name for number, name in changes if id(self._objects[number][1]) not in sent})


def _referents(module: nn.Module) -> Iterator[tuple[str, Any]]:
    """The containers and objects in a module's attributes."""
    for name, value in _items(module):
        if not isinstance(value, (*_PLAIN, Tensor)) and (isinstance(value, nn.Module) or not callable(value)):
            yield name, value


def _items(held: Any) -> list[tuple[Any, Any]]:
    if isinstance(held, dict):
        return list(held.items())
    if isinstance(held, list):
        return list(enumerate(held))
    return [(key, value) for key, value in getattr(held, "__dict__", {}).items() if key not in _MODULE_INTERNALS]


def _is_plain(value: Any) -> bool:
    return isinstance(value, _PLAIN) or (isinstance(value, list | tuple) and all(isinstance(v, _PLAIN) for v in value))
