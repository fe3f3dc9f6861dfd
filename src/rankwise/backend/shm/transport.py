"""Collectives, sends and receives among ranks that share a segment."""

from functools import partial

from torch import Tensor

from rankwise.backend.calls import Call, Kind, Parts, map_parts
from rankwise.backend.errors import reentered
from rankwise.backend.headers import Header, mismatched_collective
from rankwise.backend.opcodes import kind_of
from rankwise.backend.shm.channel import Channel
from rankwise.backend.shm.kernels.compiled import Kernels
from rankwise.backend.shm.kernels.records import (
    HEADERS_ONLY,
    IN_PLACE_BYTES,
    MISMATCHED,
    NEEDS_ALL_CHANNELS,
    OVERLAPPING,
    REENTERED,
)
from rankwise.backend.shm.p2p import SharedMemoryP2P
from rankwise.backend.shm.segment import Segment, SegmentStatus
from rankwise.backend.watchdog import Watchdog
from rankwise.backend.work import ThreadWork
from rankwise.threads import ThreadPool


def region_of(parts: Parts) -> int:
    """The address of the `rw.empty` mapping that holds the tensor, or the first in a list, or 0."""
    tensor = parts[0] if isinstance(parts, list) else parts
    return getattr(tensor.untyped_storage(), "rankwise_region", 0)


class SharedMemoryTransport:
    name = "shared memory"

    def __init__(
        self, segment: Segment, kernels: Kernels, ranks: list[int], timeout: float, oversubscribed: bool
    ) -> None:
        self.oversubscribed = oversubscribed  # the host has more ranks than cores
        self._status = SegmentStatus(segment, ranks)
        self.watchdog = Watchdog(self._status, timeout)
        reduce, indices = kernels.reduce.address, range(segment.channel_count)
        self._channels = [Channel(index, self.watchdog, reduce, oversubscribed) for index in indices]
        self.channel_address = self._channels[0].address
        self._threads = ThreadPool("rankwise-channel")
        self._kernel = kernels.collective
        self.p2p = SharedMemoryP2P(self.watchdog, kernels, oversubscribed)
        self.send, self.recv = self.p2p.send, self.p2p.recv

    def collective(self, call: Call, output: Parts, input: Parts, region: int = 0) -> None:
        if self.watchdog.failure:
            self.watchdog.check()
        if isinstance(output, list):
            target, target_bytes = self._channels[0].list_parts(0, output)
        else:
            target, target_bytes = output.data_ptr(), output.nbytes
        if input is output:
            source, source_bytes = target, target_bytes
        elif isinstance(input, list):
            source, source_bytes = self._channels[0].list_parts(1, input)
        else:
            source, source_bytes = input.data_ptr(), input.nbytes
        if target_bytes >= IN_PLACE_BYTES and not region and call.kind == Kind.ALL_GATHER:
            region = region_of(output)
        if source_bytes >= IN_PLACE_BYTES and not region:
            region = region_of(input)
        channel = self.channel_address
        try:
            status = self._kernel(channel, 1, call.opcode, target, target_bytes, source, source_bytes, region)
            finished = not status or self.handle_status(status)
        except BaseException as error:
            self.give_up(call.kind, error)
            raise
        if not finished:
            self.collective(call, output, map_parts(Tensor.clone, input))

    def handle_status(self, status: int) -> bool:
        """Handle a status other than FINISHED. False means that the input overlaps the output, and must be copied."""
        if status == MISMATCHED:
            ranks = self._status.ranks
            self.watchdog.fail(mismatched_collective([self._header_of(peer) for peer in range(len(ranks))], ranks))
        if status == REENTERED:
            self.watchdog.fail(reentered(self._status.ranks[self._status.rank]))
        if status == NEEDS_ALL_CHANNELS:
            self._on_all_channels()
        return status != OVERLAPPING

    def give_up(self, kind: int, error: BaseException) -> None:
        self.watchdog.give_up(error, Kind(kind).name.lower())

    def agree(self, call: Call, output: Parts, input: Parts) -> None:
        self.collective(call, output, input, HEADERS_ONLY)

    def abort(self) -> None:
        self.watchdog.abort()

    def close(self) -> None:
        self._status.announce_leaving()
        self.p2p.flush()
        self.abort()
        self.p2p.close()
        self._threads.close()
        self._status.segment.file.close()  # the mapping stays, since another thread may still be in a kernel

    def _on_all_channels(self) -> None:
        """Restart a large call on every channel. This thread runs channel 0."""
        opcode, *operands = self._channels[0].operands()
        arguments = (len(self._channels), opcode, *operands)
        running = []
        try:
            for channel in self._channels[1:]:
                channel.spans[:] = self._channels[0].spans
                work = ThreadWork([])
                self._threads.run(partial(work.run, partial(self._kernel, channel.address, *arguments)))
                running.append(work)
            self._kernel(self.channel_address, *arguments)
            for work in running:
                work.wait()
        except BaseException as error:
            self.give_up(kind_of(opcode), error)
            for work in running:
                work.block(None)  # they must stop using the tensors before the caller frees them
            raise

    def _header_of(self, peer: int) -> Header:
        _, header = self._status.last_collective(peer)
        return Header(*header[:2], *self._status.segment.spans(peer, 0)["nbytes"].reshape(2, -1).tolist())
