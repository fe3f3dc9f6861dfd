"""Messages between two ranks over Gloo, which is all that rankwise asks of the network.

Gloo's own collectives lack dtypes, lose NaNs, round at every hop and cannot say which peer failed. Its waits cannot be
interrupted, miss a peer that dies in mid-message, and close every connection when they time out. So they run on other
threads with no time limit, and `hosts.watch` decides when to give up.
"""

from contextlib import suppress
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from rankwise.backend.errors import CollectiveError
from rankwise.backend.moves import as_bytes
from rankwise.backend.rendezvous import Rendezvous

COLLECTIVE_TAG, BULLETIN_TAG, _UNANSWERED_TAG = range(3)
PAYLOAD_TAGS = range(3, 1 << 20)
ENVELOPE_TAGS = range(1 << 20, 1 << 31)
_FOR_EVER = timedelta(days=3650)

Gloo = Any  # a ProcessGroupGloo, most of whose methods torch's type stubs leave out


def connect_gloo(rendezvous: Rendezvous) -> Gloo:
    store = dist.PrefixStore("gloo", rendezvous.store)
    try:
        return dist.ProcessGroupGloo(store, rendezvous.rank, len(rendezvous.ranks), rendezvous.timeout)
    except RuntimeError as error:
        raise CollectiveError(
            f"rank {rendezvous.ranks[rendezvous.rank]} could not connect to its peers. On every host, set "
            f"GLOO_SOCKET_IFNAME to the network interface that reaches the others, such as eth0. Gloo said: {error}"
        ) from None


class ConnectionLost(Exception):
    def __init__(self, peer: int | None) -> None:
        self.peer = peer


class Posted(NamedTuple):
    """A send or receive that has begun. It must be kept until it is over, or its connection jams."""

    peer: int | None
    work: dist.Work

    def wait(self) -> int:
        """Returns the peer, which a receive from any rank learns only now."""
        try:
            self.work.wait(_FOR_EVER)
        except RuntimeError as error:
            raise ConnectionLost(self.peer) from error
        return self.work._source_rank() if self.peer is None else self.peer


class Wires:
    def __init__(self, gloo: Gloo) -> None:
        self._gloo = gloo
        self.peers = [peer for peer in range(gloo.size()) if peer != gloo.rank()]

    def send(self, tensor: Tensor, peer: int, tag: int) -> Posted:
        try:
            return Posted(peer, self._gloo.send([as_bytes(tensor)], peer, tag))
        except RuntimeError as error:
            raise ConnectionLost(peer) from error

    def recv(self, tensor: Tensor, peer: int | None, tag: int) -> Posted:
        into = [as_bytes(tensor)]
        try:
            work = self._gloo.recv_anysource(into, tag) if peer is None else self._gloo.recv(into, peer, tag)
        except RuntimeError as error:
            raise ConnectionLost(peer) from error
        return Posted(peer, work)

    def sever(self) -> None:
        """Close every connection, which ends the waits on them. A timeout is Gloo's only way to do that."""
        for peer in self.peers:
            with suppress(ConnectionLost, RuntimeError):
                self.recv(torch.empty(1, device="cpu"), peer, _UNANSWERED_TAG).work.wait(timedelta(milliseconds=1))
