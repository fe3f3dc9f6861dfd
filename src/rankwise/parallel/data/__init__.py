"""Data parallelism at ZeRO stages 0 to 3. Read `engine.py` first: it shows how the other files fit together."""

from rankwise.parallel.data.aliases import require_no_aliases
from rankwise.parallel.data.clipping import SkipCounter, clip_gradients, sum_of_squares
from rankwise.parallel.data.engine import OptimizerFactory, ZeroEngine, footprint

__all__ = [
    "OptimizerFactory",
    "SkipCounter",
    "ZeroEngine",
    "clip_gradients",
    "footprint",
    "require_no_aliases",
    "sum_of_squares",
]
