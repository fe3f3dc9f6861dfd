"""Detects that a run has stopped, and names the rank at fault from where each rank was. Ranks are world ranks."""

import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from traceback import StackSummary
from typing import Any, TypeVar

import torch
import torch.distributed as dist

import rankwise.backend
from rankwise import _compat
from rankwise.backend.errors import CollectiveError
from rankwise.clock import poll, wait_for
from rankwise.diagnostics.check.blame import Conclusion
from rankwise.diagnostics.check.findings import Finding
from rankwise.diagnostics.check.history import NumberedCall
from rankwise.diagnostics.check.session import Session
from rankwise.diagnostics.communicators import summary
from rankwise.errors import InputError, name_ranks, outvoted
from rankwise.scoped import handling
from rankwise.threads import ThreadFuture

_TORCH = Path(torch.__file__).parent
# A rank whose stack is in one of these has done its part, and waits for the others.
_LIBRARIES = (_TORCH / "distributed", _TORCH / "cuda", Path(rankwise.backend.__file__).parent)
T = TypeVar("T")
_POLL_SECONDS = 0.1
_GRACE_SECONDS = 1.0  # for the other ranks to run into the fault
_ANSWER_SECONDS = 4.0  # Both together are well within the time that launchers leave between SIGTERM and SIGKILL.


@dataclass(frozen=True)
class RankStatus:
    """Where one rank was when the run stopped."""

    call: NumberedCall | None  # the one that it is stuck in; None in set-up, or between calls
    group: tuple[int, ...]
    where: str  # the innermost frame outside the libraries, of its stack or its error
    in_library: bool
    error: str | None = None
    named_ranks: tuple[int, ...] = ()  # the ranks that the error names, if it is one of our backend's
    refusal: bool = False  # the error is one of bad input
    timed_out: bool = False
    made: int = 0
    findings: dict[int, Finding | None] = field(default_factory=dict)

    def describe(self) -> str:
        during = f"in call {self.call.number} ({self.call.case.collective})" if self.call else "outside any call"
        if self.error:
            return f"raised {self.error} {during}, at {self.where}"
        return f"{'waits for the others' if self.in_library else 'stands'} {during}, at {self.where}"


def locate(stack: StackSummary) -> tuple[str, bool]:
    """The `where` and `in_library` of a stack, outermost frame first."""
    inside = [any(Path(frame.filename).is_relative_to(folder) for folder in _LIBRARIES) for frame in stack]
    own = stack[inside.index(True) - 1] if any(inside) else stack[-1]
    return f"{Path(own.filename).name}:{own.lineno} ({own.name})", any(inside)


def conclude(statuses: dict[int, RankStatus], world: int) -> Conclusion:
    if silent := [rank for rank in range(world) if rank not in statuses]:
        return _suspect(silent, "died, froze or was cut off, and no longer answers")
    raised = {rank: status for rank, status in statuses.items() if status.error}
    # An error from within the library may only be the effect of a peer's fault.
    causes = [rank for rank, status in raised.items() if not status.in_library]
    if not causes and (naming := next((status for status in raised.values() if status.named_ranks), None)):
        return Conclusion(f"The backend raised {naming.error}.", naming.named_ranks)
    causes = causes or list(raised)
    if causes and (len(causes) < len(statuses[causes[0]].group) or world == 1):
        return _suspect(causes, f"raised {raised[causes[0]].error}")
    if causes:
        return Conclusion(
            f"All raised, so the evidence cannot tell who is at fault. Rank {causes[0]}: {raised[causes[0]].error}."
        )
    return _conclude_stall(statuses)


def _conclude_stall(statuses: dict[int, RankStatus]) -> Conclusion:
    stuck = first_stuck(statuses)
    candidates = stuck or statuses
    idle = [rank for rank, status in candidates.items() if not status.in_library]
    first = next(iter(candidates.values()))
    if idle and (len(idle) < len(first.group) or len(statuses) == 1) and not _both_ends_idle(stuck, idle):
        return _suspect(idle, f"{statuses[idle[0]].describe()}, and the others wait")
    if first.call and first.call.case.collective == "send":
        sender, receiver = link = (first.group[first.call.case.root], first.group[first.call.case.peer])
        text = f"A send from rank {sender} to rank {receiver} hung: the link, or either end; the evidence cannot tell."
        return Conclusion(text, link, link)
    is_rooted = first.call and first.call.case.entry.rooted
    if stuck and 2 * len(stuck) <= len(first.group) and not is_rooted:
        return _suspect(list(stuck), "never finished a call that the others did: suspect it and the links to it")
    outliers = outvoted({rank: status.where for rank, status in candidates.items()})
    if len(outliers) == 1 and not is_rooted:
        return _suspect(outliers, f"{statuses[outliers[0]].describe()}, unlike all the others")
    waiting = name_ranks(candidates, compact=True).capitalize()
    return Conclusion(f"{waiting} wait alike, so the evidence cannot tell which is at fault.")


def first_stuck(statuses: dict[int, RankStatus]) -> dict[int, RankStatus]:
    """The ranks that are in the earliest unfinished call. The others may only be waiting for them."""
    numbers = {rank: status.call.number for rank, status in statuses.items() if status.call}
    earliest = min(numbers.values(), default=None)
    return {rank: statuses[rank] for rank, number in numbers.items() if number == earliest}


def _both_ends_idle(stuck: dict[int, RankStatus], idle: list[int]) -> bool:
    """Both ends of a send are in code that we do not know, so either may be waiting for the other."""
    call = next(iter(stuck.values())).call if stuck else None
    return call is not None and call.case.collective == "send" and len(idle) == 2


def _suspect(ranks: list[int], reason: str) -> Conclusion:
    subject = name_ranks(ranks, compact=True).capitalize() + ":" * (len(ranks) > 1)
    return Conclusion(f"{subject} {reason}.", tuple(sorted(ranks)))


class HangMonitor:
    """Runs the session on a worker thread, so that a rank whose call hangs can still report where it is.

    When a run stops, the control group may be stuck too. So statuses go through torch's store, where each rank can read
    the others' without their help. A rank that posts none is dead or frozen.
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        self._rank, self._world = dist.get_rank(), dist.get_world_size()
        # A connection of its own, since the worker may be blocked on torch's.
        default: Any = _compat.default_store()
        self._store: Any = dist.PrefixStore("rankwise-check", default.clone())
        self.store_is_lost = False
        self._terminated = threading.Event()
        self._stopped = threading.Event()

    def deferring_sigterm(self) -> AbstractContextManager[None]:
        """Launchers send it to the survivors of a rank's death, who have yet to report."""
        return handling(lambda *_: self._terminated.set(), signal.SIGTERM)

    def watch(self, on_poll: Callable[[], None]) -> dict[int, RankStatus] | None:
        """Run the session. Return None if it ends, or else the status of each rank that still answers."""
        work = ThreadFuture(self._session.run, "rankwise-check")
        ThreadFuture(self._poll_for_stop, "rankwise-check-stop")
        try:
            while not (work.done() or self._is_late() or self._terminated.is_set() or self._stopped.is_set()):
                on_poll()
                wait([work], _POLL_SECONDS)
        finally:
            self._stopped.set()
        if work.done() and not work.exception():
            return None
        return self._gather_statuses(work)

    def wait_for_report(self, reporter: int) -> None:
        """No rank may leave before the report is out: its launcher would end the others."""
        if self._rank == reporter:
            self._try_store(lambda: self._store.set("reported", ""))
        else:
            self._try_store(lambda: self._await(["reported"]))

    def _is_late(self) -> bool:
        return self._session.clock.now() > self._session.deadline

    def _poll_for_stop(self) -> None:
        # If the store goes, either rank 0 has finished or the worker will soon fail too.
        with suppress(RuntimeError):
            while not self._stopped.wait(5 * _POLL_SECONDS):
                if self._store.check(["stopped"]):
                    self._stopped.set()

    def _gather_statuses(self, work: ThreadFuture[None]) -> dict[int, RankStatus]:
        timed_out = self._is_late()
        self._try_store(lambda: self._store.set("stopped", ""))
        if not work.done():
            time.sleep(_GRACE_SECONDS)
        mine = self._status(work, timed_out)
        return self._try_store(lambda: self._exchange(mine)) or {self._rank: mine}

    def _exchange(self, mine: RankStatus) -> dict[int, RankStatus]:
        keys = [f"status/{rank}" for rank in range(self._world)]
        self._store.set(keys[self._rank], pickle.dumps(mine))
        self._await(keys)
        return {rank: pickle.loads(self._store.get(key)) for rank, key in enumerate(keys) if self._store.check([key])}

    def _await(self, keys: list[str]) -> None:
        poll(lambda: self._store.check(keys), _ANSWER_SECONDS, _POLL_SECONDS)

    def _try_store(self, request: Callable[[], T]) -> T | None:
        """The store may itself be dead or cut off."""
        answer = ThreadFuture(request, "rankwise-check-store")
        wait_for(lambda seconds: wait([answer], seconds).done, _ANSWER_SECONDS + _GRACE_SECONDS)
        self.store_is_lost = not answer.done() or answer.exception() is not None
        return None if self.store_is_lost else answer.result()

    def _status(self, work: ThreadFuture[None], timed_out: bool) -> RankStatus:
        frame = sys._current_frames().get(work.thread.ident or 0)
        error = work.exception() if work.done() else None
        stack = traceback.extract_tb(error.__traceback__) if error else traceback.extract_stack(frame)
        checker, refusal = self._session.checker, isinstance(error, InputError)
        return RankStatus(
            checker.runner.stuck_in() if checker else None,
            checker.group if checker else tuple(range(self._world)),
            *locate(stack),
            error=(error and (str(error) if refusal else summary(error))) or None,
            named_ranks=tuple(error.ranks) if isinstance(error, CollectiveError) else (),
            refusal=refusal,
            timed_out=timed_out,
            made=checker.calls_made() if checker else 0,
            findings=checker.pending_findings() if checker else {},
        )
