"""Tensor parallelism: each rank holds a slice of the layers that a `Plan` names. Start reading at `split.py`."""

from rankwise.tensor_parallel.loss import TokenLoss, logits_of
from rankwise.tensor_parallel.split import SplitModel, split_model

__all__ = ["SplitModel", "TokenLoss", "logits_of", "split_model"]
