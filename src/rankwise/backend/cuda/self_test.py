"""Tests the IPC path on this hardware before any of the user's data takes it."""

import torch
from torch import Tensor

from rankwise.backend.calls import Kind, make_call
from rankwise.backend.cuda.bootstrap import IpcUnavailable
from rankwise.backend.cuda.ipc import BROKEN, IDLE, Abandoned, Ipc
from rankwise.clock import poll

LIMIT_SECONDS = 20.0
SMALL_ROUNDS = 34  # some ROCm releases lose an event's order after its 32nd use
_SMALL_LENGTH = 61


def connect_and_test(ipc: Ipc, reduces: bool) -> None:
    """If it fails on any rank, all raise the same `IpcUnavailable`."""
    device, bootstrap = ipc.device, ipc.bootstrap
    with device.on(device.new_stream()):  # one that can be left behind if it stalls
        exports = bootstrap.gather_or_raise(ipc.export)
        bootstrap.gather_or_raise(lambda: ipc.attach(exports))
        test = _SelfTest(ipc, reduces)
        for stage in (test.queue, test.name_stalled_link, test.check_finished, test.check_copies, test.check_sum):
            bootstrap.gather_or_raise(stage)


class _SelfTest:
    def __init__(self, ipc: Ipc, reduces: bool) -> None:
        self._ipc, self._reduces, self._stream = ipc, reduces, ipc.device.current_stream()
        self._rank, self._ranks = ipc.bootstrap.rank, ipc.bootstrap.ranks
        self._own_name = f"rank {self._ranks[self._rank]}"
        self._rounds: list[tuple[Tensor, Tensor]] = []  # what an all-gather should give, and what it gave
        self._sum: Tensor | None = None

    def queue(self) -> None:
        try:
            self._queue_collectives()
            self._ipc.barrier(IDLE)  # where the others hear of a rank that failed after the last step
        except Abandoned:
            return
        except Exception:
            self._ipc.bootstrap.max(BROKEN)
            raise

    def name_stalled_link(self) -> None:
        trace, self._ipc.trace = self._ipc.trace or [], None
        poll(self._stream.query, LIMIT_SECONDS, 0.002)
        for peer, before, after in trace:
            if before.query() and not after.query():
                raise IpcUnavailable(f"{self._link(peer)} stalled for {LIMIT_SECONDS:g} s in the self-test.")

    def check_finished(self) -> None:
        if not self._stream.query():
            raise IpcUnavailable(f"The self-test did not finish within {LIMIT_SECONDS:g} s on {self._own_name}.")

    def check_copies(self) -> None:
        wrong = torch.cat([wanted != got for wanted, got in self._rounds], 1).any(1)
        self._stream.synchronize()
        if True in (peers := wrong.tolist()):
            raise IpcUnavailable(f"{self._link(peers.index(True))} gave wrong bytes in the self-test.")

    def check_sum(self) -> None:
        if self._sum is not None:
            wrong = (self._sum != self._rounds[0][0].sum(0, dtype=torch.int32)).any()
            self._stream.synchronize()
            if wrong.tolist():
                raise IpcUnavailable(f"The self-test's all-reduce gave a wrong sum on {self._own_name}.")

    def _queue_collectives(self) -> None:
        size, first = len(self._ranks), 1
        for length in (self._ipc.slot_bytes // 32, *[_SMALL_LENGTH] * SMALL_ROUNDS):  # no value comes twice
            wanted = torch.arange(first, first + size * length, dtype=torch.int32, device=self._ipc.device.place)
            self._rounds.append((wanted.view(size, length), torch.zeros_like(wanted).view(size, length)))
            first += size * length
        self._ipc.trace = []
        for wanted, got in self._rounds:
            self._ipc.collective(make_call(Kind.ALL_GATHER, torch.int32), got, wanted[self._rank])
        if self._reduces:
            self._sum = self._rounds[0][0][self._rank].clone()
            self._ipc.collective(make_call(Kind.ALL_REDUCE, torch.int32), self._sum, self._sum)

    def _link(self, peer: int) -> str:
        return f"The link from rank {self._ranks[peer]} to {self._own_name}"
