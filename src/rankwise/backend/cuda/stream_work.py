"""Work on the GPU: its order with the caller's streams, how long its tensors live, and a peer's death in it."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor
from torch.cuda import Event, Stream
from torch.futures import Future

from rankwise.backend.cuda.device import Device
from rankwise.backend.cuda.header_log import HeaderLog
from rankwise.backend.cuda.transports import CudaTransport
from rankwise.backend.errors import CollectiveError, log
from rankwise.backend.watchdog import Monitor, Watchdog
from rankwise.backend.work import Work
from rankwise.clock import poll

_MONITOR_SECONDS = 0.5


class StreamOp:
    """Made on the caller's thread, so that it follows what the caller has queued. It may be launched from any."""

    def __init__(self, device: Device, held: object) -> None:
        self.device = device
        self.held = held  # the allocator knows nothing of the side stream, and would hand freed memory out again
        self.stream: Stream | None = None
        self.finished: Event | None = None
        self.error: BaseException | None = None
        self._ready = device.current_stream().record_event()

    def launch(self, stream: Stream, job: Callable[[], None]) -> None:
        with self.device.on(stream), torch.inference_mode():  # the only mode in which any tensor may be written
            stream.wait_event(self._ready)
            job()
            self.stream, self.finished = stream, stream.record_event()

    def has_finished(self) -> bool:
        return self.finished is not None and self.finished.query()

    def join(self) -> None:
        """Make the current stream wait for it. From then on, memory freed there is safe to reuse."""
        if self.error:
            raise self.error
        assert self.finished is not None
        self.device.current_stream().wait_event(self.finished)
        self.held = None


class StreamWork(Work):
    """The host waits only for `on_host`, which ends once the peers have made the call and the op is launched."""

    def __init__(self, op: StreamOp, on_host: Work, tensors: list[Tensor]) -> None:
        super().__init__(tensors)
        self._op, self._on_host = op, on_host

    def wait(self, timeout: timedelta | None = None) -> bool:
        self._on_host.wait(timeout)
        self._op.join()
        return True

    def get_future(self) -> Future:
        """Finished at once, like NCCL's. So callbacks, and any collectives in them, run in the caller's order."""
        self._on_host.wait()
        if self._op.error:
            raise self._op.error
        assert self._op.stream is not None
        with self._op.device.on(self._op.stream):
            return self._op.device.future(self.tensors)

    def is_completed(self) -> bool:
        return self._on_host.done and (self.exception() is not None or self._op.has_finished())

    def exception(self) -> BaseException | None:
        return self._on_host.error or self._op.error

    def source_rank(self) -> int:
        return self._on_host.source

    _source_rank = source_rank


class NcclWork(Work):
    """A call that went straight to NCCL, which orders its own stream and keeps the tensors alive."""

    def __init__(self, work: Any, tracker: "StreamTracker", side_stream: Stream, tensors: list[Tensor]) -> None:
        super().__init__(tensors)
        self._work, self._tracker, self._side_stream = work, tracker, side_stream

    def wait(self, timeout: timedelta | None = None) -> bool:
        self._tracker.join(self._work)
        return True

    def get_future(self) -> Future:
        with self._tracker.device.on(self._side_stream):
            self._tracker.raise_fault()
            self._work.wait()
            return self._tracker.device.future(self.tensors)

    def is_completed(self) -> bool:
        return self.exception() is not None or self._work.is_completed()

    def exception(self) -> BaseException | None:
        return self._tracker.fault


class StreamTracker:
    """A group's unfinished GPU work. Its thread finds faults while the host is waiting for the GPU, and aborts it."""

    def __init__(self, device: Device, watchdog: Watchdog, headers: HeaderLog) -> None:
        self.transports: set[CudaTransport] = set()
        self.device, self._watchdog, self._headers = device, watchdog, headers
        # NCCL finishes its calls in order, so the latest stands for all. Its work holds the output, and so gives way
        # to an event once it has been waited for.
        self.unjoined: Any = None
        self._joined: Event | None = None
        self._ops: list[StreamOp] = []
        self._suspects: list[object] = []
        self._lock = threading.Lock()
        self._monitor = Monitor(
            watchdog, "rankwise-cuda-watchdog", _MONITOR_SECONDS, self._check, self._abort_if_failed
        )

    def begin(self, held: object) -> StreamOp:
        self._watchdog.check()
        op = StreamOp(self.device, held)
        with self._lock:
            launched = (earlier for earlier in self._ops if earlier.finished is not None)
            for earlier in list(takewhile(StreamOp.has_finished, launched)):
                self._ops.remove(earlier)
            self._ops.append(op)
        return op

    def join(self, work: Any) -> None:
        """Make the current stream wait for NCCL's `work`."""
        self.raise_fault()
        work.wait()
        if work is self.unjoined:
            self._joined, self.unjoined = self.device.current_stream().record_event(), None

    @property
    def fault(self) -> CollectiveError | None:
        """The group's failure, unless this rank merely aborted or destroyed it."""
        failure = self._watchdog.failure
        return failure if failure and failure.ranks else None

    def raise_fault(self) -> None:
        if fault := self.fault:
            raise fault.copy()

    @contextmanager
    def reporting_errors(self, during: str) -> Iterator[None]:
        """Peers are counting on this rank's part, so its own error fails the group."""
        try:
            yield
        except BaseException as error:
            self._watchdog.give_up(error, during)
            raise

    def close(self) -> None:
        """Let the GPU finish, unless the group has failed."""
        poll(lambda: self._watchdog.poll() or not self._running(), self._watchdog.timeout, 0.001)
        self._monitor.stop()
        if self._watchdog.poll() or self._running():
            self._abort()
        while self.transports:
            self.transports.pop().close()

    def _running(self) -> list[object]:
        running: list[object] = [op for op in list(self._ops) if op.finished is not None and not op.has_finished()]
        if (work := self.unjoined) is not None and not work.is_completed():
            running.append(work)
        if (event := self._joined) is not None and not event.query():
            running.append(event)
        return running

    def _check(self) -> None:
        """Work that is unfinished at two checks after a death will never finish."""
        self._headers.compare_some()
        killed = self._watchdog.find_killed()
        stuck = self._running() if killed else []  # asking CUDA at any other time could spoil a graph capture
        if any(op in self._suspects for op in stuck):
            self._watchdog.report(self._watchdog.dead(killed, "the work queued on the GPU"))
        self._suspects = stuck

    def _abort_if_failed(self) -> None:
        if not (failure := self._watchdog.failure):
            return
        stuck = self._running()
        if self.fault and (stuck or self._headers.entries):
            log.error(f"rankwise has given up work on the GPU, whose results are not valid. {failure}")
        for op in stuck:
            if isinstance(op, StreamOp):
                op.error = failure.copy()
        self._abort()

    def _abort(self) -> None:
        while self.transports:
            self.transports.pop().abort()
