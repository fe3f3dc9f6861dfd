"""The status of ranks on other hosts, for the watchdog.

Ranks exchange small heartbeat messages on request. A background thread answers, whatever the main one is busy with.
"""

import json
import math
import threading
import time
from collections import deque
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from rankwise.backend.errors import CollectiveError
from rankwise.backend.gloo import HEARTBEAT_TAG, ConnectionLost, Connections, GlooRequest
from rankwise.backend.headers import Header
from rankwise.backend.watchdog import PeerStatus, Watchdog
from rankwise.clock import RunningClock

_MESSAGE_BYTES = 4096
_SLOTS = 2  # receives posted for each peer, so that an error can be sent at once though an earlier message is unread
_POLL_SECONDS = 0.002


class Heartbeat(PeerStatus):
    """Receives are always posted, and a message has arrived once its last byte has. Each acknowledges those read."""

    def __init__(self, connections: Connections, rank: int, ranks: list[int], local: Watchdog | None) -> None:
        super().__init__(rank, ranks)
        # Ranks watch each other in a ring: whichever finds a fault tells all the others.
        self.watched = sorted({(rank + step) % len(ranks) for step in (-1, 1)} - {rank})
        self.calls, self.last_call, self.busy = 0, Header(0, 0), False  # this rank's collectives
        self._connections, self._local = connections, local
        self._leaving = False
        self._own_error: CollectiveError | None = None
        self._peer_error: CollectiveError | None = None
        self._lock, self._clock = threading.RLock(), RunningClock()
        self._latest: dict[int, dict[str, Any]] = {}
        self._lost_at: dict[int, float] = {}  # when each broken connection was noticed
        self._probed_at = dict.fromkeys(self.peers, -math.inf)
        self._sent, self._read = dict.fromkeys(self.peers, 0), dict.fromkeys(self.peers, 0)
        self._receives: dict[int, deque[GlooRequest]] = {peer: deque() for peer in self.peers}
        self._unacknowledged: dict[int, deque[GlooRequest]] = {peer: deque() for peer in self.peers}
        self._slots = torch.zeros(len(ranks), _SLOTS, _MESSAGE_BYTES, dtype=torch.uint8, device="cpu")
        self._bytes = self._slots.numpy()
        for peer in self.peers:
            for slot in range(_SLOTS):
                self._post_receive(peer, slot)

    def publish(self, error: CollectiveError) -> None:
        self._own_error = error
        self.probe(self.peers)
        if self._local:
            self._local.report(error)

    def published(self) -> CollectiveError | None:
        return self._peer_error or (self._local.poll() if self._local else None)

    def gone(self, peers: Iterable[int], for_seconds: float = 0) -> list[int]:
        since = self._clock.now() - for_seconds
        return [peer for peer in peers if self._lost_at.get(peer, math.inf) <= since]

    def announce_leaving(self) -> None:
        self._leaving = True

    def is_leaving(self, peer: int) -> bool:
        return self._leaving if peer == self.rank else bool(self._latest.get(peer, {}).get("leaving"))

    def last_collective(self, peer: int) -> tuple[int, Header]:
        status = self._latest.get(peer)
        return (status["calls"], Header(*status["last_call"])) if status else (0, Header(0, 0))

    def describe_last_call(self) -> str:
        return self.last_call.describe(self.ranks)

    def behind(self) -> list[int]:
        """A peer that is still busy in an earlier call is only waiting for another."""
        idle = ((peer, it) for peer, it in list(self._latest.items()) if not (it["busy"] or it["leaving"]))
        return [peer for peer, status in idle if status["calls"] < self.calls]

    def probe(self, peers: Iterable[int], interval: float = 0) -> None:
        """A send also shows whether the connection is broken. Too many would delay an error queued behind them."""
        with self._lock:
            now = self._clock.now()
            for peer in peers:
                if now - self._probed_at[peer] >= interval:
                    self._probed_at[peer] = now
                    self._send(peer, wants_reply=True)

    def receive(self) -> None:
        with self._lock:
            asking = []
            for peer in np.flatnonzero(self._bytes[:, :, -1].any(1)).tolist():
                while self._bytes[peer, slot := self._read[peer] % _SLOTS, -1]:
                    self._receives[peer].popleft().wait()
                    status = self._latest[peer] = json.loads(self._bytes[peer, slot].tobytes())
                    self._read[peer] += 1
                    self._post_receive(peer, slot)
                    while self._acknowledged(peer) < status["read"]:
                        self._unacknowledged[peer].popleft()
                    if status["error"] and not self._peer_error:
                        self._peer_error = CollectiveError.from_json(status["error"])
                    if status["wants_reply"]:
                        asking.append(peer)
            for peer in asking:
                self._send(peer, wants_reply=False)

    def ping(self, peers: Iterable[int], seconds: float) -> list[int]:
        """Peers that are known to have finished with the group need not reply."""
        silent, end = [peer for peer in peers if not self._has_finished(peer)], self._clock.now() + seconds
        with self._lock:
            self.probe(silent)
            sent = dict(self._sent)
        while True:
            with self._lock:
                self.receive()
                silent = [peer for peer in silent if self._acknowledged(peer) < sent[peer]]
            silent = [peer for peer in silent if not self._has_finished(peer)]
            if not silent or self._clock.now() > end:
                return silent
            time.sleep(_POLL_SECONDS)

    def _has_finished(self, peer: int) -> bool:
        return peer in self._lost_at or self.is_leaving(peer) or bool(self._latest.get(peer, {}).get("error"))

    def _acknowledged(self, peer: int) -> int:
        return self._sent[peer] - len(self._unacknowledged[peer])

    def _send(self, peer: int, wants_reply: bool) -> None:
        error = self._own_error and self._own_error.to_json(_MESSAGE_BYTES * 2 // 3)
        status = dict(calls=self.calls, last_call=self.last_call[:2], busy=self.busy, leaving=self._leaving)
        text = json.dumps(dict(status, error=error, read=self._read[peer], wants_reply=wants_reply))
        message = torch.frombuffer(bytearray(text.encode().ljust(_MESSAGE_BYTES)), dtype=torch.uint8)
        try:
            self._unacknowledged[peer].append(self._connections.send(message, peer, HEARTBEAT_TAG))
            self._sent[peer] += 1
        except ConnectionLost:
            self._lost_at.setdefault(peer, self._clock.now())

    def _post_receive(self, peer: int, slot: int) -> None:
        self._bytes[peer, slot, -1] = 0
        try:
            self._receives[peer].append(self._connections.recv(self._slots[peer, slot], peer, HEARTBEAT_TAG))
        except ConnectionLost:
            self._lost_at.setdefault(peer, self._clock.now())
