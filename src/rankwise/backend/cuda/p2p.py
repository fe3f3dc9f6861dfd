"""Sends and receives of CUDA tensors. A message is a broadcast between two ranks, with a stream for each direction.

An envelope goes ahead on the host, which matches tags and sources. The receiver then asks for the message by number.
So both ends queue a direction's transfers in one order, only once both are ready, and crossed sends need no batching.
"""

import threading
from contextlib import suppress
from functools import partial
from itertools import count

import torch
from torch import Tensor

from rankwise import _compat
from rankwise.backend.calls import Kind, Place, make_call, run_packed
from rankwise.backend.cuda.bootstrap import Bootstrap
from rankwise.backend.cuda.choice import TransportChoice, choose
from rankwise.backend.cuda.device import Device
from rankwise.backend.cuda.stream_work import StreamOp, StreamTracker, StreamWork
from rankwise.backend.headers import Header, message_header, mismatched_message
from rankwise.backend.work import ThreadPool, ThreadWork
from rankwise.errors import InputError

SLOT_BYTES = 4 << 20
_ENVELOPE = torch.uint64  # a dtype that a CPU message received by mistake is unlikely to have


class _Direction:
    def __init__(self, device: Device, bootstrap: Bootstrap, tracker: StreamTracker) -> None:
        self.bootstrap, self.lock = bootstrap, threading.Lock()
        self.pending: dict[int, tuple[Tensor, StreamOp, ThreadWork]] = {}
        self._device, self._tracker, self._stream = device, tracker, device.new_stream()
        self._choice: TransportChoice | None = None

    def launch(self, tensor: Tensor, op: StreamOp) -> None:
        if not self._choice:
            with self._device.on(self._stream):
                self._choice = choose(self._device, self.bootstrap, SLOT_BYTES, copies_only=True)
            self._tracker.transports.add(self._choice.for_copies)
        call = make_call(Kind.BROADCAST, tensor.dtype, place=Place.CUDA)
        job = partial(run_packed, self._choice.for_copies.collective, self.bootstrap.rank, call, tensor, tensor)
        op.launch(self._stream, job)


class CudaP2P:
    def __init__(self, device: Device, bootstrap: Bootstrap, tracker: StreamTracker) -> None:
        self._device, self._bootstrap, self._tracker, self._host = device, bootstrap, tracker, bootstrap.host
        self._directions: dict[tuple[int, int], _Direction] = {}
        self._lock = threading.Lock()
        self._numbers = count()
        self._threads = ThreadPool("rankwise-cuda-messages")

    def send(self, tensor: Tensor, peer: int, tag: int) -> StreamWork:
        direction, number = self._direction(self._bootstrap.rank, self._other(peer)), next(self._numbers)
        header, op, launched = message_header(tensor), self._tracker.begin(tensor), ThreadWork([])
        direction.pending[number] = tensor, op, launched
        try:
            envelope = torch.tensor([header.opcode, header.nbytes, number], dtype=_ENVELOPE, device="cpu")
            self._host.send(envelope, peer, tag)
        except BaseException:
            del direction.pending[number]
            raise
        self._threads.run(partial(self._serve, direction))
        return StreamWork(op, launched, [tensor])

    def recv(self, tensor: Tensor, peer: int | None, tag: int) -> StreamWork:
        ranks, rank = self._bootstrap.ranks, self._bootstrap.rank
        envelope = torch.empty(3, dtype=_ENVELOPE, device="cpu")
        wanted, op, launched = message_header(tensor), self._tracker.begin(tensor), ThreadWork([])
        arrival = self._host.recv(envelope, None if peer is None else self._other(peer), tag)

        @self._tracker.reporting_errors("recv")
        def receive() -> None:
            arrival.wait()
            source = launched.source = _compat.source_rank(arrival)
            opcode, nbytes, number = envelope.tolist()
            if (sent := Header(opcode, nbytes)) != wanted:
                raise mismatched_message(tag, ranks[source], sent, ranks[rank], wanted)
            direction = self._direction(source, rank)
            with direction.lock:
                direction.bootstrap.max(number)
                direction.launch(tensor, op)

        self._threads.run(partial(launched.run, receive))
        return StreamWork(op, launched, [tensor])

    def flush(self) -> None:
        """Launch the sends that nobody waited for."""
        with suppress(Exception):
            for direction in list(self._directions.values()):
                for _, _, launched in list(direction.pending.values()):
                    launched.wait()

    def close(self) -> None:
        self._threads.close()
        self._directions.clear()

    def _serve(self, direction: _Direction) -> None:
        """Launch one pending send: whichever the receiver asks for next, or any once the group has failed."""
        with direction.lock:
            number, error = next(iter(direction.pending.copy())), None
            try:
                with self._tracker.reporting_errors("send"):
                    number = direction.bootstrap.max(0)
                    direction.launch(*direction.pending[number][:2])
            except Exception as raised:
                error = raised
            direction.pending.pop(number)[2].finish(error)

    def _direction(self, sender: int, receiver: int) -> _Direction:
        with self._lock:
            if (sender, receiver) not in self._directions:
                bootstrap = self._bootstrap.pair(sender, receiver)
                self._directions[sender, receiver] = _Direction(self._device, bootstrap, self._tracker)
            return self._directions[sender, receiver]

    def _other(self, peer: int) -> int:
        if peer == self._bootstrap.rank:
            raise InputError(f"rank {self._bootstrap.ranks[peer]} cannot send itself a CUDA tensor. Copy it instead.")
        return peer
