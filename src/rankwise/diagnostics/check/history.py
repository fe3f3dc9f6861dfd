"""The record of a run. Every rank keeps the same one, so that any survivor can report."""

from collections import Counter, defaultdict, deque
from dataclasses import dataclass
from typing import NamedTuple

from rankwise.diagnostics.check.blame import Blame, Symptom
from rankwise.diagnostics.check.findings import RESULT, BlockTrace, Finding
from rankwise.diagnostics.collectives import Case, Route

_MAX_LISTED = 200  # of each collective; all are counted, and all count towards the blame


class NumberedCall(NamedTuple):
    number: int  # in the run, the same on every rank
    step: int
    node: str  # the name of the groups that make it
    case: Case


@dataclass(frozen=True)
class FailedCall:
    call: NumberedCall
    group: tuple[int, ...]
    ranks: tuple[int, ...]  # whose results are wrong
    finding: Finding  # of the first of them


class History:
    def __init__(self, world: int) -> None:
        self.collectives = [0] * world
        self.wrong_results = [0] * world
        self.failed_calls: Counter[str] = Counter()
        self.failures: list[FailedCall] = []
        self.blame = Blame(world)
        self._latest: dict[tuple[int, ...], deque[Case]] = defaultdict(lambda: deque(maxlen=4))

    def record(self, call: NumberedCall, group: tuple[int, ...], findings: dict[int, Finding | None]) -> None:
        """Record one call of one group. `findings` is by group rank, and lacks ranks that died before reporting."""
        case = call.case
        # A repeat that differs from a first run known to be wrong is no second failure.
        already_failed = case in self._latest[group]
        wrong = {rank: found for rank, found in findings.items() if found and not (found.of_repeat and already_failed)}
        if not wrong:
            return
        self._latest[group].append(case)
        self.failed_calls[case.collective] += 1
        for rank in wrong:
            self.wrong_results[group[rank]] += 1
        if self.failed_calls[case.collective] <= _MAX_LISTED:
            self.failures.append(FailedCall(call, group, tuple(group[rank] for rank in wrong), wrong[min(wrong)]))
        self._blame(call, group, list(findings), wrong)

    def _blame(self, call: NumberedCall, group: tuple[int, ...], present: list[int], wrong: dict[int, Finding]) -> None:
        receivers: dict[Route, set[int]] = defaultdict(set)
        wrong_on: dict[Route, set[int]] = defaultdict(set)
        for rank in present:
            for route in call.case.routes(rank, len(group)):
                receivers[route].add(rank)
        for rank, finding in wrong.items():
            for trace in finding.traces:
                wrong_on[trace.route].add(rank)
        symptoms = {  # Ranks that have the same block wrong give one symptom between them.
            _symptom(group, trace, receivers[trace.route], wrong_on[trace.route]): (trace, finding)
            for finding in wrong.values()
            for trace in finding.traces
        }
        for symptom, (trace, finding) in symptoms.items():
            if trace.chance:
                self.blame.add_uncertain(symptom, trace, kind=(call.case.dtype, call.case.kind))
            elif trace.whole:
                self.blame.add(symptom, None)
            elif call.case.entry.gathers and finding.index is not None:
                self.blame.add(symptom, (finding.index, finding.elements - finding.index))
            else:  # Where the output is one block its place says nothing, and each failure is new evidence.
                self.blame.add(symptom, (-call.number - 1, -call.number - 1))


def _symptom(group: tuple[int, ...], trace: BlockTrace, receivers: set[int], wrong_on: set[int]) -> Symptom:
    """`receivers` were all to get the block that `trace` concerns, and `wrong_on` have it wrong."""
    intact, origins = receivers - wrong_on, trace.origins
    # A sender's own copy may well be right.
    everywhere = len(wrong_on) > 1 and (
        not intact or (len(intact) == 1 and intact <= origins and RESULT not in origins)
    )
    affected = frozenset(() if everywhere else (group[rank] for rank in wrong_on))
    in_world = frozenset(origin if origin == RESULT else group[origin] for origin in origins)
    return Symptom(group, affected, len(receivers) == 1, in_world)
