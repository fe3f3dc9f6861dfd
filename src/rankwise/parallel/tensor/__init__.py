"""Tensor parallelism: each rank holds a shard of the layers that a `Plan` names. Start reading at `split.py`."""

from rankwise.parallel.tensor.loss import TokenLoss
from rankwise.parallel.tensor.split import SplitModel, split_model

__all__ = ["SplitModel", "TokenLoss", "split_model"]
