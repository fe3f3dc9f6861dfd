"""Decides when a group that spans hosts has failed, and sees that every rank raises the same verdict.

A thread answers other ranks' questions, looks for dead peers and keeps the time. The first rank to find a fault tells
all the others, so one that exits because of another's death is not blamed for it.
"""

import math
import threading
from collections.abc import Callable
from typing import NoReturn

from torch import Tensor

from rankwise.backend.errors import CollectiveError, DeadRankError
from rankwise.backend.gloo import ConnectionLost, Wires
from rankwise.backend.internode.peer_status import PROBE_SECONDS, PeerStatus
from rankwise.backend.thread_pool import Awaited, ThreadPool
from rankwise.backend.transport import Transport
from rankwise.clock import RunningClock

_TICK_SECONDS = 0.05
_GRACE_SECONDS = 0.5  # a peer's last message may have arrived just before it left
_ROLL_CALL_SECONDS = 1.5
_PARTING_SECONDS = 0.5


class PendingOp(Awaited):
    """Something that waits on other ranks. Its timeout counts from when it was first waited for, or last moved."""

    from_any = False  # it needs only one of its peers
    in_collective = False

    def __init__(self, watch: "Watch", tensors: list[Tensor], peers: list[int], describe: Callable[[], str]) -> None:
        super().__init__(tensors)
        self.watch, self.peers, self.describe = watch, peers, describe
        self.moved_at, self.limit = watch.clock.now(), math.inf

    def block(self, seconds: float | None) -> None:
        self.moved_at, self.limit = self.watch.clock.now(), seconds or self.watch.timeout
        super().block(None)


class Watch:
    def __init__(self, wires: Wires, rank: int, ranks: list[int], timeout: float, local: Transport | None) -> None:
        self.clock = RunningClock()  # the watching thread reads it at every tick
        self.timeout, self.roster = timeout, PeerStatus(wires, ranks, self.clock)
        self.failure: CollectiveError | None = None
        self._wires, self._own, self._local = wires, ranks[rank], local
        self._errands: set[PendingOp] = set()
        self._lock = threading.Lock()
        self._crew = ThreadPool("rankwise-network")
        self._over = threading.Event()
        self._thread = threading.Thread(target=self._keep_watch, name="rankwise-watch", daemon=True)
        self._thread.start()

    def check(self) -> None:
        if self.failure:
            raise self.failure.renewed()

    def begin(self, errand: PendingOp) -> None:
        with self._lock:
            self.check()
            self._errands.add(errand)

    def end(self, errand: PendingOp, error: BaseException | None = None) -> None:
        with self._lock:
            if errand not in self._errands:
                return
            self._errands.remove(errand)
        errand.finish(error)

    def run(self, errand: PendingOp, job: Callable[[], object]) -> None:
        """Finish the errand on another thread. A fault ends it at once, whatever becomes of that thread."""

        def attempt() -> None:
            try:
                job()
            except ConnectionLost as lost:
                self.blame_for(lost, errand)
            except CollectiveError as error:
                self.condemn(error)
            except Exception as error:
                self.give_up(f"was stopped by {error!r} in {errand.describe()}")
            else:
                self.end(errand)

        self._crew.run(attempt)

    def condemn(self, error: CollectiveError) -> None:
        """Fail the group on every rank, unless it has already failed."""
        if self._stop(error := error.renewed()):
            self.roster.verdict = error
            self.roster.ask(self._wires.peers)
            if self._local:
                self._local.condemn(error)
            self._end_all()

    def fail(self, error: CollectiveError) -> NoReturn:
        self.condemn(error)
        raise (self.failure or error).renewed() from None

    def give_up(self, reason: str) -> None:
        self.condemn(DeadRankError(f"rank {self._own} {reason}.", [self._own]))

    def blame_for(self, lost: ConnectionLost, errand: PendingOp) -> None:
        self._blame_the_gone(errand.peers if lost.peer is None else [lost.peer], errand)

    def leave(self) -> None:
        """Fail this rank's calls only. Peers fail if they come to need it."""
        self.roster.leaving = True
        if self._stop(CollectiveError("The group has been destroyed or aborted.")):
            self._end_all()

    def close(self) -> None:
        self.leave()
        if self._thread is not threading.current_thread():
            self._thread.join()
        self._crew.close()

    def late_peers(self) -> list[int]:
        silent = self.roster.roll_call(self._wires.peers, _ROLL_CALL_SECONDS)
        return sorted({*silent, *self.roster.behind()})

    def _stop(self, error: CollectiveError) -> bool:
        with self._lock:
            first, self.failure = not self.failure, self.failure or error
        return first

    def _end_all(self) -> None:
        assert self.failure
        self._over.set()
        for errand in list(self._errands):
            self.end(errand, self.failure.renewed())

    def _keep_watch(self) -> None:
        while not self._over.wait(_TICK_SECONDS):
            self._adopt_verdict()
            self._look_for_the_dead()
            for errand in list(self._errands):
                if self.clock.now() - errand.moved_at > errand.limit:
                    self._time_out(errand)
        # An answer proves that the peer has all that was sent before, which closing the connection could discard.
        self.roster.roll_call(self._wires.peers, _PARTING_SECONDS)
        self._wires.sever()

    def _adopt_verdict(self) -> None:
        self.roster.listen()
        if verdict := self.roster.heard_verdict or (self._local and self._local.failure):
            self.condemn(verdict)

    def _look_for_the_dead(self) -> None:
        now = self.clock.now()
        slow = [errand for errand in list(self._errands) if now - errand.moved_at > PROBE_SECONDS]
        self.roster.probe({peer for errand in slow for peer in errand.peers})
        for errand in slow:
            peers = errand.peers
            gone = self.roster.gone(peers, _GRACE_SECONDS)
            if errand.from_any and gone != peers:
                gone = self.roster.killed(gone)
            if self.roster.leaving and not errand.from_any:  # two that are leaving must not wait for each other
                gone = gone or [peer for peer in peers if self.roster.is_leaving(peer)]
            if gone and not errand.done:
                self._blame_the_gone(gone, errand)

    def _blame_the_gone(self, gone: list[int], errand: PendingOp) -> None:
        self._adopt_verdict()
        if not self.failure:
            self.roster.ask(self._wires.peers)
            self._adopt_verdict()
            self.condemn(self.roster.dead(gone, self.roster.killed(self._wires.peers), errand.describe()))

    def _time_out(self, errand: PendingOp) -> None:
        moved_at, awaited = errand.moved_at, errand.peers
        silent = self.roster.roll_call(self._wires.peers if errand.in_collective else awaited, _ROLL_CALL_SECONDS)
        self._adopt_verdict()
        if errand.done or errand.moved_at != moved_at:
            return
        if killed := self.roster.killed(self._wires.peers):
            self.condemn(self.roster.dead(killed, killed, errand.describe()))
        late = self.roster.behind() if errand.in_collective else []
        if not late and not silent:
            late = awaited or self._wires.peers
        self.condemn(self.roster.stalled(silent, late, errand.describe(), errand.limit))
