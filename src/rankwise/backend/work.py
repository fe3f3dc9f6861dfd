"""The handle of an operation that may still be running."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any, NoReturn

import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from rankwise.backend.errors import StalledRankError
from rankwise.clock import wait_for
from rankwise.errors import UnsupportedError


def refuse_forked_child(*_: object) -> NoReturn:
    raise UnsupportedError(
        f"Process {os.getpid()} is a forked child of a rank, such as a DataLoader worker, and cannot use the rank's "
        "process groups. Communicate in the rank itself."
    )


class Work(dist.Work):
    """An instance of this class is finished work. Subclasses start with `done` false, and say how to wait."""

    done = True
    error: BaseException | None = None
    source = -1

    def __init__(self, tensors: list[Tensor]) -> None:
        dist.Work.__init__(self)
        self.tensors = tensors
        self._promises: list[Future] = []
        self.process = os.getpid()

    def block(self, seconds: float | None) -> None:
        """Return once `done` is set, or raise after that many seconds."""
        raise NotImplementedError

    def finish(self, error: BaseException | None = None) -> None:
        self.error = error
        self.done = True
        if self._promises:
            self._complete_futures()

    def wait(self, timeout: timedelta | None = None) -> bool:
        if not self.done:
            if self.process != os.getpid():
                refuse_forked_child()
            self.block(timeout.total_seconds() if timeout else None)
        if self.error:
            raise self.error
        return True

    def get_future(self) -> Future:
        promise: Future = Future()
        future = promise.then(self._outcome)  # only a callback that raises gives an error that torch's C++ sees
        self._promises.append(promise)
        if self.done:
            self._complete_futures()
        return future

    def is_completed(self) -> bool:
        return self.done

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Any:
        return self.error

    def result(self) -> list[Tensor]:
        return self.tensors

    def source_rank(self) -> int:
        return self.source

    _source_rank = source_rank

    def _outcome(self, _promise: Future) -> list[Tensor]:
        self.wait()
        return self.tensors

    def _complete_futures(self) -> None:
        with suppress(IndexError):  # two threads may be here; pop gives each promise to one of them
            while True:
                self._promises.pop().set_result(None)


class ThreadWork(Work):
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

    def run(self, job: Callable[[], object]) -> None:
        """Do the job, and finish with what it raises."""
        try:
            job()
        except BaseException as error:
            self.finish(error)
        else:
            self.finish()
