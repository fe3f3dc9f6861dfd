"""Where everything lies in the memory that the ranks of one group share on one host.

    first page    the `failed` flag, and a bell for each lane
    each rank     its status, its mail bell, a ring and a crate from each rank, and a desk for each lane
    a desk        two headers, its seat, the table of what the rank receives and sends, and three buffers of trays

A lane is an independent copy of the protocol, for one thread. All calls use lane 0, and large ones use the rest too.
"""

import ctypes

import numpy as np

from rankwise.backend.shm.files import SharedFile
from rankwise.backend.shm.kernels.records import LINE, PAGE, RING_DATA, SPAN, TABLES, round_up

MAX_LANES = 8
STATUS_BYTES = 4 * PAGE
_STAGING_BYTES = 9 << 19  # a rank
_RINGS_BYTES = 2 << 20  # a rank
_LARGEST_RING = 512 << 10


class Segment:
    def __init__(self, file: SharedFile, rank: int, size: int, lanes: int) -> None:
        import fcntl  # not at the top, so that a system without it can fall back

        self.rank, self.size, self.lanes = rank, size, lanes
        self.ring_capacity = min(_LARGEST_RING, 1 << (_RINGS_BYTES // size).bit_length() - 1)
        self.crate_bytes = self.ring_capacity // 2
        self.ring_stride = RING_DATA + self.ring_capacity + self.crate_bytes
        self.buffer_bytes = _STAGING_BYTES // (3 * lanes) // PAGE * PAGE
        self.buffers_offset = round_up(TABLES + 2 * size * SPAN.itemsize, PAGE)
        self._desk_bytes = self.buffers_offset + 3 * self.buffer_bytes
        self._desks_offset = round_up(STATUS_BYTES + LINE + size * self.ring_stride, PAGE)
        self.rank_bytes = self._desks_offset + lanes * self._desk_bytes

        start = PAGE + rank * self.rank_bytes
        self._file = file
        self._storage = file.map(PAGE + size * self.rank_bytes, range(start if rank else 0, start + self.rank_bytes))
        self.failed = self._storage.data_ptr()
        # The kernel drops this lock when the process dies, reaped or not, and a forked child does not inherit it.
        # Closing any descriptor of the file drops it too, so it is taken last.
        fcntl.lockf(file.descriptor, fcntl.LOCK_EX, 1, rank)

    def lane_bell(self, lane: int) -> int:
        return self.failed + LINE * (1 + lane)

    def status(self, rank: int) -> int:
        return self.failed + PAGE + rank * self.rank_bytes

    def mail_bell(self, rank: int) -> int:
        return self.status(rank) + STATUS_BYTES

    def ring(self, sender: int, receiver: int) -> int:
        return self.mail_bell(receiver) + LINE + sender * self.ring_stride

    def crate(self, sender: int, receiver: int) -> int:
        """The one that the sender starts with."""
        return self.ring(sender, receiver) + RING_DATA + self.ring_capacity

    def desk(self, rank: int, lane: int) -> int:
        return self.status(rank) + self._desks_offset + lane * self._desk_bytes

    def view(self, address: int, dtype: np.dtype, count: int = 1) -> np.ndarray:
        """An array over part of the segment. It does not keep the segment alive."""
        return np.frombuffer(memoryview((ctypes.c_char * (count * dtype.itemsize)).from_address(address)), dtype)

    def is_gone(self, rank: int) -> bool:
        import fcntl

        if rank == self.rank or self._file.descriptor < 0:
            return False
        try:
            fcntl.lockf(self._file.descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, rank)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def leave(self) -> None:
        """The mapping stays until this object goes, since another thread may still be in a kernel."""
        self._file.close()
