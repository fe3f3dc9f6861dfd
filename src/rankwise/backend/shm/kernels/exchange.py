"""Every collective but all-reduce, as one exchange: each rank sends a span to each rank and receives one from each.

Spans may be empty or unequal. A reduction combines what it receives instead of copying it.
"""

from rankwise.backend.shm.kernels.copies import STREAMED_BYTES, copy, copy_both, release, take
from rankwise.backend.shm.kernels.intrinsics import call_c, header_at, helper, words_at
from rankwise.backend.shm.kernels.opcodes import Kind, Pattern, arithmetic_of, kind_of, patterns, root_of
from rankwise.backend.shm.kernels.records import FINISHED, HEADERS_ONLY, MISMATCHED, OVERLAPPING, WANTS_THREADS
from rankwise.backend.shm.kernels.spans import RECEIVED, SENT, all_in_region, lay_out, overlapping, span_of, survey
from rankwise.backend.shm.kernels.staging import common_tray, common_tray_bytes, hand_over, tray
from rankwise.backend.shm.kernels.steps import (
    ALL_SHARED,
    DISAGREED,
    NONE_SHARED,
    Lane,
    flag,
    identity_of,
    meet,
    share_start,
    take_step,
    wants_threads,
)

_ROOT = Pattern.ROOT.value
_REDUCE_SCATTER, _ALL_GATHER = Kind.REDUCE_SCATTER.value, Kind.ALL_GATHER.value
_BROADCAST, _SCATTER = Kind.BROADCAST.value, Kind.SCATTER.value
_IN_PLACE_PIECE = 256 << 10
_FIRST_ONE_WAY_PIECE = 32 << 10  # receivers have nothing to do until it comes


@helper
def exchange(
    lane: Lane, lanes: int, word: int, output: int, output_bytes: int, input: int, input_bytes: int, region: int
) -> int:
    kind = kind_of(word)
    receiving, sending = patterns(kind)
    lay_out(lane, RECEIVED, receiving, root_of(word), output, output_bytes)
    lay_out(lane, SENT, sending, root_of(word), input, input_bytes)
    moves_data = region != HEADERS_ONLY
    if moves_data and overlapping(lane, kind <= _REDUCE_SCATTER):
        return OVERLAPPING
    balance, longest = survey(lane)
    pushes = kind == _ALL_GATHER and all_in_region(lane, RECEIVED, region)
    region = region if pushes or all_in_region(lane, SENT, region) else 0
    identity = -identity_of(region) if pushes else identity_of(region)

    streams = output_bytes + input_bytes >= STREAMED_BYTES
    room = common_tray_bytes(lane) if _same_for_all(kind) else lane.tray_bytes
    piece = min(room, _FIRST_ONE_WAY_PIECE) if _one_way(kind) else room
    if moves_data and not region:
        _send(lane, kind, lane.index * piece, piece, streams)
    found = meet(lane, word, output_bytes if kind == _SCATTER else input_bytes, balance, longest, identity, -region)
    if found == DISAGREED:
        return MISMATCHED
    if not moves_data:
        return FINISHED
    if wants_threads(lane, lanes):
        return WANTS_THREADS
    if found == ALL_SHARED:
        _exchange_in_place(lane, lanes, word, region, pushes, streams)
        return FINISHED

    done = 0  # by all lanes together
    for _ in range(lane.longest):  # Numba cannot type this as a while loop
        offset = done + lane.index * piece
        if offset >= lane.longest:
            break
        if done == 0 and found == NONE_SHARED:
            lane.turn += 1
        else:
            _send(lane, kind, offset, piece, streams)
            hand_over(lane)
        _receive(lane, word, offset, piece, streams)
        done += lanes * piece
        piece = min(room, max(piece, done // 2 & -64))
    return FINISHED


@helper
def _same_for_all(kind: int) -> bool:
    return _REDUCE_SCATTER < kind <= _BROADCAST


@helper
def _one_way(kind: int) -> bool:
    """Then no rank writes to the trays that it reads, and swapping them does not help."""
    receiving, sending = patterns(kind)
    return receiving == _ROOT or sending == _ROOT


@helper
def _send(lane: Lane, kind: int, offset: int, piece: int, streams: bool) -> None:
    """Put a piece of every sent span in its tray, or for this rank's own, in its place."""
    turn = lane.turn + 1
    if lane.size == 1 or not _same_for_all(kind):
        if kind > _REDUCE_SCATTER and kind != _SCATTER:
            _keep_own(lane, offset, piece, streams)
        for peer in range(lane.size):
            out = span_of(lane, lane.rank, SENT, peer)
            if peer != lane.rank and offset < out.nbytes:
                copy(tray(lane, lane.rank, peer, turn), out.address + offset, min(piece, out.nbytes - offset), False)
        return
    into, out = span_of(lane, lane.rank, RECEIVED, lane.rank), span_of(lane, lane.rank, SENT, lane.rank)
    empty, source, length = common_tray(lane, lane.rank, turn), out.address + offset, min(piece, out.nbytes - offset)
    if length > 0 and into.address != out.address and into.nbytes == out.nbytes:
        copy_both(into.address + offset, source, empty, source, length, streams)
    elif length > 0:  # several readers cannot release a tray, so a broadcast to them goes past the caches
        copy(empty, source, length, kind == _BROADCAST and lane.size > 2)


@helper
def _receive(lane: Lane, word: int, offset: int, piece: int, streams: bool) -> None:
    kind, trays = kind_of(word), words_at(lane.sources)
    common = _same_for_all(kind)
    for peer in range(lane.size):
        trays[peer] = common_tray(lane, peer, lane.turn) if common else tray(lane, peer, lane.rank, lane.turn)
    if kind == _SCATTER:  # only now, so that the others need not wait for it
        _keep_own(lane, offset, piece, streams)
    _collect(lane, word, offset, piece, streams, _one_way(kind) and (lane.size == 2 or not common))


@helper
def _collect(lane: Lane, word: int, offset: int, piece: int, streams: bool, releases: bool) -> None:
    """Reduce a piece of every received span, or copy those of the peers, from the addresses in `lane.sources`."""
    sources = words_at(lane.sources)
    sources[lane.rank] = span_of(lane, lane.rank, SENT, lane.rank).address + offset
    reduces = kind_of(word) <= _REDUCE_SCATTER
    for distance in range(1 if reduces else lane.size):
        peer = (lane.rank + distance) % lane.size
        into = span_of(lane, lane.rank, RECEIVED, peer)
        target, length = into.address + offset, min(piece, into.nbytes - offset)
        if length > 0 and reduces:
            words_at(lane.targets)[0] = target
            streamed = int(streams and target & 63 == 0 and target != sources[peer])
            call_c(lane.reducer, (arithmetic_of(word), lane.sources, lane.size, lane.targets, 1, streamed, length))
            for sender in range(lane.size if releases else 0):
                release(sources[sender], 0 if sender == lane.rank else length)
        elif length > 0 and peer != lane.rank and releases:
            take(target, sources[peer], length, streams)
        elif length > 0 and peer != lane.rank:
            copy(target, sources[peer], length, streams)


@helper
def _keep_own(lane: Lane, offset: int, piece: int, streams: bool) -> None:
    """Copy a piece of what this rank sends to itself. The sizes may not have been compared yet."""
    into, out = span_of(lane, lane.rank, RECEIVED, lane.rank), span_of(lane, lane.rank, SENT, lane.rank)
    if offset < out.nbytes and into.address != out.address and into.nbytes == out.nbytes:
        copy(into.address + offset, out.address + offset, min(piece, out.nbytes - offset), streams)


@helper
def _exchange_in_place(lane: Lane, lanes: int, word: int, region: int, pushes: bool, streams: bool) -> None:
    """Copies go a piece at a time, so that a piece that is read several times is found in a cache."""
    stop = share_start(lane.longest, lane.index + 1, lanes)
    for offset in range(share_start(lane.longest, lane.index, lanes), stop, _IN_PLACE_PIECE):
        piece = min(stop - offset, _IN_PLACE_PIECE)
        if pushes:
            _push(lane, region, offset, piece, streams)
            continue
        for peer in range(lane.size):
            words_at(lane.sources)[peer] = _peers_span(lane, region, peer, SENT) + offset
        if kind_of(word) > _REDUCE_SCATTER:
            _keep_own(lane, offset, piece, streams)
        _collect(lane, word, offset, piece, streams, False)
    take_step(lane)  # nobody may touch a tensor that a peer is still at


@helper
def _push(lane: Lane, region: int, offset: int, piece: int, streams: bool) -> None:
    """Write a piece of this rank's input into every output. That reads each input once, and on the core that has it."""
    out = span_of(lane, lane.rank, SENT, lane.rank)
    source, length = out.address + offset, min(piece, out.nbytes - offset)
    for peer in range(lane.size):
        target = _peers_span(lane, region, peer, RECEIVED) + offset
        if length > 0 and target != source:
            copy(target, source, length, streams)


@helper
def _peers_span(lane: Lane, region: int, peer: int, side: int) -> int:
    """Where this process sees the span that the peer receives from it, or sends to it."""
    return span_of(lane, peer, side, lane.rank).address + region + header_at(flag(lane, peer, lane.step)).location
