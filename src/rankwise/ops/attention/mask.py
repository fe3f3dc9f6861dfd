"""Which keys each query sees, in memory that is linear in length."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, UntypedStorage

from rankwise import _compat
from rankwise.ops.attention.job import QUERY_BLOCK

_CACHED = "_rankwise_cached_mask"


@dataclass(frozen=True, eq=False)
class Mask:
    """Query `i` of row `b` sees the keys from `start[b, i]` up to, but not including, `stop[b, i]`.

    Each tensor has a row for each of the batch's, or one for all. A query that sees no key gives zeros.
    """

    start: Tensor
    stop: Tensor
    visible: Tensor | None = None
    """[rows, keys], and False for padding, which no query sees."""
    is_triangle: bool = False
    """Set where query `i` is known to see keys 0 to `i`, which torch's kernels need no mask for."""

    @property
    def is_cpu(self) -> bool:
        return self.start.is_cpu and self.stop.is_cpu and (self.visible is None or self.visible.is_cpu)

    def dense(self, queries: slice, keys: range) -> Tensor:
        """A block of the boolean mask, as [rows, 1, queries, keys]."""
        index = torch.arange(keys.start, keys.stop, device=self.start.device)
        seen = (self.start[:, queries, None] <= index) & (index < self.stop[:, queries, None])
        return (seen if self.visible is None else seen & self.visible[:, None, keys.start : keys.stop])[:, None]

    @cached_property
    def bounds(self) -> tuple[list[int], list[int]]:
        """Each query's range over all rows. Cached, since reading it waits for a GPU."""
        return self.start.amin(0).tolist(), self.stop.amax(0).tolist()

    @cached_property
    def table(self) -> Tensor:
        """The ranges as the CPU kernels read them: [rows, 2, whole blocks of queries]."""
        ranges = torch.stack(torch.broadcast_tensors(self.start, self.stop), 1).clamp(0, 2**31 - 1).int()
        return mark_cached(torch.nn.functional.pad(ranges, (0, -ranges.shape[2] % QUERY_BLOCK)).contiguous())


def mark_cached(tensor: Tensor) -> Tensor:
    """Declare a form of a mask that any layer can build again. A pipeline does not take it for a layer's state."""
    if _compat.has_storage(tensor):  # not under torch.func
        vars(tensor.untyped_storage())[_CACHED] = True
    return tensor


def is_cached_mask(storage: UntypedStorage) -> bool:
    return hasattr(storage, _CACHED)


def document_starts(positions: Tensor, visible: Tensor | None = None) -> Tensor:
    """For each token, the index of its document's first. A position of 0 starts a document, unless it is padding."""
    is_first = positions == 0 if visible is None else (positions == 0) & visible
    return (torch.arange(positions.shape[-1], device=positions.device) * is_first).cummax(-1).values


def causal_mask(
    queries: Tensor, starts: Tensor | None = None, window: int | None = None, visible: Tensor | None = None
) -> Mask:
    """Each query sees the last `window` keys of its document, up to its own.

    Args:
        queries: each query's index among the keys. `arange(offset, offset + n)` is a causal offset.
        starts: `document_starts` of all the keys.
    """
    stop = queries[None] + 1
    start = torch.zeros_like(stop) if starts is None else starts[:, queries]
    return Mask(start if window is None else torch.maximum(start, stop - window), stop, visible)
