"""One copy on each host of a tensor that its ranks hold alike, such as frozen weights.

The pages are shared copy-on-write. So the tensor behaves as private memory does, and a write costs only its pages.
"""

import mmap
import os
from contextlib import ExitStack, suppress

import torch
import torch.distributed as dist
from torch import Tensor

from rankwise.backend.memory import gather_objects
from rankwise.backend.shm.files import SharedFile


def empty_pages(numel: int, dtype: torch.dtype) -> Tensor:
    """A flat CPU tensor in a mapping of its own, so that `deduplicate` can replace its pages."""
    return torch.frombuffer(mmap.mmap(-1, numel * dtype.itemsize, mmap.MAP_PRIVATE), dtype=dtype)


def deduplicate(pages: Tensor, group: dist.ProcessGroup | None) -> None:
    """Collective. Each rank shares the `empty_pages` of its host's first rank, if it can and their bits are equal."""
    data = pages.view(torch.uint8)
    with ExitStack() as cleanup:
        own = source = None
        with suppress(OSError):
            own = cleanup.enter_context(SharedFile.create())
        handles = gather_objects(own and own.handle, group)
        with suppress(OSError):
            source = next(filter(None, map(SharedFile.open, filter(None, handles))), None)
            if source is not None:
                cleanup.enter_context(source)
            if own is not None and source is not None and source.handle[1] == own.handle[1]:
                with open(own.descriptor, "wb", closefd=False) as file:
                    file.write(data.numpy().data)
        gather_objects(None, group)  # a barrier, after which no file changes
        if source is not None and os.fstat(source.descriptor).st_size == len(data):
            theirs = torch.from_file(source.handle[0], size=len(data), dtype=torch.uint8, device="cpu")
            if torch.equal(theirs.view(torch.int64), data.view(torch.int64)):
                source.map_private_at(data.data_ptr(), len(data))
