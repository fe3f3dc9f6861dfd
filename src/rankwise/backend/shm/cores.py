"""Linux tends to wake a thread on its waker's core. Two ranks can then share one for many calls while another idles."""

import os
import time
from contextlib import suppress

_RESTS_PER_MOVE = 10  # so that on a busy machine, where a move is slow and does not last, moves take little of the time


class CoreChanger:
    def __init__(self) -> None:
        self._not_before = 0.0

    def __call__(self, core: int) -> None:
        """Move this thread off that core. It stays free to run wherever it could before."""
        start = time.monotonic()
        if start < self._not_before:
            return
        allowed = os.sched_getaffinity(0)
        with suppress(OSError):  # it may have no other core
            try:
                os.sched_setaffinity(0, set(allowed) - {core})
            finally:
                os.sched_setaffinity(0, allowed)
        self._not_before = start + (time.monotonic() - start) * _RESTS_PER_MOVE
