"""Groups consecutive items so that each group's buffer, file or request stays within a limit."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


def batched_by_size(items: Iterable[T], size: Callable[[T], int], limit: float) -> Iterator[list[T]]:
    """An item that is larger than `limit` is alone in its batch."""
    batch: list[T] = []
    total = 0
    for item in items:
        if (total := total + size(item)) > limit and batch:
            yield batch
            batch, total = [], size(item)
        batch.append(item)
    if batch:
        yield batch
