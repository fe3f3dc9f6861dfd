"""Where a thread runs: the number of its core, or the complement of that for a rank's background thread."""

from typing import Any

from rankwise.backend.shm.kernels.intrinsics import call_python, helper, this_core, this_thread


@helper
def in_background(owner: Any) -> bool:
    """`owner` is a LANE or a MAIL."""
    return owner.thread != 0 and owner.thread != this_thread()


@helper
def seat(owner: Any) -> int:
    return ~this_core() if in_background(owner) else this_core()


@helper
def on_this_core(its_seat: int) -> bool:
    return max(its_seat, ~its_seat) == this_core()


@helper
def move_apart(owner: Any, its_seat: int) -> None:
    """Leave a core that a peer runs on. A background thread is no reason to: its rank computes on another."""
    if owner.change_core and its_seat >= 0 and its_seat == seat(owner):
        call_python(owner.change_core, its_seat)
