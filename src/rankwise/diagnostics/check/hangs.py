"""Names the rank behind a run that stopped, from where each rank stood. Ranks here are world ranks."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from traceback import StackSummary

import torch

import rankwise.backend
from rankwise.diagnostics.check.blame import Conclusion
from rankwise.diagnostics.check.findings import Finding
from rankwise.diagnostics.check.ledger import Call
from rankwise.diagnostics.names import ranks_name

_TORCH = Path(torch.__file__).parent
# A rank that stands in one of these has done its part, and waits for the others.
_LIBRARIES = (_TORCH / "distributed", _TORCH / "cuda", Path(rankwise.backend.__file__).parent)


@dataclass(frozen=True)
class Status:
    """One rank's last words."""

    call: Call | None  # the one that it is stuck in; None in set-up, or between calls
    group: tuple[int, ...]
    where: str  # it stands, or raised: the innermost frame outside the libraries
    in_library: bool
    error: str | None = None
    accuses: tuple[int, ...] = ()  # the ranks that the error names, if it is one of our backend's
    refusal: bool = False  # the error is one of bad input
    timed_out: bool = False
    made: int = 0
    findings: dict[int, Finding | None] = field(default_factory=dict)

    def describe(self) -> str:
        during = f"in call {self.call.number} ({self.call.case.collective})" if self.call else "outside any call"
        if self.error:
            return f"raised {self.error} {during}, at {self.where}"
        return f"{'waits for the others' if self.in_library else 'stands'} {during}, at {self.where}"


def locate(stack: StackSummary) -> tuple[str, bool]:
    """The `where` and `in_library` of a stack, outermost frame first."""
    inside = [any(Path(frame.filename).is_relative_to(folder) for folder in _LIBRARIES) for frame in stack]
    own = stack[inside.index(True) - 1] if any(inside) else stack[-1]
    return f"{Path(own.filename).name}:{own.lineno} ({own.name})", any(inside)


def conclude(statuses: dict[int, Status], world: int) -> Conclusion:
    if silent := [rank for rank in range(world) if rank not in statuses]:
        return _accuse(silent, "died, froze or was cut off, and no longer answers")
    raised = {rank: status for rank, status in statuses.items() if status.error}
    # An error from within the library may be the mere echo of a peer's fault.
    causes = [rank for rank, status in raised.items() if not status.in_library]
    if not causes and (accuser := next((status for status in raised.values() if status.accuses), None)):
        return Conclusion(f"The backend raised {accuser.error}.", accuser.accuses)
    causes = causes or list(raised)
    if causes and (len(causes) < len(statuses[causes[0]].group) or world == 1):
        return _accuse(causes, f"raised {raised[causes[0]].error}")
    if causes:
        return Conclusion(
            f"All raised, so the evidence cannot tell who is at fault. Rank {causes[0]}: {raised[causes[0]].error}."
        )
    return _conclude_stall(statuses)


def _conclude_stall(statuses: dict[int, Status]) -> Conclusion:
    stuck = first_stuck(statuses)
    candidates = stuck or statuses
    idle = [rank for rank, status in candidates.items() if not status.in_library]
    first = next(iter(candidates.values()))
    if idle and (len(idle) < len(first.group) or len(statuses) == 1) and not _is_lone_pair(stuck, idle):
        return _accuse(idle, f"{statuses[idle[0]].describe()}, and the others wait")
    if first.call and first.call.case.collective == "send":
        sender, receiver = link = (first.group[first.call.case.root], first.group[first.call.case.peer])
        text = f"A send from rank {sender} to rank {receiver} hung: the link, or either end; the evidence cannot tell."
        return Conclusion(text, link, link)
    if stuck and 2 * len(stuck) <= len(first.group) and not (first.call and first.call.case.entry.rooted):
        return _accuse(list(stuck), "never finished a call that the others did: suspect it and the links to it")
    usual, sharers = Counter(status.where for status in candidates.values()).most_common(1)[0]
    if sharers == len(candidates) - 1 > 1 and not (first.call and first.call.case.entry.rooted):
        odd = next(rank for rank, status in candidates.items() if status.where != usual)
        return _accuse([odd], f"{statuses[odd].describe()}, unlike all the others")
    return Conclusion(
        f"{ranks_name(candidates).capitalize()} wait alike, so the evidence cannot tell which is at fault."
    )


def first_stuck(statuses: dict[int, Status]) -> dict[int, Status]:
    """The ranks that stand in the earliest unfinished call. The others may only be waiting for them."""
    numbers = {rank: status.call.number for rank, status in statuses.items() if status.call}
    earliest = min(numbers.values(), default=None)
    return {rank: statuses[rank] for rank, number in numbers.items() if number == earliest}


def _is_lone_pair(stuck: dict[int, Status], idle: list[int]) -> bool:
    """Both ends of a send stand in code that we do not know, so either may be waiting for the other."""
    call = next(iter(stuck.values())).call if stuck else None
    return call is not None and call.case.collective == "send" and len(idle) == 2


def _accuse(ranks: list[int], deed: str) -> Conclusion:
    return Conclusion(f"{ranks_name(ranks).capitalize()}{':' if len(ranks) > 1 else ''} {deed}.", tuple(sorted(ranks)))
