"""Turns one rank's failure into the same error on every rank, so that none is left waiting."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from rankwise.errors import RankwiseError

T = TypeVar("T")


def wire_device() -> str:
    """Where a tensor that the host reads should travel: the CPU, unless the backend is NCCL alone."""
    return dist.distributed_c10d._get_object_coll_device()


def gather_from_all(value: T) -> list[T]:
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def together(work: Callable[[], T]) -> list[T]:
    """Run `work` on every rank and return every rank's result, or raise the first rank's error on all."""
    outcome: T | RankwiseError
    try:
        outcome = work()
    except RankwiseError as error:
        outcome = error
    results = []
    for result in gather_from_all(outcome):
        if isinstance(result, RankwiseError):
            raise result
        results.append(result)
    return results


def on_first_rank(work: Callable[[], T]) -> T:
    """Run `work` on rank 0 alone, and give its result or its error to every rank."""
    results: list[Any] = together(work if dist.get_rank() == 0 else lambda: None)
    return results[0]
