"""Nameless shared-memory files, which another process opens through /proc.

They vanish with their last user however it dies, take no room in /dev/shm, and are closed to other users.
"""

import errno
import os
import secrets
import sys
from typing import Any, Self

import torch

from rankwise.backend.shm import pages

Offer = tuple[str, str]  # a path under /proc, and the random name that it must lead to


class SharedFile:
    def __init__(self, descriptor: int, name: str) -> None:
        self.descriptor = descriptor
        self.offer: Offer = (f"/proc/{os.getpid()}/fd/{descriptor}", name)

    @classmethod
    def create(cls) -> Self:
        if sys.platform != "linux":
            raise OSError(errno.ENOSYS, f"it needs Linux, and this is {sys.platform}")
        name = f"rankwise-{secrets.token_hex(16)}"
        descriptor = os.memfd_create(name)
        os.fchmod(descriptor, 0o600)
        return cls(descriptor, name)

    @classmethod
    def open(cls, offer: Offer) -> Self | None:
        """The file on offer, or None if its maker is out of sight: that is what being on another host means."""
        path, name = offer
        try:
            # On another host or in another PID namespace, this path is some stranger's file. Look before opening.
            if os.readlink(path) != f"/memfd:{name} (deleted)":
                return None
        except OSError:
            return None
        return cls(os.open(path, os.O_RDWR), name)

    def map(self, nbytes: int, own: range, huge: bool = False) -> torch.UntypedStorage:
        """Map the whole file, reserving the bytes in `own` now so that a lack of memory is no bus error later."""
        length = nbytes + huge * pages.HUGE_PAGE
        os.ftruncate(self.descriptor, length)
        try:  # unlike Python's mmap, this keeps no descriptor open
            storage: Any = torch.UntypedStorage.from_file(f"/proc/self/fd/{self.descriptor}", True, length)
        except RuntimeError as error:
            raise OSError(errno.ENOMEM, str(error)) from None
        if huge:
            storage = pages.align(storage, self.descriptor, nbytes)
            pages.populate(storage, self.descriptor, own)
        if own:
            os.posix_fallocate(self.descriptor, own.start, len(own))
        return storage

    def close(self) -> None:
        descriptor, self.descriptor = self.descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
