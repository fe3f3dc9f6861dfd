"""A named tree that places ranks. Pure Python: it needs no processes and imports no torch."""

from rankwise.layout.tree import WORLD, Layout, Node

__all__ = ["WORLD", "Layout", "Node"]
