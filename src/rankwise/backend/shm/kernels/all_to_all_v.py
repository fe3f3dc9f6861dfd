"""Every collective but all-reduce, as an all-to-all-v: each rank sends a span to each rank and receives one from each.

Spans may be empty or unequal, and are listed in the rank's control block. A reduction combines what it receives instead
of copying it. Data moves through the staging buffers, a chunk a round, or directly between `rw.empty` tensors.
"""

from typing import Any

from rankwise.backend.opcodes import Kind, Pattern, arithmetic_of, kind_of, patterns, root_of
from rankwise.backend.shm.kernels.barriers import (
    ALL_IN_REGION,
    HEADERS_DIFFER,
    NONE_IN_REGION,
    Channel,
    barrier,
    control_block,
    exchange_headers,
    header_of,
    in_region,
    needs_all_channels,
    region_id,
    shard_start,
)
from rankwise.backend.shm.kernels.records import (
    FINISHED,
    HEADERS_ONLY,
    LISTED,
    MISMATCHED,
    NEEDS_ALL_CHANNELS,
    OVERLAPPING,
    SPAN,
    SPANS_OFFSET,
)
from rankwise.backend.shm.kernels.staging import (
    STREAMED_BYTES,
    common_slot,
    common_slot_bytes,
    copy,
    copy_and_dirty,
    copy_both,
    dirty_lines,
    finish_round,
    pair_slot,
)
from rankwise.ops.intrinsics import call_c, integers_at, jitable, pointer_cast

_ROOT, _SPLIT, _WHOLE_IF_ROOT = Pattern.ROOT.value, Pattern.SPLIT.value, Pattern.WHOLE_IF_ROOT.value
_REDUCE_SCATTER, _ALL_GATHER = Kind.REDUCE_SCATTER.value, Kind.ALL_GATHER.value
_BROADCAST, _SCATTER = Kind.BROADCAST.value, Kind.SCATTER.value
_IN_PLACE_CHUNK = 256 << 10
_FIRST_ONE_WAY_CHUNK = 32 << 10  # small, since receivers idle until it arrives
RECEIVED, SENT = 0, 1  # the two sides of a span table
_span_at = pointer_cast(SPAN)


@jitable
def all_to_all_v(
    channel: Channel,
    active_channels: int,
    opcode: int,
    output: int,
    output_bytes: int,
    input: int,
    input_bytes: int,
    region: int,
) -> int:
    kind = kind_of(opcode)
    receiving, sending = patterns(kind)
    _set_spans(channel, RECEIVED, receiving, root_of(opcode), output, output_bytes)
    _set_spans(channel, SENT, sending, root_of(opcode), input, input_bytes)
    moves_data = region != HEADERS_ONLY
    if moves_data and _overlapping(channel, kind <= _REDUCE_SCATTER):
        return OVERLAPPING
    checksum, longest = _summarize_spans(channel)
    # An all-gather into a region pushes: ranks write to their peers' outputs. Other calls read their peers' inputs.
    pushes = kind == _ALL_GATHER and _all_in_region(channel, RECEIVED, region)
    region = region if pushes or _all_in_region(channel, SENT, region) else 0
    identity = -region_id(region) if pushes else region_id(region)

    streams = output_bytes + input_bytes >= STREAMED_BYTES
    room = common_slot_bytes(channel) if _same_for_all(kind) else channel.slot_bytes
    chunk = min(room, _FIRST_ONE_WAY_CHUNK) if _one_way(kind) else room
    if moves_data and not region:  # staging the first chunk before the headers are compared saves a barrier
        _send(channel, kind, channel.index * chunk, chunk, streams)
    nbytes = output_bytes if kind == _SCATTER else input_bytes
    agreement = exchange_headers(channel, opcode, nbytes, checksum, longest, identity, -region)
    if agreement == HEADERS_DIFFER:
        return MISMATCHED
    if not moves_data:
        return FINISHED
    if needs_all_channels(channel, active_channels):
        return NEEDS_ALL_CHANNELS
    channel.streamed_calls += streams
    if agreement == ALL_IN_REGION:
        _in_place(channel, active_channels, opcode, region, pushes, streams)
        return FINISHED

    done = 0  # bytes of each span, by all channels together
    for _ in range(channel.longest):  # Numba cannot type this as a while loop
        offset = done + channel.index * chunk
        if offset >= channel.longest:
            break
        if done == 0 and agreement == NONE_IN_REGION:
            channel.round += 1
        else:
            _send(channel, kind, offset, chunk, streams)
            finish_round(channel)
        _receive(channel, opcode, offset, chunk, streams)
        done += active_channels * chunk
        chunk = min(room, max(chunk, done // 2 & -64))
    return FINISHED


@jitable
def _same_for_all(kind: int) -> bool:
    """Whether a rank sends the same bytes to every peer, so that it stages them once."""
    return _REDUCE_SCATTER < kind <= _BROADCAST


@jitable
def _one_way(kind: int) -> bool:
    """Whether data moves only to or from a root. Then readers never write a slot, and swapping slots does not help."""
    receiving, sending = patterns(kind)
    return receiving == _ROOT or sending == _ROOT


@jitable
def _send(channel: Channel, kind: int, offset: int, chunk: int, streams: bool) -> None:
    """Stage a chunk of every sent span. The span for this rank itself goes straight to the output."""
    round = channel.round + 1
    if channel.size == 1 or not _same_for_all(kind):
        if kind > _REDUCE_SCATTER and kind != _SCATTER:
            _copy_to_self(channel, offset, chunk, streams)
        for peer in range(channel.size):
            out = own_span(channel, SENT, peer)
            if peer != channel.rank and offset < out.nbytes:
                slot = pair_slot(channel, channel.rank, peer, round)
                copy(slot, out.address + offset, min(chunk, out.nbytes - offset), False)
        return
    into, out = own_span(channel, RECEIVED, channel.rank), own_span(channel, SENT, channel.rank)
    slot = common_slot(channel, channel.rank, round)
    source, length = out.address + offset, min(chunk, out.nbytes - offset)
    if length > 0 and into.address != out.address and into.nbytes == out.nbytes:
        copy_both(into.address + offset, source, slot, source, length, streams)
    elif length > 0:  # several readers cannot dirty a slot, so a broadcast to them streams
        copy(slot, source, length, kind == _BROADCAST and channel.size > 2)


@jitable
def _receive(channel: Channel, opcode: int, offset: int, chunk: int, streams: bool) -> None:
    kind, slots = kind_of(opcode), integers_at(channel.sources)
    common, round = _same_for_all(kind), channel.round
    for peer in range(channel.size):
        slots[peer] = common_slot(channel, peer, round) if common else pair_slot(channel, peer, channel.rank, round)
    if kind == _SCATTER:  # after the barrier, so that the peers do not wait for this copy
        _copy_to_self(channel, offset, chunk, streams)
    _reduce_or_copy(channel, opcode, offset, chunk, streams, _one_way(kind) and (channel.size == 2 or not common))


@jitable
def _reduce_or_copy(channel: Channel, opcode: int, offset: int, chunk: int, streams: bool, dirties: bool) -> None:
    """Reduce a chunk of every received span, or copy those of the peers, from the addresses in `channel.sources`."""
    sources = integers_at(channel.sources)
    sources[channel.rank] = own_span(channel, SENT, channel.rank).address + offset
    reduces, arithmetic = kind_of(opcode) <= _REDUCE_SCATTER, arithmetic_of(opcode)
    for distance in range(1 if reduces else channel.size):
        peer = (channel.rank + distance) % channel.size
        into = own_span(channel, RECEIVED, peer)
        target, length = into.address + offset, min(chunk, into.nbytes - offset)
        if length > 0 and reduces:
            integers_at(channel.targets)[0] = target
            streamed = int(streams and target & 63 == 0 and target != sources[peer])
            call_c(channel.reduce, arithmetic, channel.sources, channel.size, channel.targets, 1, streamed, length)
            for sender in range(channel.size if dirties else 0):
                dirty_lines(sources[sender], 0 if sender == channel.rank else length)
        elif length > 0 and peer != channel.rank and dirties:
            copy_and_dirty(target, sources[peer], length, streams)
        elif length > 0 and peer != channel.rank:
            copy(target, sources[peer], length, streams)


@jitable
def _copy_to_self(channel: Channel, offset: int, chunk: int, streams: bool) -> None:
    """Copy a chunk of what this rank sends to itself. The sizes may not have been compared yet."""
    into, out = own_span(channel, RECEIVED, channel.rank), own_span(channel, SENT, channel.rank)
    if offset < out.nbytes and into.address != out.address and into.nbytes == out.nbytes:
        copy(into.address + offset, out.address + offset, min(chunk, out.nbytes - offset), streams)


@jitable
def _in_place(channel: Channel, active_channels: int, opcode: int, region: int, pushes: bool, streams: bool) -> None:
    """Copy in chunks, so that a chunk that is read several times stays in cache."""
    stop = shard_start(channel.longest, channel.index + 1, active_channels)
    for offset in range(shard_start(channel.longest, channel.index, active_channels), stop, _IN_PLACE_CHUNK):
        chunk = min(stop - offset, _IN_PLACE_CHUNK)
        if pushes:
            _push(channel, region, offset, chunk, streams)
            continue
        for peer in range(channel.size):
            integers_at(channel.sources)[peer] = _peers_span(channel, region, peer, SENT) + offset
        if kind_of(opcode) > _REDUCE_SCATTER:
            _copy_to_self(channel, offset, chunk, streams)
        _reduce_or_copy(channel, opcode, offset, chunk, streams, False)
    barrier(channel)  # no rank may return while a peer still uses its tensor


@jitable
def _push(channel: Channel, region: int, offset: int, chunk: int, streams: bool) -> None:
    """Write a chunk of this rank's input into every output. That reads each input once, and on the core that has it."""
    out = own_span(channel, SENT, channel.rank)
    source, length = out.address + offset, min(chunk, out.nbytes - offset)
    for peer in range(channel.size):
        target = _peers_span(channel, region, peer, RECEIVED) + offset
        if length > 0 and target != source:
            copy(target, source, length, streams)


@jitable
def _peers_span(channel: Channel, region: int, peer: int, side: int) -> int:
    """This process's address of the span that the peer receives from this rank, or sends to it."""
    return _span(channel, peer, side, channel.rank).address + region + header_of(channel, peer, channel.phase).location


@jitable
def _span(channel: Channel, owner: int, side: int, peer: int) -> Any:
    return _span_at(control_block(channel, owner) + SPANS_OFFSET + (side * channel.size + peer) * 16)


@jitable
def own_span(channel: Channel, side: int, peer: int) -> Any:
    return _span(channel, channel.rank, side, peer)


@jitable
def _set_spans(channel: Channel, side: int, pattern: int, root: int, address: int, nbytes: int) -> None:
    """Fill one side of this rank's span table from a flat tensor."""
    if address == LISTED:
        return
    part = nbytes // channel.size if pattern == _SPLIT else nbytes
    for peer in range(channel.size):
        span = own_span(channel, side, peer)
        idle = (pattern == _ROOT and peer != root) or (pattern == _WHOLE_IF_ROOT and channel.rank != root)
        span.address = address + peer * part if pattern == _SPLIT else address
        span.nbytes = 0 if idle else part


@jitable
def _overlapping(channel: Channel, reduces: bool) -> bool:
    """Whether a receive might overwrite bytes not yet sent. This rank's own part may stay where it is."""
    stays = own_span(channel, RECEIVED, channel.rank).address == own_span(channel, SENT, channel.rank).address
    for sender in range(1 if reduces else channel.size):
        into = own_span(channel, RECEIVED, sender)
        for receiver in range(channel.size):
            out = own_span(channel, SENT, receiver)
            harmless = stays and channel.rank == (receiver if reduces else sender)
            start, stop = max(into.address, out.address), min(into.address + into.nbytes, out.address + out.nbytes)
            if start < stop and not harmless:
                return True
    return False


@jitable
def _summarize_spans(channel: Channel) -> tuple[int, int]:
    """This rank's checksum (see `records.HEADER`), and the bytes in the longest span that it sends."""
    checksum, longest = 0, 0
    for peer in range(channel.size):
        into, out = own_span(channel, RECEIVED, peer), own_span(channel, SENT, peer)
        checksum += _hash_transfer(channel.rank, peer, out.nbytes) - _hash_transfer(peer, channel.rank, into.nbytes)
        longest = max(longest, out.nbytes)
    return checksum, longest


@jitable
def _all_in_region(channel: Channel, side: int, region: int) -> bool:
    inside = region > 0
    for peer in range(channel.size):
        span = own_span(channel, side, peer)
        inside &= span.nbytes == 0 or in_region(region, span.address, span.nbytes)
    return inside


@jitable
def _hash_transfer(sender: int, receiver: int, nbytes: int) -> int:
    mixed = (nbytes + ((sender << 20) + receiver) * 0x1E3779B97F4A7C15) * 0x3F58476D1CE4E5B9
    return (mixed ^ (mixed >> 31 & 0x1FFFFFFFF)) * 0x14D049BB133111EB >> 12  # small enough that sums cannot overflow
