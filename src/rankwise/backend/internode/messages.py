"""Sends and receives over Gloo.

An envelope goes first, since Gloo aborts the process on a message that is too long and says nothing of a short one.
"""

from collections.abc import Callable
from contextlib import suppress
from itertools import count

import torch
from torch import Tensor

from rankwise.backend.errors import CollectiveError
from rankwise.backend.gloo import ENVELOPE_TAGS, PAYLOAD_TAGS, ConnectionLost, Wires
from rankwise.backend.headers import Header, describe_message, message_header, mismatched_message
from rankwise.backend.internode.watch import PendingOp, Watch
from rankwise.backend.packing import unpack
from rankwise.errors import InputError

_LOWEST_TAG = -(1 << 16)
_HIGHEST_TAG = _LOWEST_TAG + len(ENVELOPE_TAGS) - 1


class Messages:
    def __init__(self, wires: Wires, watch: Watch, rank: int, ranks: list[int]) -> None:
        self._wires, self._watch, self._rank, self._ranks = wires, watch, rank, ranks
        self._sent = count()
        self._sending: list[PendingOp] = []

    def send(self, tensor: Tensor, peer: int, tag: int) -> PendingOp:
        header, payload_tag = message_header(tensor), PAYLOAD_TAGS[next(self._sent) % len(PAYLOAD_TAGS)]

        def post(_errand: PendingOp) -> Callable[[], object]:
            envelope = torch.tensor([header.word, header.nbytes, payload_tag], device="cpu")
            posted = [self._wires.send(envelope, peer, ENVELOPE_TAGS[tag - _LOWEST_TAG])]
            if header.nbytes:
                posted.append(self._wires.send(tensor, peer, payload_tag))
            return lambda: [message.wait() for message in posted]

        errand = self._start("send", tensor, peer, tag, post)
        self._sending = [*(earlier for earlier in self._sending if not earlier.done), errand]
        return errand

    def recv(self, tensor: Tensor, peer: int | None, tag: int, view: Tensor | None = None) -> PendingOp:
        def post(errand: PendingOp) -> Callable[[], object]:
            envelope = torch.empty(3, dtype=torch.int64, device="cpu")
            posted = self._wires.recv(envelope, peer, ENVELOPE_TAGS[tag - _LOWEST_TAG])

            def take() -> None:
                source = errand.source = posted.wait()
                errand.peers, errand.from_any = [source], False
                word, nbytes, payload_tag = envelope.tolist()
                sent, wanted = Header(word, nbytes), message_header(tensor)
                if sent != wanted:
                    raise mismatched_message(tag, self._ranks[source], sent, self._ranks[self._rank], wanted)
                if nbytes:
                    self._wires.recv(tensor, source, payload_tag).wait()
                unpack(errand.tensors[0], tensor)

            return take

        return self._start("recv", tensor if view is None else view, peer, tag, post)

    def flush(self) -> None:
        """Deliver the sends that nobody waited for."""
        with suppress(CollectiveError):
            while self._sending:
                self._sending.pop().wait()

    def _start(
        self, verb: str, tensor: Tensor, peer: int | None, tag: int, post: Callable[[PendingOp], Callable[[], object]]
    ) -> PendingOp:
        """`post` runs now, which keeps messages in order, and gives the job that finishes the errand."""
        if not _LOWEST_TAG <= tag <= _HIGHEST_TAG:
            raise InputError(f"The tag is {tag}, and over Gloo must be from 0 to {_HIGHEST_TAG}.")
        if peer == self._rank:
            raise InputError(f"rank {self._ranks[peer]} cannot {verb} with itself over Gloo. Copy the tensor instead.")
        name = f"{verb}({describe_message(message_header(tensor))}, tag={tag})"
        errand = PendingOp(self._watch, [tensor], self._wires.peers if peer is None else [peer], lambda: name)
        errand.from_any = peer is None
        self._watch.begin(errand)
        try:
            self._watch.run(errand, post(errand))
        except ConnectionLost as lost:
            self._watch.blame_for(lost, errand)
        return errand
