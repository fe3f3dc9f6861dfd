"""The layout of the segment: the memory that the ranks of one group share on one host.

    first page        the `failed` flag, and a futex for each channel
    each rank         its status and its P2P futex; a ring and a bounce buffer from each rank; then, for each
                      channel, a control block and three staging buffers
    a control block   two headers, the CPU that the rank last ran on, and the spans that it receives and sends

A channel is an independent copy of the protocol, run by one thread. Calls use channel 0; large ones use them all.
"""

import ctypes

import numpy as np

from rankwise.backend.shm.files import SharedFile
from rankwise.backend.shm.kernels.records import LINE, PAGE, RING_DATA, SPAN, SPANS_OFFSET, round_up

MAX_CHANNELS = 8
STATUS_BYTES = 4 * PAGE
_STAGING_BYTES = 9 << 19  # for each rank
_RINGS_BYTES = 2 << 20  # for each rank
_LARGEST_RING = 512 << 10


class Segment:
    def __init__(self, file: SharedFile, rank: int, size: int, channels: int) -> None:
        import fcntl  # not at the top, so that a system without it can fall back

        self.rank, self.size, self.channels = rank, size, channels
        self.ring_capacity = min(_LARGEST_RING, 1 << (_RINGS_BYTES // size).bit_length() - 1)
        self.bounce_bytes = self.ring_capacity // 2
        self.ring_stride = RING_DATA + self.ring_capacity + self.bounce_bytes
        self.buffer_bytes = _STAGING_BYTES // (3 * channels) // PAGE * PAGE
        self.buffers_offset = round_up(SPANS_OFFSET + 2 * size * SPAN.itemsize, PAGE)
        self._channel_bytes = self.buffers_offset + 3 * self.buffer_bytes
        self._channels_offset = round_up(STATUS_BYTES + LINE + size * self.ring_stride, PAGE)
        self.rank_bytes = self._channels_offset + channels * self._channel_bytes

        start = PAGE + rank * self.rank_bytes
        self._file = file
        self._storage = file.map(PAGE + size * self.rank_bytes, range(start if rank else 0, start + self.rank_bytes))
        self.failed = self._storage.data_ptr()
        # The kernel drops this lock when the process dies, reaped or not, and a forked child does not inherit it.
        # Closing any descriptor of the file drops it too, so it is taken last.
        fcntl.lockf(file.descriptor, fcntl.LOCK_EX, 1, rank)

    def channel_futex(self, channel: int) -> int:
        return self.failed + LINE * (1 + channel)

    def status(self, rank: int) -> int:
        return self.failed + PAGE + rank * self.rank_bytes

    def p2p_futex(self, rank: int) -> int:
        return self.status(rank) + STATUS_BYTES

    def ring(self, sender: int, receiver: int) -> int:
        return self.p2p_futex(receiver) + LINE + sender * self.ring_stride

    def bounce(self, sender: int, receiver: int) -> int:
        """The bounce buffer that the sender owns at first."""
        return self.ring(sender, receiver) + RING_DATA + self.ring_capacity

    def control_block(self, rank: int, channel: int) -> int:
        return self.status(rank) + self._channels_offset + channel * self._channel_bytes

    def spans(self, rank: int, channel: int) -> np.ndarray:
        return self.view(self.control_block(rank, channel) + SPANS_OFFSET, SPAN, 2 * self.size)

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
