"""Context parallelism: each rank runs the blocks on its own tokens of every row.

`split` runs a step, on the tokens that `zigzag` deals out. `tracing` runs once, at start-up, and gives it a `plan`.
"""

from rankwise.parallel.context.split import ContextParallel
from rankwise.parallel.context.tracing import trace_model

__all__ = ["ContextParallel", "trace_model"]
