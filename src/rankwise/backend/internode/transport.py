"""The transport for ranks on several hosts. Where shared memory cannot be had, every rank is a host of its own."""

import math
import struct
from hashlib import blake2b

import torch
from torch.utils._python_dispatch import _disable_current_modes

from rankwise.backend.calls import Call, Op, Parts
from rankwise.backend.errors import CollectiveError, reentered
from rankwise.backend.gloo import Gloo, Wires
from rankwise.backend.headers import Header, find_mismatch, make_header
from rankwise.backend.internode.messages import Messages
from rankwise.backend.internode.relay import Relay
from rankwise.backend.internode.steps import Steps
from rankwise.backend.internode.watch import Watch
from rankwise.backend.moves import as_bytes, run_as_moves
from rankwise.backend.rendezvous import Rendezvous
from rankwise.backend.shm.connect import Neighbours

# In other dtypes one host's sum may overflow though the average does not, so each rank sends its own term.
_AVERAGED_BY_HOST = (torch.float32, torch.float64, torch.bfloat16, torch.complex64, torch.complex128)
_FINGERPRINTED = struct.Struct("4q")


class HostsTransport:
    def __init__(self, gloo: Gloo, rendezvous: Rendezvous, neighbours: Neighbours) -> None:
        self._rank, self._ranks, self._size = rendezvous.rank, rendezvous.ranks, len(rendezvous.ranks)
        self.name = "shared memory + gloo" if len(neighbours.hosts) < self._size else "gloo"
        wires, local = Wires(gloo), neighbours.transport
        self._local, self.crowded = local, bool(local and local.crowded)
        self._watch = Watch(wires, self._rank, self._ranks, rendezvous.timeout.total_seconds(), local)
        steps = Steps(wires, self._watch, local)
        if local:
            local.timeout = math.inf  # a neighbour may be late only because it waits for another host
            local.describe_calls_with(self._watch.roster.describe_last_call)
        self._by_host = Relay(steps, self._rank, neighbours.hosts)
        self._by_rank = Relay(steps, self._rank, [[rank] for rank in range(self._size)])
        self._messages = Messages(wires, self._watch, self._rank, self._ranks)
        self.send, self.recv, self.condemn = self._messages.send, self._messages.recv, self._watch.condemn

    @property
    def timeout(self) -> float:
        return self._watch.timeout

    @timeout.setter
    def timeout(self, seconds: float) -> None:
        self._watch.timeout = seconds

    @property
    def failure(self) -> CollectiveError | None:
        return self._watch.failure

    def collective(self, call: Call, output: Parts, input: Parts, moves_data: bool = True) -> None:
        self._watch.check()
        header, roster = make_header(call, output, input, self._rank, self._size), self._watch.roster
        if roster.busy:
            self._watch.fail(reentered(self._ranks[self._rank]))
        roster.busy, roster.last_call, roster.calls = True, header, roster.calls + 1
        relay = self._by_rank if call.op == Op.AVG and call.dtype not in _AVERAGED_BY_HOST else self._by_host
        try:
            with _disable_current_modes():  # the caller's FLOP counters and checkpoint policies must not see this work
                if self._by_host.add_up(self._balance(header)):
                    self._watch.fail(self._mismatch(header))
                if moves_data:
                    run_as_moves(relay, call, output, input, self._rank, self._size)
        except BaseException as error:
            self._watch.give_up(f"was stopped by {type(error).__name__} in {call.kind.name.lower()}")
            raise
        roster.busy = False

    def agree(self, call: Call, output: Parts, input: Parts) -> None:
        self.collective(call, output, input, moves_data=False)

    def waiting_for(self) -> list[int]:
        return [self._ranks[peer] for peer in self._watch.late_peers()]

    def killed(self) -> list[int]:
        """Each rank looks only at the two beside it: whichever finds a fault tells all the others."""
        beside = {(self._rank + step) % self._size for step in (-1, 1)} - {self._rank}
        self._watch.roster.probe(beside)
        return [self._ranks[peer] for peer in self._watch.roster.killed(beside)]

    def abort(self) -> None:
        self._watch.leave()
        if self._local:
            self._local.abort()

    def close(self) -> None:
        self._watch.roster.leaving = True
        self._messages.flush()
        self._watch.close()
        if self._local:
            self._local.close()

    def _balance(self, header: Header) -> int:
        """The ranks' balances add up to 0 if all make one call, and every send fits its receive."""
        sent = sum(_fingerprint(header.word, self._rank, peer, nbytes) for peer, nbytes in enumerate(header.sends))
        due = sum(_fingerprint(header.word, peer, self._rank, nbytes) for peer, nbytes in enumerate(header.receives))
        return sent - due

    def _mismatch(self, own: Header) -> CollectiveError:
        size, row = self._size, torch.tensor([own.word, own.nbytes, *own.receives, *own.sends], device="cpu")
        rows = row.new_empty(size, len(row))
        self._by_host.spread([as_bytes(each) for each in rows], as_bytes(row))
        headers = [Header(each[0], each[1], each[2 : 2 + size], each[2 + size :]) for each in rows.tolist()]
        mismatch = find_mismatch(headers, self._ranks)
        assert mismatch
        return mismatch


def _fingerprint(*facts: int) -> int:
    return int.from_bytes(blake2b(_FINGERPRINTED.pack(*facts), digest_size=5).digest())
