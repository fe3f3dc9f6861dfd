"""Context parallelism: each rank runs the blocks on its own tokens of every row."""

from rankwise.parallel.context.split import ContextParallel
from rankwise.parallel.context.trace import trace_model

__all__ = ["ContextParallel", "trace_model"]
