"""Saves that are written while training goes on, from a copy in memory.

A thread cannot share the step's process group. So each rank's writer reports through the group's store, and a thread
on rank 0 commits once all have.
"""

import atexit
import json
import math
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial

import torch.distributed as dist

from rankwise.checkpoint.tensors import Index
from rankwise.distributed.agreement import on_all_ranks, on_first_rank
from rankwise.errors import CheckpointError, TrainingError
from rankwise.threads import ThreadFuture

_POLL_SECONDS = 0.01
_EXIT_WAIT_SECONDS = 60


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
        self._rank, self._world_size = dist.get_rank(), dist.get_world_size()
        self._discard, self._is_over = discard, False
        self._allowed: Future[bool] = Future()
        self._give_up_at = math.inf
        if not hold:
            self.allow()
        self._written = self._committed = ThreadFuture(partial(self._write, write), "rankwise save")
        if self._rank == 0:
            self._committed = ThreadFuture(partial(self._commit, commit), "rankwise save")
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

    def _write(self, write: Callable[[], Index]) -> None:
        index = None
        try:
            index = write()
        finally:
            self._store.set(str(self._rank), json.dumps(index))

    def _commit(self, commit: Callable[[list[Index]], None]) -> None:
        keys = list(map(str, range(self._world_size)))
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
