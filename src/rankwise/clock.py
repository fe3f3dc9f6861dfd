"""Time for failure detectors, which stands still while the process is paused (Ctrl-Z, `scontrol suspend`).

A pause cannot be seen as it happens. But whoever waits also polls, so it shows as a long gap between two readings.
"""

import threading
import time
from collections.abc import Callable

_LONGEST_GAP_SECONDS = 0.3
_POLL_SECONDS = 0.1


class RunningClock:
    """Read it several times a second, from any thread: a longer gap counts only in part."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._seconds, self._read_at = 0.0, time.monotonic()

    def now(self) -> float:
        """The seconds for which the process has run since the clock was made."""
        with self._lock:
            previous, self._read_at = self._read_at, time.monotonic()
            self._seconds += min(self._read_at - previous, _LONGEST_GAP_SECONDS)
            return self._seconds


def wait_for(wait: Callable[[float], object], seconds: float) -> bool:
    """Whether `wait`, such as `Event.wait`, succeeds within that much running time. It is given short timeouts."""
    clock = RunningClock()
    while not wait(max(0, min(_POLL_SECONDS, left := seconds - clock.now()))):
        if left <= 0:
            return False
    return True


def poll(condition: Callable[[], object], seconds: float, interval: float) -> bool:
    """Whether `condition` comes to hold within that much running time."""
    clock = RunningClock()
    while not condition():
        if clock.now() > seconds:
            return False
        time.sleep(interval)
    return True
