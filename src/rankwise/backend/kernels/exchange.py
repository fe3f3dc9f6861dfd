"""Every collective but all-reduce, as one exchange: each rank sends a span to each rank and receives one from each.

Spans may be empty or unequal. A reduction combines what it receives instead of copying it.
"""

from typing import Any

from rankwise.backend.kernels.copies import STREAMED_BYTES, copy
from rankwise.backend.kernels.intrinsics import call_c, header_at, helper, span_at, words_at
from rankwise.backend.kernels.records import (
    FINISHED,
    HEADERS_ONLY,
    LISTED,
    MISMATCHED,
    OVERLAPPING,
    TABLES,
    WANTS_THREADS,
)
from rankwise.backend.kernels.steps import (
    ALL_SHARED,
    DISAGREED,
    NONE_SHARED,
    Lane,
    desk,
    flag,
    in_region,
    meet,
    share_start,
    take_step,
    wants_threads,
)
from rankwise.backend.kernels.trays import common_tray, common_tray_bytes, hand_over, tray
from rankwise.backend.kernels.words import Kind, Pattern, arithmetic_of, kind_of, patterns, root_of

_RECEIVED, _SENT = 0, 1
_SPLIT, _ROOT, _WHOLE_IF_ROOT = Pattern.SPLIT.value, Pattern.ROOT.value, Pattern.WHOLE_IF_ROOT.value
_REDUCE_SCATTER, _BROADCAST, _SCATTER = Kind.REDUCE_SCATTER.value, Kind.BROADCAST.value, Kind.SCATTER.value
_FIRST_ONE_WAY_PIECE = 16 << 10  # receivers have nothing to do until it comes


@helper
def exchange(
    lane: Lane, lanes: int, word: int, output: int, output_bytes: int, input: int, input_bytes: int, region: int
) -> int:
    kind = kind_of(word)
    receiving, sending = patterns(kind)
    _lay_out(lane, _RECEIVED, receiving, root_of(word), output, output_bytes)
    _lay_out(lane, _SENT, sending, root_of(word), input, input_bytes)
    moves_data, reduces = region != HEADERS_ONLY, kind <= _REDUCE_SCATTER
    if moves_data and _overlapping(lane, reduces):
        return OVERLAPPING
    balance, longest, shared = _survey(lane, region)
    region = region if shared else 0

    common = _REDUCE_SCATTER < kind <= _BROADCAST  # all peers get the same bytes
    one_way = receiving == _ROOT or sending == _ROOT
    streams = output_bytes + input_bytes >= STREAMED_BYTES
    room = common_tray_bytes(lane) if common else lane.tray_bytes
    piece = min(room, _FIRST_ONE_WAY_PIECE) if one_way else room
    if moves_data and not region:
        _fill_trays(lane, lane.index * piece, piece, common, one_way)
    found = meet(lane, word, output_bytes if kind == _SCATTER else input_bytes, balance, longest, region, -region)
    if found == DISAGREED:
        return MISMATCHED
    if not moves_data:
        return FINISHED
    if wants_threads(lane, lanes):
        return WANTS_THREADS
    if found == ALL_SHARED:
        _read_in_place(lane, lanes, word, region, streams)
        return FINISHED

    done = 0  # by all lanes together
    for _ in range(lane.longest):  # Numba cannot type this as a while loop
        offset = done + lane.index * piece
        if offset >= lane.longest:
            break
        if done == 0 and found == NONE_SHARED:
            lane.turn += 1
        else:
            _fill_trays(lane, offset, piece, common, one_way)
            hand_over(lane)
        for peer in range(lane.size):
            filled = common_tray(lane, peer, lane.turn) if common else tray(lane, peer, lane.rank, lane.turn)
            words_at(lane.sources)[peer] = filled
        _collect(lane, word, offset, piece, streams)
        done += lanes * piece
        piece = min(room, max(piece, done // 8 & -64))
    return FINISHED


@helper
def _span(lane: Lane, owner: int, side: int, peer: int) -> Any:
    return span_at(desk(lane, owner) + TABLES + (side * lane.size + peer) * 16)


@helper
def _lay_out(lane: Lane, side: int, pattern: int, root: int, address: int, nbytes: int) -> None:
    if address == LISTED:
        return
    part = nbytes // lane.size if pattern == _SPLIT else nbytes
    for peer in range(lane.size):
        span = _span(lane, lane.rank, side, peer)
        idle = (pattern == _ROOT and peer != root) or (pattern == _WHOLE_IF_ROOT and lane.rank != root)
        span.address = address + peer * part if pattern == _SPLIT else address
        span.nbytes = 0 if idle else part


@helper
def _overlapping(lane: Lane, reduces: bool) -> bool:
    """Whether a receive might overwrite bytes not yet sent. This rank's own part may stay where it is."""
    stays = _span(lane, lane.rank, _RECEIVED, lane.rank).address == _span(lane, lane.rank, _SENT, lane.rank).address
    for sender in range(1 if reduces else lane.size):
        into = _span(lane, lane.rank, _RECEIVED, sender)
        for receiver in range(lane.size):
            out = _span(lane, lane.rank, _SENT, receiver)
            harmless = stays and lane.rank == (receiver if reduces else sender)
            start, stop = max(into.address, out.address), min(into.address + into.nbytes, out.address + out.nbytes)
            if start < stop and not harmless:
                return True
    return False


@helper
def _survey(lane: Lane, region: int) -> tuple[int, int, bool]:
    """This rank's balance, its longest span, and whether all that it sends lies in the region."""
    balance, longest, shared = 0, 0, True
    for peer in range(lane.size):
        into, out = _span(lane, lane.rank, _RECEIVED, peer), _span(lane, lane.rank, _SENT, peer)
        balance += _fingerprint(lane.rank, peer, out.nbytes) - _fingerprint(peer, lane.rank, into.nbytes)
        longest = max(longest, out.nbytes)
        shared &= out.nbytes == 0 or in_region(region, out.address, out.nbytes)
    return balance, longest, shared


@helper
def _fingerprint(sender: int, receiver: int, nbytes: int) -> int:
    mixed = (nbytes + ((sender << 20) + receiver) * 0x1E3779B97F4A7C15) * 0x3F58476D1CE4E5B9
    return (mixed ^ (mixed >> 31 & 0x1FFFFFFFF)) * 0x14D049BB133111EB >> 12  # small enough that sums cannot overflow


@helper
def _fill_trays(lane: Lane, offset: int, piece: int, common: bool, one_way: bool) -> None:
    """Where nothing comes back, the reader holds the tray's cache lines. Streaming is quicker than taking them."""
    for distance in range(1, min(2, lane.size) if common else lane.size):
        peer, turn = (lane.rank + distance) % lane.size, lane.turn + 1
        out = _span(lane, lane.rank, _SENT, peer)
        if offset < out.nbytes:
            empty = common_tray(lane, lane.rank, turn) if common else tray(lane, lane.rank, peer, turn)
            copy(empty, out.address + offset, min(piece, out.nbytes - offset), one_way)


@helper
def _collect(lane: Lane, word: int, offset: int, piece: int, streams: bool) -> None:
    """Copy or reduce a piece of every received span, from the addresses in `lane.sources`."""
    sources = words_at(lane.sources)
    sources[lane.rank] = _span(lane, lane.rank, _SENT, lane.rank).address + offset
    reduces = kind_of(word) <= _REDUCE_SCATTER
    for distance in range(1 if reduces else lane.size):
        peer = (lane.rank + distance) % lane.size
        into = _span(lane, lane.rank, _RECEIVED, peer)
        target, length = into.address + offset, min(piece, into.nbytes - offset)
        if length > 0 and reduces:
            words_at(lane.targets)[0] = target
            streamed = int(streams and target & 63 == 0 and target != sources[peer])
            call_c(lane.reducer, (arithmetic_of(word), lane.sources, lane.size, lane.targets, 1, streamed, length))
        elif length > 0 and target != sources[peer]:
            copy(target, sources[peer], length, streams)


@helper
def _read_in_place(lane: Lane, lanes: int, word: int, region: int, streams: bool) -> None:
    start = share_start(lane.longest, lane.index, lanes)
    for peer in range(lane.size):
        shift = region + header_at(flag(lane, peer, lane.step)).location  # from the peer's addresses to ours
        words_at(lane.sources)[peer] = _span(lane, peer, _SENT, lane.rank).address + shift + start
    _collect(lane, word, start, share_start(lane.longest, lane.index + 1, lanes) - start, streams)
    take_step(lane)  # nobody may change an input that a peer is still reading
