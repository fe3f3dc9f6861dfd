"""Messages between two ranks over Gloo, which is all that rankwise asks of the network.

Gloo's own collectives lack dtypes, lose NaNs, round at every hop and cannot say which peer failed. Its waits cannot be
interrupted, miss a peer that dies in mid-message, and close every connection when they time out. So they run on other
threads with no time limit, and the watchdog decides when to give up.
"""

import os
from concurrent.futures import wait
from contextlib import suppress
from datetime import timedelta
from functools import partial
from socket import AF_INET, AF_INET6
from typing import Any, NamedTuple

import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from rankwise import _compat
from rankwise.backend.errors import CollectiveError
from rankwise.backend.primitives import as_bytes
from rankwise.backend.rendezvous import Rendezvous
from rankwise.backend.watchdog import Watchdog
from rankwise.threads import ThreadFuture

COLLECTIVE_TAG, HEARTBEAT_TAG, _UNANSWERED_TAG = range(3)
PAYLOAD_TAGS = range(3, 1 << 20)
ENVELOPE_TAGS = range(1 << 20, 1 << 31)
_FOREVER = timedelta(days=3650)
_POLL_SECONDS = 0.25
_REMEDY = "On every host, set GLOO_SOCKET_IFNAME to the network interface that reaches the others, such as eth0."

Gloo = Any  # a ProcessGroupGloo, most of whose methods torch's type stubs leave out


class _GlooBackend(dist.ProcessGroupGloo):
    """torch's `_set_pg_timeout` goes to a group's backend, not to the group."""

    watchdog: Watchdog

    def _set_default_timeout(self, timeout: timedelta) -> None:
        super()._set_default_timeout(timeout)
        self.watchdog.timeout = timeout.total_seconds()


def connect_gloo(rendezvous: Rendezvous) -> Gloo:
    """Where one rank cannot reach another, Gloo keeps that other waiting for hours. Here both raise."""
    store, own = dist.PrefixStore("gloo", rendezvous.store), rendezvous.ranks[rendezvous.rank]
    # A rank without its interface gives Gloo no address, and a TCPStore that waits for one answers nothing else.
    missing = _missing_interface()
    rendezvous.raise_first("interface", missing and f"On rank {own}, {missing}. {_REMEDY}")
    connect = partial(_GlooBackend, store, rendezvous.rank, len(rendezvous.ranks), rendezvous.timeout)
    connecting = ThreadFuture(connect, "rankwise-connect")
    rendezvous.watchdog.wait_in_setup(lambda _: bool(wait([connecting], _POLL_SECONDS).done))
    connecting.thread.join()
    if error := connecting.exception():
        rendezvous.raise_if_killed()
        message = f"rank {own} could not connect to its peers. {_REMEDY} Gloo said: {error}"
        rendezvous.watchdog.fail(CollectiveError(message, [own]))
    return connecting.result()


def _missing_interface() -> str | None:
    wanted = os.environ.get("GLOO_SOCKET_IFNAME")
    if not wanted:
        return None
    interfaces = psutil.net_if_addrs().items()
    usable = [name for name, addresses in interfaces if any(it.family in (AF_INET, AF_INET6) for it in addresses)]
    if all(name in usable for name in wanted.split(",") if name):
        return None
    return f"GLOO_SOCKET_IFNAME is {wanted}, but the host's interfaces are {', '.join(usable)}"


class ConnectionLost(Exception):
    def __init__(self, peer: int | None) -> None:
        self.peer = peer


class GlooRequest(NamedTuple):
    """A send or receive that has begun. It must be kept until it is over, or Gloo stops serving its connection."""

    peer: int | None
    work: dist.Work

    def wait(self) -> int:
        """Returns the peer, which a receive from any rank learns only now."""
        try:
            self.work.wait(_FOREVER)
        except RuntimeError as error:
            raise ConnectionLost(self.peer) from error
        return _compat.source_rank(self.work) if self.peer is None else self.peer


class Connections:
    def __init__(self, gloo: Gloo) -> None:
        self._gloo = gloo
        self.peers = [peer for peer in range(gloo.size()) if peer != gloo.rank()]

    def send(self, tensor: Tensor, peer: int, tag: int) -> GlooRequest:
        payload = [as_bytes(tensor)]
        try:
            return GlooRequest(peer, self._gloo.send(payload, peer, tag))
        except RuntimeError as error:
            raise ConnectionLost(peer) from error

    def recv(self, tensor: Tensor, peer: int | None, tag: int) -> GlooRequest:
        into = [as_bytes(tensor)]
        try:
            work = self._gloo.recv_anysource(into, tag) if peer is None else self._gloo.recv(into, peer, tag)
        except RuntimeError as error:
            raise ConnectionLost(peer) from error
        return GlooRequest(peer, work)

    def close(self) -> None:
        """Close every connection, which ends the waits on them. A timeout is Gloo's only way to do that."""
        for peer in self.peers:
            with suppress(ConnectionLost, RuntimeError):
                self.recv(torch.empty(1, device="cpu"), peer, _UNANSWERED_TAG).work.wait(timedelta(milliseconds=1))
