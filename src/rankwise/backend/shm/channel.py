"""The state that the collective kernel keeps for one thread of one rank."""

import struct
import threading
from functools import partial

import numpy as np
from torch import Tensor

from rankwise.backend.shm.cores import CoreChanger
from rankwise.backend.shm.health import SegmentStatus, check_collective
from rankwise.backend.shm.kernels.records import LANE, OPERANDS, SPAN, TABLES
from rankwise.backend.watchdog import Watchdog

# Waking a sleeper takes tens of microseconds, so a rank with a core of its own spins for longer than that.
SPIN_NS = 200_000
_CROWDED_SPIN_NS = 50_000  # during which it gives way to any late rank on its core
# Trays that stay in the L2 cache are fastest, unless every step costs a context switch.
_ALL_TRAYS_BYTES = 128 << 10
_LEAST_TRAY_BYTES = 16 << 10


class Lane:
    def __init__(self, index: int, watchdog: Watchdog[SegmentStatus], reducer: int, crowded: bool) -> None:
        segment = watchdog.status.segment
        self._watch = partial(check_collective, watchdog, index)
        self._change_core = CoreChanger()
        self._operands = np.zeros((2, segment.size), np.int64)
        self._record = np.zeros(1, LANE)
        self._table = struct.Struct(f"{2 * segment.size}q")
        self.tables = segment.view(segment.desk(segment.rank, index) + TABLES, SPAN, 2 * segment.size)
        self.address = self._record.ctypes.data
        peers = max(1, segment.size - 1)
        largest = segment.buffer_bytes // peers
        fields = {
            "rank": segment.rank,
            "size": segment.size,
            "index": index,
            "lanes": segment.lanes,
            "desks": segment.desk(0, index),
            "desk_stride": segment.rank_bytes,
            "buffers_offset": segment.buffers_offset,
            "buffer_bytes": segment.buffer_bytes,
            "tray_bytes": (largest if crowded else min(largest, max(_LEAST_TRAY_BYTES, _ALL_TRAYS_BYTES // peers)))
            & -64,
            "bell": segment.lane_bell(index),
            "failed": segment.failed,
            "spin_ns": _CROWDED_SPIN_NS if crowded else SPIN_NS,
            "thread": 0 if index else threading.get_ident(),
            "watch": id(self._watch),
            "change_core": 0 if crowded else id(self._change_core),
            "reducer": reducer,
            "sources": self._operands[0].ctypes.data,
            "targets": self._operands[1].ctypes.data,
        }
        for name, value in fields.items():
            self._record[name] = value

    def operands(self) -> list[int]:
        """Those of the last call that asked for every lane."""
        return [self._record[name].item() for name in OPERANDS]

    def list_parts(self, side: int, parts: list[Tensor]) -> None:
        """Write the table of receives (side 0) or of sends (side 1)."""
        spans = [number for part in parts for number in (part.data_ptr(), part.nbytes)]
        self._table.pack_into(self.tables.data, side * self._table.size, *spans)
