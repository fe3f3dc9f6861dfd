"""Runs the check on a worker thread, so that a rank whose call hangs can still say where it stands.

When a run stops, the control group may be as stuck as the rest. Last words go through torch's store instead, where each
rank can read the others' without their help. Whoever leaves none is dead or frozen.
"""

import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import torch.distributed as dist

from rankwise.backend.errors import CollectiveError
from rankwise.clock import poll, wait_for
from rankwise.diagnostics.check.hangs import Status, locate
from rankwise.diagnostics.check.session import Session
from rankwise.diagnostics.communicators import summary
from rankwise.errors import InputError

T = TypeVar("T")
_TICK_SECONDS = 0.1
_SETTLE_SECONDS = 1.0  # for the other ranks to run into the fault
_ANSWER_SECONDS = 4.0  # Both together are well within the time that launchers leave between SIGTERM and SIGKILL.


class Watchdog:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._rank, self._world = dist.get_rank(), dist.get_world_size()
        # A connection of its own, since the worker may be blocked on torch's.
        default: Any = dist.distributed_c10d._get_default_store()
        self._store: Any = dist.PrefixStore("rankwise-check", default.clone())
        self.store_is_lost = False
        self._terminated = threading.Event()
        self._alarm = threading.Event()

    @contextmanager
    def outliving_sigterm(self) -> Iterator[None]:
        """Launchers send it to the survivors of a rank's death, who have yet to report."""
        previous = signal.signal(signal.SIGTERM, lambda *_: self._terminated.set())
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, previous)

    def watch(self, tick: Callable[[], None]) -> dict[int, Status] | None:
        """Run the session. Return None if it ends, or else the status of each rank that still answers."""
        worker, work = _in_background(self._session.run)
        _in_background(self._listen)
        try:
            while not (work.done() or self._is_late() or self._terminated.is_set() or self._alarm.is_set()):
                tick()
                wait([work], _TICK_SECONDS)
        finally:
            self._alarm.set()
        if work.done() and not work.exception():
            return None
        return self._roll_call(worker, work)

    def wait_for_report(self, reporter: int) -> None:
        """No rank may leave before the report is out: its launcher would end the others."""
        if self._rank == reporter:
            self._ask(lambda: self._store.set("reported", ""))
        else:
            self._ask(lambda: self._await(["reported"]))

    def _is_late(self) -> bool:
        return self._session.clock.now() > self._session.deadline

    def _listen(self) -> None:
        # If the store goes, either rank 0 has finished or the worker will soon fail too.
        with suppress(RuntimeError):
            while not self._alarm.wait(5 * _TICK_SECONDS):
                if self._store.check(["alarm"]):
                    self._alarm.set()

    def _roll_call(self, worker: threading.Thread, work: Future[None]) -> dict[int, Status]:
        timed_out = self._is_late()
        self._ask(lambda: self._store.set("alarm", ""))
        if not work.done():
            time.sleep(_SETTLE_SECONDS)
        mine = self._status(worker, work, timed_out)
        return self._ask(lambda: self._exchange(mine)) or {self._rank: mine}

    def _exchange(self, mine: Status) -> dict[int, Status]:
        keys = [f"status/{rank}" for rank in range(self._world)]
        self._store.set(keys[self._rank], pickle.dumps(mine))
        self._await(keys)
        return {rank: pickle.loads(self._store.get(key)) for rank, key in enumerate(keys) if self._store.check([key])}

    def _await(self, keys: list[str]) -> None:
        poll(lambda: self._store.check(keys), _ANSWER_SECONDS, _TICK_SECONDS)

    def _ask(self, question: Callable[[], T]) -> T | None:
        """The store may itself be dead or cut off."""
        _, answer = _in_background(question)
        wait_for(lambda seconds: wait([answer], seconds).done, _ANSWER_SECONDS + _SETTLE_SECONDS)
        self.store_is_lost = not answer.done() or answer.exception() is not None
        return None if self.store_is_lost else answer.result()

    def _status(self, worker: threading.Thread, work: Future[None], timed_out: bool) -> Status:
        frame = sys._current_frames().get(worker.ident or 0)
        error = work.exception() if work.done() else None
        stack = traceback.extract_tb(error.__traceback__) if error else traceback.extract_stack(frame)
        checker, refusal = self._session.checker, isinstance(error, InputError)
        return Status(
            checker.caller.stuck_in() if checker else None,
            checker.group if checker else tuple(range(self._world)),
            *locate(stack),
            error=(error and (str(error) if refusal else summary(error))) or None,
            accuses=tuple(error.ranks) if isinstance(error, CollectiveError) else (),
            refusal=refusal,
            timed_out=timed_out,
            made=checker.made() if checker else 0,
            findings=checker.unshared() if checker else {},
        )


def _in_background(function: Callable[[], T]) -> tuple[threading.Thread, Future[T]]:
    """On a daemon thread: an executor's would keep the process from ending."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    return thread, future
