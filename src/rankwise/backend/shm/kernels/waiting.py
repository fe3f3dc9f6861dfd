"""How a rank waits for a peer: it spins, then sleeps on a futex, and it avoids sharing the peer's CPU.

A futex here is two integers: a count of wake-ups, and the number of sleepers.
"""

from typing import Any

from numba import types

from rankwise.ops.intrinsics import atomic_add, atomic_load, call_python, integers_at, jitable, on_stack, pause

SLEEPERS = 8
_SYS_FUTEX, _WAIT, _WAKE = 202, 0, 1
SLEEP_NS = 50_000_000  # the longest sleep, after which a rank checks for signals, dead peers and the timeout

sched_yield = types.ExternalFunction("sched_yield", types.int32())
_sched_getcpu = types.ExternalFunction("sched_getcpu", types.int32())
_pthread_self = types.ExternalFunction("pthread_self", types.int64())
_syscall = types.ExternalFunction("syscall", types.int64(*[types.int64] * 7))
_clock_gettime = types.ExternalFunction("clock_gettime", types.int32(types.int32, types.int64))


@jitable
def now_ns() -> int:
    time = on_stack(16)
    _clock_gettime(1, time)  # CLOCK_MONOTONIC
    return integers_at(time)[0] * 1_000_000_000 + integers_at(time)[1]


@jitable
def wake(futex: int) -> None:
    atomic_add(futex, 1)
    if atomic_load(futex + SLEEPERS):
        _syscall(_SYS_FUTEX, futex, _WAKE, 2**31 - 1, 0, 0, 0)


@jitable
def futex_wait(futex: int, seen: int) -> None:
    """Sleep until a wake-up after count `seen`, a signal, or `SLEEP_NS`. The caller first adds itself to SLEEPERS."""
    limit = on_stack(16)
    integers_at(limit)[0], integers_at(limit)[1] = 0, SLEEP_NS
    _syscall(_SYS_FUTEX, futex, _WAIT, seen & 0xFFFFFFFF, limit, 0, 0)


@jitable
def spin_until(address: int, value: int, spin_ns: int) -> bool:
    """Whether the counter at `address` reaches `value` in that time."""
    deadline = 0
    while True:
        for _ in range(16):
            if atomic_load(address) >= value:
                return True
            pause()
        now = now_ns()
        if deadline == 0:
            deadline = now + spin_ns
        if now >= deadline:
            return False


def wait_for_wake(futex: int, seen: int, spin_ns: int) -> bool:
    """Whether a wake-up after count `seen` comes within a spin and one sleep."""
    if not spin_until(futex, seen + 1, spin_ns):
        atomic_add(futex + SLEEPERS, 1)
        futex_wait(futex, seen)
        atomic_add(futex + SLEEPERS, -1)
    return atomic_load(futex) > seen


@jitable
def in_background(state: Any) -> bool:
    """Whether this is not the rank's main thread. `state` is a CHANNEL or a P2P_STATE."""
    return state.thread != 0 and state.thread != _pthread_self()


@jitable
def cpu_tag(state: Any) -> int:
    """What a rank publishes: its CPU's number, complemented on a background thread."""
    return ~_sched_getcpu() if in_background(state) else _sched_getcpu()


@jitable
def is_this_cpu(peer_cpu: int) -> bool:
    return max(peer_cpu, ~peer_cpu) == _sched_getcpu()


@jitable
def avoid_cpu(state: Any, peer_cpu: int) -> None:
    """Migrate off a CPU that a peer's main thread is on. A background thread's rank computes elsewhere."""
    if state.migrate and peer_cpu >= 0 and peer_cpu == cpu_tag(state):
        call_python(state.migrate, peer_cpu)
