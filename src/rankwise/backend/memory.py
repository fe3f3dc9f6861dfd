"""Tensors in memory that all the ranks of a host have mapped. Works on a group of any backend."""

import mmap
import os
import secrets
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rankwise.backend.shm.files import SharedFile, make_private_on_fork
from rankwise.backend.shm.kernels.records import PAGE, REGION, round_up
from rankwise.errors import InputError
from rankwise.limits import available_memory

Shape = int | Sequence[int]

_HUGE_BYTES = 4 << 20


def empty(
    shape: Shape,
    dtype: torch.dtype | None = None,
    group: dist.ProcessGroup | None = None,
    device: torch.device | str = "cpu",
) -> Tensor:
    """Like `torch.empty`, but collectives read and write the tensor in place, with no staging copy.

    Every rank of the group must call it, and each gets a tensor of its own. Where the ranks cannot share memory, it is
    an ordinary tensor. The memory is given back when all of them have dropped theirs.
    """
    like = torch.empty(shape, dtype=dtype, device="meta")
    if torch.device(device).type == "cpu" and dist.is_initialized():
        # The spare page keeps the ranks' tensors from lying a power of two apart, which causes L1 conflict misses.
        sizes = _gather(round_up(like.nbytes, PAGE) + PAGE, group)
        starts = list(accumulate(sizes, initial=PAGE))  # the first page describes the region
        start, stop = starts[dist.get_rank(group)], starts[dist.get_rank(group) + 1]
        region = _map_on_all_ranks(starts[-1], range(start, stop), group)
        if region is not None:
            tensor = _view(region, start, like)
            # Keep the mapping alive as long as `rankwise_region`, even if `share_memory_` moves the tensor out of it.
            vars(tensor.untyped_storage()).update(rankwise_region=region.data_ptr(), rankwise_mapping=region)
            return tensor
    return torch.empty_like(like, device=device)


def empty_shared(
    shape: Shape, dtype: torch.dtype | None = None, group: dist.ProcessGroup | None = None
) -> Tensor | None:
    """One zeroed tensor that is the same memory on every rank, or None on all of them if they cannot share one."""
    like = torch.empty(shape, dtype=dtype, device="meta")
    if not dist.is_initialized():
        return torch.zeros_like(like, device="cpu")
    sizes = _gather(like.nbytes, group)
    if len(set(sizes)) > 1:
        raise InputError(f"A shared tensor must have one size, but the ranks asked for {sizes} bytes.")
    share = round_up(-(-like.nbytes // len(sizes)), PAGE)
    start = PAGE + share * dist.get_rank(group)
    region = _map_on_all_ranks(PAGE + share * len(sizes), range(start, start + share), group)
    return None if region is None else _view(region, PAGE, like)


def empty_pages(numel: int, dtype: torch.dtype) -> Tensor:
    """A flat CPU tensor in a mapping of its own, so that `deduplicate` can replace its pages."""
    return torch.frombuffer(mmap.mmap(-1, numel * dtype.itemsize, mmap.MAP_PRIVATE), dtype=dtype)


def offload(pages: Tensor) -> None:
    """Move `empty_pages` to a temporary file, if there is room. They take memory again only where they are used."""
    with suppress(OSError), SharedFile.create_on_disk(pages.nbytes) as file:
        file.write(pages.view(torch.uint8).numpy().data)
        file.map_private_at(pages.data_ptr(), pages.nbytes)


def deduplicate(pages: Tensor, group: dist.ProcessGroup | None, offloads: bool = False) -> None:
    """Collective. Each rank shares the `empty_pages` of its host's first rank, if it can and their bits are equal.

    They are shared copy-on-write. So the tensor behaves as private memory does, and a write costs only its pages.
    With `offloads`, the one copy is kept as `offload` keeps it.
    """
    data = pages.view(torch.uint8)
    with ExitStack() as cleanup:
        own = source = None
        with suppress(OSError):
            own = cleanup.enter_context(SharedFile.create_on_disk(len(data))) if offloads else None
        with suppress(OSError):
            own = own or cleanup.enter_context(SharedFile.create())
        handles = _gather(own and own.handle, group)
        with suppress(OSError):
            source = next(filter(None, map(SharedFile.open, filter(None, handles))), None)
            if source is not None:
                cleanup.enter_context(source)
            if own is not None and source is not None and source.handle[1] == own.handle[1]:
                own.write(data.numpy().data)
        _gather(None, group)  # a barrier, after which no file changes
        if source is not None and os.fstat(source.descriptor).st_size == len(data):
            theirs = torch.from_file(source.handle[0], size=len(data), dtype=torch.uint8, device="cpu")
            if torch.equal(theirs.view(torch.int64), data.view(torch.int64)):
                source.map_private_at(data.data_ptr(), len(data))


def _map_on_all_ranks(nbytes: int, own: range, group: dist.ProcessGroup | None) -> torch.UntypedStorage | None:
    """Map one new file on every rank. Each reserves its own pages, which puts them on its NUMA node."""
    first = dist.get_rank(group) == 0
    with ExitStack() as cleanup:
        try:
            fits = nbytes < available_memory()  # reserving more would wake the OOM killer
            file = cleanup.enter_context(SharedFile.create()) if first and fits else None
        except OSError:
            file = None
        handle = _gather(file and file.handle, group)[0]
        region = None
        try:
            if handle and not first and (file := SharedFile.open(handle)):
                cleanup.enter_context(file)
            if file:
                region = file.map(nbytes, own, huge=nbytes >= _HUGE_BYTES)
                make_private_on_fork(region, file.descriptor)
        except OSError:
            region = None
        if first and region is not None:
            head = torch.empty(0, dtype=torch.uint8, device="cpu").set_(region[: REGION.itemsize]).numpy()
            head.view(REGION)[0] = (secrets.randbits(62) + 1, nbytes)
        return region if all(_gather(region is not None, group)) else None


def _view(region: torch.UntypedStorage, start: int, like: Tensor) -> Tensor:
    """The tensor's storage covers only its own bytes, so that saving or copying it takes nobody else's."""
    storage = region[start : start + like.nbytes]
    return torch.empty(0, dtype=like.dtype, device="cpu").set_(storage, 0, like.shape, like.stride())


def _gather(value: Any, group: dist.ProcessGroup | None) -> list[Any]:
    if dist.get_rank(group) < 0:
        raise InputError(f"rank {dist.get_rank()} is not in the group that it asked to share memory with.")
    values = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return values
