"""A stream of messages from one rank to another: an envelope, then the bytes, each padded to a cache line.

None of these sleeps. Each moves what it can and returns how far it has got, and the next call goes on from there.
"""

from typing import Any

from rankwise.backend.kernels.bells import ring, spin_until
from rankwise.backend.kernels.copies import STREAMED_BYTES, copy, take
from rankwise.backend.kernels.intrinsics import envelope_at, helper, load, mail_at, store
from rankwise.backend.kernels.records import LINE, RING_DATA, UNSTARTED
from rankwise.backend.kernels.seats import move_apart, seat

_WRITTEN, _READ = 0, LINE
_ENVELOPE_BYTES = 64
_PIECE = 32 << 10  # the reader starts on one piece while the writer copies the next


@helper
def _ring_between(mail: Any, sender: int, receiver: int) -> int:
    return mail.rings + receiver * mail.rank_stride + sender * (RING_DATA + mail.capacity)


def push(mail_address: int, peer: int, tag: int, word: int, address: int, nbytes: int, moved: int) -> int:
    mail = mail_at(mail_address)
    base = _ring_between(mail, mail.rank, peer)
    written, room = load(base + _WRITTEN), 0
    while moved < nbytes:
        if room == 0:
            room = mail.capacity - (written - load(base + _READ))
        if room == 0:
            break
        if moved == UNSTARTED:
            envelope = envelope_at(base + RING_DATA + (written & mail.capacity - 1))
            envelope.tag, envelope.word, envelope.nbytes, envelope.seat = tag, word, nbytes, seat(mail)
            written, room, moved = written + _ENVELOPE_BYTES, room - _ENVELOPE_BYTES, 0
        position = written & mail.capacity - 1
        length = min(nbytes - moved, room, mail.capacity - position, _PIECE if moved else _PIECE // 4)
        copy(base + RING_DATA + position, address + moved, length, False)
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


def pull(mail_address: int, peer: int, tag: int, word: int, address: int, nbytes: int, moved: int, spin_ns: int) -> int:
    """Take bytes of the peer's next message, if it is the one described. Spins that long for each piece."""
    mail = mail_at(mail_address)
    base = _ring_between(mail, peer, mail.rank)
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
            move_apart(mail, envelope.seat)
            read, ready, moved = read + _ENVELOPE_BYTES, ready - _ENVELOPE_BYTES, 0
        position = read & mail.capacity - 1
        length = min(nbytes - moved, ready, mail.capacity - position, _PIECE)
        take(address + moved, base + RING_DATA + position, length, nbytes >= STREAMED_BYTES)
        moved += length
        read += length + 63 & -64
        ready -= length + 63 & -64
        store(base + _READ, read)
        ring(mail.bells + peer * mail.rank_stride)
    return moved
