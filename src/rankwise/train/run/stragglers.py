"""Names the rank that keeps the others waiting, from how long each one computes in a step."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import median
from typing import NamedTuple

import numpy as np

_SHARE_OF_STEP = 0.1
_WARM_UP_STEPS = 2
# A window has at least so many steps and seconds. One pause spoils one window, so several in a row must agree.
_WINDOW_STEPS, _WINDOW_SECONDS, _WINDOWS = 4, 0.25, 4


class Straggler(NamedTuple):
    rank: int
    host: str
    share: float
    """Of the step, for which it makes the others wait."""


@dataclass(frozen=True)
class Load:
    """One rank's part in a window of steps."""

    stage: int
    """Its pipeline rank. Ranks with the same one have the same work, in proportion to their `elements`."""
    elements: int
    """Of the parameters that it updates."""
    host: str
    has_own_core: bool
    busy: float = 0.0
    """The seconds in which it was not waiting for communication."""
    cpu: float = 0.0
    """The seconds in which its thread ran."""


class StragglerDetector:
    """Given every rank's `idle` load and the same times, every rank reaches the same verdict."""

    def __init__(self, idle: Sequence[Load]) -> None:
        self._idle, self._times = idle, np.zeros((len(idle), 2))
        self._steps, self._seconds = -_WARM_UP_STEPS, 0.0
        self._early_shares: list[list[float]] = []
        self._suspects: list[Straggler | None] = []
        self.straggler: Straggler | None = None

    def record(self, seconds: float, times: Sequence[float]) -> None:
        """Of one step. `times` has each rank's `busy` and `cpu` in turn."""
        self._steps += 1
        if self._steps <= 0:
            return
        self._seconds += seconds
        self._times += np.reshape(times, (-1, 2))
        if self._steps >= _WINDOW_STEPS and self._seconds >= _WINDOW_SECONDS:
            of_ranks = zip(self._idle, self._times.tolist(), strict=True)
            self.judge([replace(load, busy=busy, cpu=cpu) for load, (busy, cpu) in of_ranks], self._seconds)
            self._times[:], self._steps, self._seconds = 0, 0, 0.0

    def judge(self, loads: Sequence[Load], seconds: float) -> None:
        """Take in a window that lasted `seconds`."""
        rank = max(range(len(loads)), key=lambda rank: loads[rank].busy)
        share = self._delay(rank, loads) / seconds if loads[1:] else 0.0
        suspect = Straggler(rank, loads[rank].host, share) if share > _SHARE_OF_STEP else None
        self._suspects = [*self._suspects, suspect][-_WINDOWS:]
        shares = [each.share for each in self._suspects if each and each.rank == rank]
        if len(shares) == _WINDOWS:
            self.straggler = Straggler(rank, loads[rank].host, median(shares))
        elif self.straggler and all(each is None or each.rank != self.straggler.rank for each in self._suspects):
            self.straggler = None
        if len(self._early_shares) < _WINDOWS:
            total = sum(load.busy for load in loads)
            self._early_shares.append([load.busy / max(total - load.busy, 1e-9) for load in loads])

    def _delay(self, rank: int, loads: Sequence[Load]) -> float:
        """By how many seconds the busiest rank is later than both its own work and the other ranks explain."""
        own, others = loads[rank], [*loads[:rank], *loads[rank + 1 :]]
        if peers := [load for load in others if load.stage == own.stage]:
            expected = max(peer.busy * max(1, own.elements / max(peer.elements, 1)) for peer in peers)
        else:
            # A stage may simply hold more work. It is slow if it has fallen behind, or is kept from its core.
            expected = own.cpu if own.has_own_core else own.busy
            if self._early_shares:
                usual = median(shares[rank] for shares in self._early_shares)
                expected = min(expected, usual * sum(load.busy for load in others))
        return own.busy - max(expected, *(load.busy for load in others))
