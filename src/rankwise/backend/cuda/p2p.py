"""Sends and receives of CUDA tensors. Each has an envelope on the host, which matches tags and sources.

A message that is not in a batch for NCCL is a broadcast between two ranks, over CUDA IPC or host memory. The receiver
asks for it by number. So both ends queue a direction's transfers in one order, only once both are ready, and sends may
cross.
"""

import threading
from collections.abc import Callable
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
from rankwise.backend.cuda.transports import Transfer
from rankwise.backend.errors import MismatchError
from rankwise.backend.headers import Header, message_header, mismatched_message
from rankwise.backend.work import ThreadWork, Work
from rankwise.errors import InputError
from rankwise.threads import ThreadPool

SLOT_BYTES = 4 << 20
_ENVELOPE = torch.uint64  # a dtype that a CPU message received by mistake is unlikely to have
_BATCHED = 1 << 62  # in place of a message's number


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
        self.checks: list[Work] = []  # of the envelopes of NCCL's messages
        self._threads = ThreadPool("rankwise-cuda-messages")

    def send(self, tensor: Tensor, peer: int, tag: int) -> StreamWork:
        direction, number = self._direction(self._bootstrap.rank, self.require_other(peer)), next(self._numbers)
        op, launched = self._tracker.begin(tensor), ThreadWork([])
        direction.pending[number] = tensor, op, launched
        try:
            self._send_envelope(tensor, peer, tag, number)
        except BaseException:
            del direction.pending[number]
            raise
        self._threads.run(partial(self._serve, direction))
        return StreamWork(op, launched, [tensor])

    def recv(self, tensor: Tensor, peer: int | None, tag: int) -> StreamWork:
        op, launched = self._tracker.begin(tensor), ThreadWork([])
        read_envelope = self._expect_envelope(tensor, None if peer is None else self.require_other(peer), tag, False)

        @self._tracker.reporting_errors("recv")
        def receive() -> None:
            launched.source, number = read_envelope()
            direction = self._direction(launched.source, self._bootstrap.rank)
            with direction.lock:
                direction.bootstrap.max(number)
                direction.launch(tensor, op)

        self._threads.run(partial(launched.run, receive))
        return StreamWork(op, launched, [tensor])

    def check_later(self, transfers: list[Transfer]) -> None:
        """Compare a batch's envelopes while NCCL moves its data. A mismatch fails the group."""
        self.checks = [check for check in self.checks if not check.done]
        for is_send, tensor, peer in transfers:
            if is_send:
                self._send_envelope(tensor, peer, 0, _BATCHED)
            else:
                read = self._tracker.reporting_errors("recv")(self._expect_envelope(tensor, peer, 0, True))
                self.checks.append(check := ThreadWork([]))
                self._threads.run(partial(check.run, read))

    def flush(self) -> None:
        """Launch the sends that nobody waited for, and finish the checks."""
        with suppress(Exception):
            for check in self.checks:
                check.wait()
            for direction in list(self._directions.values()):
                for _, _, launched in list(direction.pending.values()):
                    launched.wait()

    def close(self) -> None:
        self._threads.close()
        self._directions.clear()

    def _send_envelope(self, tensor: Tensor, peer: int, tag: int, number: int) -> None:
        header = message_header(tensor)
        self._host.send(torch.tensor([header.opcode, header.nbytes, number], dtype=_ENVELOPE, device="cpu"), peer, tag)

    def _expect_envelope(
        self, tensor: Tensor, peer: int | None, tag: int, batched: bool
    ) -> Callable[[], tuple[int, int]]:
        """Returns a function that waits for it, checks it, and gives its source and its number."""
        envelope, wanted = torch.empty(3, dtype=_ENVELOPE, device="cpu"), message_header(tensor)
        arrival = self._host.recv(envelope, peer, tag)

        def read() -> tuple[int, int]:
            arrival.wait()
            source, (opcode, nbytes, number) = _compat.source_rank(arrival), envelope.tolist()
            sender, receiver = self._bootstrap.ranks[source], self._bootstrap.ranks[self._bootstrap.rank]
            if (sent := Header(opcode, nbytes)) != wanted:
                raise mismatched_message(tag, sender, sent, receiver, wanted)
            if batched != (number == _BATCHED):
                raise MismatchError(
                    f"Mismatched message from rank {sender} to rank {receiver}: only rank "
                    f"{receiver if batched else sender} gave it to NCCL. Use batch_isend_irecv on both ranks or on "
                    "neither, and on the same side of the group's first CUDA collective.",
                    [sender, receiver],
                )
            return source, number

        return read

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

    def require_other(self, peer: int) -> int:
        if peer == self._bootstrap.rank:
            raise InputError(f"rank {self._bootstrap.ranks[peer]} cannot send itself a CUDA tensor. Copy it instead.")
        return peer
