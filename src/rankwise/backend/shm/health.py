"""Whether a group has failed, and whose fault that is.

The first rank to find a fault posts its verdict in the segment, and the others raise that same verdict. So a rank that
exits because of another's death is never blamed for it.
"""

from collections.abc import Callable, Iterable
from typing import NoReturn

import numpy as np

from rankwise.backend.errors import CollectiveError, DeadRankError, StalledRankError
from rankwise.backend.headers import Header
from rankwise.backend.shm.kernels.records import HEADER, LINE
from rankwise.backend.shm.segment import NOTICE_BYTES, Segment

_NOTICE = np.dtype([("leaving", "i8"), ("posted", "i8"), ("verdict", f"S{NOTICE_BYTES - 16}")])


class Health:
    def __init__(self, segment: Segment, ranks: list[int], timeout: float) -> None:
        self.segment, self.ranks, self.timeout = segment, ranks, timeout
        self.failure: CollectiveError | None = None
        self.current_call: Callable[[], str] | None = None
        self._failed = segment.view(segment.failed, np.dtype("i8")).data
        self._notices = [segment.view(segment.notice(rank), _NOTICE)[0] for rank in range(segment.size)]

    def verdict(self) -> CollectiveError | None:
        """Why the group has failed, here or on any other rank."""
        if not self.failure and self._failed[0]:
            posted = next(notice for notice in self._notices if notice["posted"])
            self.failure = CollectiveError.from_json(posted["verdict"])
        return self.failure

    def check(self) -> None:
        if failure := self.verdict():
            raise failure.renewed()

    def condemn(self, error: CollectiveError) -> None:
        """Fail the group on every rank, unless it has already failed."""
        if not self.failure and not self._failed[0]:
            self.failure = error
            notice = self._notices[self.segment.rank]
            notice["verdict"] = error.to_json(_NOTICE["verdict"].itemsize).encode()
            notice["posted"] = self._failed[0] = 1

    def fail(self, error: CollectiveError) -> NoReturn:
        self.condemn(error)
        self.check()
        raise error

    def give_up(self, reason: str) -> None:
        own = self.ranks[self.segment.rank]
        self.condemn(DeadRankError(f"rank {own} {reason}.", [own]))

    def announce_leaving(self) -> None:
        self._notices[self.segment.rank]["leaving"] = 1

    def is_leaving(self, peer: int) -> bool:
        return bool(self._notices[peer]["leaving"])

    def killed(self) -> list[int]:
        """The world ranks that are gone without a word."""
        return [
            rank for peer, rank in enumerate(self.ranks) if self.segment.is_gone(peer) and not self.is_leaving(peer)
        ]

    def dead(self, peers: Iterable[int], during: str) -> DeadRankError:
        """Where some ranks were killed and others merely left, the killed ones are the cause."""
        peers = list(peers)
        killed = [peer for peer in peers if not self.is_leaving(peer)]
        return DeadRankError.of([self.ranks[peer] for peer in killed or peers], bool(killed), during)

    def stalled(self, peers: Iterable[int], during: str, seconds: float) -> StalledRankError:
        states = {self.ranks[peer]: f"is alive. Its last collective: {self.last_call(peer)}" for peer in peers}
        return StalledRankError.of(states, during, seconds)

    def headers(self, peer: int, lane: int = 0) -> list[np.void]:
        desk = self.segment.desk(peer, lane)
        return [self.segment.view(desk + slot * LINE, HEADER)[0] for slot in range(2)]

    def last_header(self, peer: int) -> np.void:
        return max(self.headers(peer), key=lambda header: header["number"])

    def last_call(self, peer: int) -> str:
        header = self.last_header(peer)
        if not header["number"]:
            return "none on this group"
        call = Header(int(header["word"]), int(header["nbytes"])).describe(self.ranks)
        return f"{call}, number {header['number']} on this group"

    def behind(self, lane: int) -> list[int]:
        """The ranks that have not reached the step that this one is at."""
        steps = [max(header["step"] for header in self.headers(peer, lane)) for peer in range(self.segment.size)]
        return [peer for peer, step in enumerate(steps) if step < steps[self.segment.rank]]

    def watch_collective(self, lane: int, waited_ns: int) -> None:
        """A kernel calls this between naps. What it raises, KeyboardInterrupt too, passes up through the kernel."""
        self.check()
        # No rank can get past a step until all have reached it. So if one is gone, and after that one is still
        # behind, the gone one did not simply finish and leave.
        gone = [peer for peer in range(self.segment.size) if self.segment.is_gone(peer)]
        behind = self.behind(lane)
        if behind and gone:
            during = self.current_call() if self.current_call else f"{self.last_call(self.segment.rank)},"
            self.fail(self.dead(gone, during))
        if behind and waited_ns > self.timeout * 1e9:
            self.fail(self.stalled(behind, self.last_call(self.segment.rank), self.timeout))
