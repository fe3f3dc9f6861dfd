"""How much a matmul slows while a collective runs beside it."""

import math
import statistics
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch

from rankwise.diagnostics.bench.timing import time_calls
from rankwise.diagnostics.communicators import Call
from rankwise.diagnostics.control import Control

_ROUNDS = 5
_LEAST_US = 20_000  # of work on each side, so that the scheduler's time slices even out


@dataclass(frozen=True)
class Overlap:
    matmul_alone_us: float
    matmul_beside_us: float
    slowdown: float


class Matmul:
    def __init__(self, control: Control) -> None:
        self._control, self._device = control, control.device
        side, dtype = (4096, torch.bfloat16) if self._device.type == "cuda" else (384, torch.float32)
        self._factor = torch.randn(side, side, dtype=dtype, device=self._device)
        self._product = torch.empty_like(self._factor)
        self._each_us = max(control.gather(min(self._time(3), self._time(3))))

    def beside(self, call: Call, call_us: float) -> Overlap:
        """Give both sides about the same time's work. All ranks must pass the same `call_us`."""
        span = max(_LEAST_US, call_us, self._each_us)
        matmuls, calls = math.ceil(span / self._each_us), math.ceil(span / call_us)

        def communicate() -> None:
            for _ in range(calls):
                call()

        alone, together = [], []
        for _ in range(_ROUNDS):
            self._control.barrier()
            alone.append(self._time(matmuls))
            self._control.barrier()
            together.append(self._time_during(communicate, matmuls))
        medians = self._control.gather((statistics.median(alone), statistics.median(together)))
        alone_us, beside_us = (statistics.fmean(column) for column in zip(*medians, strict=True))
        return Overlap(alone_us, beside_us, beside_us / alone_us)

    def _time(self, matmuls: int) -> float:
        def multiply() -> None:
            for _ in range(matmuls):
                torch.mm(self._factor, self._factor, out=self._product)

        return time_calls(multiply, lambda: None, 1, self._device)[0] / matmuls

    def _time_during(self, communicate: Callable[[], None], matmuls: int) -> float:
        # A thread on GPUs too: calls that block the host would otherwise be over before the first matmul is queued.
        with ThreadPoolExecutor(1) as background:
            communication = background.submit(self._on_side_stream, communicate)
            took = self._time(matmuls)
            communication.result()
        return took

    def _on_side_stream(self, communicate: Callable[[], None]) -> None:
        if self._device.type != "cuda":
            return communicate()
        torch.cuda.set_device(self._device)
        with torch.cuda.stream(side := torch.cuda.Stream()):
            communicate()
        return side.synchronize()
