"""Sleeping until another process has news. A bell is two words: how often it has rung, and how many sleep on it."""

from rankwise.backend.shm.kernels.intrinsics import add, helper, load, now_ns, pause, scratch, syscall, words_at

SLEEPERS = 8
_FUTEX, _WAIT, _WAKE = 202, 0, 1
NAP_NS = 50_000_000  # between looks at signals, dead peers and the timeout


@helper
def ring(bell: int) -> None:
    add(bell, 1)
    if load(bell + SLEEPERS):
        syscall(_FUTEX, bell, _WAKE, 2**31 - 1, 0, 0, 0)


@helper
def nap(bell: int, seen: int) -> None:
    """Sleep until the bell rings after `seen`, a signal comes, or the nap ends. Count yourself a sleeper first."""
    limit = scratch()
    words_at(limit)[0], words_at(limit)[1] = 0, NAP_NS
    syscall(_FUTEX, bell, _WAIT, seen & 0xFFFFFFFF, limit, 0, 0)


@helper
def spin_until(address: int, value: int, spin_ns: int) -> bool:
    """Whether the counter at `address` reaches `value` in that time."""
    deadline = 0
    while True:
        for _ in range(16):
            if load(address) >= value:
                return True
            pause()
        now = now_ns()
        if deadline == 0:
            deadline = now + spin_ns
        if now >= deadline:
            return False


def await_bell(bell: int, seen: int, spin_ns: int) -> bool:
    """Whether the bell rings again after `seen` within a spin and one nap."""
    if not spin_until(bell, seen + 1, spin_ns):
        add(bell + SLEEPERS, 1)
        nap(bell, seen)
        add(bell + SLEEPERS, -1)
    return load(bell) > seen
