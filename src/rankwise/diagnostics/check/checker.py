"""Runs a workload on one set of sibling groups, and exchanges findings with the other ranks after each batch."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from rankwise.diagnostics.check.findings import Finding
from rankwise.diagnostics.check.history import History, NumberedCall
from rankwise.diagnostics.check.inspector import EXACT, Inspector, Outcome
from rankwise.diagnostics.communicators import Communicator, MalformedResult, Plugin
from rankwise.diagnostics.control import Control
from rankwise.diagnostics.data import POISON, Buffers, Data
from rankwise.errors import outvoted

Result = tuple[NumberedCall, torch.Tensor | MalformedResult | None]  # None on a rank that receives nothing
_Started = tuple[NumberedCall, Buffers, Any]  # and what the communicator returned
BATCH_BYTES = 64 << 20
_FIRST_BATCH, _LARGEST_BATCH = 8, 512
_BATCH_SECONDS = 0.5  # beyond which batches stop growing, so that progress and --duration stay prompt


class CallRunner:
    """Makes one group's calls as a model would: back to back, with asynchronous ones overlapping the next."""

    def __init__(self, communicator: Communicator, data: Data, on_call: Callable[[], None]) -> None:
        self._communicator, self._data, self._on_call = communicator, data, on_call
        self._on_gpu = data.device.type == "cuda"
        self._side_stream = torch.cuda.Stream() if self._on_gpu else None
        self._unfinished: deque[NumberedCall] = deque()
        self._queued: list[tuple[NumberedCall, torch.cuda.Event]] = []

    def results(self, calls: Iterable[NumberedCall]) -> Iterator[Result]:
        """Each call's [blocks, count] output, as it stood when the call claimed to be done."""
        if not self._on_gpu:
            yield from self._run(calls)
            return
        # Looking at a result would stop the host between calls, and hide the races of a real step.
        held = []
        for call, blocks in self._run(calls):
            held.append((call, blocks.clone() if isinstance(blocks, torch.Tensor) else blocks))
            self._queued.append((call, torch.cuda.current_stream().record_event()))
        torch.cuda.current_stream().synchronize()
        self._queued = []
        yield from held

    def stuck_in(self) -> NumberedCall | None:
        """The oldest call that has not finished. Another thread may ask."""
        queued = (call for call, event in list(self._queued) if not event.query())
        return next(queued, None) or next(iter(list(self._unfinished)), None)

    def _run(self, calls: Iterable[NumberedCall]) -> Iterator[Result]:
        in_flight: deque[_Started] = deque()
        for call in calls:
            in_flight.append(self._start(call))
            while len(in_flight) > call.case.asynchronous:
                yield self._finish(*in_flight.popleft())
        yield from (self._finish(*started) for started in in_flight)

    def _start(self, call: NumberedCall) -> _Started:
        self._on_call()
        buffers = Buffers(call.case, self._communicator.rank, self._data)
        buffers.load()
        start = self._communicator.bind(buffers)
        if isinstance(self._communicator, Plugin):
            # It allocates its own output, most likely in the block that was freed last.
            torch.empty_like(buffers.output).view(torch.uint8).fill_(POISON)
        self._unfinished.append(call)
        if not (call.case.asynchronous and self._side_stream):
            return call, buffers, start()
        self._side_stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._side_stream):
            return call, buffers, start()

    def _finish(self, call: NumberedCall, buffers: Buffers, returned: Any) -> Result:
        case = call.case
        if case.asynchronous and hasattr(returned, "wait"):
            returned.wait()
        elif case.asynchronous and self._side_stream:
            torch.cuda.current_stream().wait_stream(self._side_stream)
            if isinstance(returned, torch.Tensor) and returned.is_cuda:
                returned.record_stream(torch.cuda.current_stream())
        self._unfinished.popleft()
        receives = case.routes(self._communicator.rank, self._data.world)
        return call, self._communicator.result(buffers, returned) if receives else None


class Checker:
    def __init__(
        self, communicator: Communicator, control: Control, history: History, seed: int, on_call: Callable[[], None]
    ) -> None:
        self.communicator, self._control, self._history = communicator, control, history
        self.group = tuple(dist.get_process_group_ranks(communicator.group))
        self._groups = sorted(set(control.all_gather_object(self.group)))
        self._inspector = Inspector(communicator.rank, communicator.world, seed, self.group[0], control.device)
        self.runner = CallRunner(communicator, self._inspector.data, on_call)
        self._outcomes: dict[NumberedCall, Outcome] = {}  # of the batch under way

    def check(self, calls: Iterator[NumberedCall], seconds: float, enough: Callable[[], bool]) -> None:
        """Stop with the calls, after `seconds`, or once `enough` says so."""
        deadline, size = time.monotonic() + seconds, _FIRST_BATCH
        while batch := _take(calls, size, self.communicator.world):
            started = time.monotonic()
            for call, blocks in self.runner.results(batch):
                self._outcomes[call] = Outcome() if blocks is None else self._inspector.inspect(call.case, blocks)
            now = time.monotonic()
            late, slow = self._exchange_results(now > deadline, now > started + _BATCH_SECONDS)
            if late or enough():
                return
            size = size if slow else min(4 * size, _LARGEST_BATCH)

    def pending_findings(self) -> dict[int, Finding | None]:
        """The findings on finished calls that the other ranks have not seen yet. Another thread may ask."""
        return {call.number: outcome.finding for call, outcome in self._outcomes.copy().items()}

    def calls_made(self) -> int:
        """How many calls of the batch under way this rank has had a part in."""
        rank = self.communicator.rank
        cases = (call.case for call in self._outcomes.copy())
        return sum(case.collective != "send" or rank in (case.root, case.peer) for case in cases)

    def record_findings(self, findings: dict[int, dict[int, Finding | None]]) -> None:
        """Record the calls that all surviving ranks finished, given each one's `pending_findings`."""
        for call in self._outcomes.copy():
            for group in self._groups:
                alive = {member: findings[rank] for member, rank in enumerate(group) if rank in findings}
                if all(call.number in theirs for theirs in alive.values()):
                    self._history.record(call, group, {member: theirs[call.number] for member, theirs in alive.items()})

    def _exchange_results(self, *flags: bool) -> list[bool]:
        """A batch without failures takes one small collective. Returns, for each flag, whether any rank set it."""
        digests = {call.number: outcome.digest for call, outcome in self._outcomes.items() if _is_shared_sum(call)}
        failed = any(outcome.finding for outcome in self._outcomes.values())
        rows = self._control.all_gather_ints(failed, hash(tuple(digests.values())), self.calls_made(), *flags)
        failures, summaries, calls_made, *columns = zip(*rows, strict=True)
        if any(failures) or any(len({summaries[rank] for rank in group}) > 1 for group in self._groups):
            self._find_disagreements(digests)
            self.record_findings(dict(enumerate(self._control.all_gather_object(self.pending_findings()))))
        self._outcomes = {}
        for rank, count in enumerate(calls_made):
            self._history.collectives[rank] += count
        return [any(column) for column in columns]

    def _find_disagreements(self, digests: dict[int, int]) -> None:
        """Among ranks whose float sum is within the bound, those that differ from most get a finding."""
        beyond_bound = {number for number, found in self.pending_findings().items() if found and not found.of_repeat}
        by_rank = self._control.all_gather_object({number: digests[number] for number in digests.keys() - beyond_bound})
        for call in filter(_is_shared_sum, list(self._outcomes)):
            by_member = {rank: by_rank[rank][call.number] for rank in self.group if call.number in by_rank[rank]}
            if len(set(by_member.values())) > 1 and self._control.rank in by_member:
                self._compare_with_peer(call, by_member)

    def _compare_with_peer(self, call: NumberedCall, by_member: dict[int, int]) -> None:
        me, outcome = self._control.rank, self._outcomes[call]
        outliers = _outliers(by_member)
        # Each outlier compares with the first rank that holds other bits, from the majority where there is one.
        order = sorted(by_member, key=lambda rank: (rank in outliers, rank))
        mine = self._inspector.values(call.case, outcome)
        for outlier in outliers:
            reference = next(rank for rank in order if by_member[rank] != by_member[outlier])
            if me == reference:
                dist.send(mine.view(torch.uint8), outlier, self._control.process_group)
            elif me == outlier:
                theirs = torch.empty_like(mine)
                dist.recv(theirs.view(torch.uint8), reference, self._control.process_group)
                finding = self._inspector.compare(call.case, outcome, theirs, of_repeat=False)
                self._outcomes[call] = replace(outcome, finding=finding)


def _is_shared_sum(call: NumberedCall) -> bool:
    """Every other result is either checked bit for bit, or is one rank's alone."""
    return call.case.collective == "all_reduce" and call.case.kind == "float"


def _outliers(digests: dict[int, int]) -> list[int]:
    """The ranks outside the majority; all ranks if there is none. Two numbers have only one sum: the reference's."""
    if len(digests) == 2 and EXACT in digests.values():
        return [rank for rank, digest in digests.items() if digest != EXACT]
    outliers = outvoted(digests)
    return outliers if 2 * len(outliers) < len(digests) else list(digests)


def _take(calls: Iterator[NumberedCall], most: int, world: int) -> list[NumberedCall]:
    batch: list[NumberedCall] = []
    nbytes = 0
    while len(batch) < most and nbytes < BATCH_BYTES and (call := next(calls, None)):
        batch.append(call)
        nbytes += call.case.nbytes(world)
    return batch
