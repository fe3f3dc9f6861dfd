"""Measures each case on every contender in turn, in short rounds, so that all meet the same machine."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist

from rankwise.backend import memory
from rankwise.diagnostics.bench.overlap import Matmul, Overlap
from rankwise.diagnostics.bench.settings import Settings
from rankwise.diagnostics.bench.timing import Gate, time_calls
from rankwise.diagnostics.buffers import Buffers
from rankwise.diagnostics.collectives import Case
from rankwise.diagnostics.communicators import (
    FLOOR,
    Call,
    Communicator,
    MalformedResult,
    Torch,
    make_communicator,
    names_a_communicator,
    summary,
)
from rankwise.diagnostics.control import Control
from rankwise.diagnostics.data import Data
from rankwise.diagnostics.names import dtype_name, size_name
from rankwise.errors import InputError, RankwiseError

_ROUNDS = 5


@dataclass(frozen=True)
class Row:
    """One contender on one case. Times are in microseconds, bandwidths in 1e9 bytes a second."""

    collective: str
    size: int
    count: int
    dtype: str
    op: str | None
    contender: str
    transport: str
    mean_us: float  # The mean, least and greatest over ranks of each rank's mean.
    min_us: float
    max_us: float
    p99_us: float  # over all calls on all ranks
    median_us: float  # the slowest rank's median
    algbw: float
    busbw: float
    wrong: int
    ratio: float | None = None  # a peer's median over the first contender's: above 1, the peer is slower
    link: tuple[int, int] | None = None
    overlap: Overlap | None = None


@dataclass(frozen=True)
class Results:
    hosts: list[str]
    cases: list[list[Row]]


@dataclass
class _Entrant:
    name: str
    communicator: Communicator
    buffers: Buffers
    pristine: torch.Tensor
    times: list[float] = field(default_factory=list)

    def __post_init__(self) -> None:
        start = self.communicator.bind(self.buffers)
        self.call: Call = partial(_start_and_wait, start) if self.buffers.case.asynchronous else start


def _start_and_wait(start: Call) -> object:
    work = start()
    return work.wait() if hasattr(work, "wait") else work


class Bench:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.control = Control(settings.device)
        self.control.require_same(settings)
        self._cases = settings.cases(self.control.world)
        self._require_memory()
        self._contenders = self._make_contenders()
        self._data = Data(0, self.control.world, self.control.device)
        self._gate = Gate(self.control)
        self._matmul = Matmul(self.control) if settings.overlap else None

    def measure(self) -> Iterator[list[Row]]:
        """For each case, the first contender's row and then those of the peers that can run it."""
        for case in self._cases:
            entrants = self._enter(case)
            self._race(entrants, self.settings.iterations_for(case.nbytes(self.control.world)))
            first, *peers = (self._row(entrant) for entrant in entrants)
            del entrants
            yield [first, *(replace(peer, ratio=peer.median_us / first.median_us) for peer in peers)]
        for _, communicator in self._contenders:
            communicator.close()

    def _require_memory(self) -> None:
        largest = max(case.nbytes(self.control.world) for case in self._cases)
        copies = 5 + 3 * self.settings.shared + bool(self.settings.against)  # ours, the masks and the libraries' own
        self.control.require_memory(copies * largest, f"A size of {size_name(largest)}", "Use a smaller -e.")

    def _make_contenders(self) -> list[tuple[str, Communicator]]:
        world, own, device = dist.group.WORLD, self.settings.communicator, self.control.device
        assert world is not None
        first = (own, make_communicator(own, world, device)) if own else (self.settings.backend, Torch(world, device))
        for case in self._cases:
            if not first[1].supports(case):
                raise InputError(f"{first[0]} has no {_describe(case)}. Choose another --collective, -d or -o.")
        peers = [(name, self._make_peer(name)) for name in self.settings.against]
        if self.settings.overlap and device.type == "cuda" and first[0] == "rankwise":
            peers.append(("copy engine", self._make_copy_engine()))
        return [first, *peers]

    def _make_copy_engine(self) -> Communicator:
        """A group reads the variable at its first CUDA collective."""
        group = dist.new_group(backend="rankwise")
        with patch.dict(os.environ, RANKWISE_COPY_ENGINE="1"):
            dist.all_reduce(torch.zeros(1, device=self.control.device), group=group)
        return Torch(group, self.control.device)

    def _make_peer(self, name: str) -> Communicator:
        if not names_a_communicator(name):
            return Torch(dist.new_group(backend=name), self.control.device)
        # What a peer hands to torch.distributed must not be served by the backend that it is compared with.
        group = dist.new_group(backend="nccl" if self.settings.device == "cuda" else "gloo")
        return make_communicator(name, group, self.control.device)

    def _enter(self, case: Case) -> list[_Entrant]:
        """Contenders use the very same tensors where they can, so that none has luckier pages."""
        made: dict[tuple[Case, bool], tuple[Buffers, torch.Tensor]] = {}
        entrants = []
        for place, (name, communicator) in enumerate(self._contenders):
            if own_case := _closest_case(case, communicator):
                key = (own_case, self.settings.shared and place == 0)
                if key not in made:
                    buffers = Buffers(own_case, self.control.rank, self._data, memory.empty if key[1] else torch.empty)
                    buffers.load()
                    made[key] = buffers, buffers.input.clone()
                entrants.append(_Entrant(name, communicator, *made[key]))
        return entrants

    def _race(self, entrants: list[_Entrant], iterations: int) -> None:
        for entrant in entrants:
            self._time(entrant, self.settings.warmup)
        rounds = min(_ROUNDS, iterations) if len(entrants) > 1 else 1
        lead_in = int(rounds > 1 and self.settings.warmup > 0)  # wakes a contender's threads and caches
        for turn in range(rounds):
            shift = turn % len(entrants)
            for entrant in entrants[shift:] + entrants[:shift]:
                entrant.times += self._time(entrant, lead_in + (iterations + turn) // rounds)[lead_in:]

    def _time(self, entrant: _Entrant, times: int) -> list[float]:
        def prepare() -> None:
            entrant.buffers.input.copy_(entrant.pristine)
            self._gate.pass_together()

        self.control.barrier()
        try:
            return time_calls(entrant.call, prepare, times, self.control.device)
        except Exception as error:
            what = _describe(entrant.buffers.case)
            raise RankwiseError(
                f"{entrant.name} failed on rank {self.control.rank} in {what}: {summary(error)}."
            ) from error

    def _count_wrong(self, entrant: _Entrant) -> int:
        if entrant.name == FLOOR:
            return 0
        buffers = entrant.buffers
        buffers.load()
        returned = entrant.call()
        if not buffers.case.routes(buffers.rank, self.control.world):
            return 0
        try:
            blocks = entrant.communicator.result(buffers, returned)
        except MalformedResult:
            return buffers.output.numel()
        if self._data.matches(buffers.case, buffers.rank, blocks):
            return 0
        return int(torch.count_nonzero(self._data.wrong(buffers.case, buffers.rank, blocks)))

    def _row(self, entrant: _Entrant) -> Row:
        case, world = entrant.buffers.case, self.control.world
        notes = self.control.gather((entrant.times, self._count_wrong(entrant)))
        link = (case.root, case.peer) if case.collective == "send" else None
        times = np.array([notes[rank][0] for rank in link or range(world)]).clip(min=1e-3)
        means, median = times.mean(axis=1), float(np.median(times, axis=1).max())
        algbw = case.nbytes(world) / float(means.mean()) / 1e3
        return Row(
            collective=case.collective,
            size=case.nbytes(world),
            count=case.count,
            dtype=dtype_name(case.dtype),
            op=case.op if case.entry.reduces else None,
            contender=entrant.name,
            transport=entrant.communicator.transport(case),
            mean_us=float(means.mean()),
            min_us=float(means.min()),
            max_us=float(means.max()),
            p99_us=float(np.percentile(times, 99)),
            median_us=median,
            algbw=algbw,
            busbw=algbw * case.entry.bus_factor(world),
            wrong=sum(wrong for _, wrong in notes),
            link=link,
            overlap=self._matmul.beside(entrant.call, median) if self._matmul else None,
        )


def _closest_case(case: Case, communicator: Communicator) -> Case | None:
    """A peer that lacks a dtype (MPI has no bfloat16) is timed on as many bytes of float32."""
    as_float32 = replace(case, dtype=torch.float32, shape=(max(1, case.count * case.dtype.itemsize // 4),))
    return next((candidate for candidate in (case, as_float32) if communicator.supports(candidate)), None)


def _describe(case: Case) -> str:
    operator = f" with {case.op}" if case.entry.reduces else ""
    return f"{case.collective} of {dtype_name(case.dtype)}{operator}"
