"""The state that the kernels for sends and receives keep for one rank."""

import threading

import numpy as np

from rankwise.backend.shm.cores import CoreChanger
from rankwise.backend.shm.kernels.records import CRATES, MAIL
from rankwise.backend.shm.pages import fault_in
from rankwise.backend.shm.segment import Segment


class Rings:
    def __init__(self, segment: Segment, crowded: bool) -> None:
        self._change_core = CoreChanger()
        self._crates = np.zeros(segment.size, CRATES)
        self._record = np.zeros(1, MAIL)
        self.address = self._record.ctypes.data
        for peer in range(segment.size):
            self._crates["newer"][peer] = segment.crate(segment.rank, peer) - segment.ring(0, 0)
            if peer != segment.rank:  # or every message would meet new pages, until the rings had gone round once
                fault_in(segment.ring(segment.rank, peer), segment.ring_stride)
                fault_in(segment.ring(peer, segment.rank), segment.ring_stride)
        fields = {
            "rank": segment.rank,
            "bells": segment.mail_bell(0),
            "rings": segment.ring(0, 0),
            "rank_stride": segment.rank_bytes,
            "ring_stride": segment.ring_stride,
            "capacity": segment.ring_capacity,
            "crate_bytes": segment.crate_bytes,
            "thread": threading.get_ident(),
            "change_core": 0 if crowded else id(self._change_core),
            "crates": self._crates.ctypes.data,
        }
        for name, value in fields.items():
            self._record[name] = value
