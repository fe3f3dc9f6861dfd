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

from torch import Tensor
from torch.cuda import Event

from rankwise.backend.arithmetic import reduce_in_order
from rankwise.backend.calls import Call, Parts, Reduction
from rankwise.backend.cuda.bootstrap import Bootstrap
from rankwise.backend.cuda.device import Device
from rankwise.backend.cuda.transports import CudaTransport
from rankwise.backend.moves import as_bytes, copy_unless_in_place, run_as_moves

_ALIGNMENT = 256
IDLE, BUSY, BROKEN = range(3)  # what a rank contributes to the barrier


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
        run_as_moves(self, call, output, input, self.bootstrap.rank, self.bootstrap.size)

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
