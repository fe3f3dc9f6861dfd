"""Finds which ranks of a new group share a host, and joins each host's ranks in one segment.

Every decision is made from what all ranks have reported, so they use shared memory together or not at all.
"""

import os
import platform
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from rankwise.backend.rendezvous import Rendezvous
from rankwise.backend.shm.files import FileHandle, SharedFile
from rankwise.backend.shm.kernels.compiled import load_kernels
from rankwise.backend.shm.segment import MAX_CHANNELS, Segment
from rankwise.backend.shm.transport import SharedMemoryTransport
from rankwise.errors import gather_or_raise

_COMPILE_ALLOWANCE = timedelta(minutes=5)


@dataclass
class Topology:
    hosts: list[list[int]]  # the group's ranks, by host
    transport: SharedMemoryTransport | None  # among this host's ranks, which it numbers from 0
    fallback_reason: str = ""  # why no rank has a transport


def connect(rendezvous: Rendezvous) -> Topology:
    with ExitStack() as files:
        try:
            return _Connection(rendezvous, files).make()
        except _Unavailable as reason:
            return Topology([[rank] for rank in range(len(rendezvous.ranks))], None, str(reason))


class _Connection:
    """Set-up. After each part, every rank has all ranks' results or raises the first rank's `_Unavailable`."""

    def __init__(self, rendezvous: Rendezvous, files: ExitStack) -> None:
        self._rendezvous, self._files = rendezvous, files

    def make(self) -> Topology:
        rendezvous = self._rendezvous
        reports = self._on_all_ranks("file", self._create_file)
        earlier = [handle for handle, *_ in reports[: rendezvous.rank]]
        leaders = self._on_all_ranks("leader", lambda: self._find_leader(earlier))
        hosts = [[rank for rank, its in enumerate(leaders) if its == first] for first in sorted(set(leaders))]
        members = next(host for host in hosts if rendezvous.rank in host)

        _, cores, threads, oversubscribed = zip(*(reports[rank] for rank in members), strict=True)
        cores_each = len(set().union(*cores)) // len(members)
        channel_count = max(1, min(MAX_CHANNELS, cores_each, *threads))
        self._on_all_ranks("ready", lambda: self._map_segment(members, channel_count), _COMPILE_ALLOWANCE)
        self._files.pop_all()
        if self._own is not self._file:
            self._own.close()
        ranks, timeout = [rendezvous.ranks[rank] for rank in members], rendezvous.timeout.total_seconds()
        is_oversubscribed = any(oversubscribed) or not cores_each
        return Topology(hosts, SharedMemoryTransport(self._segment, self._kernels, ranks, timeout, is_oversubscribed))

    def _on_all_ranks(self, topic: str, work: Callable[[], Any], allowance: timedelta = timedelta()) -> list[Any]:
        rank = self._rendezvous.ranks[self._rendezvous.rank]
        gather = partial(self._rendezvous.gather, topic, allowance=allowance)
        return gather_or_raise(work, gather, encode=lambda error: f"On rank {rank}: {error!r}", decode=_Unavailable)

    def _create_file(self) -> list[Any]:
        if os.environ.get("RANKWISE_SHARED_MEMORY") == "0":
            raise OSError("RANKWISE_SHARED_MEMORY is 0")
        if platform.machine() != "x86_64":
            raise OSError(f"the kernels have been proven only on x86-64, and this is {platform.machine()}")
        self._own = self._files.enter_context(SharedFile.create())
        # A subgroup that seems to have a core for each rank still shares them with the ranks outside it.
        oversubscribed = getattr(dist.group.WORLD, "oversubscribed", False)
        return [self._own.handle, sorted(os.sched_getaffinity(0)), torch.get_num_threads(), oversubscribed]

    def _find_leader(self, earlier: list[FileHandle]) -> int:
        """The first rank whose file this rank can open, which may be itself."""
        for rank, handle in enumerate(earlier):
            if file := SharedFile.open(handle):
                self._file = self._files.enter_context(file)
                return rank
        self._file = self._own
        return len(earlier)

    def _map_segment(self, members: list[int], channel_count: int) -> None:
        self._segment = Segment(self._file, members.index(self._rendezvous.rank), len(members), channel_count)
        self._kernels = load_kernels()


class _Unavailable(Exception):
    """Some rank cannot use shared memory."""
