"""The search's inner loop: simulate one step, each rank choosing its next action whenever it is free.

A queue holds one kind of pass on one stage, taken in microbatch order. A rank's queues lie together: F, B and W of each
of its stages in turn. One more queue, last and already finished, feeds the first stage's F. Time is in periods, the
busiest rank's work on one microbatch (or the latency, if that is longer).
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numba import float64, from_dtype, int32, njit

from rankwise.ops.jit import compile_kernel

Record = Any  # one element of an array of QUEUE or RANK, whose fields Numba offers as attributes
F, B, W = range(3)
QUEUE = np.dtype(
    [
        ("kind", "i8"),
        ("rank", "i8"),
        ("producer", "i8"),  # the queue whose results this one needs
        ("consumer", "i8"),  # the F or B queue that needs this one's, or -1
        ("delay", "f8"),  # latency from the producer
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
        ("first", "i8"),  # its queues are first..stop
        ("stop", "i8"),
        ("limit", "f8"),
        ("headroom", "f8"),  # the most that one of its Bs adds to memory
        ("idle_share", "f8", 3),  # in warm-up, steady state and cool-down: see _longest_start
        ("deadline", "f8"),  # it never idles by choice if it would then end after this
        ("margin", "f8"),  # an action is critical once its tail is within this of the rank's remaining work
        ("min_gain", "f8"),  # a critical action is waited for only if that gains this much
        ("work", "f8"),  # still to do
        ("clock", "f8"),
        ("held", "f8"),
    ]
)
_CRITICAL = -1e7  # below every ordinary priority
_INSTANT = 1e-9  # times this close are the same time


def dispatch(queues: np.ndarray, ranks: np.ndarray, ends: np.ndarray, order: np.ndarray) -> None:
    """Fill `order` with the queue of each action as it starts, and leave each rank's end in its clock."""
    _load_kernel()(queues, ranks, ends, order, np.zeros(len(ranks)))


@cache
def _load_kernel() -> Callable[..., None]:
    types = (from_dtype(QUEUE)[::1], from_dtype(RANK)[::1], float64[:, ::1], int32[::1], float64[::1])
    return compile_kernel(_simulate, types=types, quiet=True)


def _simulate(queues: np.ndarray, ranks: np.ndarray, ends: np.ndarray, order: np.ndarray, wake: np.ndarray) -> None:
    step = 0
    while step < len(order):
        index, now = _earliest(wake)
        rank = ranks[index]
        _set_priorities(queues, rank)
        chosen, wake[index] = _choose(queues, rank, now, ends.shape[1])
        if chosen < 0:
            continue
        order[step] = chosen
        step += 1
        queue = queues[chosen]
        rank.clock = wake[index] = ends[chosen, queue.done] = now + queue.duration
        rank.held += queue.change
        rank.work -= queue.duration
        queue.tail -= queue.pace
        queue.done += 1
        for affected in (chosen, queue.consumer, chosen + 1 if queue.kind == B else -1):
            if affected >= 0:
                fed = queues[affected]
                fed.ready = ends[fed.producer, fed.done] + fed.delay if queues[fed.producer].done > fed.done else np.inf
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
def _set_priorities(queues: np.ndarray, rank: Record) -> None:
    """Rank the next action of each queue, leaving out those that memory forbids.

    An F is admitted only if the oldest microbatch that has yet to pass all of this rank's stages can still do so once
    the older ones are gone. So the oldest microbatch in the pipeline can always move, and nothing deadlocks.
    """
    oldest = queues[rank.stop - 3].done
    live = promised = rank.headroom
    for forward in range(rank.first, rank.stop, 3):
        live += queues[forward].change * (queues[forward].done - queues[forward + B].done)
        promised += queues[forward].change * max(queues[forward].done - oldest, 1)
    blocked, next_w = np.inf, -1
    for index in range(rank.first, rank.stop):
        queue = queues[index]
        queue.priority = np.inf
        if queue.ready == np.inf:
            continue
        if queue.kind == F and (
            queue.done - queues[index + B].done >= queue.cap
            or live + queue.change > rank.limit
            or (queue.done > oldest and promised + queue.change > rank.limit)
        ):
            continue
        critical = queue.tail + rank.margin > rank.work
        priority = _CRITICAL - queue.tail if critical else queue.offset + queue.done
        if queue.change > 0 and rank.held + queue.change > rank.limit:
            blocked = min(blocked, priority)
            continue
        queue.priority = priority
        if queue.kind == W and (next_w < 0 or priority < queues[next_w].priority):
            next_w = index
    if next_w >= 0:  # a W is as urgent as the action that needs its memory
        queues[next_w].priority = min(queues[next_w].priority, blocked)


@njit(inline="always")
def _choose(queues: np.ndarray, rank: Record, now: float, microbatches: int) -> tuple[int, float]:
    """The queue to run now, or -1 and the time at which to look again."""
    best, priority = _best_ready(queues, rank, now, np.inf)
    arrival, tail = np.inf, 0.0
    for index in range(rank.first, rank.stop):
        if queues[index].priority < priority and queues[index].ready < arrival:
            arrival, tail = queues[index].ready, queues[index].tail
    if best >= 0 and arrival < np.inf:
        best, _ = _best_ready(queues, rank, now, _longest_start(queues, rank, now, arrival, tail, microbatches))
    return best, arrival


@njit(inline="always")
def _best_ready(queues: np.ndarray, rank: Record, now: float, longest: float) -> tuple[int, float]:
    best, priority = -1, np.inf
    for index in range(rank.first, rank.stop):
        queue = queues[index]
        if queue.priority < priority and queue.ready <= now + _INSTANT and queue.duration <= longest + _INSTANT:
            best, priority = index, queue.priority
    return best, priority


@njit(inline="always")
def _longest_start(
    queues: np.ndarray, rank: Record, now: float, arrival: float, tail: float, microbatches: int
) -> float:
    """The longest action worth starting when a more urgent one will be ready at `arrival`.

    Idling delays the rank's remaining work and starting delays the urgent action's tail, so the longer of the two
    goes first. A rank with time to spare also idles for up to `idle_share` of the action that it would have started.
    """
    gap = arrival - now
    longest = gap + max(0.0, rank.work - tail + rank.min_gain)
    phase = 0 if queues[rank.stop - 3 + B].done == 0 else 1 if queues[rank.first].done < microbatches else 2
    if rank.idle_share[phase] > 0 and arrival + rank.work <= rank.deadline:
        longest = min(longest, gap / min(1.0, rank.idle_share[phase]))
    return longest
