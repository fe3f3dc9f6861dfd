"""Data parallelism at ZeRO stages 0 to 3. Read `engine.py` first: it shows how the other files fit together."""

from rankwise.parallel.data.aliases import require_no_aliases
from rankwise.parallel.data.clipping import SkipCounter, sum_of_squares
from rankwise.parallel.data.engine import OptimizerFactory, ZeroEngine

__all__ = ["OptimizerFactory", "SkipCounter", "ZeroEngine", "require_no_aliases", "sum_of_squares"]
