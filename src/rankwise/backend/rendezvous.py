"""How the ranks of a new group exchange values through the store, and notice a death, before they have a transport."""

import json
import os
import select
import socket
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist

from rankwise.backend.errors import CollectiveError
from rankwise.backend.watchdog import PeerStatus, Watchdog

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.0002, 0.25
_REPLACEMENT_SECONDS = 10  # for a restarted rank to take the place of its dead predecessor
_ERROR_BYTES = 2000


class _SetupStatus(PeerStatus):
    def __init__(self, rank: int, ranks: list[int]) -> None:
        super().__init__(rank, ranks)
        self.store: dist.Store | None = None  # until this rank has joined a generation
        self.processes: dict[int, int] = {}  # by world rank, the ids of those that have joined on this machine

    def publish(self, error: CollectiveError) -> None:
        assert self.store is not None
        self.store.set("failure", error.to_json(_ERROR_BYTES))

    def published(self) -> CollectiveError | None:
        if self.store is None or not self.store.check(["failure"]):
            return None
        return CollectiveError.from_json(self.store.get("failure"))

    def gone(self, peers: Iterable[int], for_seconds: float = 0) -> list[int]:
        """Those that joined on this machine and have ended, or that the default group knows to be killed."""
        dead = {rank for rank, process in self.processes.items() if _has_ended(process)}
        if world := getattr(dist.group.WORLD, "routes", None):
            dead.update(world.cpu_transport.watchdog.world_ranks(world.cpu_transport.watchdog.find_killed()))
        return [peer for peer in peers if self.ranks[peer] in dead]


class Rendezvous:
    """The constructor waits for every rank. `store` then holds no keys of an earlier group or attempt."""

    def __init__(self, store: dist.Store, rank: int, ranks: Sequence[int], timeout: timedelta) -> None:
        self.rank, self.ranks, self.timeout = rank, list(ranks), timeout
        # A store outlives its groups and torchrun's restarts, and torch reuses group names, even for other ranks.
        self._persistent = dist.PrefixStore(f"{len(ranks)}-{zlib.crc32(repr(self.ranks).encode())}", store)
        self._generation = 0
        self._machine = machine_id()
        self._status = _SetupStatus(rank, self.ranks)
        self.watchdog = Watchdog(self._status, timeout.total_seconds())
        self._use = self._persistent.add(f"uses/{rank}", 1)
        if self._machine:
            entry = f"{self.ranks[rank]}:{os.getpid()}:{self._use} "
            self._persistent.append(self._machine, entry)  # type: ignore[attr-defined]
        self._ticket = self._persistent.add("tickets", 1)
        with self._explaining_lost_store():
            self._wait("joined", timeout, self._join)

    def gather(self, topic: str, value: Any, allowance: timedelta = timedelta()) -> list[Any]:
        """Every rank's value, which must suit JSON. `allowance` is added to the timeout."""
        with self._explaining_lost_store():
            self.store.set(f"{topic}/{self.ranks[self.rank]}", json.dumps(value))
            self._wait(topic, self.timeout + allowance)
            return [json.loads(value) for value in self.store.multi_get([f"{topic}/{rank}" for rank in self.ranks])]

    def raise_first(self, topic: str, problem: str | None) -> None:
        """If any rank has a problem, all raise that of the first."""
        for rank, its in zip(self.ranks, self.gather(topic, problem), strict=True):
            if its:
                raise CollectiveError(its, [rank])

    def raise_if_killed(self) -> None:
        """Raise if a death explains a broken connection."""
        time.sleep(_LONGEST_PAUSE)  # a process's sockets close before it has ended
        self.watchdog.check_setup(self.watchdog.find_killed())

    @contextmanager
    def _explaining_lost_store(self) -> Iterator[None]:
        try:
            yield
        except dist.DistNetworkError:  # the store may have been in the rank that died
            self.raise_if_killed()
            raise

    def _join(self) -> None:
        """Move to rank 0's generation of keys, which is named after its ticket.

        Rank 0 publishes it with the last ticket given out. An earlier rank 0 cannot have seen this rank's ticket.
        """
        if self.rank == 0:
            generation = self._ticket
            self._persistent.set("generation", f"{generation} {self._persistent.add('tickets', 0)}")
        else:
            generation, last_ticket = map(int, self._persistent.compare_set("generation", "", "0 0").split())
            generation = generation if last_ticket >= self._ticket else 0
        store = dist.PrefixStore(str(generation), self._persistent)
        # Rank 0 may still be in the generation that this rank joined last time.
        if generation > self._generation and store.add(f"joined/{self.ranks[self.rank]}", 1) == 1:
            self._generation, self.store = generation, store
            self._status.store = store

    def _wait(self, topic: str, timeout: timedelta, before_each_poll: Callable[[], None] = lambda: None) -> None:
        def poll(waited: float) -> bool:
            before_each_poll()
            complete = bool(self._generation and self.store.check([f"{topic}/{rank}" for rank in self.ranks]))
            self._note_processes(complete, waited)
            if not complete:
                time.sleep(min(_SHORTEST_PAUSE + waited / 20, _LONGEST_PAUSE))
            return complete

        self.watchdog.wait_in_setup(poll, timeout.total_seconds(), lambda: self._missing(topic))

    def _missing(self, topic: str) -> list[int]:
        if self._generation:
            return [rank for rank in self.ranks if not self.store.check([f"{topic}/{rank}"])]
        uses = [self._persistent.add(f"uses/{index}", 0) for index in range(len(self.ranks))]
        return [rank for index, rank in enumerate(self.ranks) if index == 0 or uses[index] < self._use]

    def _note_processes(self, all_joined: bool, waited: float) -> None:
        """A process that was dead when first seen may belong to an earlier attempt, and be replaced soon."""
        if not self._machine:
            return
        entries = (map(int, entry.split(b":")) for entry in self._persistent.get(self._machine).split())
        latest = {rank: (process, use) for rank, process, use in entries}
        # torchrun ends the peers of a rank that dies, so there it always does.
        overdue = waited > _REPLACEMENT_SECONDS and "TORCHELASTIC_RESTART_COUNT" not in os.environ
        for rank, (process, use) in latest.items():
            known = self._status.processes.get(rank) == process
            if known or all_joined or (overdue and use == self._use) or not _has_ended(process):
                self._status.processes[rank] = process


def machine_id() -> str | None:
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
