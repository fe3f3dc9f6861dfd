"""Runs a workload on one set of sibling groups, and compares notes with the other ranks after each batch of calls."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
import torch.distributed as dist

from rankwise.diagnostics.check.caller import Caller
from rankwise.diagnostics.check.findings import Finding
from rankwise.diagnostics.check.inspector import TABLED, Inspector, Outcome
from rankwise.diagnostics.check.ledger import Call, Ledger
from rankwise.diagnostics.communicators import Communicator
from rankwise.diagnostics.control import Control

BATCH_BYTES = 64 << 20
_FIRST_BATCH, _LARGEST_BATCH = 8, 512
_BATCH_SECONDS = 0.5  # beyond which batches stop growing, so that progress and --duration stay prompt


class Checker:
    def __init__(
        self, communicator: Communicator, control: Control, ledger: Ledger, seed: int, beat: Callable[[], None]
    ) -> None:
        self.communicator, self._control, self._ledger = communicator, control, ledger
        self.group = tuple(dist.get_process_group_ranks(communicator.group))
        self._groups = sorted(set(control.gather(self.group)))
        self._inspector = Inspector(communicator.rank, communicator.world, seed, self.group[0], control.device)
        self.caller = Caller(communicator, self._inspector.data, beat)
        self._outcomes: dict[Call, Outcome] = {}  # of the batch under way

    def check(self, calls: Iterator[Call], seconds: float, enough: Callable[[], bool]) -> None:
        """Stop with the calls, after `seconds`, or once `enough` says so."""
        deadline, size = time.monotonic() + seconds, _FIRST_BATCH
        while batch := _take(calls, size, self.communicator.world):
            started = time.monotonic()
            for call, blocks in self.caller.results(batch):
                self._outcomes[call] = Outcome() if blocks is None else self._inspector.inspect(call.case, blocks)
            now = time.monotonic()
            late, slow = self._compare_notes(now > deadline, now > started + _BATCH_SECONDS)
            if late or enough():
                return
            size = size if slow else min(4 * size, _LARGEST_BATCH)

    def unshared(self) -> dict[int, Finding | None]:
        """The findings on finished calls that the other ranks have not seen yet. Another thread may ask."""
        return {call.number: outcome.finding for call, outcome in self._outcomes.copy().items()}

    def made(self) -> int:
        """How many calls of the batch under way this rank has had a part in."""
        rank = self.communicator.rank
        cases = (call.case for call in self._outcomes.copy())
        return sum(case.collective != "send" or rank in (case.root, case.peer) for case in cases)

    def salvage(self, findings: dict[int, dict[int, Finding | None]]) -> None:
        """When the run has stopped, judge the calls that all survivors finished, given each one's `unshared`."""
        for call in self._outcomes.copy():
            for group in self._groups:
                alive = {place: findings[rank] for place, rank in enumerate(group) if rank in findings}
                if all(call.number in theirs for theirs in alive.values()):
                    self._ledger.record(call, group, {place: theirs[call.number] for place, theirs in alive.items()})

    def _compare_notes(self, *flags: bool) -> list[bool]:
        """A sound batch takes one small collective. Returns, for each flag, whether any rank raised it."""
        digests = {call.number: outcome.digest for call, outcome in self._outcomes.items() if _is_shared_sum(call)}
        failed = any(outcome.finding for outcome in self._outcomes.values())
        rows = self._control.gather_numbers(failed, hash(tuple(digests.values())), self.made(), *flags)
        failures, summaries, made, *raised = zip(*rows, strict=True)
        if any(failures) or any(len({summaries[rank] for rank in group}) > 1 for group in self._groups):
            self._find_disagreements(digests)
            self.salvage(dict(enumerate(self._control.gather(self.unshared()))))
        self._outcomes = {}
        for rank, count in enumerate(made):
            self._ledger.collectives[rank] += count
        return [any(column) for column in raised]

    def _find_disagreements(self, digests: dict[int, int]) -> None:
        """Among ranks whose float sum is within the bound, those that differ from most get a finding."""
        beyond_bound = {call.number for call, outcome in self._outcomes.items() if _is_beyond_bound(outcome)}
        notes = self._control.gather(
            {number: digest for number, digest in digests.items() if number not in beyond_bound}
        )
        for call in filter(_is_shared_sum, list(self._outcomes)):
            held = {rank: notes[rank][call.number] for rank in self.group if call.number in notes[rank]}
            if len(set(held.values())) > 1 and self._control.rank in held:
                self._settle(call, held)

    def _settle(self, call: Call, held: dict[int, int]) -> None:
        me, outcome = self._control.rank, self._outcomes[call]
        odd_ones = _odd_ones(held)
        # Each odd rank compares with the first rank that holds other bits, a sound one where there is one.
        order = sorted(held, key=lambda rank: (rank in odd_ones, rank))
        mine = self._inspector.values(call.case, outcome)
        for odd in odd_ones:
            model = next(rank for rank in order if held[rank] != held[odd])
            if me == model:
                dist.send(mine.view(torch.uint8), odd, self._control.group)
            elif me == odd:
                theirs = torch.empty_like(mine)
                dist.recv(theirs.view(torch.uint8), model, self._control.group)
                finding = self._inspector.compare(call.case, outcome, theirs, of_repeat=False)
                self._outcomes[call] = replace(outcome, finding=finding)


def _is_shared_sum(call: Call) -> bool:
    """Every other result is either checked bit for bit, or is one rank's alone."""
    return call.case.collective == "all_reduce" and call.case.kind == "float"


def _is_beyond_bound(outcome: Outcome) -> bool:
    return outcome.finding is not None and not outcome.finding.of_repeat


def _odd_ones(digests: dict[int, int]) -> list[int]:
    """The ranks outside the majority; all ranks if there is none. Two numbers have but one sum: the tables'."""
    usual, holders = Counter(digests.values()).most_common(1)[0]
    if len(digests) == 2 and TABLED in digests.values():
        usual, holders = TABLED, 2
    return [rank for rank, digest in digests.items() if digest != usual or 2 * holders <= len(digests)]


def _take(calls: Iterator[Call], most: int, world: int) -> list[Call]:
    batch: list[Call] = []
    nbytes = 0
    while len(batch) < most and nbytes < BATCH_BYTES and (call := next(calls, None)):
        batch.append(call)
        nbytes += call.case.nbytes(world)
    return batch
