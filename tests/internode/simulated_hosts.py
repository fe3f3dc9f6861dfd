"""Groups that span hosts without namespaces: ranks use loopback, and see the memory of only some of their peers."""

import os
from unittest import mock

import torch.distributed as dist

from rankwise.backend.shm.files import SharedFile


def group_across(placement, **options):
    """A new group in which rank r is on host `placement[r]`."""
    processes = [None] * len(placement)
    dist.all_gather_object(processes, os.getpid())
    own_host = placement[dist.get_rank()]
    visible = tuple(f"/proc/{process}/" for process, host in zip(processes, placement, strict=True) if host == own_host)
    really_open = SharedFile.open
    with mock.patch.object(
        SharedFile, "open", lambda offer: really_open(offer) if offer[0].startswith(visible) else None
    ):
        return dist.new_group(backend="rankwise", **options)
