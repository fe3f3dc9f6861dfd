"""Finds which ranks of a new group share a host, and joins each host's ranks in one segment.

Every decision is made from what all ranks have reported, so they use shared memory together or not at all.
"""

import os
import platform
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from rankwise.backend.rendezvous import Rendezvous
from rankwise.backend.shm.files import Offer, SharedFile
from rankwise.backend.shm.kernels.compiled import load_kernels
from rankwise.backend.shm.segment import MAX_LANES, Segment
from rankwise.backend.shm.transport import SharedMemoryTransport

_COMPILE_ALLOWANCE = timedelta(minutes=5)


@dataclass
class Neighbours:
    hosts: list[list[int]]  # the group's ranks, by host
    transport: SharedMemoryTransport | None  # among this host's ranks, which it numbers from 0
    obstacle: str = ""  # why no rank has a transport


def connect(rendezvous: Rendezvous) -> Neighbours:
    with ExitStack() as files:
        try:
            return _connect(rendezvous, files)
        except _Obstacle as obstacle:
            return Neighbours([[rank] for rank in range(len(rendezvous.ranks))], None, str(obstacle))


def _connect(rendezvous: Rendezvous, files: ExitStack) -> Neighbours:
    with _Jointly(rendezvous, "offer") as offers:
        _check_machine()
        own = files.enter_context(SharedFile.create())
        offers.share([own.offer, sorted(os.sched_getaffinity(0)), torch.get_num_threads(), _world_is_crowded()])

    with _Jointly(rendezvous, "leader") as leaders:
        leader, file = _first_in_sight([offer for offer, *_ in offers.values[: rendezvous.rank]], own)
        files.enter_context(file)
        leaders.share(leader)
    hosts = [[rank for rank, its in enumerate(leaders.values) if its == first] for first in sorted(set(leaders.values))]
    members = next(host for host in hosts if rendezvous.rank in host)

    with _Jointly(rendezvous, "ready", _COMPILE_ALLOWANCE):
        _, cores, threads, crowded = zip(*(offers.values[rank] for rank in members), strict=True)
        cores_each = len(set().union(*cores)) // len(members)
        lanes = max(1, min(MAX_LANES, cores_each, *threads))
        segment = Segment(file, members.index(rendezvous.rank), len(members), lanes)
        kernels = load_kernels()
    files.pop_all()
    if own is not file:
        own.close()
    ranks = [rendezvous.ranks[rank] for rank in members]
    timeout = rendezvous.timeout.total_seconds()
    return Neighbours(hosts, SharedMemoryTransport(segment, kernels, ranks, timeout, any(crowded) or not cores_each))


def _world_is_crowded() -> bool:
    """A subgroup that seems to have a core for each rank still shares them with the ranks outside it."""
    return getattr(dist.group.WORLD, "crowded", False)


def _check_machine() -> None:
    if os.environ.get("RANKWISE_SHARED_MEMORY") == "0":
        raise OSError("RANKWISE_SHARED_MEMORY is 0")
    if platform.machine() != "x86_64":
        raise OSError(f"the kernels have been proven only on x86-64, and this is {platform.machine()}")


def _first_in_sight(earlier: list[Offer], own: SharedFile) -> tuple[int, SharedFile]:
    for rank, offer in enumerate(earlier):
        if file := SharedFile.open(offer):
            return rank, file
    return len(earlier), own


class _Obstacle(Exception):
    pass


class _Jointly:
    """A step of set-up. On leaving it every rank has all the shared `values`, or raises the first rank's obstacle."""

    def __init__(self, rendezvous: Rendezvous, topic: str, allowance: timedelta = timedelta()) -> None:
        self._rendezvous, self._topic, self._allowance = rendezvous, topic, allowance
        self._own: object = None
        self.values: list = []

    def share(self, value: object) -> None:
        self._own = value

    def __enter__(self) -> "_Jointly":
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if error and not isinstance(error, Exception):
            return
        reports = self._rendezvous.gather(self._topic, [self._own, error and repr(error)], self._allowance)
        for rank, (_, obstacle) in zip(self._rendezvous.ranks, reports, strict=True):
            if obstacle:
                raise _Obstacle(f"On rank {rank}: {obstacle}")
        self.values = [value for value, _ in reports]
