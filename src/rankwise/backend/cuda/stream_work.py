"""Work on a side stream: how it is ordered with the caller's streams, and how long its tensors live."""

from collections.abc import Callable
from datetime import timedelta

import torch
from torch import Tensor
from torch.cuda import Event, Stream
from torch.futures import Future

from rankwise.backend.cuda.device import Device
from rankwise.backend.work import Work


class Flight:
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


class FlightWork(Work):
    """The host waits only for `on_host`, which ends once the peers have made the call and the flight is launched."""

    def __init__(self, flight: Flight, on_host: Work, tensors: list[Tensor]) -> None:
        super().__init__(tensors)
        self._flight, self._on_host = flight, on_host

    def wait(self, timeout: timedelta | None = None) -> bool:
        self._on_host.wait(timeout)
        self._flight.join()
        return True

    def get_future(self) -> Future:
        """Finished at once, like NCCL's. So callbacks, and any collectives in them, run in the caller's order."""
        self._on_host.wait()
        if self._flight.error:
            raise self._flight.error
        assert self._flight.stream is not None
        with self._flight.device.on(self._flight.stream):
            return self._flight.device.future(self.tensors)

    def is_completed(self) -> bool:
        return self._on_host.done and (self.exception() is not None or self._flight.has_finished())

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> BaseException | None:
        return self._on_host.error or self._flight.error

    def source_rank(self) -> int:
        return self._on_host.source

    _source_rank = source_rank
