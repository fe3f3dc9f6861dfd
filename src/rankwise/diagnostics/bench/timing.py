"""Times calls one by one, with the input rewritten before each and the ranks released together."""

import gc
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from rankwise.backend.memory import empty_shared
from rankwise.clock import RunningClock
from rankwise.diagnostics.communicators import Call
from rankwise.diagnostics.control import Control

TIMEOUT_SECONDS = 300
_SPINS = 2000
_WORDS_APART = 16  # so that each rank's counter has its cache lines to itself


class Gate:
    """Releases ranks within a microsecond of each other, which a barrier of Gloo's misses by hundreds.

    It belongs to no contender, so it favours none. It spins, so it stays open unless the ranks share a host and have
    a core each; calls then run back to back, as in nccl-tests.
    """

    def __init__(self, control: Control) -> None:
        cores = set().union(*control.gather(_usable_cores()))
        wanted = control.device.type == "cpu" and 1 < control.world <= len(cores)
        shape = (control.world * _WORDS_APART,)
        memory = empty_shared(shape, dtype=torch.int64, group=control.group) if wanted else None
        self._counters = None if memory is None else memory.numpy().data
        self._mine = control.rank * _WORDS_APART
        self._places = range(0, shape[0], _WORDS_APART)

    def pass_together(self) -> None:
        if (counters := self._counters) is None:
            return
        counters[self._mine] = turn = counters[self._mine] + 1
        for place in self._places:
            for _ in range(_SPINS):
                if counters[place] >= turn:
                    break
            else:
                _wait_politely(counters, place, turn)


def _wait_politely(counters: memoryview, place: int, turn: int) -> None:
    clock = RunningClock()
    while counters[place] < turn:
        os.sched_yield()
        if clock.now() > TIMEOUT_SECONDS:
            raise TimeoutError(f"rank {place // _WORDS_APART} did not come to the next call")


def _usable_cores() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


@contextmanager
def _no_collection() -> Iterator[None]:
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def time_calls(call: Call, prepare: Callable[[], object], times: int, device: torch.device) -> list[float]:
    """The microseconds that each of `times` calls took. `prepare` runs before each, untimed."""
    with _no_collection():
        return (_time_with_events if device.type == "cuda" else _time_with_clock)(call, prepare, times)


def _time_with_clock(call: Call, prepare: Callable[[], object], times: int) -> list[float]:
    clock, took = time.perf_counter_ns, []
    for _ in range(times):
        prepare()
        start = clock()
        call()
        took.append((clock() - start) / 1e3)
    return took


def _time_with_events(call: Call, prepare: Callable[[], object], times: int) -> list[float]:
    pairs = [(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in range(times)]
    for start, stop in pairs:
        prepare()
        start.record()
        call()  # A finished call has made this stream wait for its own, so `stop` follows the communication.
        stop.record()
    torch.cuda.current_stream().synchronize()
    return [start.elapsed_time(stop) * 1e3 for start, stop in pairs]
