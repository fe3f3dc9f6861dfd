"""Makes shared tensors copy-on-write in a forked child, as ordinary ones are, so that it cannot change the parent's.

The file's descriptor is closed by the time of a fork, so each region is also mapped privately from the start. That
mapping has no pages, and the child moves it over the shared one.
"""

import ctypes
import mmap
import os
import weakref
from functools import cache

from torch import UntypedStorage

from rankwise.backend.shm.pages import call_c

_PROT_NONE, _MAP_NORESERVE, _MREMAP_TO_ADDRESS = 0, 0x4000, 3


def make_private_on_fork(region: UntypedStorage, descriptor: int) -> None:
    """`region` maps the file `descriptor` from its start."""
    vars(region)["rankwise_private"] = mapping = _PrivateMapping(region, descriptor)
    _live_mappings().add(mapping)


class _PrivateMapping:
    def __init__(self, region: UntypedStorage, descriptor: int) -> None:
        self._shared, self._nbytes = region.data_ptr(), region.nbytes()
        self._private = _checked("mmap", 0, self._nbytes, _PROT_NONE, mmap.MAP_PRIVATE | _MAP_NORESERVE, descriptor, 0)
        self._unmap = weakref.finalize(self, call_c, "munmap", self._private, self._nbytes)

    def replace_shared(self) -> None:
        if self._unmap.detach():  # a grandchild inherits the result
            _checked("mprotect", self._private, self._nbytes, mmap.PROT_READ | mmap.PROT_WRITE)
            _checked("mremap", self._private, self._nbytes, self._nbytes, _MREMAP_TO_ADDRESS, self._shared)


@cache
def _live_mappings() -> weakref.WeakSet[_PrivateMapping]:
    mappings: weakref.WeakSet[_PrivateMapping] = weakref.WeakSet()

    def in_child() -> None:
        for mapping in mappings:
            mapping.replace_shared()

    os.register_at_fork(after_in_child=in_child)
    return mappings


def _checked(name: str, *arguments: int) -> int:
    if (result := call_c(name, *arguments)) == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
