"""Cores and memory for the ranks that we start. A user's own processes are left as they are."""

import ctypes
import os
import platform
import sys
from contextlib import suppress

import psutil
import torch

from rankwise.limits import cpu_quota

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_OMP_PAUSE_HARD = 2


def usable_cores() -> int:
    """The physical cores that this process may use: two threads of one core share its vector units."""
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if sys.platform == "linux":
        cores = min(cores, len(os.sched_getaffinity(0)))
    return max(1, int(min(cores, cpu_quota())))


def threads_per_rank(ranks: int, cores: int) -> int:
    """An even share of the cores, and no more than torch would take, which OMP_NUM_THREADS can lower."""
    return max(1, min(torch.get_num_threads(), cores // ranks))


def prepare_to_fork(kernels: bool) -> None:
    if kernels:
        from rankwise.backend.shm.kernels.compiled import load_kernels

        with suppress(Exception):  # The ranks try again, and fall back together with the reason.
            load_kernels()
    # A forked child would wait for ever for OpenMP workers that exist only in its parent.
    pause = getattr(ctypes.CDLL(None), "omp_pause_resource_all", None)
    if pause is not None:
        pause(_OMP_PAUSE_HARD)


def keep_freed_memory() -> None:
    """Stop glibc returning each large tensor to the kernel, only to fault it in again at the next step."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 1 << 30)
        libc.mallopt(_M_TRIM_THRESHOLD, (1 << 31) - 1)
