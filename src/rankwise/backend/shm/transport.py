"""Collectives, sends and receives among ranks that share a segment."""

from functools import partial

from torch import Tensor

from rankwise.backend.calls import Call, Kind, Parts
from rankwise.backend.errors import CollectiveError, reentered
from rankwise.backend.headers import Header, find_mismatch
from rankwise.backend.shm.channel import Lane
from rankwise.backend.shm.health import SegmentStatus
from rankwise.backend.shm.kernels.compiled import Kernels
from rankwise.backend.shm.kernels.opcodes import kind_of
from rankwise.backend.shm.kernels.records import (
    HEADERS_ONLY,
    IN_PLACE_BYTES,
    LISTED,
    MISMATCHED,
    OVERLAPPING,
    REENTERED,
    SPAN,
    TABLES,
    WANTS_THREADS,
)
from rankwise.backend.shm.p2p import Mailbox
from rankwise.backend.shm.segment import Segment
from rankwise.backend.thread_pool import Awaited, ThreadPool
from rankwise.backend.watchdog import Watchdog


def region_of(parts: Parts) -> int:
    """The address of the `rw.empty` mapping that holds the tensor, or the first in a list, or 0."""
    tensor = parts[0] if isinstance(parts, list) else parts
    return getattr(tensor.untyped_storage(), "rankwise_region", 0)


class SharedMemoryTransport:
    name = "shared memory"

    def __init__(self, segment: Segment, kernels: Kernels, ranks: list[int], timeout: float, crowded: bool) -> None:
        self.crowded = crowded  # the host has more ranks than cores
        self._status = SegmentStatus(segment, ranks)
        self.watchdog = Watchdog(self._status, timeout)
        self._lanes = [Lane(index, self.watchdog, kernels.reducer.address, crowded) for index in range(segment.lanes)]
        self.first_lane = self._lanes[0].address
        self._helpers = ThreadPool("rankwise-lane")
        self._kernel = kernels.collective
        self.mailbox = Mailbox(self.watchdog, kernels, crowded)
        self.send, self.recv = self.mailbox.send, self.mailbox.recv

    def collective(self, call: Call, output: Parts, input: Parts, region: int = 0) -> None:
        if self.watchdog.failure:
            self.watchdog.check()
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
        if target_bytes >= IN_PLACE_BYTES and not region and call.kind == Kind.ALL_GATHER:
            region = region_of(output)
        if source_bytes >= IN_PLACE_BYTES and not region:
            region = region_of(input)
        try:
            status = self._kernel(self.first_lane, 1, call.word, target, target_bytes, source, source_bytes, region)
            finished = not status or self.follow_up(status)
        except BaseException as error:
            self.give_up(call.kind, error)
            raise
        if not finished:
            apart = [part.clone() for part in input] if isinstance(input, list) else input.clone()
            self.collective(call, output, apart)

    def follow_up(self, status: int) -> bool:
        """Deal with a kernel that did not finish. False means that the input overlaps the output: copy it."""
        if status == MISMATCHED:
            self.watchdog.fail(self._mismatch())
        if status == REENTERED:
            self.watchdog.fail(reentered(self._status.ranks[self._status.rank]))
        if status == WANTS_THREADS:
            self._on_all_lanes()
        return status != OVERLAPPING

    def give_up(self, kind: int, error: BaseException) -> None:
        self.watchdog.give_up(error, Kind(kind).name.lower())

    def agree(self, call: Call, output: Parts, input: Parts) -> None:
        self.collective(call, output, input, HEADERS_ONLY)

    def abort(self) -> None:
        self.watchdog.abort()

    def close(self) -> None:
        self._status.announce_leaving()
        self.mailbox.flush()
        self.abort()
        self.mailbox.close()
        self._helpers.close()
        self._status.segment.leave()

    def _list_parts(self, side: int, parts: list[Tensor]) -> tuple[int, int]:
        if not parts:
            return 0, 0
        self._lanes[0].list_parts(side, parts)
        return LISTED, sum([part.nbytes for part in parts])

    def _on_all_lanes(self) -> None:
        word, *operands = self._lanes[0].operands()
        arguments = (len(self._lanes), word, *operands)
        helping = []
        try:
            for lane in self._lanes[1:]:
                lane.tables[:] = self._lanes[0].tables
                share = Awaited([])
                self._helpers.run(partial(self._help, share, lane, arguments))
                helping.append(share)
            self._kernel(self.first_lane, *arguments)
            for share in helping:
                share.wait()
        except BaseException as error:
            self.give_up(kind_of(word), error)
            for share in helping:
                share.block(None)  # they must be off the tensors before the caller frees them
            raise

    def _help(self, share: Awaited, lane: Lane, arguments: tuple[int, ...]) -> None:
        try:
            self._kernel(lane.address, *arguments)
        except BaseException as error:
            share.finish(error)
        else:
            share.finish()

    def _mismatch(self) -> CollectiveError:
        segment, headers = self._status.segment, []
        for peer in range(segment.size):
            _, header = self._status.last_collective(peer)
            sizes = segment.view(segment.desk(peer, 0) + TABLES, SPAN, 2 * segment.size)["nbytes"].reshape(2, -1)
            headers.append(Header(*header[:2], *sizes.tolist()))
        mismatch = find_mismatch(headers, self._status.ranks)
        assert mismatch
        return mismatch
