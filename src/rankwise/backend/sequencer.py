"""Runs a group's collectives one at a time, in the order they were called.

Asynchronous ones queue for a background thread. A caller that waits for one runs it itself if it has not started,
which saves two thread switches.

A future's callback may call collectives, as DDP's PowerSGD hook does. Their order must not depend on whether the work
had finished when the callback was attached:

- They run at once, ahead of the queue. That is the caller's order if the callback was attached before any later call.
- Where it may be attached after a later call, the work is finished first, so that it runs in the caller. DDP's hooks
  attach theirs at once, so calls in a backward pass do not wait for this.
"""

import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue

from torch import Tensor
from torch.futures import Future

from rankwise import _compat
from rankwise.backend.calls import Call, Parts
from rankwise.backend.errors import StalledRankError
from rankwise.backend.work import Work
from rankwise.clock import wait_for
from rankwise.errors import name_ranks

Job = Callable[[Call, Parts, Parts], None]

_POLLS, _POLL_SECONDS = 20, 0.001


class Sequencer:
    def __init__(self, late_ranks: Callable[[], list[int]]) -> None:
        self.late_ranks = late_ranks
        self.queue: deque[_QueuedWork] = deque()
        self.lock = threading.RLock()
        self._wake: SimpleQueue[bool] = SimpleQueue()
        self._asleep = True
        self._thread: threading.Thread | None = None
        self._is_closed = False
        self._lifecycle = threading.RLock()  # any thread may abort the group while another is making a call
        self._has_future: _QueuedWork | None = None
        self._in_callbacks: int | None = None

    def run(self, job: Job, call: Call, output: Parts, input: Parts) -> None:
        with self.lock:
            while self.queue and not self._in_callbacks:
                self._run_queued(self.queue.popleft())
            job(call, output, input)

    def submit(self, job: Job, call: Call, output: Parts, input: Parts, result: list[Tensor]) -> Work:
        if self._in_callbacks == threading.get_ident():
            self._run_queued(work := _QueuedWork(self, job, (call, output, input), result))
            return work
        if earlier := self._has_future:
            earlier.block(None)
            self._has_future = None
        return self.enqueue(job, call, output, input, result)

    def enqueue(self, job: Job, call: Call, output: Parts, input: Parts, result: list[Tensor]) -> Work:
        """As `submit`, for a job whose order with callbacks does not matter. It never waits for an open group."""
        self.queue.append(work := _QueuedWork(self, job, (call, output, input), result))
        if self._asleep and not self._wake_thread():
            self._drain()
        return work

    def prepare_future(self, work: "_QueuedWork") -> None:
        if self._in_callbacks == threading.get_ident():
            return
        if list(self.queue)[-1:] not in ([], [work]):  # a later call is queued
            work.block(None)
        elif work.running.locked() and _compat.current_graph_task_id() == -1:
            self._has_future = work

    def run_until(self, work: Work) -> None:
        """Run the queue as far as `work`, unless another thread is doing so."""
        if self.lock.acquire(blocking=False):
            try:
                while self.queue and not work.done:
                    self._run_queued(self.queue.popleft())
            finally:
                self.lock.release()

    def close(self) -> None:
        """Finish the queue. After the transport has failed or been aborted, that takes no time."""
        with self._lifecycle:
            self._is_closed = True
            self._wake.put(False)
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join()

    def _wake_thread(self) -> bool:
        """False after `close`, when no thread may start: it could take the first one's signal to stop."""
        with self._lifecycle:
            if self._is_closed:
                return False
            if self._thread is None:
                thread = threading.Thread(target=self._serve, name="rankwise-collectives", daemon=True)
                thread.start()
                self._thread = thread
            self._asleep = False
            self._wake.put(True)
            return True

    def _serve(self) -> None:
        while self._wake.get():
            if not self._drain():
                self._poll_briefly()
            self._asleep = True
            self._drain()  # what was queued just before that

    def _poll_briefly(self) -> None:
        """The caller ran its call itself, and may well do so again. Being woken for that would cost it 20 µs."""
        for _ in range(_POLLS):
            time.sleep(_POLL_SECONDS)
            if self._drain() or self._is_closed:
                return

    def _drain(self) -> bool:
        """Whether there was anything to run."""
        found = bool(self.queue)
        while self.queue:
            with self.lock:
                if self.queue:
                    self._run_queued(self.queue.popleft())
        return found

    def _run_queued(self, work: "_QueuedWork") -> None:
        error = None
        try:
            work.job(*work.arguments)
        except BaseException as raised:
            error = raised
        outer, self._in_callbacks = self._in_callbacks, threading.get_ident()
        try:
            work.finish(error)
        finally:
            self._in_callbacks = outer
            if self._has_future is work:
                self._has_future = None
            work.running.release()
        if error and not isinstance(error, Exception):
            raise error


class _QueuedWork(Work):
    done = False

    def __init__(
        self, sequencer: Sequencer, job: Job, arguments: tuple[Call, Parts, Parts], result: list[Tensor]
    ) -> None:
        super().__init__(result)
        self.sequencer, self.job, self.arguments = sequencer, job, arguments
        self.running = threading.Lock()
        self.running.acquire()

    def get_future(self) -> Future:
        self.sequencer.prepare_future(self)
        return super().get_future()

    def block(self, seconds: float | None) -> None:
        if seconds is None:
            self.sequencer.run_until(self)
        if wait_for(partial(self.running.acquire, True), seconds) if seconds else self.running.acquire():
            self.running.release()
        elif not self.done:
            late = self.sequencer.late_ranks()
            kind = self.arguments[0].kind.name.lower()
            raise StalledRankError(
                f"{kind} still waits for {name_ranks(late) or 'its peers'} after {seconds:g} s.", late
            )
