"""A rank's table of the span of memory that it receives from each rank, and of the one that it sends to each."""

from typing import Any

from rankwise.backend.shm.kernels.intrinsics import helper, span_at
from rankwise.backend.shm.kernels.opcodes import Pattern
from rankwise.backend.shm.kernels.records import LISTED, TABLES
from rankwise.backend.shm.kernels.steps import Lane, desk, in_region

RECEIVED, SENT = 0, 1
_SPLIT, _ROOT, _WHOLE_IF_ROOT = Pattern.SPLIT.value, Pattern.ROOT.value, Pattern.WHOLE_IF_ROOT.value


@helper
def span_of(lane: Lane, owner: int, side: int, peer: int) -> Any:
    return span_at(desk(lane, owner) + TABLES + (side * lane.size + peer) * 16)


@helper
def lay_out(lane: Lane, side: int, pattern: int, root: int, address: int, nbytes: int) -> None:
    if address == LISTED:
        return
    part = nbytes // lane.size if pattern == _SPLIT else nbytes
    for peer in range(lane.size):
        span = span_of(lane, lane.rank, side, peer)
        idle = (pattern == _ROOT and peer != root) or (pattern == _WHOLE_IF_ROOT and lane.rank != root)
        span.address = address + peer * part if pattern == _SPLIT else address
        span.nbytes = 0 if idle else part


@helper
def overlapping(lane: Lane, reduces: bool) -> bool:
    """Whether a receive might overwrite bytes not yet sent. This rank's own part may stay where it is."""
    stays = span_of(lane, lane.rank, RECEIVED, lane.rank).address == span_of(lane, lane.rank, SENT, lane.rank).address
    for sender in range(1 if reduces else lane.size):
        into = span_of(lane, lane.rank, RECEIVED, sender)
        for receiver in range(lane.size):
            out = span_of(lane, lane.rank, SENT, receiver)
            harmless = stays and lane.rank == (receiver if reduces else sender)
            start, stop = max(into.address, out.address), min(into.address + into.nbytes, out.address + out.nbytes)
            if start < stop and not harmless:
                return True
    return False


@helper
def survey(lane: Lane) -> tuple[int, int]:
    """This rank's balance, and its longest span."""
    balance, longest = 0, 0
    for peer in range(lane.size):
        into, out = span_of(lane, lane.rank, RECEIVED, peer), span_of(lane, lane.rank, SENT, peer)
        balance += _fingerprint(lane.rank, peer, out.nbytes) - _fingerprint(peer, lane.rank, into.nbytes)
        longest = max(longest, out.nbytes)
    return balance, longest


@helper
def all_in_region(lane: Lane, side: int, region: int) -> bool:
    inside = region > 0
    for peer in range(lane.size):
        span = span_of(lane, lane.rank, side, peer)
        inside &= span.nbytes == 0 or in_region(region, span.address, span.nbytes)
    return inside


@helper
def _fingerprint(sender: int, receiver: int, nbytes: int) -> int:
    mixed = (nbytes + ((sender << 20) + receiver) * 0x1E3779B97F4A7C15) * 0x3F58476D1CE4E5B9
    return (mixed ^ (mixed >> 31 & 0x1FFFFFFFF)) * 0x14D049BB133111EB >> 12  # small enough that sums cannot overflow
