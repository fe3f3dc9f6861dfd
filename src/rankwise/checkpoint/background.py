"""Saves that are written while training goes on, from a copy in memory.

A thread cannot share the step's process group. So each rank's writer reports through the group's store, and a thread
on rank 0 commits once all have.
"""

import atexit
import json
import math
import mmap
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from itertools import accumulate

import torch
import torch.distributed as dist
from torch import Tensor

from rankwise.checkpoint.tensors import Index
from rankwise.distributed.agreement import gather_from_all, on_all_ranks, on_first_rank
from rankwise.errors import CheckpointError, TrainingError
from rankwise.limits import available_memory

_ALIGNMENT = 64
_SHARE_OF_FREE_MEMORY = 0.5  # the next step's activations need room too
_POLL_SECONDS = 0.01
_EXIT_WAIT_SECONDS = 60


class StagingBuffer:
    """Host memory for a rank's copy. It is reused, since faulting pages in takes longer than filling them."""

    def __init__(self) -> None:
        self._memory: mmap.mmap | None = None

    def copy(self, tensors: dict[str, Tensor]) -> dict[str, Tensor] | None:
        """Collective. None on every rank if some host lacks the room."""
        offsets = [0, *accumulate(-(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT for tensor in tensors.values())]
        if not _fits_on_every_host(offsets[-1]):
            self._memory = None
            return None
        if self._memory is None or len(self._memory) < offsets[-1]:
            self._memory = mmap.mmap(-1, max(offsets[-1], 1), mmap.MAP_PRIVATE)
            self._advise("MADV_HUGEPAGE")
        buffer = torch.frombuffer(self._memory, dtype=torch.uint8)
        return {
            key: buffer[offset : offset + tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)
            for (key, tensor), offset in zip(tensors.items(), offsets, strict=False)
        }

    def release(self) -> None:
        """The kernel may take the pages back until the next copy, if it needs them."""
        self._advise("MADV_FREE")

    def _advise(self, advice: str) -> None:
        if self._memory is not None and hasattr(mmap, advice):
            with suppress(OSError):
                self._memory.madvise(getattr(mmap, advice))


def _fits_on_every_host(nbytes: int) -> bool:
    ranks = gather_from_all((socket.gethostname(), nbytes, available_memory()))
    needed: Counter[str] = Counter()
    for host, size, _ in ranks:
        needed[host] += size
    return all(needed[host] <= _SHARE_OF_FREE_MEMORY * free for host, _, free in ranks)


class PendingSave:
    """A save that is being written. With `hold`, it is not committed before `allow` or `wait` is called."""

    def __init__(
        self,
        name: str,
        write: Callable[[], Index],
        commit: Callable[[list[Index]], None],
        discard: Callable[[], None],
        hold: bool,
    ) -> None:
        assert dist.group.WORLD is not None
        self._store = dist.PrefixStore(f"save/{name}", dist.group.WORLD.get_group_store())
        self._discard, self._is_over = discard, False
        self._allowed: Future[bool] = Future()
        self._give_up_at = math.inf
        if not hold:
            self.allow()
        self._written = self._committed = _in_thread(partial(self._write, write, str(dist.get_rank())))
        if dist.get_rank() == 0:
            self._committed = _in_thread(partial(self._commit, commit, list(map(str, range(dist.get_world_size())))))
        atexit.register(self.close, _EXIT_WAIT_SECONDS)

    @property
    def done(self) -> bool:
        """Whether this rank's threads have ended, with or without an error. Not collective."""
        return self._written.done() and self._committed.done()

    def wait_for_own_file(self) -> None:
        """Not collective. An error is left for `wait`."""
        wait([self._written])

    def allow(self, allowed: bool = True) -> None:
        """Decide whether a held save is committed. The first call counts. Not collective."""
        if not self._allowed.done():
            self._allowed.set_result(allowed)

    def wait(self) -> None:
        """Collective. Returns once the save is committed or discarded. A failed write is raised on every rank, once."""
        if self._is_over:
            return
        self._is_over = True
        self.allow()
        atexit.unregister(self.close)
        try:
            on_all_ranks(lambda: self._written.result())
            on_first_rank(lambda: self._committed.result())
        except (CheckpointError, TrainingError):
            on_first_rank(self._clean_up)
            raise
        finally:
            self._give_up_at = -math.inf
        if not self._allowed.result():
            on_first_rank(self._clean_up)

    def close(self, seconds: float) -> None:
        """For a rank that is leaving: finish its part, and wait that long for the others'. Not collective."""
        self.allow()
        atexit.unregister(self.close)
        self.wait_for_own_file()
        self._give_up_at = time.monotonic() + seconds
        wait([self._committed])

    def _write(self, write: Callable[[], Index], key: str) -> None:
        index = None
        try:
            index = write()
        finally:
            self._store.set(key, json.dumps(index))

    def _commit(self, commit: Callable[[list[Index]], None], keys: list[str]) -> None:
        # Polled, because a store's `wait` would block its other users.
        while not self._store.check(keys):
            if time.monotonic() > self._give_up_at:
                return
            time.sleep(_POLL_SECONDS)
        parts = [json.loads(self._store.get(key)) for key in keys]
        for key in keys:
            self._store.delete_key(key)
        if None not in parts and self._allowed.result():
            commit(parts)

    def _clean_up(self) -> None:
        wait([self._committed])
        self._discard()


def _in_thread(work: Callable[[], None]) -> Future[None]:
    """A daemon, unlike an executor's threads, so that Ctrl-C or a dead peer does not keep the process alive."""
    future: Future[None] = Future()

    def run() -> None:
        try:
            work()
            future.set_result(None)
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="rankwise save", daemon=True).start()
    return future
