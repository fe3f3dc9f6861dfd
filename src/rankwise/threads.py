"""Daemon threads for jobs that may never end. An executor's would keep the process from exiting."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import TypeVar

T = TypeVar("T")
_Inbox = SimpleQueue[Callable[[], None] | None]

_JOIN_SECONDS = 1.0


class ThreadFuture(Future[T]):
    """The result of `job`, which starts at once."""

    def __init__(self, job: Callable[[], T], name: str) -> None:
        super().__init__()
        self.thread = threading.Thread(target=self._run, args=(job,), name=name, daemon=True)
        self.thread.start()

    def _run(self, job: Callable[[], T]) -> None:
        try:
            self.set_result(job())
        except BaseException as error:
            self.set_exception(error)


class ThreadPool:
    """Every job starts at once, on an idle thread or a new one."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._threads: list[tuple[threading.Thread, _Inbox]] = []
        self._idle: list[_Inbox] = []
        self._is_closed = False
        self._lifecycle = threading.RLock()

    def run(self, job: Callable[[], None]) -> None:
        """Also after `close`, which another thread may call at any time."""
        with self._lifecycle:
            if self._idle and not self._is_closed:
                inbox = self._idle.pop()
            else:
                inbox = SimpleQueue()
                thread = threading.Thread(target=self._serve, args=(inbox,), name=self._name, daemon=True)
                thread.start()
                self._threads.append((thread, inbox))
            inbox.put(job)
            if self._is_closed:
                inbox.put(None)

    def close(self) -> None:
        with self._lifecycle:
            threads, self._threads, self._is_closed = self._threads, [], True
        deadline = time.monotonic() + _JOIN_SECONDS
        for _, inbox in threads:
            inbox.put(None)
        for thread, _ in threads:
            if thread is not threading.current_thread():
                thread.join(max(0, deadline - time.monotonic()))

    def _serve(self, inbox: _Inbox) -> None:
        while job := inbox.get():
            job()
            del job  # and with it the tensors that it holds
            self._idle.append(inbox)
