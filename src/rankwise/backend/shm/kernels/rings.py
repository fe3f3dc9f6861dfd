"""A ring buffer of messages from one rank to another. A message is sent as one or more fragments: an envelope, then the
bytes, each padded to a cache line.

No kernel here sleeps. Each moves what it can and returns the bytes moved so far, which the next call takes as `moved`.

Each pair of ranks also has two bounce buffers. A fragment goes through one if its sender owns one. The receiver then
owns it, and writes its own next fragment to cache lines that it already holds. The ring's counters advance either way.
"""

from typing import Any

from rankwise.backend.shm.kernels.records import ENVELOPE, LINE, P2P_STATE, PEER_STATE, RING_DATA, UNSTARTED
from rankwise.backend.shm.kernels.staging import STREAMED_BYTES, copy, copy_and_dirty, copy_both
from rankwise.backend.shm.kernels.waiting import avoid_cpu, cpu_tag, now_ns, spin_until, wake
from rankwise.ops.intrinsics import atomic_load, atomic_store, jitable, pause, pointer_cast

p2p_at, _peer_state_at, _envelope_at = map(pointer_cast, (P2P_STATE, PEER_STATE, ENVELOPE))
_WRITTEN, _READ = 0, LINE
_ENVELOPE_BYTES = 64
_PEER_STATE_BYTES = PEER_STATE.itemsize
_MIN_BOUNCE_BYTES = 4 << 10
_CHUNK = 32 << 10  # the reader starts on one chunk while the writer copies the next


@jitable
def _ring_between(p2p: Any, sender: int, receiver: int) -> int:
    return p2p.rings + receiver * p2p.rank_stride + sender * p2p.ring_stride


@jitable
def _peer_state(p2p: Any, peer: int) -> Any:
    return _peer_state_at(p2p.peers + peer * _PEER_STATE_BYTES)


@jitable
def _room(p2p: Any, peer: int, wanted: int) -> int:
    """The free bytes in the ring to the peer. Reading its counter is a cache miss, so an old value serves if it can."""
    state = _peer_state(p2p, peer)
    if p2p.capacity - (state.written - state.seen_read) < wanted:
        state.seen_read = atomic_load(_ring_between(p2p, p2p.rank, peer) + _READ)
    return p2p.capacity - (state.written - state.seen_read)


@jitable
def fits(p2p_address: int, peer: int, nbytes: int) -> bool:
    """Whether one `push` would take the whole message."""
    p2p = p2p_at(p2p_address)
    wanted = nbytes + _ENVELOPE_BYTES * (1 + nbytes // p2p.bounce_bytes)
    return _room(p2p, peer, wanted) >= wanted


@jitable
def push(p2p_address: int, peer: int, tag: int, opcode: int, address: int, nbytes: int, moved: int) -> int:
    p2p = p2p_at(p2p_address)
    while moved < nbytes and _room(p2p, peer, _CHUNK) > 0:
        moved = _push_chunk(p2p, peer, tag, opcode, address, nbytes, moved)
    return moved


@jitable
def _push_chunk(p2p: Any, peer: int, tag: int, opcode: int, address: int, nbytes: int, moved: int) -> int:
    """The ring must have some room."""
    base, state = _ring_between(p2p, p2p.rank, peer), _peer_state(p2p, peer)
    if moved == UNSTARTED or moved == state.send_stop:
        moved = max(moved, 0)
        state.send_stop, state.sending = min(nbytes, moved + p2p.bounce_bytes), 0
        if state.send_stop - moved >= _MIN_BOUNCE_BYTES:
            state.sending, state.newer, state.older = state.newer, state.older, 0
        envelope = _envelope_at(base + RING_DATA + (state.written & p2p.capacity - 1))
        envelope.tag, envelope.opcode, envelope.nbytes, envelope.cpu = tag, opcode, nbytes, cpu_tag(p2p)
        envelope.bounce = state.sending
        state.written += _ENVELOPE_BYTES
    position = state.written & p2p.capacity - 1
    chunk = _CHUNK if moved else _CHUNK // 4
    length = min(state.send_stop - moved, _room(p2p, peer, 0), p2p.capacity - position, chunk)
    target = p2p.rings + state.sending + moved % p2p.bounce_bytes if state.sending else base + RING_DATA + position
    copy(target, address + moved, length, False)
    state.written += length + 63 & -64
    atomic_store(base + _WRITTEN, state.written)
    wake(p2p.futexes + peer * p2p.rank_stride)
    return moved + length


@jitable
def _ready(p2p: Any, peer: int, wanted: int) -> int:
    """The unread bytes in the ring from the peer. As in `_room`, an old value serves if it can."""
    state = _peer_state(p2p, peer)
    if state.seen_written - state.read < wanted:
        state.seen_written = atomic_load(_ring_between(p2p, peer, p2p.rank) + _WRITTEN)
    return state.seen_written - state.read


@jitable
def _next_envelope(p2p: Any, peer: int) -> Any:
    position = _peer_state(p2p, peer).read & p2p.capacity - 1
    return _envelope_at(_ring_between(p2p, peer, p2p.rank) + RING_DATA + position)


def peek(p2p_address: int, peer: int) -> tuple[int, int, int]:
    """The tag, opcode and size of the peer's next message. The size is -1 if there is none."""
    p2p = p2p_at(p2p_address)
    if not _ready(p2p, peer, 1):
        return 0, 0, -1
    envelope = _next_envelope(p2p, peer)
    return envelope.tag, envelope.opcode, envelope.nbytes


@jitable
def pull(
    p2p_address: int, peer: int, tag: int, opcode: int, address: int, nbytes: int, moved: int, spin_ns: int
) -> int:
    """Take bytes of the peer's next message, if it is the one described. Spins that long for each chunk."""
    p2p = p2p_at(p2p_address)
    while moved < nbytes:
        if spin_ns and not _ready(p2p, peer, 1):
            spin_until(_ring_between(p2p, peer, p2p.rank) + _WRITTEN, _peer_state(p2p, peer).read + 1, spin_ns)
        if not _ready(p2p, peer, 1):
            break
        if moved == UNSTARTED:
            envelope = _next_envelope(p2p, peer)
            if envelope.tag != tag or envelope.opcode != opcode or envelope.nbytes != nbytes:
                break
            if peer != p2p.rank:
                avoid_cpu(p2p, envelope.cpu)
        moved = _pull_chunk(p2p, peer, address, nbytes, moved)
    return moved


@jitable
def _pull_chunk(p2p: Any, peer: int, address: int, nbytes: int, moved: int) -> int:
    """Some bytes must be ready."""
    base, state = _ring_between(p2p, peer, p2p.rank), _peer_state(p2p, peer)
    if moved == UNSTARTED or moved == state.receive_stop:
        moved = max(moved, 0)
        state.receive_stop, state.receiving = min(nbytes, moved + p2p.bounce_bytes), _next_envelope(p2p, peer).bounce
        state.read += _ENVELOPE_BYTES
    position, streams = state.read & p2p.capacity - 1, nbytes >= STREAMED_BYTES
    length = min(state.receive_stop - moved, _ready(p2p, peer, 0), p2p.capacity - position, _CHUNK)
    if state.receiving:
        copy(address + moved, p2p.rings + state.receiving + moved % p2p.bounce_bytes, length, streams)
    else:
        copy_and_dirty(address + moved, base + RING_DATA + position, length, streams)
    if state.receiving and moved + length == state.receive_stop:
        state.newer, state.older = state.receiving, state.newer
    state.read += length + 63 & -64
    atomic_store(base + _READ, state.read)
    wake(p2p.futexes + peer * p2p.rank_stride)
    return moved + length


def exchange(
    p2p_address: int,
    peer: int,
    tag: int,
    opcode: int,
    source: int,
    source_bytes: int,
    sent: int,
    target: int,
    target_bytes: int,
    received: int,
    spin_ns: int,
) -> tuple[int, int]:
    """Push to a peer while pulling a message that it has begun, until either ends or nothing moves for `spin_ns`.

    Each fragment waits for a bounce buffer, which the peer's own fragments bring back, instead of using the ring.
    """
    p2p = p2p_at(p2p_address)
    state, whole, deadline = _peer_state(p2p, peer), p2p.bounce_bytes, 0
    while sent < source_bytes and received < target_bytes:
        has_room, has_data = _room(p2p, peer, _CHUNK) > 0, _ready(p2p, peer, _ENVELOPE_BYTES + whole) > 0
        can_push = has_room and (state.newer != 0 or (sent != UNSTARTED and sent != state.send_stop))
        at_whole_fragments = sent == state.send_stop and received == state.receive_stop
        at_whole_fragments &= min(source_bytes - sent, target_bytes - received) >= whole
        swaps = at_whole_fragments and has_room and has_data and _next_envelope(p2p, peer).bounce != 0
        if can_push:
            sent, deadline = _push_chunk(p2p, peer, tag, opcode, source, source_bytes, sent), 0
        elif has_data and not swaps:
            received, deadline = _pull_chunk(p2p, peer, target, target_bytes, received), 0
        elif swaps and _ready(p2p, peer, 0) >= _ENVELOPE_BYTES + whole:
            _swap_fragments(p2p, peer, source + sent, target + received, target_bytes >= STREAMED_BYTES)
            sent, received, deadline = sent + whole, received + whole, 0
        else:
            deadline = deadline or now_ns() + spin_ns
            if now_ns() >= deadline:
                break
            pause()
    return sent, received


@jitable
def _swap_fragments(p2p: Any, peer: int, source: int, target: int, streams: bool) -> None:
    """Empty the bounce buffer of the peer's next fragment and refill it with this rank's, in one pass.

    Only the envelope needs room in the ring, so the room may be negative afterwards.
    """
    state, bounce = _peer_state(p2p, peer), _next_envelope(p2p, peer).bounce
    copy_both(target, p2p.rings + bounce, p2p.rings + bounce, source, p2p.bounce_bytes, streams)
    outgoing = _ring_between(p2p, p2p.rank, peer)
    _envelope_at(outgoing + RING_DATA + (state.written & p2p.capacity - 1)).bounce = bounce
    state.send_stop += p2p.bounce_bytes
    state.receive_stop += p2p.bounce_bytes
    state.written += _ENVELOPE_BYTES + p2p.bounce_bytes
    state.read += _ENVELOPE_BYTES + p2p.bounce_bytes
    atomic_store(outgoing + _WRITTEN, state.written)
    atomic_store(_ring_between(p2p, peer, p2p.rank) + _READ, state.read)
    wake(p2p.futexes + peer * p2p.rank_stride)
