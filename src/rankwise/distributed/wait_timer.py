"""How long a rank has been held up by communication."""

import time
from collections import deque
from typing import Any

import torch

_MAX_PENDING = 1024


class WaitTimer:
    """On the CPU, by the host's clock. On a GPU it is the stream that waits, so by events on it, read when over."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._seconds = device, 0.0
        self._pending: deque[tuple[Any, Any]] = deque()
        self.now: Any = time.perf_counter if device.type == "cpu" else self._record

    def add_since(self, start: Any) -> None:
        """`start` is from `now`."""
        if isinstance(start, float):
            self._seconds += time.perf_counter() - start
            return
        self._pending.append((start, self._record()))
        if len(self._pending) > _MAX_PENDING:
            self.seconds()

    def seconds(self) -> float:
        """So far. Never waits for the GPU."""
        while self._pending and all(event.query() for event in self._pending[0]):
            start, end = self._pending.popleft()
            self._seconds += max(start.elapsed_time(end), 0) / 1000
        return self._seconds

    def _record(self) -> torch.Event:
        event = torch.Event(self._device, enable_timing=True)
        event.record()
        return event
