"""Anonymous shared-memory files (memfd), which another process opens through /proc, and the ways to map them.

They vanish with their last user however it dies, take no room in /dev/shm, and are closed to other users.
"""

import ctypes
import errno
import mmap
import os
import secrets
import shutil
import sys
import tempfile
import weakref
from functools import cache
from typing import Any, Self

from torch import UntypedStorage

from rankwise.backend.shm.kernels.records import PAGE, round_up

FileHandle = tuple[str, str]  # a path under /proc, and the random name that it must lead to
_SPARE_DISK = 0.25  # the share that is left for checkpoints and other programs
_HUGE_PAGE = 2 << 20  # allocated several times faster than small pages, and with fewer TLB misses
_MAP_FIXED, _MADV_POPULATE_WRITE, _MADV_COLLAPSE = 0x10, 23, 25
_PROT_NONE, _MAP_NORESERVE, _MREMAP_TO_ADDRESS = 0, 0x4000, 3


class SharedFile:
    def __init__(self, descriptor: int, name: str) -> None:
        self.descriptor = descriptor
        self.handle: FileHandle = (f"/proc/{os.getpid()}/fd/{descriptor}", name)

    @classmethod
    def create(cls) -> Self:
        if sys.platform != "linux":
            raise OSError(errno.ENOSYS, f"it needs Linux, and this is {sys.platform}")
        name = f"rankwise-{secrets.token_hex(16)}"
        descriptor = os.memfd_create(name)
        os.fchmod(descriptor, 0o600)
        return cls(descriptor, name)

    @classmethod
    def create_on_disk(cls, nbytes: int) -> Self:
        """One in the temporary folder, whose pages the kernel can drop. `nbytes` must leave the disk room to spare."""
        disk, name = shutil.disk_usage(folder := tempfile.gettempdir()), f"rankwise-{secrets.token_hex(16)}"
        if sys.platform != "linux" or disk.free - nbytes < _SPARE_DISK * disk.total:
            raise OSError(errno.ENOSPC, f"it needs Linux, and room in {folder}")
        file = cls(os.open(path := os.path.join(folder, name), os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600), name)
        os.unlink(path)
        return file

    @classmethod
    def open(cls, handle: FileHandle) -> Self | None:
        """None if the file's creator is not visible in /proc: that is how ranks tell that their hosts differ."""
        path, name = handle
        try:
            # On another host or in another PID namespace, this path is an unrelated file. Check before opening.
            if not os.readlink(path).endswith(f"{name} (deleted)"):
                return None
        except OSError:
            return None
        return cls(os.open(path, os.O_RDWR), name)

    def map(self, nbytes: int, own: range, huge: bool = False) -> UntypedStorage:
        """Map the whole file, reserving the bytes in `own` now so that a lack of memory is no bus error later."""
        length = nbytes + huge * _HUGE_PAGE
        os.ftruncate(self.descriptor, length)
        try:  # unlike Python's mmap, this keeps no descriptor open
            storage: Any = UntypedStorage.from_file(f"/proc/self/fd/{self.descriptor}", True, length)
        except RuntimeError as error:
            raise OSError(errno.ENOMEM, str(error)) from None
        if huge:
            storage = _align(storage, self.descriptor, nbytes)
            _populate(storage, self.descriptor, own)
        if own:
            os.posix_fallocate(self.descriptor, own.start, len(own))
        return storage

    def write(self, content: memoryview) -> None:
        with open(self.descriptor, "wb", closefd=False) as file:
            file.write(content)

    def map_private_at(self, address: int, nbytes: int) -> None:
        """Replace the pages at `address` with the file's, copy-on-write."""
        access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_FIXED | _MAP_NORESERVE
        _checked("mmap", address, nbytes, access, flags, self.descriptor, 0)

    def close(self) -> None:
        descriptor, self.descriptor = self.descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _align(storage: UntypedStorage, descriptor: int, nbytes: int) -> UntypedStorage:
    """Map the file again at the first huge page within `storage`, which must be one huge page longer than `nbytes`."""
    start = round_up(storage.data_ptr(), _HUGE_PAGE)
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED
    _checked("mmap", start, nbytes, access, flags, descriptor, 0)
    shift = start - storage.data_ptr()
    return storage[shift : shift + nbytes]


def _populate(storage: UntypedStorage, descriptor: int, own: range) -> None:
    """Ask for the pages of an unused range, huge ones where they fit. Ranks can do this at once. It may do nothing."""
    first, stop = round_up(own.start, _HUGE_PAGE), own.stop & -_HUGE_PAGE
    for offset in range(first, stop, _HUGE_PAGE):
        os.pwrite(descriptor, b"\0", offset)  # Linux makes no huge page of a range that has no page at all
    _libc("madvise", storage.data_ptr() + first, max(0, stop - first), _MADV_COLLAPSE)
    fault_in(storage.data_ptr() + own.start, len(own))


def fault_in(address: int, nbytes: int) -> None:
    """Take the page faults of a first touch now, all at once. It may do nothing."""
    _libc("madvise", address & -PAGE, nbytes + address % PAGE, _MADV_POPULATE_WRITE)


def _libc(name: str, *arguments: int) -> int:
    prototype = ctypes.CFUNCTYPE(ctypes.c_long, *[ctypes.c_long] * len(arguments), use_errno=True)
    return prototype((name, ctypes.CDLL(None)))(*arguments)


def make_private_on_fork(region: UntypedStorage, descriptor: int) -> None:
    """Make `region`, which maps the file from its start, copy-on-write in a forked child, as ordinary memory is.

    The descriptor is closed by the time of a fork, so the file is also mapped privately now. That mapping has no pages,
    and the child moves it over the shared one.
    """
    vars(region)["rankwise_private"] = mapping = _PrivateMapping(region, descriptor)
    _live_mappings().add(mapping)


class _PrivateMapping:
    def __init__(self, region: UntypedStorage, descriptor: int) -> None:
        self._shared, self._nbytes = region.data_ptr(), region.nbytes()
        self._private = _checked("mmap", 0, self._nbytes, _PROT_NONE, mmap.MAP_PRIVATE | _MAP_NORESERVE, descriptor, 0)
        self._unmap = weakref.finalize(self, _libc, "munmap", self._private, self._nbytes)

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
    if (result := _libc(name, *arguments)) == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
