"""Daemon threads for jobs that may never end. An executor's would keep the process from exiting."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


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
