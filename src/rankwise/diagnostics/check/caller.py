"""Makes one group's calls as a model would: back to back, with asynchronous ones overlapping the next."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from rankwise.diagnostics.buffers import POISON, Buffers
from rankwise.diagnostics.check.ledger import Call
from rankwise.diagnostics.communicators import Communicator, MalformedResult, Plugin
from rankwise.diagnostics.data import Data

Result = tuple[Call, torch.Tensor | MalformedResult | None]  # None on a rank that receives nothing


@dataclass
class _Started:
    call: Call
    buffers: Buffers
    returned: Any


class Caller:
    def __init__(self, communicator: Communicator, data: Data, beat: Callable[[], None]) -> None:
        self._communicator, self._data, self._beat = communicator, data, beat
        self._on_gpu = data.device.type == "cuda"
        self._side_stream = torch.cuda.Stream() if self._on_gpu else None
        self._unfinished: deque[Call] = deque()
        self._queued: list[tuple[Call, torch.cuda.Event]] = []

    def results(self, calls: Iterable[Call]) -> Iterator[Result]:
        """Each call's [blocks, count] output, as it stood when the call claimed to be done."""
        if not self._on_gpu:
            yield from self._run(calls)
            return
        # Looking at a result would stop the host between calls, and hide the races of a real step.
        held = []
        for call, blocks in self._run(calls):
            held.append((call, blocks.clone() if isinstance(blocks, torch.Tensor) else blocks))
            self._queued.append((call, torch.cuda.current_stream().record_event()))
        torch.cuda.current_stream().synchronize()
        self._queued = []
        yield from held

    def stuck_in(self) -> Call | None:
        """The oldest call that has not finished. Another thread may ask."""
        queued = (call for call, event in list(self._queued) if not event.query())
        return next(queued, None) or next(iter(list(self._unfinished)), None)

    def _run(self, calls: Iterable[Call]) -> Iterator[Result]:
        flying: deque[_Started] = deque()
        for call in calls:
            flying.append(self._start(call))
            while len(flying) > call.case.asynchronous:
                yield self._finish(flying.popleft())
        yield from map(self._finish, flying)

    def _start(self, call: Call) -> _Started:
        self._beat()
        buffers = Buffers(call.case, self._communicator.rank, self._data)
        buffers.load()
        start = self._communicator.bind(buffers)
        if isinstance(self._communicator, Plugin):
            # It allocates its own output, most likely in the block that was freed last.
            torch.empty_like(buffers.output).view(torch.uint8).fill_(POISON)
        self._unfinished.append(call)
        if not (call.case.asynchronous and self._side_stream):
            return _Started(call, buffers, start())
        self._side_stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._side_stream):
            return _Started(call, buffers, start())

    def _finish(self, started: _Started) -> Result:
        case, returned = started.call.case, started.returned
        if case.asynchronous and hasattr(returned, "wait"):
            returned.wait()
        elif case.asynchronous and self._side_stream:
            torch.cuda.current_stream().wait_stream(self._side_stream)
            if isinstance(returned, torch.Tensor) and returned.is_cuda:
                returned.record_stream(torch.cuda.current_stream())
        self._unfinished.popleft()
        if not case.routes(self._communicator.rank, self._data.world):
            return started.call, None
        try:
            return started.call, self._communicator.result(started.buffers, returned)
        except MalformedResult as malformed:
            return started.call, malformed
