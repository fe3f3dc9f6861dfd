"""A rank's private state for the kernels: its channels for collectives, and its rings for sends and receives."""

import os
import struct
import threading
import time
from contextlib import suppress
from functools import partial

import numpy as np
from torch import Tensor

from rankwise.backend.shm.files import fault_in
from rankwise.backend.shm.kernels.records import CHANNEL, LISTED, OPERANDS, P2P_STATE, PEER_STATE
from rankwise.backend.shm.segment import Segment, SegmentStatus, check_collective
from rankwise.backend.watchdog import Watchdog

# Waking a sleeper takes tens of microseconds, so a rank with a core of its own spins for longer than that.
SPIN_NS = 200_000
_OVERSUBSCRIBED_SPIN_NS = 50_000  # during which it yields to any late rank on its CPU
# Slots that stay in the L2 cache are fastest, unless every barrier costs a context switch.
_ALL_SLOTS_BYTES = 128 << 10
_MIN_SLOT_BYTES = 16 << 10
_MIGRATION_BACKOFF = 10  # times a migration's duration; on a busy machine they are slow and do not last


class Channel:
    """Owns a `records.CHANNEL`, and the objects whose addresses are in it."""

    def __init__(self, index: int, watchdog: Watchdog[SegmentStatus], reduce: int, oversubscribed: bool) -> None:
        segment = watchdog.status.segment
        self._check = partial(check_collective, watchdog, index)
        self._migrate = _Migrator()
        self._operands = np.zeros((2, segment.size), np.int64)
        self._record = np.zeros(1, CHANNEL)
        self._table = struct.Struct(f"{2 * segment.size}q")
        self.spans = segment.spans(segment.rank, index)
        self.address = self._record.ctypes.data
        peers = max(1, segment.size - 1)
        slot_bytes = segment.buffer_bytes // peers
        if not oversubscribed:
            slot_bytes = min(slot_bytes, max(_MIN_SLOT_BYTES, _ALL_SLOTS_BYTES // peers))
        _fill(
            self._record,
            rank=segment.rank,
            size=segment.size,
            index=index,
            channel_count=segment.channel_count,
            control_blocks=segment.control_block(0, index),
            rank_stride=segment.rank_bytes,
            buffers_offset=segment.buffers_offset,
            buffer_bytes=segment.buffer_bytes,
            slot_bytes=slot_bytes & -64,
            futex=segment.channel_futex(index),
            failed=segment.failed,
            spin_ns=_OVERSUBSCRIBED_SPIN_NS if oversubscribed else SPIN_NS,
            thread=0 if index else threading.get_ident(),
            watchdog=id(self._check),
            migrate=0 if oversubscribed else id(self._migrate),
            reduce=reduce,
            sources=self._operands[0].ctypes.data,
            targets=self._operands[1].ctypes.data,
        )

    def operands(self) -> list[int]:
        """Those of the last call that returned NEEDS_ALL_CHANNELS."""
        return [self._record[name].item() for name in OPERANDS]

    def list_parts(self, side: int, parts: list[Tensor]) -> tuple[int, int]:
        """Write the spans received (side 0) or sent (side 1). Returns the address and size to give the kernel."""
        if not parts:
            return 0, 0
        spans = [number for part in parts for number in (part.data_ptr(), part.nbytes)]
        self._table.pack_into(self.spans.data, side * self._table.size, *spans)
        return LISTED, sum(spans[1::2])


class Rings:
    """Owns a `records.P2P_STATE`, and the objects whose addresses are in it."""

    def __init__(self, segment: Segment, oversubscribed: bool) -> None:
        self._migrate = _Migrator()
        self._peers = np.zeros(segment.size, PEER_STATE)
        self._record = np.zeros(1, P2P_STATE)
        self.address = self._record.ctypes.data
        for peer in range(segment.size):
            self._peers["newer"][peer] = segment.bounce(segment.rank, peer) - segment.ring(0, 0)
            if peer != segment.rank:  # or each message would take page faults until the rings had wrapped around
                fault_in(segment.ring(segment.rank, peer), segment.ring_stride)
                fault_in(segment.ring(peer, segment.rank), segment.ring_stride)
        _fill(
            self._record,
            rank=segment.rank,
            futexes=segment.p2p_futex(0),
            rings=segment.ring(0, 0),
            rank_stride=segment.rank_bytes,
            ring_stride=segment.ring_stride,
            capacity=segment.ring_capacity,
            bounce_bytes=segment.bounce_bytes,
            thread=threading.get_ident(),
            migrate=0 if oversubscribed else id(self._migrate),
            peers=self._peers.ctypes.data,
        )


class _Migrator:
    """Linux tends to wake a thread on its waker's CPU, so two ranks can share one for long while another idles."""

    def __init__(self) -> None:
        self._not_before = 0.0

    def __call__(self, core: int) -> None:
        """Move this thread off that core. It stays free to run wherever it could before."""
        start = time.monotonic()
        if start < self._not_before:
            return
        allowed = os.sched_getaffinity(0)
        with suppress(OSError):  # it may have no other core
            try:
                os.sched_setaffinity(0, set(allowed) - {core})
            finally:
                os.sched_setaffinity(0, allowed)
        self._not_before = start + (time.monotonic() - start) * _MIGRATION_BACKOFF


def _fill(record: np.ndarray, **fields: int) -> None:
    for name, value in fields.items():
        record[name] = value
