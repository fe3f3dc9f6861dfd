"""Chooses the transports for some ranks' CUDA tensors. All decide from the same reports, so all choose alike."""

import os
from typing import NamedTuple

from rankwise.backend.cuda.bootstrap import Bootstrap, IpcUnavailable
from rankwise.backend.cuda.device import Device
from rankwise.backend.cuda.ipc import Ipc, connect_and_test
from rankwise.backend.cuda.transports import CudaTransport, Nccl, SingleRank, ThroughHost
from rankwise.backend.errors import warn_once


class TransportChoice(NamedTuple):
    usual: CudaTransport
    for_copies: CudaTransport  # all-gather and broadcast, and so sends and receives
    tried: Ipc | None = None  # kept even if it failed, since unmapping its buffers would wait for a stalled copy

    @property
    def name(self) -> str:
        return self.usual.name if self.usual is self.for_copies else f"{self.usual.name} + {self.for_copies.name}"


def choose(device: Device, bootstrap: Bootstrap, slot_bytes: int, copies_only: bool = False) -> TransportChoice:
    """`copies_only` is for a pair's messages, which run on threads of their own and so never use NCCL."""
    if bootstrap.size == 1:
        return TransportChoice(single := SingleRank(), single)
    reports = bootstrap.gather([device.identity, device.has_nccl, os.environ.get("RANKWISE_COPY_ENGINE") == "1"])
    identities, has_nccl, wants_copy_engine = zip(*reports, strict=True)
    nccl_works = all(has_nccl) and len(set(identities)) == bootstrap.size  # it refuses two ranks on one GPU
    one_host = len(set(bootstrap.hosts)) == 1 or len(set(identities)) == 1

    fallback: type[Nccl | ThroughHost] = Nccl if nccl_works and not copies_only else ThroughHost
    ipc = tried = None
    try:
        if one_host and (all(wants_copy_engine) or not nccl_works):
            tried = Ipc(device, bootstrap, slot_bytes)
            connect_and_test(tried, reduces=not nccl_works and not copies_only)
            ipc = tried
        elif not nccl_works:
            cause = "some share a GPU" if all(has_nccl) else "some have a torch without NCCL"
            raise IpcUnavailable(f"The ranks span hosts, and {cause}.")
        elif one_host and any(wants_copy_engine):
            raise IpcUnavailable(
                f"RANKWISE_COPY_ENGINE is not 1 on rank {bootstrap.ranks[wants_copy_engine.index(False)]}."
            )
    except IpcUnavailable as reason:
        if bootstrap.rank == 0:
            way = fallback.name
            warn_once(f"rankwise is moving CUDA tensors through {way}, since CUDA IPC cannot be used. {reason}")

    if ipc and (copies_only or not nccl_works):
        return TransportChoice(ipc, ipc)
    usual = fallback(device, bootstrap)
    return TransportChoice(usual, ipc or usual, tried)
