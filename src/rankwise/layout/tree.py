"""The tree itself. A rank is a mixed-radix number over the leaves, depth first, with the first leaf fastest."""

import operator
import reprlib
from collections.abc import Mapping, Sequence
from math import prod
from pathlib import Path
from typing import Any

from rankwise.errors import InputError
from rankwise.layout.node import WORLD, Node
from rankwise.layout.parsing import parse
from rankwise.layout.text import tree_text

INFERRED = -1
MAX_RANKS = 1 << 24
MAX_NODES = 256


class Layout:
    """Where each rank sits: `Layout(model={"h": 2, "w": 2}, data=2)`.

    The first-named node is closest together. Names are unique in the tree, and "world" is its root.
    One size may be -1, which `resolve` or `rankwise.init` infers from the number of ranks.
    """

    def __init__(self, /, **tree: Any) -> None:
        if not tree:
            raise InputError("A layout needs at least one name and size, such as data=2.")
        self._paths = {WORLD: WORLD}
        self._leaf_sizes: dict[str, int] = {}  # by dotted path
        self._tree = self._checked(tree, prefix="")
        sizes = list(self._leaf_sizes.values())
        if sizes.count(INFERRED) > 1:
            raise InputError(f"{self.spec()} has more than one -1. Only one size can be inferred: give the others.")
        self._product = prod(sizes)
        if abs(self._product) > MAX_RANKS:
            raise InputError(f"{self.spec()} has more than {MAX_RANKS:,} ranks, which is the limit. Use smaller sizes.")

    @staticmethod
    def parse(arguments: str | Path | Sequence[str]) -> "Layout":
        """A layout from words such as "model.h=2 model.w=2 data=2", or from one TOML, JSON or YAML file."""
        return parse([str(arguments)] if isinstance(arguments, str | Path) else arguments, Layout)

    def _checked(self, tree: Mapping[Any, Any], prefix: str) -> dict[str, Any]:
        checked: dict[str, Any] = {}
        for name, value in tree.items():
            path = self._register_name(name, prefix)
            if isinstance(value, Mapping) and value:
                checked[name] = self._checked(value, f"{path}.")
            else:
                checked[name] = self._leaf_sizes[path] = _checked_size(path, value)
        return checked

    def _register_name(self, name: Any, prefix: str) -> str:
        if not (isinstance(name, str) and name[:1] != "-" and name.replace("-", "_").isidentifier()):
            raise InputError(f"{name!r} cannot name a node. Use letters, digits, _ and -, starting with a letter.")
        if name == WORLD:
            raise InputError(f"'{WORLD}' is the name of every layout's root. Leave it out, or choose another name.")
        if name in self._paths:
            raise InputError(
                f"The name '{name}' is repeated: {self._paths[name]} and {prefix}{name}. Give each node its own name."
            )
        if len(self._paths) > MAX_NODES:
            raise InputError(f"This layout has more than {MAX_NODES} nodes, which is the limit.")
        self._paths[name] = prefix + name
        return prefix + name

    def resolve(self, world_size: int) -> "Layout":
        """This layout on `world_size` ranks: with its -1 inferred, or checked to have that many."""
        if self._product == world_size > 0:
            return self
        if self._product > 0:
            raise InputError(
                f"{self.spec()} multiplies to {self._product} ranks, but the world size is {world_size}. "
                "Change the sizes or the number of ranks, or give one size as -1."
            )
        known = -self._product
        if world_size < 1 or world_size % known:
            raise InputError(
                f"Cannot infer the -1 in {self.spec()}: the world size is {world_size}, "
                f"and must be a positive multiple of {known}."
            )
        return Layout(**_filled(self._tree, world_size // known))

    @property
    def resolved(self) -> bool:
        """Whether every size is known."""
        return self._product > 0

    @property
    def world_size(self) -> int:
        return self.root.size

    @property
    def root(self) -> Node:
        if not self.resolved:
            raise InputError(
                f"{self.spec()} has a size to infer, which needs the number of ranks. "
                "Call layout.resolve(world_size) or rankwise.init(layout)."
            )
        return _node(WORLD, self._tree, stride=1)

    @property
    def names(self) -> tuple[str, ...]:
        """Every node below the root, depth first."""
        return tuple(self._paths)[1:]

    @property
    def leaves(self) -> tuple[str, ...]:
        """The axes, closest together first."""
        return tuple(node.name for node in self.root.walk() if not node.children)

    def node(self, name: str) -> Node:
        """A node by its name ("h") or its dotted path ("model.h")."""
        if name not in self:
            raise InputError(f"The layout has no node named {name!r}. Its names are {', '.join(self._paths)}.")
        return next(node for node in self.root.walk() if name in (node.name, self._paths[node.name]))

    def size(self, name: str = WORLD) -> int:
        """How many ranks each of a node's groups has."""
        return self.node(name).size

    def groups(self, name: str) -> list[list[int]]:
        """A node's groups as lists of world ranks, in the order that collectives use."""
        return self.node(name).groups(self.world_size)

    def coordinates(self, rank: int) -> dict[str, int]:
        """A world rank's position within its group of each node."""
        return self.root.coordinates(rank)

    def to_dict(self) -> dict[str, Any]:
        """The keywords that build this layout."""
        return _filled(self._tree, INFERRED)

    def spec(self) -> str:
        """The command-line form: "model.h=2 model.w=2 data=2"."""
        return " ".join(f"{path}={size}" for path, size in self._leaf_sizes.items())

    def __contains__(self, name: object) -> bool:
        return name in self._paths or name in self._paths.values()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layout) and self.spec() == other.spec()

    def __hash__(self) -> int:
        return hash(self.spec())

    def __repr__(self) -> str:
        return f"Layout({', '.join(f'{name}={value!r}' for name, value in self._tree.items())})"

    def __str__(self) -> str:
        return tree_text(self.root) if self.resolved else repr(self)


def _checked_size(path: str, value: Any) -> int:
    if hasattr(value, "__index__") and not isinstance(value, bool) and (value > 0 or value == INFERRED):
        return operator.index(value)
    raise InputError(
        f"The size of {path} is {reprlib.repr(value)}. A size must be a positive whole number, or -1 to infer it."
    )


def _filled(tree: Any, inferred: int) -> Any:
    if isinstance(tree, dict):
        return {name: _filled(value, inferred) for name, value in tree.items()}
    return inferred if tree == INFERRED else tree


def _node(name: str, tree: Any, stride: int) -> Node:
    if not isinstance(tree, dict):
        return Node(name, tree, stride)
    children, size = [], 1
    for child_name, subtree in tree.items():
        children.append(_node(child_name, subtree, stride * size))
        size *= children[-1].size
    return Node(name, size, stride, tuple(children))
