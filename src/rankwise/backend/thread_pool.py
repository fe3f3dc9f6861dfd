"""Threads for jobs that block, and the handle of such a job."""

import threading
import time
from collections.abc import Callable
from queue import SimpleQueue

from torch import Tensor

from rankwise.backend.errors import StalledRankError
from rankwise.backend.work import Work
from rankwise.clock import wait_for

_JOIN_SECONDS = 1.0

_Inbox = SimpleQueue[Callable[[], None] | None]


class Awaited(Work):
    """Work that another thread finishes."""

    done = False

    def __init__(self, tensors: list[Tensor]) -> None:
        super().__init__(tensors)
        self._ended = threading.Event()

    def block(self, seconds: float | None) -> None:
        if not (wait_for(self._ended.wait, seconds) if seconds else self._ended.wait()):
            raise StalledRankError(f"The peer has still not made its call after {seconds:g} s.")

    def finish(self, error: BaseException | None = None) -> None:
        try:
            super().finish(error)
        finally:
            self._ended.set()


class ThreadPool:
    """Every job starts at once, on an idle thread or a new one. Unlike an executor's, a stuck job cannot block exit."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._members: list[tuple[threading.Thread, _Inbox]] = []
        self._idle: list[_Inbox] = []

    def run(self, job: Callable[[], None]) -> None:
        try:
            inbox = self._idle.pop()
        except IndexError:
            inbox = SimpleQueue()
            thread = threading.Thread(target=self._serve, args=(inbox,), name=self._name, daemon=True)
            thread.start()
            self._members.append((thread, inbox))
        inbox.put(job)

    def close(self) -> None:
        members, self._members = self._members, []
        deadline = time.monotonic() + _JOIN_SECONDS
        for _, inbox in members:
            inbox.put(None)
        for thread, _ in members:
            if thread is not threading.current_thread():
                thread.join(max(0, deadline - time.monotonic()))

    def _serve(self, inbox: _Inbox) -> None:
        while job := inbox.get():
            job()
            del job  # and with it the tensors that it holds
            self._idle.append(inbox)
