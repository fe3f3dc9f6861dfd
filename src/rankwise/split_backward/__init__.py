"""Layers whose weight gradients can be deferred, and written straight to where they are needed."""

from rankwise.split_backward.gradients import add_product
from rankwise.split_backward.layers import SplitConv1D, SplitLinear, convert, is_conv1d
from rankwise.split_backward.matmul import product, product_into
from rankwise.split_backward.operations import deliver, embedding, is_plain, linear
from rankwise.split_backward.store import WeightGradStore, active_store, refuse_pending

__all__ = [
    "SplitConv1D",
    "SplitLinear",
    "WeightGradStore",
    "active_store",
    "add_product",
    "convert",
    "deliver",
    "embedding",
    "is_conv1d",
    "is_plain",
    "linear",
    "product",
    "product_into",
    "refuse_pending",
]
