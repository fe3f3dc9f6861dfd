"""A communicator as a user would write one, with faults to order: --communicator tests.diagnostics.faults:factory.

The variable FAULTS holds them, as a JSON list of the fields of `Fault`.
"""

import json
import os
import random
import signal
import subprocess
import time
from dataclasses import dataclass, field

import torch
import torch.distributed as dist

BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass
class Fault:
    pattern: str
    sender: int | None = None  # World ranks. With both, the fault is the link's.
    receiver: int | None = None
    only: str | None = None  # one collective
    count: int | None = None  # only inputs of this many elements
    rate: float = 1.0
    calls: list[int] | None = None  # only these, counted among the calls that it could spoil
    bit: int | None = None
    place: int | None = None
    seen: int = 0
    earlier: dict = field(default_factory=dict)

    def __post_init__(self):
        self.dice = random.Random(f"{self.sender} {self.receiver}")

    def strike(self, collective, count, values):
        """Return `values`, or a spoiled copy."""
        if self.only not in (None, collective) or self.count not in (None, count):
            return values
        key = (collective, values.shape, values.dtype)
        earlier, self.earlier[key] = self.earlier.get(key, values), values.clone()
        self.seen += 1
        if self.dice.random() >= self.rate or (self.calls and self.seen not in self.calls):
            return values
        spoiled = self._spoil(values.clone().view(-1), earlier.reshape(-1))
        return spoiled if self.pattern == "short" else spoiled.view(values.shape)

    def _spoil(self, flat, earlier):
        place = self.dice.randrange(len(flat)) if self.place is None else self.place
        half = len(flat) // 2
        match self.pattern:
            case "flip":
                bit = self.dice.randrange(8 * flat.element_size() - 1) if self.bit is None else self.bit
                flat.view(BITS[flat.element_size()])[place] ^= 1 << bit
            case "stale":
                return earlier
            case "stale chunk":
                flat[half : half + 64] = earlier[half : half + 64]
            case "missing":
                flat.zero_()
            case "misplaced":
                return flat.roll(half)
            case "swapped chunks":
                size = min(32, half)
                flat[:size], flat[half : half + size] = flat[half : half + size].clone(), flat[:size].clone()
            case "doubled":
                flat *= 2
            case "stuck":
                flat[place] = 100
            case "plus one":
                flat[0] += 1
            case "nan" if flat.is_floating_point():
                flat[place] = torch.nan
            case "short":
                return flat[1:]
            case "sleep":
                time.sleep(3600)
            case "pause":
                own = os.getpid()
                subprocess.run(f"kill -STOP {own}; sleep 2.2; kill -CONT {own}; sleep 0.2", shell=True, check=True)
            case "raise":
                raise RuntimeError("the cable is loose")
            case "die" | "freeze":
                os.kill(os.getpid(), signal.SIGKILL if self.pattern == "die" else signal.SIGSTOP)
        return flat


def add_up(parts):
    dtype = parts[0].dtype
    return sum(
        part.to(torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype) for part in parts
    ).to(dtype)


class Communicator:
    """Every rank gathers every input, so that a fault can sit on any one link."""

    def __init__(self, group):
        self.group, self.me = group, dist.get_rank()
        self.faults = [Fault(**fields) for fields in json.loads(os.environ.get("FAULTS", "[]"))]

    def all_reduce(self, x):
        return self._pass("all_reduce", x, add_up(self._exchange("all_reduce", x)), None, self.me)

    def all_gather(self, x, dim):
        return self._pass("all_gather", x, torch.cat(self._exchange("all_gather", x), dim), None, self.me)

    def _exchange(self, collective, x):
        senders = dist.get_process_group_ranks(self.group)
        parts = [torch.empty_like(x) for _ in senders]
        dist.all_gather(parts, self._pass(collective, x, x, self.me, None), self.group)
        return [self._pass(collective, x, part, sender, self.me) for sender, part in zip(senders, parts, strict=True)]

    def _pass(self, collective, x, values, sender, receiver):
        for fault in self.faults:
            if (fault.sender, fault.receiver) == (sender, receiver):
                values = fault.strike(collective, x.numel(), values)
        return values


class Complete(Communicator):
    """With some of the optional collectives. For the world only."""

    def reduce_scatter(self, x, dim):
        mine = add_up(self._exchange("reduce_scatter", x)).chunk(self.group.size(), dim)[self.me]
        return self._pass("reduce_scatter", x, mine, None, self.me)

    def broadcast(self, x, src):
        return self._pass("broadcast", x, self._exchange("broadcast", x)[src], None, self.me)

    def send(self, x, dst):
        dist.send(self._pass("send", x, x, self.me, None), dst)

    def recv(self, shape, dtype, src):
        x = torch.empty(shape, dtype=dtype)
        dist.recv(x, src)
        return self._pass("send", x, self._pass("send", x, x, src, self.me), None, self.me)


class Ring(Communicator):
    """Relays blocks from rank to rank, so that one bad link spoils the results of all ranks beyond it."""

    def _exchange(self, collective, x):
        world = self.group.size()
        before, parts = (self.me - 1) % world, {self.me: x}
        for hop in range(1, world):
            sending, arrived = (
                dist.isend(parts[(self.me - hop + 1) % world], (self.me + 1) % world),
                torch.empty_like(x),
            )
            dist.recv(arrived, before)
            sending.wait()
            parts[(self.me - hop) % world] = self._pass(collective, x, arrived, before, self.me)
        return [parts[rank] for rank in range(world)]


class OwnOrder(Communicator):
    """Each rank starts the sum with its own values: within any bound, but the ranks' bits differ."""

    def all_reduce(self, x):
        parts = self._exchange("all_reduce", x)
        return sum(parts[self.me :] + parts[: self.me])


class Restless(Communicator):
    """All ranks add in one order, and it changes from call to call."""

    calls = 0

    def all_reduce(self, x):
        parts, self.calls = self._exchange("all_reduce", x), self.calls + 1
        first = self.calls % len(parts)
        return sum(parts[first:] + parts[:first])


class Mismatched(Communicator):
    def all_reduce(self, x):
        dist.all_reduce(x, dist.ReduceOp.MAX if self.me == 2 else dist.ReduceOp.SUM, self.group)
        return x


def factory(group):
    return Communicator(group)
