"""Measures each case on every contender in turn, in short rounds, so that all see the same machine load."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist

from rankwise.backend import memory
from rankwise.diagnostics.bench.settings import BenchSettings
from rankwise.diagnostics.bench.timing import MatmulTimer, Overlap, SpinBarrier, time_calls
from rankwise.diagnostics.collectives import Case
from rankwise.diagnostics.communicators import (
    NOTHING,
    BoundCall,
    Communicator,
    MalformedResult,
    Torch,
    make_communicator,
    names_a_communicator,
    summary,
)
from rankwise.diagnostics.control import Control
from rankwise.diagnostics.data import Buffers, Data
from rankwise.diagnostics.names import size_name
from rankwise.errors import InputError, RankwiseError
from rankwise.tables import dtype_name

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
class _Measurement:
    """One contender on one case."""

    name: str
    communicator: Communicator
    buffers: Buffers
    initial_input: torch.Tensor
    times: list[float] = field(default_factory=list)

    def __post_init__(self) -> None:
        start = self.communicator.bind(self.buffers)
        self.call: BoundCall = partial(_start_and_wait, start) if self.buffers.case.asynchronous else start


def _start_and_wait(start: BoundCall) -> object:
    work = start()
    return work.wait() if hasattr(work, "wait") else work


class Bench:
    def __init__(self, settings: BenchSettings) -> None:
        self.settings = settings
        self.control = Control(settings)
        self._cases = settings.cases(self.control.size)
        self._require_memory()
        self._contenders = self._make_contenders()
        self._data = Data(0, self.control.size, self.control.device)
        self._barrier = SpinBarrier(self.control)
        self._matmul = MatmulTimer(self.control) if settings.overlap else None

    def measure(self) -> Iterator[list[Row]]:
        """For each case, the first contender's row and then those of the peers that can run it."""
        for case in self._cases:
            measurements = self._prepare(case)
            self._interleave(measurements, self.settings.iterations_for(case.nbytes(self.control.size)))
            first, *peers = (self._row(measurement) for measurement in measurements)
            del measurements
            yield [first, *(replace(peer, ratio=peer.median_us / first.median_us) for peer in peers)]
        for _, communicator in self._contenders:
            communicator.close()

    def _require_memory(self) -> None:
        largest = max(case.nbytes(self.control.size) for case in self._cases)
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

    def _prepare(self, case: Case) -> list[_Measurement]:
        """Contenders use the very same tensors where they can, so that page placement favours none."""
        made: dict[tuple[Case, bool], tuple[Buffers, torch.Tensor]] = {}
        measurements = []
        for index, (name, communicator) in enumerate(self._contenders):
            if own_case := _closest_case(case, communicator):
                key = (own_case, self.settings.shared and index == 0)
                if key not in made:
                    buffers = Buffers(own_case, self.control.rank, self._data, memory.empty if key[1] else torch.empty)
                    buffers.load()
                    made[key] = buffers, buffers.input.clone()
                measurements.append(_Measurement(name, communicator, *made[key]))
        return measurements

    def _interleave(self, measurements: list[_Measurement], iterations: int) -> None:
        for measurement in measurements:
            self._time(measurement, self.settings.warmup)
        rounds = min(_ROUNDS, iterations) if len(measurements) > 1 else 1
        untimed = int(rounds > 1 and self.settings.warmup > 0)  # wakes a contender's threads and caches
        for round_ in range(rounds):
            shift = round_ % len(measurements)
            for measurement in measurements[shift:] + measurements[:shift]:
                measurement.times += self._time(measurement, untimed + (iterations + round_) // rounds)[untimed:]

    def _time(self, measurement: _Measurement, times: int) -> list[float]:
        def prepare() -> None:
            measurement.buffers.input.copy_(measurement.initial_input)
            self._barrier.wait()

        self.control.barrier()
        try:
            return time_calls(measurement.call, prepare, times, self.control.device)
        except Exception as error:
            what = _describe(measurement.buffers.case)
            raise RankwiseError(
                f"{measurement.name} failed on rank {self.control.rank} in {what}: {summary(error)}."
            ) from error

    def _count_wrong(self, measurement: _Measurement) -> int:
        if measurement.name == NOTHING:
            return 0
        buffers = measurement.buffers
        buffers.load()
        returned = measurement.call()
        if not buffers.case.routes(buffers.rank, self.control.size):
            return 0
        blocks = measurement.communicator.result(buffers, returned)
        if isinstance(blocks, MalformedResult):
            return buffers.output.numel()
        if self._data.matches(buffers.case, buffers.rank, blocks):
            return 0
        return int(torch.count_nonzero(self._data.wrong(buffers.case, buffers.rank, blocks)))

    def _row(self, measurement: _Measurement) -> Row:
        case, world = measurement.buffers.case, self.control.size
        by_rank = self.control.all_gather_object((measurement.times, self._count_wrong(measurement)))
        link = (case.root, case.peer) if case.collective == "send" else None
        times = np.array([by_rank[rank][0] for rank in link or range(world)]).clip(min=1e-3)
        means, median = times.mean(axis=1), float(np.median(times, axis=1).max())
        algbw = case.nbytes(world) / float(means.mean()) / 1e3
        return Row(
            collective=case.collective,
            size=case.nbytes(world),
            count=case.count,
            dtype=dtype_name(case.dtype),
            op=case.op if case.entry.reduces else None,
            contender=measurement.name,
            transport=measurement.communicator.transport(case),
            mean_us=float(means.mean()),
            min_us=float(means.min()),
            max_us=float(means.max()),
            p99_us=float(np.percentile(times, 99)),
            median_us=median,
            algbw=algbw,
            busbw=algbw * case.entry.bus_factor(world),
            wrong=sum(wrong for _, wrong in by_rank),
            link=link,
            overlap=self._matmul.beside(measurement.call, median) if self._matmul else None,
        )


def _closest_case(case: Case, communicator: Communicator) -> Case | None:
    """A peer that lacks a dtype (MPI has no bfloat16) is timed on as many bytes of float32."""
    as_float32 = replace(case, dtype=torch.float32, shape=(max(1, case.count * case.dtype.itemsize // 4),))
    return next((candidate for candidate in (case, as_float32) if communicator.supports(candidate)), None)


def _describe(case: Case) -> str:
    operator = f" with {case.op}" if case.entry.reduces else ""
    return f"{case.collective} of {dtype_name(case.dtype)}{operator}"
