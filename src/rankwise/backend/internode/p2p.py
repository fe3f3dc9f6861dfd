"""Sends and receives over Gloo.

An envelope (dtype, size and payload tag) goes first, since Gloo aborts the process on a message that is too long and
says nothing of a short one.
"""

from collections.abc import Callable
from contextlib import suppress
from itertools import count

import torch
from torch import Tensor

from rankwise.backend.calls import unpack
from rankwise.backend.errors import CollectiveError
from rankwise.backend.gloo import ENVELOPE_TAGS, PAYLOAD_TAGS, ConnectionLost, Connections
from rankwise.backend.headers import Header, describe_message, message_header, mismatched_message
from rankwise.backend.internode.heartbeat import Heartbeat
from rankwise.backend.watchdog import PendingOp, Watchdog
from rankwise.errors import InputError
from rankwise.threads import ThreadPool

_LOWEST_TAG = -(1 << 16)
_HIGHEST_TAG = _LOWEST_TAG + len(ENVELOPE_TAGS) - 1


class Network:
    """Gloo's waits cannot be interrupted, so each runs on a thread of its own, under the watchdog."""

    def __init__(self, connections: Connections, watchdog: Watchdog[Heartbeat]) -> None:
        self.connections, self.watchdog = connections, watchdog
        self._rank, self._ranks = watchdog.status.rank, watchdog.status.ranks
        self._sent = count()
        self._sending: list[PendingOp] = []
        self.threads = ThreadPool("rankwise-network")

    def run(self, op: PendingOp, post: Callable[[], Callable[[], object] | None]) -> None:
        """`post` runs now, which keeps messages in order. It returns the job that waits for them, if there are any."""

        def finish(job: Callable[[], object]) -> None:
            try:
                job()
            except ConnectionLost as lost:
                self._report(lost, op)
            except Exception as error:
                self.watchdog.give_up(error, op.describe(), show=True)
            else:
                self.watchdog.end(op)

        self.watchdog.begin(op)
        try:
            if job := post():
                self.threads.run(lambda: finish(job))
            else:
                self.watchdog.end(op)
        except ConnectionLost as lost:
            self._report(lost, op)

    def _report(self, lost: ConnectionLost, op: PendingOp) -> None:
        self.watchdog.report_lost(op.peers if lost.peer is None else [lost.peer], op)

    def send(self, tensor: Tensor, peer: int, tag: int) -> PendingOp:
        op = self._new_op("send", tensor, peer, tag)
        header, payload_tag = message_header(tensor), PAYLOAD_TAGS[next(self._sent) % len(PAYLOAD_TAGS)]

        def post() -> Callable[[], object]:
            envelope = torch.tensor([header.opcode, header.nbytes, payload_tag], device="cpu")
            posted = [self.connections.send(envelope, peer, ENVELOPE_TAGS[tag - _LOWEST_TAG])]
            if header.nbytes:
                posted.append(self.connections.send(tensor, peer, payload_tag))
            return lambda: [message.wait() for message in posted]

        self.run(op, post)
        self._sending = [*(earlier for earlier in self._sending if not earlier.done), op]
        return op

    def recv(self, tensor: Tensor, peer: int | None, tag: int, view: Tensor | None = None) -> PendingOp:
        op, own = self._new_op("recv", tensor if view is None else view, peer, tag), self._ranks[self._rank]

        def post() -> Callable[[], object]:
            envelope = torch.empty(3, dtype=torch.int64, device="cpu")
            posted = self.connections.recv(envelope, peer, ENVELOPE_TAGS[tag - _LOWEST_TAG])

            def take() -> None:
                source = op.source = posted.wait()
                op.peers, op.any_source = [source], False
                opcode, nbytes, payload_tag = envelope.tolist()
                if (sent := Header(opcode, nbytes)) != message_header(tensor):
                    raise mismatched_message(tag, self._ranks[source], sent, own, message_header(tensor))
                if nbytes:
                    self.connections.recv(tensor, source, payload_tag).wait()
                unpack(op.tensors[0], tensor)

            return take

        self.run(op, post)
        return op

    def flush(self) -> None:
        """Deliver the sends that nobody waited for."""
        with suppress(CollectiveError):
            while self._sending:
                self._sending.pop().wait()

    def _new_op(self, verb: str, tensor: Tensor, peer: int | None, tag: int) -> PendingOp:
        if not _LOWEST_TAG <= tag <= _HIGHEST_TAG:
            raise InputError(f"The tag is {tag}, and over Gloo must be from 0 to {_HIGHEST_TAG}.")
        if peer == self._rank:
            raise InputError(f"rank {self._ranks[peer]} cannot {verb} with itself over Gloo. Copy the tensor instead.")
        name = f"{verb}({describe_message(message_header(tensor))}, tag={tag})"
        peers = self.connections.peers if peer is None else [peer]
        op = PendingOp(self.watchdog, [tensor], peers, lambda: name)
        op.any_source = peer is None
        return op
