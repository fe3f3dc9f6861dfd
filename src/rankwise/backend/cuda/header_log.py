"""Compares the headers of calls that were launched without waiting for any peer, many calls at a time.

A rank joins a round whenever it has calls that are not yet compared. The round covers as many as every rank has
logged, so all ranks agree on where the next begins, whatever their timing.
"""

from collections import deque
from itertools import accumulate, islice

import numpy as np
import torch

from rankwise._compat import disable_dispatch_modes
from rankwise.backend.calls import Call, Kind, Parts, Reduction, make_call
from rankwise.backend.headers import Checksum, Sizes, sizes_of, to_int64
from rankwise.backend.sequencer import Sequencer
from rankwise.backend.transport import Transport
from rankwise.backend.work import Work


class HeaderLog:
    def __init__(self, host: Transport, sequencer: Sequencer, rank: int, size: int) -> None:
        self.entries: deque[tuple[Call, Sizes, Sizes]] = deque()  # not yet compared
        self._host, self._sequencer, self._size, self._checksum = host, sequencer, size, Checksum(rank, size)
        self._logged = self._compared = 0
        self._background = Work([])

    def append(self, call: Call, output: Parts, input: Parts) -> None:
        self.entries.append((call, sizes_of(output), sizes_of(input)))
        self._logged += 1

    def compare_some(self) -> None:
        """Queue one round, for a timer. A mismatch fails the group."""
        end = self._logged
        if self.entries and self._background.done:
            self._background = self._sequencer.enqueue(lambda *_: self._round(end), _SUM, [], [], [])

    def compare_all(self) -> Work:
        """Queue the comparison of every call so far. It must come before the group's next collective on the host."""
        end = self._logged

        def compare(*_: object) -> None:
            while self._compared < end:
                self._round(end)

        return self._sequencer.submit(compare, _SUM, [], [], []) if self.entries else Work([])

    def _round(self, end: int) -> None:
        if (count := end - self._compared) <= 0:
            return
        entries = list(islice(self.entries, count))
        self._agree(*entries[0])  # so that a rank that is late, dead or in a CPU collective is named with this call
        # Weighted by position, so that two calls in the other order do not cancel out.
        sums = list(accumulate(self._checksum(*entry) * (2 * index + 1) for index, entry in enumerate(entries)))
        total, squares, checksum = self._all_reduce(_SUM, count, count**2, sums[-1])
        if self._size * squares != total**2:  # the counts differ
            (count,) = self._all_reduce(_MIN, count)
            (checksum,) = self._all_reduce(_SUM, sums[count - 1])
        for entry in entries[:count] if checksum else ():
            self._agree(*entry)
        for _ in range(count):
            self.entries.popleft()
        self._compared += count

    def _agree(self, call: Call, output: Sizes, input: Sizes) -> None:
        def shaped(sizes: Sizes) -> Parts:
            if isinstance(sizes, int):
                return torch.empty(sizes // call.dtype.itemsize, dtype=call.dtype, device="meta")
            return [torch.empty(each // call.dtype.itemsize, dtype=call.dtype, device="meta") for each in sizes]

        with disable_dispatch_modes():
            self._host.agree(call, shaped(output), shaped(input))

    def _all_reduce(self, call: Call, *numbers: int) -> list[int]:
        values = np.array([to_int64(number) for number in numbers], np.int64)
        with disable_dispatch_modes():
            tensor = torch.from_numpy(values)
            self._host.collective(call, tensor, tensor)
        return values.tolist()


_SUM, _MIN = (make_call(Kind.ALL_REDUCE, torch.int64, op) for op in (Reduction.SUM, Reduction.MIN))
