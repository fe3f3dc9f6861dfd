"""Where ranks put bytes for each other. A tray is filled before a step and read after it: that is one turn.

A rank's desk has two buffers of trays, for even and odd turns. What is written for turn t is read before the step of
turn t + 1, and overwritten only after it. So calls need no barrier between them.

Every second turn two ranks swap their trays, so that each writes the cache lines that it has just read and now holds.
Taking a line back from the core that read it is two to seven times slower.
"""

from rankwise.backend.shm.kernels.intrinsics import helper
from rankwise.backend.shm.kernels.steps import Lane, desk, take_step


@helper
def _buffer(lane: Lane, owner: int, turn: int) -> int:
    return desk(lane, owner) + lane.buffers_offset + (turn & 1) * lane.buffer_bytes


@helper
def tray(lane: Lane, sender: int, receiver: int, turn: int) -> int:
    """Room for `lane.tray_bytes` that one rank reads."""
    owner, other = (receiver, sender) if turn & 2 else (sender, receiver)
    return _buffer(lane, owner, turn) + (other - owner - 1) % lane.size * lane.tray_bytes


@helper
def lent_tray(lane: Lane, owner: int, borrower: int) -> int:
    """A tray outside the turns. The borrower has it for one step, and returns it with other bytes in it."""
    start = desk(lane, owner) + lane.buffers_offset + 2 * lane.buffer_bytes
    return start + (borrower - owner - 1) % lane.size * lane.tray_bytes


@helper
def common_tray(lane: Lane, sender: int, turn: int) -> int:
    """Room for `common_tray_bytes` that all ranks read. In any one turn, all trays are of one kind."""
    return _buffer(lane, (sender + (turn >> 1 & 1)) % lane.size, turn)


@helper
def common_tray_bytes(lane: Lane) -> int:
    return lane.tray_bytes * max(1, lane.size - 1)


@helper
def hand_over(lane: Lane) -> None:
    """The trays of the next turn are full. Returns once all can be read."""
    take_step(lane)
    lane.turn += 1
