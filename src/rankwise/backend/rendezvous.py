"""How the ranks of a new group tell each other things, and notice a death, before they have a transport."""

import json
import os
import select
import socket
import time
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist

from rankwise.backend.errors import DeadRankError, StalledRankError, name_ranks

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.0002, 0.25


class Rendezvous:
    def __init__(self, store: dist.Store, rank: int, ranks: Sequence[int], timeout: timedelta) -> None:
        # A store outlives its groups, and torch reuses their names. Counting uses keeps old keys out of sight.
        use = store.add(f"uses/{len(ranks)}/{rank}", 1)
        self.store = dist.PrefixStore(f"{len(ranks)}/use{use}", store)
        self.rank, self.ranks, self.timeout = rank, list(ranks), timeout
        self._machine = _machine()
        self._processes: list[list[int]] = []  # the world rank and process id of those that have come, on this machine
        if self._machine:
            self.store.append(self._machine, f"{self.ranks[rank]}:{os.getpid()} ")  # type: ignore[attr-defined]

    def gather(self, topic: str, value: Any, allowance: timedelta = timedelta()) -> list[Any]:
        """Every rank's value, which must suit JSON. `allowance` is added to the timeout."""
        keys = {rank: f"{topic}/{rank}" for rank in self.ranks}
        try:
            self.store.set(keys[self.ranks[self.rank]], json.dumps(value))
            self._wait(keys, (self.timeout + allowance).total_seconds())
            return [json.loads(value) for value in self.store.multi_get(list(keys.values()))]
        except dist.DistNetworkError:  # the store may have been in the rank that died
            self.blame_the_dead()
            raise

    def dead(self) -> list[int]:
        """The world ranks that came on this machine and have ended, or that the default group knows to be killed."""
        world = getattr(dist.group.WORLD, "routes", None)
        killed = set(world.host.killed() if world else ()).intersection(self.ranks)
        return sorted(killed.union(rank for rank, process in self._processes if _has_ended(process)))

    def blame_the_dead(self) -> None:
        """Raise if a death explains a broken connection."""
        time.sleep(_LONGEST_PAUSE)  # a process's sockets close before it has ended
        if dead := self.dead():
            raise died_in_set_up(dead)

    def _wait(self, keys: dict[int, str], seconds: float) -> None:
        start = time.monotonic()
        while True:
            dead, waited = self.dead(), time.monotonic() - start
            complete = self.store.check(list(keys.values()))
            if self._machine:
                entries = self.store.get(self._machine).split()
                self._processes = [[int(number) for number in entry.split(b":")] for entry in entries]
            if complete:
                return
            if dead:
                raise died_in_set_up(dead)
            if waited > seconds and (missing := [rank for rank, key in keys.items() if not self.store.check([key])]):
                message = f"{name_ranks(missing)} did not join the new group within {seconds:g} s."
                raise StalledRankError(message, missing)
            time.sleep(min(_SHORTEST_PAUSE + waited / 10, _LONGEST_PAUSE))


def died_in_set_up(ranks: list[int]) -> DeadRankError:
    return DeadRankError.of(ranks, True, "the set-up of the new group")


def _machine() -> str | None:
    """A name shared by just the processes that know each other by the same ids."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{socket.gethostname()}/{boot}/{os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return None


def _has_ended(process: int) -> bool:
    """Reaped or not."""
    try:
        descriptor = os.pidfd_open(process)
    except (OSError, AttributeError) as error:  # some systems and builds of Python lack the call
        return isinstance(error, ProcessLookupError)
    try:
        watcher = select.poll()
        watcher.register(descriptor)
        return bool(watcher.poll(0))
    finally:
        os.close(descriptor)
