"""Collectives as device copies out of peers' staging buffers, which CUDA IPC maps into every rank.

A rank alternates between two staging slots, each with a shared event. In a step it fills a slot, records the event,
passes a barrier on the host, makes its stream wait for its peers' events, and reads their slots.

- The barrier ensures that every event has been recorded before anyone waits for it. No host waits for a GPU.
- A peer's event for step s + 1 follows its reads of step s. So a slot is free again by step s + 2.
- A primitive ends with a step that carries nothing. So once a rank's stream is idle, nobody is reading its buffer.
"""

from collections.abc import Iterator
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch.cuda import Event

from rankwise.backend.calls import Call, Kind, Parts, Reduction, make_call
from rankwise.backend.cuda.bootstrap import Bootstrap, IpcUnavailable
from rankwise.backend.cuda.device import Device
from rankwise.backend.cuda.transports import CudaTransport
from rankwise.backend.primitives import as_bytes, copy_unless_in_place, reduce_in_order, run_as_primitives
from rankwise.clock import poll

_ALIGNMENT = 256
IDLE, BUSY, BROKEN = range(3)  # what a rank contributes to the barrier
SELF_TEST_SECONDS = 20.0
SELF_TEST_ROUNDS = 34  # some ROCm releases lose an event's order after its 32nd use
_SMALL_LENGTH = 61


class Abandoned(Exception):
    """A peer has given up the self-test."""


class Ipc(CudaTransport):
    name = "CUDA IPC"

    def __init__(self, device: Device, bootstrap: Bootstrap, slot_bytes: int) -> None:
        self.device, self.bootstrap, self.slot_bytes = device, bootstrap, slot_bytes
        self.trace: list[tuple[int, Event, Event]] | None = None  # the peer, before and after, for each copy
        self._peers = [(bootstrap.rank + distance) % bootstrap.size for distance in range(1, bootstrap.size)]
        self._slots: dict[int, Tensor] = {}
        self._events: dict[int, list[Event]] = {}
        self._steps = 0

    def export(self) -> Any:
        buffer, buffer_handles = self.device.new_shared_buffer(2 * self.slot_bytes, len(self._peers))
        events, event_handles = zip(*(self.device.new_shared_event() for _ in range(2)), strict=True)
        self._slots[self.bootstrap.rank], self._events[self.bootstrap.rank] = buffer.view(2, -1), list(events)
        return buffer_handles, event_handles

    def attach(self, exports: list[Any]) -> None:
        for peer in self._peers:
            buffer_handles, event_handles = exports[peer]
            distance = (self.bootstrap.rank - peer) % self.bootstrap.size
            self._slots[peer] = self.device.open_buffer(buffer_handles[distance - 1]).view(2, -1)
            self._events[peer] = [self.device.open_event(handle) for handle in event_handles]

    def collective(self, call: Call, output: Parts, input: Parts) -> None:
        run_as_primitives(self, call, output, input, self.bootstrap.rank, self.bootstrap.size)

    def all_gather_v(self, receives: list[Tensor], own: Tensor) -> None:
        copy_unless_in_place(receives[self.bootstrap.rank], own)
        for start, chunks in self._stage({0: own}, 0, self.slot_bytes):
            self._fetch(receives, start, chunks)

    def all_to_all_v(self, receives: list[Tensor], sends: list[Tensor]) -> None:
        copy_unless_in_place(receives[self.bootstrap.rank], sends[self.bootstrap.rank])
        for start, chunks in self._stage_for_each(sends):
            self._fetch(receives, start, chunks)

    def reduce_scatter_v(self, op: Reduction, output: Tensor, sends: list[Tensor]) -> None:
        rank, sends = self.bootstrap.rank, [as_bytes(part) for part in sends]
        for start, chunks in self._stage_for_each(sends):
            if len(result := as_bytes(output)[start : start + len(chunks[rank])]):
                chunks[rank] = sends[rank][start:]
                terms = [chunk[: len(result)].view(output.dtype) for chunk in chunks]
                reduce_in_order(op, result.view(output.dtype), terms, len(terms))

    def barrier(self, state: int) -> int:
        state_of_all = self.bootstrap.max(state)
        if state_of_all == BROKEN:
            raise Abandoned
        return state_of_all

    def close(self) -> None:
        self._slots.clear()
        self._events.clear()

    def _stage_for_each(self, sends: list[Tensor]) -> Iterator[tuple[int, list[Tensor]]]:
        width = self.slot_bytes // self.bootstrap.size // _ALIGNMENT * _ALIGNMENT
        return self._stage({peer: sends[peer] for peer in self._peers}, self.bootstrap.rank, width)

    def _stage(self, outgoing: dict[int, Tensor], chunk: int, width: int) -> Iterator[tuple[int, list[Tensor]]]:
        """Send part i through chunk i of the slot, `width` bytes a step. Yields the offset and every rank's `chunk`."""
        rank, stream, longest = self.bootstrap.rank, self.device.current_stream(), max(map(len, outgoing.values()))
        for start in count(0, width):
            slot, self._steps = self._steps % 2, self._steps + 1
            for index, part in outgoing.items():
                if len(data := part[start : start + width]):
                    self._slots[rank][slot, index * width : index * width + len(data)].copy_(data)
            stream.record_event(self._events[rank][slot])
            state_of_all = self.barrier(BUSY if start < longest else IDLE)
            for peer in self._peers:
                stream.wait_event(self._events[peer][slot])
            if state_of_all == IDLE:
                return
            span = slice(chunk * width, (chunk + 1) * width)
            yield start, [self._slots[owner][slot, span] for owner in range(self.bootstrap.size)]

    def _fetch(self, receives: list[Tensor], start: int, chunks: list[Tensor]) -> None:
        for peer in self._peers:
            data = receives[peer][start : start + len(chunks[peer])]
            if self.trace is not None:
                before = self.device.current_stream().record_event()
            data.copy_(chunks[peer][: len(data)])
            if self.trace is not None:
                self.trace.append((peer, before, self.device.current_stream().record_event()))


def connect_and_test(ipc: Ipc, reduces: bool) -> None:
    """Test this hardware before the user's data takes the path. If any rank fails, all raise `IpcUnavailable`."""
    device, bootstrap = ipc.device, ipc.bootstrap
    with device.on(device.new_stream()):  # one that can be left behind if it stalls
        exports = bootstrap.gather_or_raise(ipc.export)
        bootstrap.gather_or_raise(lambda: ipc.attach(exports))
        _self_test(ipc, reduces)


def _self_test(ipc: Ipc, reduces: bool) -> None:
    stream, rank, ranks = ipc.device.current_stream(), ipc.bootstrap.rank, ipc.bootstrap.ranks
    own, size = f"rank {ranks[rank]}", len(ranks)
    rounds: list[tuple[Tensor, Tensor]] = []  # what an all-gather should give, and what it gave
    sums: list[Tensor] = []

    def queue() -> None:
        try:
            first = 1
            for length in (ipc.slot_bytes // 32, *[_SMALL_LENGTH] * SELF_TEST_ROUNDS):  # no value comes twice
                wanted = torch.arange(first, first + size * length, dtype=torch.int32, device=ipc.device.place)
                rounds.append((wanted.view(size, length), torch.zeros_like(wanted).view(size, length)))
                first += size * length
            ipc.trace = []
            for wanted, got in rounds:
                ipc.collective(make_call(Kind.ALL_GATHER, torch.int32), got, wanted[rank])
            if reduces:
                sums.append(total := rounds[0][0][rank].clone())
                ipc.collective(make_call(Kind.ALL_REDUCE, torch.int32), total, total)
            ipc.barrier(IDLE)  # where the others hear of a rank that failed after the last step
        except Abandoned:
            return
        except Exception:
            ipc.bootstrap.max(BROKEN)
            raise

    def name_stalled_link() -> None:
        trace, ipc.trace = ipc.trace or [], None
        poll(stream.query, SELF_TEST_SECONDS, 0.002)
        for peer, before, after in trace:
            if before.query() and not after.query():
                raise broken_link(peer, f"stalled for {SELF_TEST_SECONDS:g} s")

    def check_finished() -> None:
        if not stream.query():
            raise IpcUnavailable(f"The self-test did not finish within {SELF_TEST_SECONDS:g} s on {own}.")

    def check_copies() -> None:
        wrong = torch.cat([wanted != got for wanted, got in rounds], 1).any(1)
        stream.synchronize()
        if True in (peers := wrong.tolist()):
            raise broken_link(peers.index(True), "gave wrong bytes")

    def check_sum() -> None:
        for total in sums:
            wrong = (total != rounds[0][0].sum(0, dtype=torch.int32)).any()
            stream.synchronize()
            if wrong.tolist():
                raise IpcUnavailable(f"The self-test's all-reduce gave a wrong sum on {own}.")

    def broken_link(peer: int, fault: str) -> IpcUnavailable:
        return IpcUnavailable(f"The link from rank {ranks[peer]} to {own} {fault} in the self-test.")

    for stage in (queue, name_stalled_link, check_finished, check_copies, check_sum):
        ipc.bootstrap.gather_or_raise(stage)
