"""The verdict, as JSON and as text."""

import math
from collections import defaultdict
from typing import Any

import numpy as np

from rankwise.diagnostics.check import hangs
from rankwise.diagnostics.check.blame import Conclusion
from rankwise.diagnostics.check.hangs import RankStatus
from rankwise.diagnostics.check.history import FailedCall, NumberedCall
from rankwise.diagnostics.check.session import Session
from rankwise.diagnostics.check.settings import Replay
from rankwise.errors import name_ranks
from rankwise.tables import counted, dtype_name, format_table

_SHOWN = 5  # failures, each of a different kind


def build(session: Session, seconds: float, statuses: dict[int, RankStatus], stop: Conclusion | None) -> dict[str, Any]:
    """`statuses` and `stop` tell why a run did not finish."""
    history, settings = session.history, session.settings
    conclusions = history.blame.conclusions() + ([stop] if stop else [])
    failures = [_failure(session, failure) for failure in history.failures]
    facts = _by_value(session.environments)
    return {
        "verdict": "CORRUPT" if failures else "HUNG" if stop else "CLEAN",
        "suspects": sorted({rank for conclusion in conclusions for rank in conclusion.suspects}),
        "links": [list(conclusion.link) for conclusion in conclusions if conclusion.link],
        "blame": list(dict.fromkeys(conclusion.text for conclusion in conclusions)),
        "failures": failures + ([_stop(session, statuses)] if stop else []),
        "failed_calls": dict(history.failed_calls),
        "finished": stop is None,
        "collectives": max(history.collectives),
        "seconds": seconds,
        "ranks": [
            {
                "rank": rank,
                "host": session.hosts[rank] if session.hosts else None,
                "collectives": made,
                "failures": wrong,
            }
            for rank, (made, wrong) in enumerate(zip(history.collectives, history.wrong_results, strict=True))
        ],
        "workload": "replay" if settings.replay else settings.workload,
        "communicator": settings.communicator or settings.backend,
        "device": settings.device,
        "seed": settings.seed,
        "transports": session.transports(),
        "skipped": sorted(session.skipped),
        "environment": facts,
        "differing": [name for name, holders in facts.items() if len(holders) > 1],
    }


def _by_value(ranks: list[dict[str, str]]) -> dict[str, dict[str, list[int]]]:
    """For each name, the ranks that hold each of its values."""
    table: dict[str, dict[str, list[int]]] = {name: defaultdict(list) for facts in ranks for name in facts}
    for name, holders in table.items():
        for rank, facts in enumerate(ranks):
            holders[facts.get(name, "(unset)")].append(rank)
    return table


def _call(session: Session, call: NumberedCall | None, group: tuple[int, ...]) -> dict[str, Any]:
    if call is None:
        return dict.fromkeys(
            ("step", "call", "collective", "shape", "dtype", "data", "node", "group", "root", "replay")
        )
    case = call.case
    return {
        "step": call.step + 1,
        "call": call.number,
        "collective": case.collective,
        "shape": list(case.input_shape(len(group))),
        "dtype": dtype_name(case.dtype),
        "data": case.kind,
        "node": call.node,
        "group": list(group),
        "root": group[case.root] if case.entry.rooted else None,
        "replay": session.settings.replay_command(Replay(call.node, case), session.hosts),
    }


def _failure(session: Session, failure: FailedCall) -> dict[str, Any]:
    finding, case = failure.finding, failure.call.case
    shape = case.joined_shape(len(failure.group) if case.entry.gathers else 1)
    return _call(session, failure.call, failure.group) | {
        "ranks": list(failure.ranks),
        "index": finding.index,
        "position": None if finding.index is None else [int(at) for at in np.unravel_index(finding.index, shape)],
        "got": _number(finding.got),
        "wanted": _number(finding.wanted),
        "wrong": finding.wrong,
        "pattern": finding.pattern,
        "detail": finding.detail,
    }


def _number(value: float | str) -> float | str:
    """JSON has no NaN or infinity."""
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _stop(session: Session, statuses: dict[int, RankStatus]) -> dict[str, Any]:
    stuck = hangs.first_stuck(statuses)
    first = next(iter(stuck.values()), None)
    states = defaultdict(list)
    for rank, status in statuses.items():
        states[status.describe()].append(rank)
    raised = any(status.error and not status.in_library for status in statuses.values())
    return _call(session, first.call if first else None, first.group if first else ()) | {
        "ranks": list(stuck),
        **dict.fromkeys(("index", "position", "got", "wanted", "wrong")),
        "pattern": "exception" if raised else "hang",
        "detail": "\n".join(f"{name_ranks(ranks, compact=True)}: {state}" for state, ranks in states.items()),
    }


def as_text(report: dict[str, Any]) -> str:
    """Ends with the verdict, which is what stays on the screen."""
    sections = (_setting(report), _counts(report), *map(_failure_lines, _examples(report)), _verdict(report))
    return "\n\n".join("\n".join(lines) for lines in sections)


def _setting(report: dict[str, Any]) -> list[str]:
    groups = ", ".join(f"{node} ({transport})" for node, transport in report["transports"].items())
    lines = [f"{report['workload']} on {report['communicator']}, {report['device']}; groups: {groups or 'none yet'}"]
    if report["skipped"]:
        lines.append(f"Skipped, as the communicator lacks them: {', '.join(report['skipped'])}")
    facts = report["environment"]
    shared = [(name, *holders) for name, holders in facts.items() if len(holders) == 1]
    lines.append(", ".join(f"{name} {value}" for name, value in shared if name.islower()))
    lines += [f"{name}={value}" for name, value in shared if not name.islower()]
    for name in report["differing"]:
        values = "; ".join(f"{value} on {name_ranks(ranks, compact=True)}" for value, ranks in facts[name].items())
        lines.append(f"{name} DIFFERS between ranks: {values}")
    return lines


def _counts(report: dict[str, Any]) -> list[str]:
    headings = ["rank", "collectives", "failures", "host"]
    rows = [["" if row[name] is None else str(row[name]) for name in headings] for row in report["ranks"]]
    return format_table([headings, *rows], ">>><")


def _examples(report: dict[str, Any]) -> list[dict[str, Any]]:
    by_kind: dict[tuple[str, ...], dict[str, Any]] = {}
    for failure in report["failures"]:
        by_kind.setdefault((failure["collective"], failure["pattern"], str(failure["ranks"])), failure)
    examples = list(by_kind.values())
    return examples[:_SHOWN] + (examples[_SHOWN:][-1:] if not report["finished"] else [])


def _failure_lines(failure: dict[str, Any]) -> list[str]:
    if failure["collective"] is None:
        return ["The run stopped outside any call:", *(f"  {line}" for line in failure["detail"].splitlines())]
    root = "" if failure["root"] is None else f", root {failure['root']}"
    lines = [
        f"step {failure['step']}: {failure['collective']} of {failure['dtype']} {failure['shape']} "
        f"({failure['data']} data{root}) in {failure['node']}: {failure['pattern']}"
    ]
    if failure["got"] is None:
        lines += failure["detail"].splitlines()
    else:
        where = (
            ""
            if failure["index"] is None
            else f"{failure['wrong']} wrong, first at index {failure['index']} {failure['position']}: "
        )
        lines += [
            f"on {name_ranks(failure['ranks'], compact=True)}: {where}got {failure['got']}, wanted {failure['wanted']}",
            failure["detail"],
        ]
    return [lines[0], *(f"  {line}" for line in lines[1:]), f"  replay: {failure['replay']}"]


def _verdict(report: dict[str, Any]) -> list[str]:
    failed = sum(report["failed_calls"].values())
    ranks = counted(len(report["ranks"]), "rank")
    tally = f"{report['collectives']} collectives on {ranks} in {report['seconds']:.1f} s"
    outcome = f"{failed} wrong" if failed else "none wrong"
    ending = "" if report["finished"] else ", and then the run stopped"
    lines = [f"{report['verdict']}: {tally}, {outcome}{ending}.", *report["blame"]]
    hosts = [f"rank {rank} on {report['ranks'][rank]['host']}" for rank in report["suspects"]]
    return lines + ([f"Suspects: {', '.join(hosts)}"] if hosts else [])
