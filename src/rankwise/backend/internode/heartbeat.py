"""Short notes on how a rank is doing, which reach a peer whatever its main thread is busy with."""

import json
from collections import deque
from typing import Any

import numpy as np
import torch

from rankwise.backend.gloo import BULLETIN_TAG, ConnectionLost, Posted, Wires
from rankwise.clock import RunningClock

BULLETIN_BYTES = 4096
_SLOTS = 2  # for each peer, so that a rank's last words leave at once though an earlier note is unread

News = dict[str, Any]


class Heartbeat:
    """Receives are always posted, and a note has arrived once its last byte has. For one thread at a time."""

    def __init__(self, wires: Wires, clock: RunningClock) -> None:
        self._wires, self._clock = wires, clock
        self._slots = torch.zeros(len(wires.peers) + 1, _SLOTS, BULLETIN_BYTES, dtype=torch.uint8, device="cpu")
        self._texts = self._slots.numpy()
        self._receives: dict[int, deque[Posted]] = {peer: deque() for peer in wires.peers}
        self._unconfirmed: dict[int, deque[Posted]] = {peer: deque() for peer in wires.peers}
        self._heard = dict.fromkeys(wires.peers, 0)
        self.told = dict.fromkeys(wires.peers, 0)  # how many notes each peer has been sent
        self.lost: dict[int, float] = {}  # when each broken connection was noticed
        for peer in wires.peers:
            for slot in range(_SLOTS):
                self._listen(peer, slot)

    def tell(self, peer: int, news: News) -> None:
        text = json.dumps([self._heard[peer], news]).encode().ljust(BULLETIN_BYTES)
        note = torch.frombuffer(bytearray(text), dtype=torch.uint8)
        try:
            self._unconfirmed[peer].append(self._wires.send(note, peer, BULLETIN_TAG))
            self.told[peer] += 1
        except ConnectionLost:
            self.lost.setdefault(peer, self._clock.now())

    def confirmed(self, peer: int) -> int:
        """How many of them it is known to have read."""
        return self.told[peer] - len(self._unconfirmed[peer])

    def read(self) -> list[tuple[int, News]]:
        arrived = []
        for peer in np.flatnonzero(self._texts[:, :, -1].any(1)).tolist():
            while self._texts[peer, slot := self._heard[peer] % _SLOTS, -1]:
                self._receives[peer].popleft().wait()
                confirmed, news = json.loads(self._texts[peer, slot].tobytes())
                arrived.append((peer, news))
                self._heard[peer] += 1
                self._listen(peer, slot)
                while self.confirmed(peer) < confirmed:
                    self._unconfirmed[peer].popleft()
        return arrived

    def _listen(self, peer: int, slot: int) -> None:
        self._texts[peer, slot, -1] = 0
        try:
            self._receives[peer].append(self._wires.recv(self._slots[peer, slot], peer, BULLETIN_TAG))
        except ConnectionLost:
            self.lost.setdefault(peer, self._clock.now())
