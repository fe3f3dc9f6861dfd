"""A named tree that places ranks. Pure Python: it needs no processes and imports no torch."""

from rankwise.layout.node import WORLD, Node
from rankwise.layout.tree import Layout

__all__ = ["WORLD", "Layout", "Node"]
