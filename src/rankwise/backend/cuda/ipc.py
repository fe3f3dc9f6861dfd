"""Collectives as device copies out of peers' staging buffers, which CUDA IPC maps into every rank.

A rank has two staging slots and two shared events, and uses them in turn. In a step it fills a slot and records the
event, meets its peers on the host, makes its stream wait for their events, and reads their slots.

- The meeting ensures that every event has been recorded before anyone waits for it. No host waits for a GPU.
- A peer's event for step s + 1 follows its reads of step s. So a slot is free again by step s + 2.
- A move ends with a step that carries nothing. So once a rank's stream is idle, nobody is reading its buffer.
"""

from collections.abc import Iterator
from itertools import count
from typing import Any

from torch import Tensor
from torch.cuda import Event

from rankwise.backend.arithmetic import reduce_in_order
from rankwise.backend.calls import Call, Op, Parts
from rankwise.backend.cuda.bootstrap import Bootstrap
from rankwise.backend.cuda.device import Device
from rankwise.backend.cuda.transports import Carrier
from rankwise.backend.moves import as_bytes, copy_unless_in_place, run_as_moves

_ALIGNMENT = 256
IDLE, BUSY, BROKEN = range(3)  # what a rank says at a meeting


class Abandoned(Exception):
    """A peer has given up the self-test."""


class Ipc(Carrier):
    name = "CUDA IPC"

    def __init__(self, device: Device, meeting: Bootstrap, slot_bytes: int) -> None:
        self.device, self.meeting, self.slot_bytes = device, meeting, slot_bytes
        self.trace: list[tuple[int, Event, Event]] | None = None  # the peer, before and after, for each copy
        self._peers = [(meeting.rank + distance) % meeting.size for distance in range(1, meeting.size)]
        self._slots: dict[int, Tensor] = {}
        self._events: dict[int, list[Event]] = {}
        self._steps = 0

    def export(self) -> Any:
        buffer, buffer_handles = self.device.new_shared_buffer(2 * self.slot_bytes, len(self._peers))
        events, event_handles = zip(*(self.device.new_shared_event() for _ in range(2)), strict=True)
        self._slots[self.meeting.rank], self._events[self.meeting.rank] = buffer.view(2, -1), list(events)
        return buffer_handles, event_handles

    def attach(self, exports: list[Any]) -> None:
        for peer in self._peers:
            buffer_handles, event_handles = exports[peer]
            distance = (self.meeting.rank - peer) % self.meeting.size
            self._slots[peer] = self.device.open_buffer(buffer_handles[distance - 1]).view(2, -1)
            self._events[peer] = [self.device.open_event(handle) for handle in event_handles]

    def collective(self, call: Call, output: Parts, input: Parts) -> None:
        run_as_moves(self, call, output, input, self.meeting.rank, self.meeting.size)

    def spread(self, receives: list[Tensor], own: Tensor) -> None:
        copy_unless_in_place(receives[self.meeting.rank], own)
        for start, cells in self._pass_through({0: own}, 0, self.slot_bytes):
            self._fetch(receives, start, cells)

    def exchange(self, receives: list[Tensor], sends: list[Tensor]) -> None:
        copy_unless_in_place(receives[self.meeting.rank], sends[self.meeting.rank])
        for start, cells in self._pass_to_each(sends):
            self._fetch(receives, start, cells)

    def reduce(self, op: Op, output: Tensor, sends: list[Tensor]) -> None:
        rank, sends = self.meeting.rank, [as_bytes(part) for part in sends]
        for start, cells in self._pass_to_each(sends):
            if len(result := as_bytes(output)[start : start + len(cells[rank])]):
                cells[rank] = sends[rank][start:]
                terms = [cell[: len(result)].view(output.dtype) for cell in cells]
                reduce_in_order(op, result.view(output.dtype), terms, len(terms))

    def meet(self, state: int) -> int:
        busiest = self.meeting.highest(state)
        if busiest == BROKEN:
            raise Abandoned
        return busiest

    def close(self) -> None:
        self._slots.clear()
        self._events.clear()

    def _pass_to_each(self, sends: list[Tensor]) -> Iterator[tuple[int, list[Tensor]]]:
        width = self.slot_bytes // self.meeting.size // _ALIGNMENT * _ALIGNMENT
        return self._pass_through({peer: sends[peer] for peer in self._peers}, self.meeting.rank, width)

    def _pass_through(self, outgoing: dict[int, Tensor], cell: int, width: int) -> Iterator[tuple[int, list[Tensor]]]:
        """Send each part through its cell of the slots. For each step, gives the offset and every rank's `cell`."""
        rank, stream, longest = self.meeting.rank, self.device.current_stream(), max(map(len, outgoing.values()))
        for start in count(0, width):
            turn, self._steps = self._steps % 2, self._steps + 1
            for index, part in outgoing.items():
                if len(piece := part[start : start + width]):
                    self._slots[rank][turn, index * width : index * width + len(piece)].copy_(piece)
            stream.record_event(self._events[rank][turn])
            busiest = self.meet(BUSY if start < longest else IDLE)
            for peer in self._peers:
                stream.wait_event(self._events[peer][turn])
            if busiest == IDLE:
                return
            span = slice(cell * width, (cell + 1) * width)
            yield start, [self._slots[owner][turn, span] for owner in range(self.meeting.size)]

    def _fetch(self, receives: list[Tensor], start: int, cells: list[Tensor]) -> None:
        for peer in self._peers:
            piece = receives[peer][start : start + len(cells[peer])]
            if self.trace is not None:
                before = self.device.current_stream().record_event()
            piece.copy_(cells[peer][: len(piece)])
            if self.trace is not None:
                self.trace.append((peer, before, self.device.current_stream().record_event()))
