"""The device, cores and memory of each rank. Importing this does not import torch."""

import ctypes
import mmap
import os
import platform
import sys
from contextlib import suppress
from typing import TYPE_CHECKING

import psutil

from rankwise.errors import InputError
from rankwise.limits import cpu_quota

if TYPE_CHECKING:
    import torch

DEVICE_FLAG, DEVICE_ARGUMENT = "--device {}", 'device="{}"'
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_OMP_PAUSE_HARD = 2
_HEAP_BLOCKS, _HEAP_BLOCK_BYTES = 3, 1 << 29  # each below the mmap threshold, and all below the trim threshold


def choose_device(name: str | None = None, syntax: str = DEVICE_FLAG) -> str:
    """The kind of device, "cpu" or "cuda" (which includes ROCm). With no name, the GPU where there is one.

    `syntax` is how the user gives a device, for errors.
    """
    import torch

    if name not in (None, "cpu", "cuda"):
        raise InputError(f"Unknown device {name!r}. Use cpu or cuda; CUDA_VISIBLE_DEVICES chooses among GPUs.")
    if name == "cpu":
        return name
    if torch.cuda.is_available():
        return "cuda"
    if name == "cuda":
        raise InputError(
            f"The device is cuda, but torch {torch.__version__} finds no GPU here. Use {syntax.format('cpu')}."
        )
    return "cpu"


def has_bf16(kind: str) -> bool:
    """Whether this kind of device multiplies in bf16 itself. Emulated bf16 is slower than fp32."""
    import torch

    from rankwise.ops.matmul import has_fast_bf16

    if kind == "cpu":
        return has_fast_bf16()
    # With no GPU, this is a plan for another machine.
    return not torch.cuda.is_available() or torch.cuda.is_bf16_supported(including_emulation=False)


def claim_device(kind: str, local_rank: int) -> "torch.device":
    """Make this rank's device the current one. Ranks share GPUs in turn where they outnumber them."""
    import torch

    if kind == "cpu":
        return torch.device("cpu")
    device = torch.device("cuda", local_rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device


def usable_cores() -> int:
    """The physical cores that this process may use: two threads of one core share its vector units."""
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if sys.platform == "linux":
        cores = min(cores, len(os.sched_getaffinity(0)))
    return max(1, int(min(cores, cpu_quota())))


def threads_per_rank(ranks: int, cores: int) -> int:
    """An even share of the cores, and no more than torch would take, which OMP_NUM_THREADS can lower."""
    import torch

    return max(1, min(torch.get_num_threads(), cores // ranks))


def share_cores(ranks_on_host: int) -> None:
    """In a rank. mpirun and srun, unlike torchrun, leave each one a thread for every core."""
    import torch

    torch.set_num_threads(threads_per_rank(ranks_on_host, os.cpu_count() or 1))


def prepare_to_fork(kernels: bool) -> None:
    """Load the kernels once for all children, and stop the OpenMP pool."""
    if kernels:
        from rankwise.backend.shm.kernels.compiled import load_kernels

        with suppress(Exception):  # The ranks try again, and fall back together with the reason.
            load_kernels()
    # A forked child would wait for ever for OpenMP workers that exist only in its parent.
    pause = getattr(ctypes.CDLL(None), "omp_pause_resource_all", None)
    if pause is not None:
        pause(_OMP_PAUSE_HARD)


def keep_freed_memory() -> None:
    """Stop glibc returning each large tensor to the kernel, only to fault it in again at the next step.

    Only for the ranks of our commands, whoever started them. A program that imports rankwise is left as it is.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 1 << 30)
        libc.mallopt(_M_TRIM_THRESHOLD, (1 << 31) - 1)


def release_freed_memory() -> None:
    """Give the pages of the heap's free blocks back to the kernel, also those that lie between live ones."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def prefer_huge_pages() -> None:
    """After `keep_freed_memory`: have the heap's next growth use huge pages, which are quicker to fault in and to free.

    For restarted ranks, whose predecessors have just freed such pages. A virtual machine gives those that stay free
    back to its host, and then they are slower to get than small ones.
    """
    if sys.platform == "linux" and platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.malloc.restype = size = ctypes.c_size_t
        for block in [libc.malloc(size(_HEAP_BLOCK_BYTES)) for _ in range(_HEAP_BLOCKS)]:
            libc.madvise(size(block & -mmap.PAGESIZE), size(_HEAP_BLOCK_BYTES if block else 0), mmap.MADV_HUGEPAGE)
            libc.free(size(block))
