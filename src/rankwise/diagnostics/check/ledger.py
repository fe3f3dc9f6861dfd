"""The record of a run. Every rank keeps the same one, so that any survivor can report."""

from collections import Counter, defaultdict, deque
from dataclasses import dataclass
from typing import NamedTuple

from rankwise.diagnostics.check.blame import Blame, Clue
from rankwise.diagnostics.check.findings import RESULT, Finding, Trace
from rankwise.diagnostics.collectives import Case, Route

_MOST_LISTED = 200  # of each collective; all are counted, and all weigh in the blame


class Call(NamedTuple):
    number: int  # in the run, the same on every rank
    step: int
    node: str  # the name of the groups that make it
    case: Case


@dataclass(frozen=True)
class Failure:
    call: Call
    group: tuple[int, ...]
    ranks: tuple[int, ...]  # whose results are wrong
    finding: Finding  # of the first of them


class Ledger:
    def __init__(self, world: int) -> None:
        self.collectives = [0] * world
        self.wrong_results = [0] * world
        self.failed_calls: Counter[str] = Counter()
        self.failures: list[Failure] = []
        self.blame = Blame(world)
        self._latest: dict[tuple[int, ...], deque[Case]] = defaultdict(lambda: deque(maxlen=4))

    def record(self, call: Call, group: tuple[int, ...], findings: dict[int, Finding | None]) -> None:
        """Judge one call of one group. `findings` is by group rank, and lacks ranks that did not live to tell."""
        case = call.case
        # A repeat that differs from a first run known to be wrong is no second failure.
        excused = case in self._latest[group]
        wrong = {rank: found for rank, found in findings.items() if found and not (found.of_repeat and excused)}
        if not wrong:
            return
        self._latest[group].append(case)
        self.failed_calls[case.collective] += 1
        for rank in wrong:
            self.wrong_results[group[rank]] += 1
        if self.failed_calls[case.collective] <= _MOST_LISTED:
            self.failures.append(Failure(call, group, tuple(group[rank] for rank in wrong), wrong[min(wrong)]))
        self._weigh(call, group, list(findings), wrong)

    def _weigh(self, call: Call, group: tuple[int, ...], present: list[int], wrong: dict[int, Finding]) -> None:
        receivers: dict[Route, set[int]] = defaultdict(set)
        spoiled: dict[Route, set[int]] = defaultdict(set)
        for rank in present:
            for route in call.case.routes(rank, len(group)):
                receivers[route].add(rank)
        for rank, finding in wrong.items():
            for trace in finding.traces:
                spoiled[trace.route].add(rank)
        clues = {  # Ranks that have the same block wrong give one clue between them.
            _clue(group, trace, receivers[trace.route], spoiled[trace.route]): (trace, finding)
            for finding in wrong.values()
            for trace in finding.traces
        }
        for clue, (trace, finding) in clues.items():
            if trace.chance:
                self.blame.add_doubtful(clue, trace, sort=(call.case.dtype, call.case.kind))
            elif trace.whole:
                self.blame.add(clue, None)
            elif call.case.entry.gathers and finding.index is not None:
                self.blame.add(clue, (finding.index, finding.elements - finding.index))
            else:  # Where the output is one block its place says nothing, and each failure is new evidence.
                self.blame.add(clue, (-call.number - 1, -call.number - 1))


def _clue(group: tuple[int, ...], trace: Trace, receivers: set[int], spoiled: set[int]) -> Clue:
    """`receivers` were all to get the block that `trace` concerns, and `spoiled` have it wrong."""
    spared, origins = receivers - spoiled, trace.origins
    # A sender's own copy may well be right.
    everywhere = len(spoiled) > 1 and (not spared or (len(spared) == 1 and spared <= origins and RESULT not in origins))
    victims = frozenset(() if everywhere else (group[rank] for rank in spoiled))
    in_world = frozenset(origin if origin == RESULT else group[origin] for origin in origins)
    return Clue(group, victims, len(receivers) == 1, in_world)
