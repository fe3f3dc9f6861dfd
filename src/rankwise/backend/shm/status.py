"""The status of the ranks in a segment, for the watchdog. All of it can be read without the peers' help."""

from collections.abc import Callable, Iterable

import numpy as np

from rankwise.backend.errors import CollectiveError
from rankwise.backend.headers import Header
from rankwise.backend.shm.kernels.records import HEADER, LINE
from rankwise.backend.shm.segment import STATUS_BYTES, Segment
from rankwise.backend.watchdog import PeerStatus, Watchdog

_STATUS = np.dtype([("leaving", "i8"), ("published", "i8"), ("error", f"S{STATUS_BYTES - 16}")])


class SegmentStatus(PeerStatus):
    def __init__(self, segment: Segment, ranks: list[int]) -> None:
        super().__init__(segment.rank, ranks)
        self.segment = segment
        self.failed = segment.view(segment.failed, np.dtype("i8")).data  # one flag, which the kernels also read
        self.outer_call: Callable[[], str] | None = None  # names the call across hosts that these are steps of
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
        header = max(self._headers(peer, 0), key=lambda header: header["number"])
        return int(header["number"]), Header(int(header["opcode"]), int(header["nbytes"]))

    def behind(self, channel: int = 0) -> list[int]:
        """The peers that have not reached the step that this rank is at."""
        steps = [max(header["step"] for header in self._headers(peer, channel)) for peer in range(self.segment.size)]
        return [peer for peer, step in enumerate(steps) if step < steps[self.rank]]

    def _headers(self, peer: int, channel: int) -> list[np.void]:
        start = self.segment.control_block(peer, channel)
        return [self.segment.view(start + parity * LINE, HEADER)[0] for parity in range(2)]


def check_collective(watchdog: Watchdog[SegmentStatus], channel: int, waited_ns: int) -> None:
    """A kernel calls this between futex waits. What it raises, KeyboardInterrupt too, passes up through the kernel."""
    status = watchdog.status
    watchdog.check_step(lambda: status.behind(channel), waited_ns / 1e9, status.outer_call and status.outer_call())
