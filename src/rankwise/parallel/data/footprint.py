"""How much memory a `ZeroEngine` would take, worked out from shapes alone."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import nn

from rankwise.parallel.data.buckets import Bucket, plan_buckets
from rankwise.parallel.data.parameters import classify
from rankwise.parallel.data.staging import staging_sizes


def footprint(
    model: nn.Module,
    names: Sequence[str],
    blocks: Sequence[nn.Module],
    dp: int,
    zero: int,
    bucket_mb: float,
    compute_dtype: torch.dtype | None,
    shares_host: bool,
) -> tuple[int, int]:
    """One rank's peak bytes of weights (with masters and gathered blocks), and of gradients (with staging)."""
    zero = zero if dp > 1 else 0
    parts = dp if zero else 1
    buckets = plan_buckets(classify(model, [names], blocks if zero == 3 else (), compute_dtype), bucket_mb, [parts])
    weights = sum(map(_compute_bytes, buckets)) // (parts if zero == 3 else 1)
    weights += sum(bucket.nbytes for bucket in buckets if bucket.kind.has_master) // parts
    if zero == 3 and not shares_host:
        weights += _gathered_bytes(buckets)
    trained = [bucket for bucket in buckets if bucket.kind.trainable]
    gradients = sum(bucket.nbytes for bucket in trained)
    return weights, gradients if zero < 2 else gradients // parts + sum(staging_sizes(trained))


def _compute_bytes(bucket: Bucket) -> int:
    return bucket.numel * bucket.kind.dtype.itemsize


def _gathered_bytes(buckets: Sequence[Bucket]) -> int:
    """What lies outside the blocks, the running block and the next."""
    by_block: Counter[int | None] = Counter()
    for bucket in buckets:
        by_block[bucket.kind.block] += _compute_bytes(bucket)
    return by_block.pop(None, 0) + sum(nbytes for _, nbytes in by_block.most_common(2))
