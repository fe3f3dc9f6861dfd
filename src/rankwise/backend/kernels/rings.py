"""A stream of messages from one rank to another: an envelope, then the bytes, each padded to a cache line.

None of these waits. Each moves what it can and returns how far it has got, and the next call goes on from there.
"""

from typing import Any

from rankwise.backend.kernels.bells import ring
from rankwise.backend.kernels.intrinsics import copy, envelope_at, helper, load, mail_at, store
from rankwise.backend.kernels.records import LINE, RING_DATA, UNSTARTED

_WRITTEN, _READ = 0, LINE
_ENVELOPE_BYTES = 64
_PIECE = 32 << 10  # the reader starts on one piece while the writer copies the next


@helper
def _ring_between(mail: Any, sender: int, receiver: int) -> int:
    return mail.rings + receiver * mail.rank_stride + sender * (RING_DATA + mail.capacity)


def push(mail_address: int, peer: int, tag: int, word: int, address: int, nbytes: int, moved: int) -> int:
    mail = mail_at(mail_address)
    base = _ring_between(mail, mail.rank, peer)
    written = load(base + _WRITTEN)
    while moved < nbytes:
        room = mail.capacity - (written - load(base + _READ))
        if room == 0:
            break
        if moved == UNSTARTED:
            envelope = envelope_at(base + RING_DATA + (written & mail.capacity - 1))
            envelope.tag, envelope.word, envelope.nbytes = tag, word, nbytes
            written, room, moved = written + _ENVELOPE_BYTES, room - _ENVELOPE_BYTES, 0
        position = written & mail.capacity - 1
        length = min(nbytes - moved, room, mail.capacity - position, _PIECE)
        copy(base + RING_DATA + position, address + moved, length)
        moved += length
        written += length + 63 & -64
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


def pull(mail_address: int, peer: int, address: int, nbytes: int, moved: int) -> int:
    """Take bytes of the message that `peek` has shown."""
    mail = mail_at(mail_address)
    base = _ring_between(mail, peer, mail.rank)
    read = load(base + _READ)
    while moved < nbytes:
        ready = load(base + _WRITTEN) - read
        if ready == 0:
            break
        if moved == UNSTARTED:
            read, ready, moved = read + _ENVELOPE_BYTES, ready - _ENVELOPE_BYTES, 0
        position = read & mail.capacity - 1
        length = min(nbytes - moved, ready, mail.capacity - position, _PIECE)
        copy(address + moved, base + RING_DATA + position, length)
        moved += length
        read += length + 63 & -64
        store(base + _READ, read)
        ring(mail.bells + peer * mail.rank_stride)
    return moved
