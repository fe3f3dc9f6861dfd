"""The one way in which ranks synchronise: a step, which no rank passes until all have reached it.

A rank has two headers, and uses them in turn, by the parity of the step. What it writes for step s, its peers read
between steps s and s + 1. It writes there again for step s + 2, having passed s + 1, by when they have finished.
Counters never reset.
"""

from typing import Any

from rankwise.backend.shm.kernels.futex import NAP_NS, SLEEPERS, nap, ring, spin_until
from rankwise.backend.shm.kernels.intrinsics import (
    add,
    call_python,
    give_way,
    header_at,
    helper,
    load,
    now_ns,
    region_at,
    store,
)
from rankwise.backend.shm.kernels.opcodes import Kind
from rankwise.backend.shm.kernels.records import LINE, SEAT
from rankwise.backend.shm.kernels.seats import in_background, move_apart, on_this_core, seat

Lane = Any  # a records.LANE

# What the headers of a call show.
DISAGREED, NONE_SHARED, SOME_SHARED, ALL_SHARED = range(4)

_GLANCE_NS = 1_000
_BACKGROUND_SPIN_NS = 10_000  # a background thread that spins takes the core from its own rank's computation
_LONGEST_GAP_NS = 6 * NAP_NS  # a longer nap means that the process was paused, as in `rankwise.clock`
_THREADED_BYTES = 4 << 20
_ALL_REDUCE = Kind.ALL_REDUCE.value


@helper
def desk(lane: Lane, peer: int) -> int:
    return lane.desks + peer * lane.desk_stride


@helper
def flag(lane: Lane, peer: int, step: int) -> int:
    """The address of the peer's header for that step."""
    return lane.desks + peer * lane.desk_stride + (step & 1) * LINE


@helper
def take_step(lane: Lane) -> None:
    """A step within a call. The peers are known to be close, and one sleep would make them sleep in turn."""
    _step(lane, lane.spin_ns)


@helper
def _step(lane: Lane, spin_ns: int) -> None:
    lane.step += 1
    if load(desk(lane, lane.rank) + SEAT) != seat(lane):
        store(desk(lane, lane.rank) + SEAT, seat(lane))
    store(flag(lane, lane.rank, lane.step), lane.step)
    if load(lane.bell + SLEEPERS) and _all_arrived(lane):
        ring(lane.bell)  # only the last to arrive rings, so a sleeper wakes once a step
    for peer in range(lane.size):
        if not spin_until(flag(lane, peer, lane.step), lane.step, _GLANCE_NS):
            if not _spin_for(lane, peer, spin_ns):
                _sleep_until_all_arrive(lane)
            move_apart(lane, load(desk(lane, peer) + SEAT))
    if load(lane.failed):
        call_python(lane.watch, 0)


@helper
def _spin_for(lane: Lane, peer: int, spin_ns: int) -> bool:
    """Whether the peer arrives in that time."""
    deadline = now_ns() + spin_ns - _GLANCE_NS
    while now_ns() < deadline:
        if _in_the_way(lane):
            give_way()
        if spin_until(flag(lane, peer, lane.step), lane.step, _GLANCE_NS):
            return True
    return False


@helper
def _in_the_way(lane: Lane) -> bool:
    """Whether a late rank needs this core. Linux sometimes puts two ranks on one even when there are enough."""
    for peer in range(lane.size):
        if on_this_core(load(desk(lane, peer) + SEAT)) and load(flag(lane, peer, lane.step)) < lane.step:
            return True
    return False


@helper
def _all_arrived(lane: Lane) -> bool:
    for peer in range(lane.size):  # noqa: SIM110 (Numba has no generators here)
        if load(flag(lane, peer, lane.step)) < lane.step:
            return False
    return True


@helper
def _sleep_until_all_arrive(lane: Lane) -> None:
    waited, read_at = 0, now_ns()
    while True:
        seen = load(lane.bell)
        add(lane.bell + SLEEPERS, 1)
        if not _all_arrived(lane) and not load(lane.failed):
            nap(lane.bell, seen)
        add(lane.bell + SLEEPERS, -1)
        if _all_arrived(lane):
            return
        previous, read_at = read_at, now_ns()
        waited += min(read_at - previous, _LONGEST_GAP_NS)
        if load(lane.bell) == seen:
            call_python(lane.watch, waited)


@helper
def meet(lane: Lane, word: int, nbytes: int, balance: int, longest: int, identity: int, location: int) -> int:
    """The first step of every call: publish this rank's header, and compare it with all the others."""
    lane.number += 1
    own = header_at(flag(lane, lane.rank, lane.step + 1))
    own.number, own.word, own.nbytes, own.balance = lane.number, word, nbytes, balance
    own.longest, own.region, own.location = longest, identity, location
    _step(lane, min(lane.spin_ns, _BACKGROUND_SPIN_NS) if in_background(lane) else lane.spin_ns)

    agreed, same_region, any_region, total = True, True, False, 0
    for peer in range(lane.size):
        header = header_at(flag(lane, peer, lane.step))
        agreed &= header.word == word and (word & 0xF != _ALL_REDUCE or header.nbytes == nbytes)
        same_region &= header.region == identity
        any_region |= header.region != 0
        total += header.balance
        longest = max(longest, header.longest)
    lane.longest = longest
    if not agreed or total != 0:
        return DISAGREED
    if not any_region:
        return NONE_SHARED
    return ALL_SHARED if same_region else SOME_SHARED


@helper
def wants_threads(lane: Lane, lanes: int) -> bool:
    """Whether the call just agreed on is to start again on every lane. All ranks give the same answer."""
    return lanes < lane.lanes and lane.longest * lane.size >= _THREADED_BYTES


@helper
def identity_of(region: int) -> int:
    return region_at(region).identity if region > 0 else 0


@helper
def in_region(region: int, address: int, nbytes: int) -> bool:
    return region > 0 and region <= address and address + nbytes <= region + region_at(region).nbytes


@helper
def share_start(nbytes: int, index: int, count: int) -> int:
    """Where share `index` starts, when `nbytes` are cut at cache lines into `count` shares."""
    return min(nbytes, index * (((nbytes + count - 1) // count + 63) & -64))
