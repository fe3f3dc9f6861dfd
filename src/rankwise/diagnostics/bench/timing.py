"""Times calls one by one, with the ranks released together, and times a matmul beside them."""

import gc
import math
import os
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch

from rankwise.clock import RunningClock
from rankwise.diagnostics.communicators import BoundCall
from rankwise.diagnostics.control import Control

TIMEOUT_SECONDS = 300
_SPINS = 2000
_COUNTER_STRIDE = 16  # so that each rank's counter has its cache lines to itself
_OVERLAP_ROUNDS = 5
_MATMULS = {"cuda": (4096, torch.bfloat16), "cpu": (384, torch.float32)}  # the side and dtype of the matrices
_MIN_OVERLAP_US = 20_000  # of work on each side, so that the scheduler's time slices even out


class SpinBarrier:
    """Releases ranks within a microsecond of each other, which a barrier of Gloo's misses by hundreds.

    It belongs to no contender, so it favours none. It does nothing unless the ranks share a host and have a core
    each; calls then run back to back, as in nccl-tests.
    """

    def __init__(self, control: Control) -> None:
        allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
        cores = set().union(*control.all_gather_object(allowed))
        count = control.size * _COUNTER_STRIDE
        memory = control.empty_shared(count, torch.int64) if 1 < control.size <= len(cores) else None
        self._counters = None if memory is None else memory.numpy().data
        self._mine = control.rank * _COUNTER_STRIDE
        self._indices = range(0, count, _COUNTER_STRIDE)

    def wait(self) -> None:
        if (counters := self._counters) is None:
            return
        counters[self._mine] = generation = counters[self._mine] + 1
        for index in self._indices:
            for _ in range(_SPINS):
                if counters[index] >= generation:
                    break
            else:
                _yield_until(counters, index, generation)


def _yield_until(counters: memoryview, index: int, generation: int) -> None:
    clock = RunningClock()
    while counters[index] < generation:
        os.sched_yield()
        if clock.now() > TIMEOUT_SECONDS:
            raise TimeoutError(f"rank {index // _COUNTER_STRIDE} did not come to the next call")


def time_calls(call: BoundCall, prepare: Callable[[], object], times: int, device: torch.device) -> list[float]:
    """The microseconds that each of `times` calls took. `prepare` runs before each, untimed."""
    gc.disable()
    try:
        return (_time_with_events if device.type == "cuda" else _time_with_clock)(call, prepare, times)
    finally:
        gc.enable()


def _time_with_clock(call: BoundCall, prepare: Callable[[], object], times: int) -> list[float]:
    clock, took = time.perf_counter_ns, []
    for _ in range(times):
        prepare()
        start = clock()
        call()
        took.append((clock() - start) / 1e3)
    return took


def _time_with_events(call: BoundCall, prepare: Callable[[], object], times: int) -> list[float]:
    pairs = [(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in range(times)]
    for start, stop in pairs:
        prepare()
        start.record()
        call()  # A finished call has made this stream wait for its own, so `stop` follows the communication.
        stop.record()
    torch.cuda.current_stream().synchronize()
    return [start.elapsed_time(stop) * 1e3 for start, stop in pairs]


@dataclass(frozen=True)
class Overlap:
    matmul_alone_us: float
    matmul_beside_us: float
    slowdown: float


class MatmulTimer:
    """Measures how much a matmul slows while a collective runs beside it."""

    def __init__(self, control: Control) -> None:
        self._control, self._device = control, control.device
        side, dtype = _MATMULS[self._device.type]
        self._factor = torch.randn(side, side, dtype=dtype, device=self._device)
        self._product = torch.empty_like(self._factor)
        self._each_us = max(control.all_gather_object(min(self._time(3), self._time(3))))

    def beside(self, call: BoundCall, call_us: float) -> Overlap:
        """Give both sides about the same time's work. All ranks must pass the same `call_us`."""
        span = max(_MIN_OVERLAP_US, call_us, self._each_us)
        matmuls, calls = math.ceil(span / self._each_us), math.ceil(span / call_us)

        def communicate() -> None:
            for _ in range(calls):
                call()

        alone, together = [], []
        for _ in range(_OVERLAP_ROUNDS):
            self._control.barrier()
            alone.append(self._time(matmuls))
            self._control.barrier()
            together.append(self._time_during(communicate, matmuls))
        medians = self._control.all_gather_object((statistics.median(alone), statistics.median(together)))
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
