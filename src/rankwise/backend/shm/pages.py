"""Huge pages for large shared tensors. They are made several times sooner than small ones, and miss the TLB less."""

import ctypes
import mmap
import os

from torch import UntypedStorage

from rankwise.backend.shm.kernels.records import PAGE, round_up

HUGE_PAGE = 2 << 20
_MAP_FIXED, _MADV_POPULATE_WRITE, _MADV_COLLAPSE = 0x10, 23, 25


def align(storage: UntypedStorage, descriptor: int, nbytes: int) -> UntypedStorage:
    """Map the file again at the first huge page within `storage`, which must be one huge page longer than `nbytes`."""
    start = round_up(storage.data_ptr(), HUGE_PAGE)
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED
    if call_c("mmap", start, nbytes, access, flags, descriptor, 0) != start:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    shift = start - storage.data_ptr()
    return storage[shift : shift + nbytes]


def populate(storage: UntypedStorage, descriptor: int, own: range) -> None:
    """Ask for the pages of an unused range, huge ones where they fit. Ranks can do this at once. It may do nothing."""
    first, stop = round_up(own.start, HUGE_PAGE), own.stop & -HUGE_PAGE
    for offset in range(first, stop, HUGE_PAGE):
        os.pwrite(descriptor, b"\0", offset)  # Linux makes no huge page of a range that has no page at all
    call_c("madvise", storage.data_ptr() + first, max(0, stop - first), _MADV_COLLAPSE)
    fault_in(storage.data_ptr() + own.start, len(own))


def fault_in(address: int, nbytes: int) -> None:
    """Take the page faults of a first touch now, all at once. It may do nothing."""
    call_c("madvise", address & -PAGE, nbytes + address % PAGE, _MADV_POPULATE_WRITE)


def call_c(name: str, *arguments: int) -> int:
    prototype = ctypes.CFUNCTYPE(ctypes.c_long, *[ctypes.c_long] * len(arguments), use_errno=True)
    return prototype((name, ctypes.CDLL(None)))(*arguments)
