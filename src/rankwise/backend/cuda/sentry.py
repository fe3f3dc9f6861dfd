"""Looks after unfinished flights. A peer may die after its header was sent, while this host waits for its GPU."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from rankwise.backend.cuda.device import Device
from rankwise.backend.cuda.stream_work import Flight
from rankwise.backend.cuda.transports import Carrier
from rankwise.backend.errors import CollectiveError, DeadRankError
from rankwise.backend.notices import log
from rankwise.backend.transport import Transport
from rankwise.clock import poll

_TICK_SECONDS = 0.5


class Sentry:
    def __init__(self, device: Device, host: Transport, world_rank: int) -> None:
        self.carriers: set[Carrier] = set()
        self._device, self._host, self._world_rank = device, host, world_rank
        self._flights: list[Flight] = []
        self._lock = threading.Lock()
        self._over = threading.Event()
        self._thread = threading.Thread(target=self._keep_watch, name="rankwise-cuda-watch", daemon=True)
        self._thread.start()

    def begin(self, held: object) -> Flight:
        if failure := self._host.failure:
            raise failure.renewed()
        flight = Flight(self._device, held)
        with self._lock:
            for earlier in self._launched():
                if not earlier.has_finished():
                    break
                self._flights.remove(earlier)
            self._flights.append(flight)
        return flight

    @contextmanager
    def telling_peers(self, during: str) -> Iterator[None]:
        """Peers are counting on this rank's part, so its own error fails the group."""
        try:
            yield
        except CollectiveError as error:
            self._host.condemn(error)
            raise
        except BaseException as error:
            message = f"rank {self._world_rank} was stopped by {type(error).__name__} in {during}."
            self._host.condemn(DeadRankError(message, [self._world_rank]))
            raise

    def close(self) -> None:
        """Let the GPU finish, unless the group has failed."""
        poll(lambda: self._host.failure or not self._in_the_air(), self._host.timeout, 0.001)
        self._over.set()
        self._thread.join()
        if self._host.failure or self._in_the_air():
            self._abort()
        while self.carriers:
            self.carriers.pop().close()

    def _launched(self) -> list[Flight]:
        return [flight for flight in list(self._flights) if flight.finished is not None]

    def _in_the_air(self) -> list[Flight]:
        return [flight for flight in self._launched() if not flight.has_finished()]

    def _abort(self) -> None:
        while self.carriers:
            self.carriers.pop().abort()

    def _keep_watch(self) -> None:
        suspects: list[Flight] = []
        while not (failure := self._host.failure):
            if self._over.wait(_TICK_SECONDS):
                return
            killed = self._host.killed()
            stuck = self._in_the_air() if killed else []  # asking CUDA at any other time could spoil a graph capture
            if any(flight in suspects for flight in stuck):
                self._host.condemn(DeadRankError.of(killed, True, "the work queued on the GPU"))
            suspects = stuck
        if stuck := self._in_the_air():
            log.error(f"rankwise has given up work on the GPU, whose results are not valid. {failure}")
        for flight in stuck:
            flight.error = failure.renewed()
        self._abort()
