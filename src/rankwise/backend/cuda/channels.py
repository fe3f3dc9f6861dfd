"""Sends and receives of CUDA tensors. A message is a broadcast between two ranks, on a channel for that direction.

An envelope goes ahead on the host, which matches tags and sources. The receiver then asks for the message by number.
So both ends queue a channel's transfers in one order, only once both are ready, and crossed sends need no batching.
"""

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import count

import torch
from torch import Tensor

from rankwise.backend.calls import Kind, Place, make_call
from rankwise.backend.cuda.bootstrap import Bootstrap
from rankwise.backend.cuda.choice import Choice, choose
from rankwise.backend.cuda.device import Device
from rankwise.backend.cuda.sentry import Sentry
from rankwise.backend.cuda.stream_work import Flight, FlightWork
from rankwise.backend.headers import Header, message_header, mismatched_message
from rankwise.backend.packing import run_packed
from rankwise.backend.thread_pool import Awaited, ThreadPool
from rankwise.errors import InputError

SLOT_BYTES = 4 << 20
_ENVELOPE = torch.uint64  # a dtype that a CPU message received by mistake is unlikely to have


class _Channel:
    def __init__(self, device: Device, meeting: Bootstrap, sentry: Sentry) -> None:
        self.meeting, self.turn = meeting, threading.Lock()
        self.offers: dict[int, tuple[Tensor, Flight, Awaited]] = {}
        self._device, self._sentry, self._stream = device, sentry, device.new_stream()
        self._choice: Choice | None = None

    def carry(self, tensor: Tensor, flight: Flight) -> None:
        if not self._choice:
            with self._device.on(self._stream):
                self._choice = choose(self._device, self.meeting, SLOT_BYTES, copies_only=True)
            self._sentry.carriers.add(self._choice.for_copies)
        call = make_call(Kind.BROADCAST, tensor.dtype, place=Place.CUDA)
        job = partial(run_packed, self._choice.for_copies.collective, self.meeting.rank, call, tensor, tensor)
        flight.launch(self._stream, job)


class Channels:
    def __init__(self, device: Device, meeting: Bootstrap, sentry: Sentry) -> None:
        self._device, self._meeting, self._sentry, self._host = device, meeting, sentry, meeting.host
        self._channels: dict[tuple[int, int], _Channel] = {}
        self._lock = threading.Lock()
        self._numbers = count()
        self._crew = ThreadPool("rankwise-cuda-messages")

    def send(self, tensor: Tensor, peer: int, tag: int) -> FlightWork:
        channel, number = self._channel(self._meeting.rank, self._other(peer)), next(self._numbers)
        header, flight, launched = message_header(tensor), self._sentry.begin(tensor), Awaited([])
        channel.offers[number] = tensor, flight, launched
        try:
            envelope = torch.tensor([header.word, header.nbytes, number], dtype=_ENVELOPE, device="cpu")
            self._host.send(envelope, peer, tag)
        except BaseException:
            del channel.offers[number]
            raise
        self._crew.run(partial(self._serve, channel))
        return FlightWork(flight, launched, [tensor])

    def recv(self, tensor: Tensor, peer: int | None, tag: int) -> FlightWork:
        envelope, ranks, rank = torch.empty(3, dtype=_ENVELOPE, device="cpu"), self._meeting.ranks, self._meeting.rank
        wanted, flight, launched = message_header(tensor), self._sentry.begin(tensor), Awaited([])
        arrival = self._host.recv(envelope, None if peer is None else self._other(peer), tag)

        def take() -> None:
            arrival.wait()
            source = launched.source = arrival._source_rank()
            word, nbytes, number = envelope.tolist()
            if (sent := Header(word, nbytes)) != wanted:
                raise mismatched_message(tag, ranks[source], sent, ranks[rank], wanted)
            channel = self._channel(source, rank)
            with channel.turn:
                channel.meeting.highest(number)
                channel.carry(tensor, flight)

        self._crew.run(lambda: launched.finish(self._attempt(take, "recv")))
        return FlightWork(flight, launched, [tensor])

    def flush(self) -> None:
        """Launch the sends that nobody waited for."""
        with suppress(Exception):
            for channel in list(self._channels.values()):
                for _, _, launched in list(channel.offers.values()):
                    launched.wait()

    def close(self) -> None:
        self._crew.close()
        self._channels.clear()

    def _serve(self, channel: _Channel) -> None:
        """Deal with one offer: whichever the receiver asks for next, or any once the group has failed."""
        with channel.turn:
            number = next(iter(channel.offers.copy()))

            def give() -> None:
                nonlocal number
                number = channel.meeting.highest(0)
                channel.carry(*channel.offers[number][:2])

            error = self._attempt(give, "send")
            channel.offers.pop(number)[2].finish(error)

    def _attempt(self, job: Callable[[], None], during: str) -> Exception | None:
        try:
            with self._sentry.telling_peers(during):
                job()
        except Exception as error:
            return error
        return None

    def _channel(self, sender: int, receiver: int) -> _Channel:
        with self._lock:
            if (sender, receiver) not in self._channels:
                meeting = self._meeting.of_two(sender, receiver)
                self._channels[sender, receiver] = _Channel(self._device, meeting, self._sentry)
            return self._channels[sender, receiver]

    def _other(self, peer: int) -> int:
        if peer == self._meeting.rank:
            raise InputError(f"rank {self._meeting.ranks[peer]} cannot send itself a CUDA tensor. Copy it instead.")
        return peer
