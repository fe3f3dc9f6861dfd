"""Bringing the default process group up and down."""

import os
import socket
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from rankwise.backend.registration import register
from rankwise.distributed.launch.job import Job
from rankwise.distributed.launch.resources import DEVICE_FLAG, choose_device, claim_device
from rankwise.errors import InputError
from rankwise.limits import raise_open_file_limit


@dataclass(frozen=True)
class GroupSettings:
    backend: str
    device: str
    timeout: timedelta

    @classmethod
    def checked(
        cls, backend: str, device: str | None, timeout: float | timedelta, syntax: str = DEVICE_FLAG
    ) -> "GroupSettings":
        register()
        device = choose_device(device, syntax)
        names = [part.rpartition(":")[2] for part in backend.split(",")]
        if not all(map(dist.is_backend_available, names)):
            usable = [name for name in ("rankwise", "gloo", "nccl", "mpi", "ucc") if dist.is_backend_available(name)]
            raise InputError(f"The backend {backend!r} is unknown or not in this torch. Use {' or '.join(usable)}.")
        if backend == "nccl":
            if device != "cuda":
                raise InputError(
                    f"The nccl backend carries only CUDA tensors. Use {syntax.format('cuda')}, or another backend."
                )
            backend = "cpu:gloo,cuda:nccl"  # Control messages are CPU tensors.
        return cls(backend, device, as_timeout(timeout))


def as_timeout(timeout: float | timedelta) -> timedelta:
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if not 0 < seconds < 1e9:
        raise InputError(f"The timeout is {seconds}, and must be a positive number of seconds below 1e9.")
    return timedelta(seconds=seconds)


def join(job: Job, settings: GroupSettings) -> None:
    """Join the ranks that a launcher started."""
    if job.store_file or job.world_size == 1:
        store = dist.FileStore(job.store_file, job.world_size) if job.store_file else dist.HashStore()
        join_locally(store, job.rank, job.world_size, settings)
        return
    if job.address is None or job.port is None:
        raise InputError(
            f"This is rank {job.rank} of {job.world_size} according to {job.launcher}, but nothing says where rank 0 "
            "is. Set MASTER_ADDR to its host, and MASTER_PORT to a free port there, on every rank."
        )
    claim_device(settings.device, job.rank if job.local_rank is None else job.local_rank)
    host = f"[{job.address}]" if ":" in job.address else job.address
    _init(job.rank, job.world_size, settings, init_method=f"tcp://{host}:{job.port}")


def join_locally(store: dist.Store, rank: int, world_size: int, settings: GroupSettings) -> None:
    """Join ranks that are all on this host. Gloo and NCCL would otherwise listen on its public address."""
    loopback = socket.if_indextoname(1)
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    claim_device(settings.device, rank)
    store.set_timeout(settings.timeout)
    _init(rank, world_size, settings, store=store)


def leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def _init(rank: int, world_size: int, settings: GroupSettings, **rendezvous: Any) -> None:
    raise_open_file_limit()  # before rank 0's store takes a socket for each rank
    dist.init_process_group(settings.backend, rank=rank, world_size=world_size, timeout=settings.timeout, **rendezvous)
