"""The search's inner loop: play out one step, each rank choosing its next action whenever it is free.

A stream is one kind of pass on one stage, taken in microbatch order. A rank's streams lie together: F, B and W of each
of its stages in turn. One more stream, last and already finished, feeds the first stage's F. Time is in periods, the
busiest rank's work on one microbatch (or the latency, if that is longer).
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numba import float64, from_dtype, int32, njit

from rankwise.ops.jit import compile_kernel

Record = Any  # one element of an array of STREAM or RANK, whose fields Numba offers as attributes
F, B, W = range(3)
STREAM = np.dtype(
    [
        ("kind", "i8"),
        ("rank", "i8"),
        ("feeder", "i8"),  # the stream whose results this one needs
        ("consumer", "i8"),  # the F or B stream that needs this one's, or -1
        ("delay", "f8"),  # latency from the feeder
        ("duration", "f8"),
        ("change", "f8"),  # in the rank's memory
        ("cap", "f8"),  # on the microbatches between the stage's F and its B
        ("offset", "f8"),  # an action's priority is offset + microbatch; the lowest goes first
        ("tail", "f8"),  # estimated time from the next action's start to the end of the step
        ("pace", "f8"),  # how much less that is for each later microbatch
        ("done", "i8"),
        ("ready", "f8"),  # when the next action's input arrives, or infinity until that is known
        ("priority", "f8"),  # of the next action, or infinity if it may not run
    ]
)
RANK = np.dtype(
    [
        ("first", "i8"),  # its streams are first..stop
        ("stop", "i8"),
        ("limit", "f8"),
        ("headroom", "f8"),  # the most that one of its Bs adds to memory
        ("patience", "f8", 3),  # in warm-up, steady state and cool-down: see _longest_start
        ("deadline", "f8"),  # no patience that would make the rank end after this
        ("margin", "f8"),  # an action is critical once its tail is within this of the rank's remaining work
        ("reluctance", "f8"),  # a critical action is waited for only if that gains this much
        ("work", "f8"),  # still to do
        ("clock", "f8"),
        ("held", "f8"),
    ]
)
_CRITICAL = -1e7  # below every ordinary priority
_INSTANT = 1e-9  # times this close are the same time


def dispatch(streams: np.ndarray, ranks: np.ndarray, ends: np.ndarray, order: np.ndarray) -> None:
    """Fill `order` with the stream of each action as it starts, and leave each rank's end in its clock."""
    _load_kernel()(streams, ranks, ends, order, np.zeros(len(ranks)))


@cache
def _load_kernel() -> Callable[..., None]:
    types = (from_dtype(STREAM)[::1], from_dtype(RANK)[::1], float64[:, ::1], int32[::1], float64[::1])
    return compile_kernel(_play, types=types)


def _play(streams: np.ndarray, ranks: np.ndarray, ends: np.ndarray, order: np.ndarray, wake: np.ndarray) -> None:
    step = 0
    while step < len(order):
        index, now = _earliest(wake)
        rank = ranks[index]
        _set_priorities(streams, rank)
        chosen, wake[index] = _choose(streams, rank, now, ends.shape[1])
        if chosen < 0:
            continue
        order[step] = chosen
        step += 1
        stream = streams[chosen]
        rank.clock = wake[index] = ends[chosen, stream.done] = now + stream.duration
        rank.held += stream.change
        rank.work -= stream.duration
        stream.tail -= stream.pace
        stream.done += 1
        for affected in (chosen, stream.consumer, chosen + 1 if stream.kind == B else -1):
            if affected >= 0:
                fed = streams[affected]
                fed.ready = ends[fed.feeder, fed.done] + fed.delay if streams[fed.feeder].done > fed.done else np.inf
                wake[fed.rank] = min(wake[fed.rank], max(fed.ready, ranks[fed.rank].clock))


@njit(inline="always")
def _earliest(wake: np.ndarray) -> tuple[int, float]:
    index, now = 0, np.inf
    for other in range(len(wake)):
        if wake[other] < now:
            index, now = other, wake[other]
    if now == np.inf:
        raise AssertionError("every rank waits, which the admission rule in _set_priorities rules out")
    return index, now


@njit(inline="always")
def _set_priorities(streams: np.ndarray, rank: Record) -> None:
    """Rank the next action of each stream, leaving out those that memory forbids.

    An F is admitted only if the oldest microbatch that has yet to pass all of this rank's stages can still do so once
    the older ones are gone. So the oldest microbatch in the pipeline can always move, and nothing deadlocks.
    """
    oldest = streams[rank.stop - 3].done
    live = promised = rank.headroom
    for forward in range(rank.first, rank.stop, 3):
        live += streams[forward].change * (streams[forward].done - streams[forward + B].done)
        promised += streams[forward].change * max(streams[forward].done - oldest, 1)
    starved, relief = np.inf, -1
    for index in range(rank.first, rank.stop):
        stream = streams[index]
        stream.priority = np.inf
        if stream.ready == np.inf:
            continue
        if stream.kind == F and (
            stream.done - streams[index + B].done >= stream.cap
            or live + stream.change > rank.limit
            or (stream.done > oldest and promised + stream.change > rank.limit)
        ):
            continue
        critical = stream.tail + rank.margin > rank.work
        priority = _CRITICAL - stream.tail if critical else stream.offset + stream.done
        if stream.change > 0 and rank.held + stream.change > rank.limit:
            starved = min(starved, priority)
            continue
        stream.priority = priority
        if stream.kind == W and (relief < 0 or priority < streams[relief].priority):
            relief = index
    if relief >= 0:  # a W is as urgent as the action that needs its memory
        streams[relief].priority = min(streams[relief].priority, starved)


@njit(inline="always")
def _choose(streams: np.ndarray, rank: Record, now: float, microbatches: int) -> tuple[int, float]:
    """The stream to run now, or -1 and the time at which to look again."""
    best, priority = _best_ready(streams, rank, now, np.inf)
    arrival, tail = np.inf, 0.0
    for index in range(rank.first, rank.stop):
        if streams[index].priority < priority and streams[index].ready < arrival:
            arrival, tail = streams[index].ready, streams[index].tail
    if best >= 0 and arrival < np.inf:
        best, _ = _best_ready(streams, rank, now, _longest_start(streams, rank, now, arrival, tail, microbatches))
    return best, arrival


@njit(inline="always")
def _best_ready(streams: np.ndarray, rank: Record, now: float, longest: float) -> tuple[int, float]:
    best, priority = -1, np.inf
    for index in range(rank.first, rank.stop):
        stream = streams[index]
        if stream.priority < priority and stream.ready <= now + _INSTANT and stream.duration <= longest + _INSTANT:
            best, priority = index, stream.priority
    return best, priority


@njit(inline="always")
def _longest_start(
    streams: np.ndarray, rank: Record, now: float, arrival: float, tail: float, microbatches: int
) -> float:
    """The longest action worth starting when a more urgent one will be ready at `arrival`.

    Idling delays the rank's remaining work and starting delays the urgent action's tail, so the longer of the two has
    right of way. A rank with time to spare also idles for up to `patience` of the action that it would have started.
    """
    gap = arrival - now
    longest = gap + max(0.0, rank.work - tail + rank.reluctance)
    phase = 0 if streams[rank.stop - 3 + B].done == 0 else 1 if streams[rank.first].done < microbatches else 2
    if rank.patience[phase] > 0 and arrival + rank.work <= rank.deadline:
        longest = min(longest, gap / min(1.0, rank.patience[phase]))
    return longest
