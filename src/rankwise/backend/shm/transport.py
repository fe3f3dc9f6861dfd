"""Collectives, sends and receives among ranks that share a segment."""

from concurrent.futures import ThreadPoolExecutor, wait

from torch import Tensor

from rankwise.backend.calls import Call, Kind, Parts, as_list
from rankwise.backend.errors import CollectiveError
from rankwise.backend.headers import Header, find_mismatch
from rankwise.backend.kernels.compiled import Kernels
from rankwise.backend.kernels.records import HEADERS_ONLY, LISTED, MISMATCHED, OVERLAPPING, SPAN, TABLES
from rankwise.backend.shm.health import Health
from rankwise.backend.shm.lane import Lane, spin_ns
from rankwise.backend.shm.mailbox import Mailbox
from rankwise.backend.shm.segment import Segment

_IN_PLACE_BYTES = 4 << 10  # below this, staging is quicker than the second step that reading in place needs
_THREADED_BYTES = 4 << 20
# In these, every rank knows the size of the whole, so all choose the same number of lanes.
_THREADED_KINDS = (Kind.ALL_REDUCE, Kind.REDUCE, Kind.REDUCE_SCATTER, Kind.ALL_GATHER, Kind.BROADCAST)


class SharedMemoryTransport:
    name = "shared memory"

    def __init__(self, segment: Segment, kernels: Kernels, ranks: list[int], timeout: float, crowded: bool) -> None:
        self._health = Health(segment, ranks, timeout)
        self._lanes = [Lane(index, self._health, kernels.reducer.address, crowded) for index in range(segment.lanes)]
        self._first_lane = self._lanes[0].address
        self._helpers = ThreadPoolExecutor(segment.lanes - 1, "rankwise-lane") if segment.lanes > 1 else None
        self._kernel = kernels.collective
        self._mailbox = Mailbox(self._health, kernels, spin_ns(crowded))
        self.send, self.recv = self._mailbox.send, self._mailbox.recv

    @property
    def timeout(self) -> float:
        return self._health.timeout

    @timeout.setter
    def timeout(self, seconds: float) -> None:
        self._health.timeout = seconds

    def collective(self, call: Call, output: Parts, input: Parts, region: int = 0) -> None:
        if self._health.failure:
            self._health.check()
        if isinstance(output, list):
            target, target_bytes = self._list_parts(0, output)
        else:
            target, target_bytes = output.data_ptr(), output.nbytes
        if input is output:
            source, source_bytes = target, target_bytes
        elif isinstance(input, list):
            source, source_bytes = self._list_parts(1, input)
        else:
            source, source_bytes = input.data_ptr(), input.nbytes
        if source_bytes >= _IN_PLACE_BYTES and not region:
            region = getattr(as_list(input)[0].untyped_storage(), "rankwise_region", 0)
        try:
            if self._helpers and max(source_bytes, target_bytes) >= _THREADED_BYTES and call.kind in _THREADED_KINDS:
                status = self._on_all_lanes(call.word, target, target_bytes, source, source_bytes, region)
            else:
                status = self._kernel(
                    self._first_lane, 1, call.word, target, target_bytes, source, source_bytes, region
                )
        except BaseException as error:
            self._health.give_up(f"was stopped by {type(error).__name__} in {call.kind.name.lower()}")
            raise
        if status == MISMATCHED:
            self._health.fail(self._mismatch())
        elif status == OVERLAPPING:
            self.collective(
                call, output, [part.clone() for part in input] if isinstance(input, list) else input.clone()
            )

    def agree(self, call: Call, output: Parts, input: Parts) -> None:
        self.collective(call, output, input, HEADERS_ONLY)

    def waiting_for(self) -> list[int]:
        return [self._health.ranks[peer] for peer in self._health.behind(0)]

    def abort(self) -> None:
        self._health.announce_leaving()
        self._health.failure = self._health.failure or CollectiveError("The group has been destroyed or aborted.")

    def close(self) -> None:
        self._health.announce_leaving()
        self._mailbox.flush()
        self.abort()
        self._mailbox.close()
        if self._helpers:
            self._helpers.shutdown()
        self._health.segment.leave()

    def _list_parts(self, side: int, parts: list[Tensor]) -> tuple[int, int]:
        if not parts:
            return 0, 0
        for lane in self._lanes:
            lane.list_parts(side, parts)
        return LISTED, sum([part.nbytes for part in parts])

    def _on_all_lanes(self, *arguments: int) -> int:
        assert self._helpers
        count = len(self._lanes)
        helping = [self._helpers.submit(self._kernel, lane.address, count, *arguments) for lane in self._lanes[1:]]
        try:
            status = self._kernel(self._first_lane, count, *arguments)
            if status == MISMATCHED:
                self._health.fail(self._mismatch())
            for helper in helping:
                helper.result()
        except BaseException as error:
            self._health.give_up(f"was stopped by {type(error).__name__} in a collective")
            wait(helping)  # they must be off the tensors before the caller frees them
            raise
        return status

    def _mismatch(self) -> CollectiveError:
        segment, headers = self._health.segment, []
        for peer in range(segment.size):
            header = self._health.last_header(peer)
            sizes = segment.view(segment.desk(peer, 0) + TABLES, SPAN, 2 * segment.size)["nbytes"].reshape(2, -1)
            headers.append(Header(int(header["word"]), int(header["nbytes"]), *sizes.tolist()))
        mismatch = find_mismatch(headers, self._health.ranks)
        assert mismatch
        return mismatch
