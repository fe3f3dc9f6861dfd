"""A stream of messages from one rank to another: an envelope, then the bytes, each padded to a cache line.

None of these sleeps. Each moves what it can and returns how far it has got, and the next call goes on from there.

Each pair of ranks also has two crates, which change hands as trays do. A message that fits travels in a crate if its
sender has one, and the receiver keeps the crate for a reply. The ring's counters advance just the same.
"""

from typing import Any

from rankwise.backend.shm.kernels.copies import STREAMED_BYTES, copy, take
from rankwise.backend.shm.kernels.futex import ring, spin_until
from rankwise.backend.shm.kernels.intrinsics import crates_at, envelope_at, helper, load, mail_at, store
from rankwise.backend.shm.kernels.records import CRATES, LINE, RING_DATA, UNSTARTED
from rankwise.backend.shm.kernels.seats import move_apart, seat

_WRITTEN, _READ = 0, LINE
_ENVELOPE_BYTES = 64
_CRATES_BYTES = CRATES.itemsize
_LEAST_CRATED = 4 << 10
_PIECE = 32 << 10  # the reader starts on one piece while the writer copies the next


@helper
def _ring_between(mail: Any, sender: int, receiver: int) -> int:
    return mail.rings + receiver * mail.rank_stride + sender * mail.ring_stride


@helper
def fits(mail_address: int, peer: int, nbytes: int) -> bool:
    """Whether one `push` would take the whole message."""
    mail = mail_at(mail_address)
    base = _ring_between(mail, mail.rank, peer)
    return load(base + _WRITTEN) - load(base + _READ) + _ENVELOPE_BYTES + nbytes <= mail.capacity


@helper
def push(mail_address: int, peer: int, tag: int, word: int, address: int, nbytes: int, moved: int) -> int:
    mail = mail_at(mail_address)
    base, crates = _ring_between(mail, mail.rank, peer), crates_at(mail.crates + peer * _CRATES_BYTES)
    written, room = load(base + _WRITTEN), 0
    while moved < nbytes:
        if room == 0:
            room = mail.capacity - (written - load(base + _READ))
        if room == 0:
            break
        if moved == UNSTARTED:
            envelope = envelope_at(base + RING_DATA + (written & mail.capacity - 1))
            envelope.tag, envelope.word, envelope.nbytes, envelope.seat = tag, word, nbytes, seat(mail)
            crates.filling = 0
            if _LEAST_CRATED <= nbytes <= mail.crate_bytes:
                crates.filling, crates.newer, crates.older = crates.newer, crates.older, 0
            envelope.crate = crates.filling
            written, room, moved = written + _ENVELOPE_BYTES, room - _ENVELOPE_BYTES, 0
        position = written & mail.capacity - 1
        length = min(nbytes - moved, room, mail.capacity - position, _PIECE if moved else _PIECE // 4)
        target = mail.rings + crates.filling + moved if crates.filling else base + RING_DATA + position
        copy(target, address + moved, length, False)
        moved += length
        written += length + 63 & -64
        room -= length + 63 & -64
        store(base + _WRITTEN, written)
        ring(mail.bells + peer * mail.rank_stride)
    return moved


def peek(mail_address: int, peer: int) -> tuple[int, int, int]:
    """The tag, word and size of the peer's next message. The size is -1 if there is none."""
    mail = mail_at(mail_address)
    base = _ring_between(mail, peer, mail.rank)
    read = load(base + _READ)
    if load(base + _WRITTEN) == read:
        return 0, 0, -1
    envelope = envelope_at(base + RING_DATA + (read & mail.capacity - 1))
    return envelope.tag, envelope.word, envelope.nbytes


@helper
def pull(mail_address: int, peer: int, tag: int, word: int, address: int, nbytes: int, moved: int, spin_ns: int) -> int:
    """Take bytes of the peer's next message, if it is the one described. Spins that long for each piece."""
    mail = mail_at(mail_address)
    base, crates = _ring_between(mail, peer, mail.rank), crates_at(mail.crates + peer * _CRATES_BYTES)
    read, ready = load(base + _READ), 0
    while moved < nbytes:
        if ready == 0:
            if spin_ns:
                spin_until(base + _WRITTEN, read + 1, spin_ns)
            ready = load(base + _WRITTEN) - read
        if ready == 0:
            break
        if moved == UNSTARTED:
            envelope = envelope_at(base + RING_DATA + (read & mail.capacity - 1))
            if envelope.tag != tag or envelope.word != word or envelope.nbytes != nbytes:
                break
            if peer != mail.rank:
                move_apart(mail, envelope.seat)
            crates.emptying = envelope.crate
            read, ready, moved = read + _ENVELOPE_BYTES, ready - _ENVELOPE_BYTES, 0
        position = read & mail.capacity - 1
        length = min(nbytes - moved, ready, mail.capacity - position, _PIECE)
        if crates.emptying:
            copy(address + moved, mail.rings + crates.emptying + moved, length, False)
        else:
            take(address + moved, base + RING_DATA + position, length, nbytes >= STREAMED_BYTES)
        moved += length
        if crates.emptying and moved == nbytes:
            crates.newer, crates.older = crates.emptying, crates.newer
        read += length + 63 & -64
        ready -= length + 63 & -64
        store(base + _READ, read)
        ring(mail.bells + peer * mail.rank_stride)
    return moved
