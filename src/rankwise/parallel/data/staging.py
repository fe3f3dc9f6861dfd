"""The few buffers in which buckets take turns to fill at zero 2 and 3."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rankwise.distributed.group import Group
from rankwise.parallel.data.buckets import Bucket

_BUFFERS = 3  # one fills, one is being reduced, and a tied embedding holds one all through backward


def staging_sizes(buckets: Sequence[Bucket]) -> list[int]:
    return sorted(bucket.nbytes for bucket in buckets)[-_BUFFERS:]


class Staging:
    def __init__(self, buckets: Sequence[Bucket], group: Group) -> None:
        sizes = staging_sizes(buckets)
        self._free = list(group.empty(sum(sizes), torch.uint8).split(sizes)) if sizes else []
        self._lent: dict[int, Tensor] = {}

    def lend(self, bucket: Bucket) -> Tensor | None:
        """The smallest free buffer that is large enough, if there is one."""
        for index, buffer in enumerate(self._free):
            if len(buffer) >= bucket.nbytes:
                self._lent[id(bucket)] = self._free.pop(index)
                return buffer[: bucket.nbytes].view(bucket.kind.master_dtype)
        return None

    def take_back(self, bucket: Bucket) -> None:
        if (buffer := self._lent.pop(id(bucket), None)) is not None:
            self._free = sorted([*self._free, buffer], key=len)
