"""The segment, which the ranks of one group share on one host: its layout, and the ranks' status in it.

    first page        the `failed` flag, and a futex for each channel
    each rank         its status and its P2P futex; a ring and a bounce buffer from each rank; then, for each
                      channel, a control block and three staging buffers
    a control block   two headers, the CPU that the rank last ran on, and the spans that it receives and sends

A channel is an independent copy of the protocol, run by one thread. Calls use channel 0; large ones use them all.
"""

import ctypes
from collections.abc import Callable, Iterable

import numpy as np

from rankwise.backend.errors import CollectiveError
from rankwise.backend.headers import Header
from rankwise.backend.shm.files import SharedFile
from rankwise.backend.shm.kernels.records import HEADER, LINE, PAGE, RING_DATA, SPAN, SPANS_OFFSET, round_up
from rankwise.backend.watchdog import PeerStatus, Watchdog

MAX_CHANNELS = 8
STATUS_BYTES = 4 * PAGE
_STAGING_BYTES = 9 << 19  # for each rank
_RINGS_BYTES = 2 << 20  # for each rank
_LARGEST_RING = 512 << 10
_STATUS = np.dtype([("leaving", "i8"), ("published", "i8"), ("error", f"S{STATUS_BYTES - 16}")])


class Segment:
    def __init__(self, file: SharedFile, rank: int, size: int, channel_count: int) -> None:
        import fcntl  # not at the top, so that a system without it can fall back

        self.rank, self.size, self.channel_count = rank, size, channel_count
        self.ring_capacity = min(_LARGEST_RING, 1 << (_RINGS_BYTES // size).bit_length() - 1)
        self.bounce_bytes = self.ring_capacity // 2
        self.ring_stride = RING_DATA + self.ring_capacity + self.bounce_bytes
        self.buffer_bytes = _STAGING_BYTES // (3 * channel_count) // PAGE * PAGE
        self.buffers_offset = round_up(SPANS_OFFSET + 2 * size * SPAN.itemsize, PAGE)
        self._channel_bytes = self.buffers_offset + 3 * self.buffer_bytes
        self._channels_offset = round_up(STATUS_BYTES + LINE + size * self.ring_stride, PAGE)
        self.rank_bytes = self._channels_offset + channel_count * self._channel_bytes

        start = PAGE + rank * self.rank_bytes
        self.file = file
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

        if rank == self.rank or self.file.descriptor < 0:
            return False
        try:
            fcntl.lockf(self.file.descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, rank)
        except (BlockingIOError, PermissionError):
            return False
        return True


class SegmentStatus(PeerStatus):
    def __init__(self, segment: Segment, ranks: list[int]) -> None:
        super().__init__(segment.rank, ranks)
        self.segment = segment
        self.failed = segment.view(segment.failed, np.dtype("i8")).data  # one flag, which the kernels also read
        self.outer_call: Callable[[], str] | None = None  # names the call across hosts that these are parts of
        self._records = [segment.view(segment.status(rank), _STATUS)[0] for rank in range(segment.size)]

    def publish(self, error: CollectiveError) -> None:
        if not self.failed[0]:
            record = self._records[self.rank]
            record["error"] = error.to_json(_STATUS["error"].itemsize).encode()
            record["published"] = self.failed[0] = 1

    def published(self) -> CollectiveError | None:
        if not self.failed[0]:
            return None
        return CollectiveError.from_json(next(record["error"] for record in self._records if record["published"]))

    def gone(self, peers: Iterable[int], for_seconds: float = 0) -> list[int]:
        return [peer for peer in peers if self.segment.is_gone(peer)]

    def announce_leaving(self) -> None:
        self._records[self.rank]["leaving"] = 1

    def is_leaving(self, peer: int) -> bool:
        return bool(self._records[peer]["leaving"])

    def last_collective(self, peer: int) -> tuple[int, Header]:
        header = max(self._headers(peer, 0), key=lambda header: header["sequence"])
        return int(header["sequence"]), Header(int(header["opcode"]), int(header["nbytes"]))

    def behind(self, channel: int = 0) -> list[int]:
        """The peers that have not reached the barrier that this rank is at."""
        phases = [max(header["phase"] for header in self._headers(peer, channel)) for peer in range(self.segment.size)]
        return [peer for peer, phase in enumerate(phases) if phase < phases[self.rank]]

    def _headers(self, peer: int, channel: int) -> list[np.void]:
        start = self.segment.control_block(peer, channel)
        return [self.segment.view(start + parity * LINE, HEADER)[0] for parity in range(2)]


def check_collective(watchdog: Watchdog[SegmentStatus], channel: int, waited_ns: int) -> None:
    """A kernel calls this between futex waits. What it raises, KeyboardInterrupt too, passes up through the kernel."""
    status = watchdog.status
    watchdog.check_barrier(lambda: status.behind(channel), waited_ns / 1e9, status.outer_call and status.outer_call())
