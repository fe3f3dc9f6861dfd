"""Schedules in which rank r holds stages r and 2p-1-r, so that a microbatch goes down the ranks and back up."""

from collections import Counter, deque
from collections.abc import Container
from itertools import accumulate
from typing import Any

from rankwise.schedules.actions import Action, prerequisite


def zb_v(ranks: int, microbatches: int) -> list[list[Action]]:
    """ZB-V (Qi et al., Zero Bubble Pipeline Parallelism): no bubble when F = B = W, within 1F1B's memory."""
    return [_zb_v_row(rank, ranks, microbatches) for rank in range(ranks)]


def _zb_v_row(rank: int, ranks: int, microbatches: int) -> list[Action]:
    down, up = rank, 2 * ranks - 1 - rank
    f0, b0, w0, f1, b1, w1 = ((kind, stage) for stage in (down, up) for kind in "FBW")
    # The pattern needs 2p-1 microbatches. Dropping the surplus from a valid schedule leaves it valid.
    padded = max(microbatches, 2 * ranks - 1)
    warmup = 2 * (ranks - rank) - 1
    steady = padded - warmup - rank
    passes = [f0] * warmup + [f1, f0] * rank + [f1, b1, w1] * (ranks - rank)
    passes += [f0, b0, w0, f1, b1, w1] * steady + [b0, w0, f1, b1, w1] * (ranks - 1 - rank)
    passes += [b0, b1] * rank + [b0, w0] * (ranks - rank) + [w1] * rank + [w0] * rank
    counts: Counter[tuple[str, int]] = Counter()
    row = []
    for each in passes:
        if counts[each] < microbatches:
            row.append(Action(*each, counts[each]))
            counts[each] += 1
    return row


def v_half(ranks: int, microbatches: int) -> list[list[Action]]:
    """V-Half (Qi et al., Pipeline Parallelism with Controllable Memory): about half of 1F1B's memory and bubble."""
    return _compact([_v_half_row(rank, ranks, microbatches) for rank in range(ranks)])


def _v_half_row(rank: int, ranks: int, microbatches: int) -> list[Action]:
    """Repeat one microbatch's six passes every six slots. A pass takes two slots a rank going down, one coming up."""
    down, up = rank, 2 * ranks - 1 - rank
    turn = 3 * ranks + (0 if ranks % 2 else 3)  # the pause keeps B's slots off F's
    slots = {
        ("F", down): 2 * rank,
        ("F", up): 3 * ranks - rank - 2,
        ("B", up): turn + 2 * rank - 1,
        ("B", down): turn + 3 * ranks - rank - 2,
    }
    for stage in (up, down):
        taken = {slot % 6 for slot in slots.values()}
        after = slots["B", stage]
        slots["W", stage] = next(slot for slot in range(after, after + 6) if slot % 6 not in taken)
    timed = [(slot + 6 * index, Action(*each, index)) for each, slot in slots.items() for index in range(microbatches)]
    return [action for _, action in sorted(timed)]


def _compact(rows: list[list[Action]]) -> list[list[Action]]:
    """Replay in equal time slots, filling idle ones with later actions, without raising the peak of memory."""
    change = {"F": 1, "B": 0, "W": -1}
    peak = max(max(accumulate(change[action.kind] for action in row)) for row in rows)
    backlogs = [_Backlog(row, peak, stages=2 * len(rows)) for row in rows]
    done: set[Any] = {None}
    while any(backlog.streams for backlog in backlogs):
        done.update([backlog.take(done) for backlog in backlogs])
    return [backlog.taken for backlog in backlogs]


class _Backlog:
    """What one rank has yet to run, as a queue for each kind of pass on each stage."""

    def __init__(self, row: list[Action], peak: int, stages: int) -> None:
        self.streams: dict[tuple[str, int], deque[tuple[int, int, Any, Action]]] = {}
        self.taken: list[Action] = []
        self._forwards_left = self._weights_done = 0
        for position, action in enumerate(row):
            self._forwards_left += action.kind == "F"
            # An F runs early only if there is room for it and for every F that it overtakes.
            weights_needed = self._forwards_left - peak if action.kind == "F" else 0
            entry = (position, weights_needed, prerequisite(action, stages), action)
            self.streams.setdefault(action[:2], deque()).append(entry)

    def take(self, done: Container[Any]) -> Action | None:
        """The earliest action that can run. Once no F needs its memory, a W gives way to a B."""
        heads = sorted([stream[0] for stream in self.streams.values()])
        ready = [action for _, weights, needed, action in heads if weights <= self._weights_done and needed in done]
        if not ready:
            return None
        action = ready[0] if self._forwards_left else min(ready, key=lambda action: action.kind == "W")
        self.streams[action[:2]].popleft()
        if not self.streams[action[:2]]:
            del self.streams[action[:2]]
        self._forwards_left -= action.kind == "F"
        self._weights_done += action.kind == "W"
        self.taken.append(action)
        return action
