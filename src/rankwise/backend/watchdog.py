"""The failure detector: it keeps a group's first error, runs its deadlines, and decides who is dead or stalled.

The first rank to find a fault publishes its error, and the others raise that same error. So a rank that exits because
of another's death is never blamed for it. A transport supplies only a `PeerStatus`.

Peers are ranks within the group. Errors name world ranks.
"""

import math
import threading
from collections.abc import Callable, Iterable
from typing import Generic, NoReturn, TypeVar

from torch import Tensor

from rankwise.backend.errors import CollectiveError, DeadRankError, StalledRankError
from rankwise.backend.headers import Header
from rankwise.backend.work import ThreadWork
from rankwise.clock import RunningClock
from rankwise.errors import name_ranks

PROBE_SECONDS = 0.3  # an operation that has made no progress for this long has its peers probed, this often
PING_SECONDS = 1.5
_GRACE_SECONDS = 0.5  # a peer's last message may have arrived just before it left


class PeerStatus:
    """How a transport reads its peers' status and publishes an error. Callable from any thread."""

    def __init__(self, rank: int, ranks: list[int]) -> None:
        self.rank, self.ranks = rank, ranks
        self.peers = [peer for peer in range(len(ranks)) if peer != rank]
        self.watched = self.peers  # those whose death this rank looks for even when it is not waiting for them

    def publish(self, error: CollectiveError) -> None:
        raise NotImplementedError

    def published(self) -> CollectiveError | None:
        """The error that some rank has published."""
        raise NotImplementedError

    def gone(self, peers: Iterable[int], for_seconds: float = 0) -> list[int]:
        """Those that have died or closed the group, at least that long ago where messages can still be in transit."""
        raise NotImplementedError

    def announce_leaving(self) -> None:
        """Tell the peers that this rank is closing the group on purpose."""

    def is_leaving(self, peer: int) -> bool:
        return False

    def last_collective(self, peer: int) -> tuple[int, Header]:
        """How many collectives the peer has begun, and the header of the last."""
        raise NotImplementedError

    def behind(self) -> list[int]:
        """The peers that have not reached this rank's collective."""
        raise NotImplementedError

    # The rest are for a status that has to be asked for over the network.

    def probe(self, peers: Iterable[int], interval: float = 0) -> None:
        """Ask for the status of those that were not asked within `interval` seconds. Does not wait."""

    def receive(self) -> None:
        """Read the replies that have come, and answer the peers' probes."""

    def ping(self, peers: Iterable[int], seconds: float) -> list[int]:
        """Probe the peers, and return those that do not reply in that time."""
        return []


class Deadline:
    """A timeout that counts from the last progress, and not while the process is paused."""

    def __init__(self, seconds: float, clock: RunningClock | None = None) -> None:
        self.seconds, self._clock = seconds, clock or RunningClock()
        self.restart()

    def restart(self) -> None:
        self.since = self._clock.now()

    def elapsed(self) -> float:
        return self._clock.now() - self.since

    def has_passed(self) -> bool:
        return self.elapsed() > self.seconds


class PendingOp(ThreadWork):
    """An operation on a thread that cannot be interrupted. The watchdog fails it, whatever becomes of that thread."""

    any_source = False  # it needs only one of its peers
    in_collective = False

    def __init__(
        self, watchdog: "Watchdog", tensors: list[Tensor], peers: list[int], describe: Callable[[], str]
    ) -> None:
        super().__init__(tensors)
        self._watchdog, self.peers, self.describe = watchdog, peers, describe
        self.deadline = Deadline(math.inf, watchdog.clock)

    def block(self, seconds: float | None) -> None:
        self.deadline = Deadline(seconds or self._watchdog.timeout, self._watchdog.clock)
        super().block(None)


Status = TypeVar("Status", bound=PeerStatus)


class Watchdog(Generic[Status]):
    """Callable from any thread. It has none of its own: a waiting caller or a `Monitor` runs its checks."""

    def __init__(self, status: Status, timeout: float) -> None:
        self.status = status
        self.timeout = timeout  # seconds; the group may change it between calls
        self.failure: CollectiveError | None = None  # as far as this rank has seen; `poll` also reads the peers'
        self.clock = RunningClock()
        self.lock = threading.RLock()  # reentrant, since a signal handler may call a collective
        self._pending: set[PendingOp] = set()

    def poll(self) -> CollectiveError | None:
        """Why the group has failed, on this rank or another."""
        if not self.failure and (error := self.status.published()):
            self.report(error)
        return self.failure

    def check(self) -> None:
        if self.failure or self.status.published():
            self._raise()

    def report(self, error: CollectiveError) -> None:
        """Fail the group on every rank, unless it has already failed."""
        with self.lock:
            if not self.failure:
                self.failure = (self.status.published() or error).copy()
                self.status.publish(self.failure)
        self._fail_pending()

    def fail(self, error: CollectiveError) -> NoReturn:
        """Report the error, and raise the group's first."""
        self.report(error)
        self._raise()

    def give_up(self, error: BaseException, during: str, show: bool = False) -> None:
        """An exception has ended this rank's part in a call. `show` it whole where it is raised to nobody."""
        if not isinstance(error, CollectiveError):
            own, cause = self.status.ranks[self.status.rank], repr(error) if show else type(error).__name__
            error = DeadRankError(f"rank {own} was stopped by {cause} in {during}.", [own])
        self.report(error)

    def abort(self) -> None:
        """Fail this rank's calls only. Peers fail if they come to need it."""
        self.status.announce_leaving()
        with self.lock:
            self.failure = self.failure or CollectiveError("The group has been destroyed or aborted.")
        self._fail_pending()

    def killed(self, peers: Iterable[int]) -> list[int]:
        """Those that are gone without having announced it."""
        return [peer for peer in self.status.gone(peers) if not self.status.is_leaving(peer)]

    def find_killed(self) -> list[int]:
        """The same, for a caller that polls and is waiting for no peer in particular."""
        self.status.probe(self.status.watched, PROBE_SECONDS)
        return self.killed(self.status.watched)

    def lost(self, peers: list[int], any_source: bool, for_seconds: float = 0) -> list[int]:
        """Those whose absence dooms a wait for `peers`. A receive from any rank outlives those that left cleanly."""
        gone = self.status.gone(peers, for_seconds)
        return self.killed(gone) if any_source and gone != peers else gone

    def late_ranks(self) -> list[int]:
        """The world ranks known to hold up the collective that is running."""
        return self.world_ranks([*self.status.ping(self.status.peers, PING_SECONDS), *self.status.behind()])

    def world_ranks(self, peers: Iterable[int]) -> list[int]:
        return [self.status.ranks[peer] for peer in sorted(set(peers))]

    def dead(self, gone: list[int], during: str) -> DeadRankError:
        """Where some ranks were killed and others merely left, the killed ones are the cause."""
        killed = self.killed(gone)
        ranks, fate = self.world_ranks(killed or gone), "died" if killed else "exited or destroyed the group"
        return DeadRankError(f"{name_ranks(ranks)} {fate}, so {during} cannot finish.", ranks)

    def stalled(self, late: list[int], during: str, seconds: float, silent: Iterable[int] = ()) -> StalledRankError:
        ranks = self.status.ranks
        states = {ranks[peer]: f"is alive. Its last collective: {self.describe_last(peer)}" for peer in late}
        states |= {ranks[peer]: "does not answer: it is frozen, or its network link is down." for peer in silent}
        lines = [f"Timed out after {seconds:g} s in {during}, waiting for {name_ranks(sorted(states))}."]
        return StalledRankError("\n".join(lines + [f"  rank {rank} {states[rank]}" for rank in sorted(states)]), states)

    def describe_last(self, peer: int) -> str:
        number, header = self.status.last_collective(peer)
        if not number:
            return "none on this group"
        return f"{header.describe(self.status.ranks)}, number {number} on this group"

    def check_barrier(self, behind: Callable[[], list[int]], waited: float, during: str | None = None) -> None:
        """For a rank that has waited that many seconds at a barrier."""
        self.check()
        # In this order: if one is gone, and after that one is still behind, the first did not simply finish and leave.
        gone, late = self.status.gone(self.status.peers), behind()
        if late and gone:
            self.fail(self.dead(gone, during or f"{self.describe_last(self.status.rank)},"))
        if late and waited > self.timeout:
            self.fail(self.stalled(late, self.describe_last(self.status.rank), self.timeout))

    def check_setup(self, peers_killed: list[int]) -> None:
        """Nothing is published, since the store may have been in the rank that died."""
        if peers_killed:
            raise self.dead(peers_killed, "the set-up of the new group")

    def wait_in_setup(
        self, wait: Callable[[float], bool], seconds: float = math.inf, missing: Callable[[], list[int]] = list
    ) -> None:
        """Repeat `wait`, which is given the seconds so far and blocks briefly, until it returns true."""
        deadline = Deadline(seconds)
        while True:
            killed = self.find_killed()  # first, since a rank may do its part and then die
            if wait(deadline.elapsed()):
                return
            self.check_setup(killed)
            self.check()
            if deadline.has_passed() and (ranks := missing()):
                raise StalledRankError(f"{name_ranks(ranks)} did not join the new group within {seconds:g} s.", ranks)

    def begin(self, op: PendingOp) -> None:
        self.poll()
        with self.lock:
            if self.failure:
                self._raise()
            self._pending.add(op)

    def end(self, op: PendingOp, error: BaseException | None = None) -> None:
        with self.lock:
            if op not in self._pending:
                return
            self._pending.remove(op)
        op.finish(error)

    def check_pending(self) -> None:
        """Fail the group if a pending operation has lost a peer or passed its deadline."""
        status = self.status
        self._refresh()
        slow = [op for op in list(self._pending) if op.deadline.elapsed() > PROBE_SECONDS]
        status.probe({peer for op in slow for peer in op.peers}, PROBE_SECONDS)
        for op in slow:
            peers = op.peers
            lost = self.lost(peers, op.any_source, _GRACE_SECONDS)
            if status.is_leaving(status.rank) and not op.any_source:  # two that leave must not wait for each other
                lost = lost or [peer for peer in peers if status.is_leaving(peer)]
            if lost and not op.done:
                self.report_lost(lost, op)
        for op in list(self._pending):
            if op.deadline.has_passed():
                self._time_out(op)

    def report_lost(self, lost: list[int], op: PendingOp) -> None:
        """The lost peers may have left because of another's death, so first probe them all."""
        if not self._refresh():
            self.status.probe(self.status.peers)
            self._refresh()
            self.report(self.dead(self.killed(self.status.peers) or lost, op.describe()))

    def _time_out(self, op: PendingOp) -> None:
        status, since, awaited = self.status, op.deadline.since, op.peers
        silent = status.ping(status.peers if op.in_collective else awaited, PING_SECONDS)
        self._refresh()
        if op.done or op.deadline.since != since:
            return
        if killed := self.killed(status.peers):
            self.report(self.dead(killed, op.describe()))
        late = status.behind() if op.in_collective else []
        if not late and not silent:
            late = awaited or status.peers
        self.report(self.stalled(late, op.describe(), op.deadline.seconds, silent))

    def _refresh(self) -> CollectiveError | None:
        self.clock.now()  # a long gap between readings would count as a pause
        self.status.receive()
        return self.poll()

    def _raise(self) -> NoReturn:
        failure = self.poll()
        assert failure
        raise failure.copy() from None

    def _fail_pending(self) -> None:
        assert self.failure
        for op in list(self._pending):
            self.end(op, self.failure.copy())


class Monitor:
    """A thread that calls `check` every `seconds` until the group fails or it is stopped, and then calls `finish`."""

    def __init__(
        self, watchdog: Watchdog, name: str, seconds: float, check: Callable[[], None], finish: Callable[[], None]
    ) -> None:
        self._stopped = stopped = threading.Event()

        def run() -> None:
            while not watchdog.poll() and not stopped.wait(seconds):
                check()
            with watchdog.lock:  # another thread may still be publishing the error
                pass
            finish()

        self._thread = threading.Thread(target=run, name=name, daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        if self._thread is not threading.current_thread():
            self._thread.join()
