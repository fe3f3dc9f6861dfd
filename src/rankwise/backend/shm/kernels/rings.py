"""A ring buffer of messages from one rank to another: an envelope, then the bytes, each padded to a cache line.

No kernel here sleeps. Each moves what it can and returns the bytes moved so far, which the next call takes as `moved`.

Each pair of ranks also has two bounce buffers. A medium message goes through one if its sender owns one. The receiver
then owns it, and so writes its reply to cache lines that it already holds. The ring's counters advance either way.
"""

from typing import Any

from rankwise.backend.shm.kernels.records import BOUNCES, ENVELOPE, LINE, P2P_STATE, RING_DATA, UNSTARTED
from rankwise.backend.shm.kernels.staging import STREAMED_BYTES, copy, copy_and_dirty
from rankwise.backend.shm.kernels.waiting import avoid_cpu, cpu_tag, spin_until, wake
from rankwise.ops.intrinsics import atomic_load, atomic_store, jitable, pointer_cast

p2p_at, _bounces_at, _envelope_at = map(pointer_cast, (P2P_STATE, BOUNCES, ENVELOPE))
_WRITTEN, _READ = 0, LINE
_ENVELOPE_BYTES = 64
_BOUNCES_BYTES = BOUNCES.itemsize
_MIN_BOUNCE_BYTES = 4 << 10
_CHUNK = 32 << 10  # the reader starts on one chunk while the writer copies the next


@jitable
def _ring_between(p2p: Any, sender: int, receiver: int) -> int:
    return p2p.rings + receiver * p2p.rank_stride + sender * p2p.ring_stride


@jitable
def fits(p2p_address: int, peer: int, nbytes: int) -> bool:
    """Whether one `push` would take the whole message."""
    p2p = p2p_at(p2p_address)
    base = _ring_between(p2p, p2p.rank, peer)
    return atomic_load(base + _WRITTEN) - atomic_load(base + _READ) + _ENVELOPE_BYTES + nbytes <= p2p.capacity


@jitable
def push(p2p_address: int, peer: int, tag: int, opcode: int, address: int, nbytes: int, moved: int) -> int:
    p2p = p2p_at(p2p_address)
    base, bounces = _ring_between(p2p, p2p.rank, peer), _bounces_at(p2p.bounces + peer * _BOUNCES_BYTES)
    written, room = atomic_load(base + _WRITTEN), 0
    while moved < nbytes:
        if room == 0:
            room = p2p.capacity - (written - atomic_load(base + _READ))
        if room == 0:
            break
        if moved == UNSTARTED:
            envelope = _envelope_at(base + RING_DATA + (written & p2p.capacity - 1))
            envelope.tag, envelope.opcode, envelope.nbytes, envelope.cpu = tag, opcode, nbytes, cpu_tag(p2p)
            bounces.sending = 0
            if _MIN_BOUNCE_BYTES <= nbytes <= p2p.bounce_bytes:
                bounces.sending, bounces.newer, bounces.older = bounces.newer, bounces.older, 0
            envelope.bounce = bounces.sending
            written, room, moved = written + _ENVELOPE_BYTES, room - _ENVELOPE_BYTES, 0
        position = written & p2p.capacity - 1
        length = min(nbytes - moved, room, p2p.capacity - position, _CHUNK if moved else _CHUNK // 4)
        target = p2p.rings + bounces.sending + moved if bounces.sending else base + RING_DATA + position
        copy(target, address + moved, length, False)
        moved += length
        written += length + 63 & -64
        room -= length + 63 & -64
        atomic_store(base + _WRITTEN, written)
        wake(p2p.futexes + peer * p2p.rank_stride)
    return moved


def peek(p2p_address: int, peer: int) -> tuple[int, int, int]:
    """The tag, opcode and size of the peer's next message. The size is -1 if there is none."""
    p2p = p2p_at(p2p_address)
    base = _ring_between(p2p, peer, p2p.rank)
    read = atomic_load(base + _READ)
    if atomic_load(base + _WRITTEN) == read:
        return 0, 0, -1
    envelope = _envelope_at(base + RING_DATA + (read & p2p.capacity - 1))
    return envelope.tag, envelope.opcode, envelope.nbytes


@jitable
def pull(
    p2p_address: int, peer: int, tag: int, opcode: int, address: int, nbytes: int, moved: int, spin_ns: int
) -> int:
    """Take bytes of the peer's next message, if it is the one described. Spins that long for each chunk."""
    p2p = p2p_at(p2p_address)
    base, bounces = _ring_between(p2p, peer, p2p.rank), _bounces_at(p2p.bounces + peer * _BOUNCES_BYTES)
    read, ready = atomic_load(base + _READ), 0
    while moved < nbytes:
        if ready == 0:
            if spin_ns:
                spin_until(base + _WRITTEN, read + 1, spin_ns)
            ready = atomic_load(base + _WRITTEN) - read
        if ready == 0:
            break
        if moved == UNSTARTED:
            envelope = _envelope_at(base + RING_DATA + (read & p2p.capacity - 1))
            if envelope.tag != tag or envelope.opcode != opcode or envelope.nbytes != nbytes:
                break
            if peer != p2p.rank:
                avoid_cpu(p2p, envelope.cpu)
            bounces.receiving = envelope.bounce
            read, ready, moved = read + _ENVELOPE_BYTES, ready - _ENVELOPE_BYTES, 0
        position = read & p2p.capacity - 1
        length = min(nbytes - moved, ready, p2p.capacity - position, _CHUNK)
        if bounces.receiving:
            copy(address + moved, p2p.rings + bounces.receiving + moved, length, False)
        else:
            copy_and_dirty(address + moved, base + RING_DATA + position, length, nbytes >= STREAMED_BYTES)
        moved += length
        if bounces.receiving and moved == nbytes:
            bounces.newer, bounces.older = bounces.receiving, bounces.newer
        read += length + 63 & -64
        ready -= length + 63 & -64
        atomic_store(base + _READ, read)
        wake(p2p.futexes + peer * p2p.rank_stride)
    return moved
