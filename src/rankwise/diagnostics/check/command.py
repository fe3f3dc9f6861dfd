"""Starts the ranks of `rankwise check`, and runs each from set-up to the verdict."""

import os
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch.distributed as dist

from rankwise.diagnostics import launching
from rankwise.diagnostics.check import hangs, report
from rankwise.diagnostics.check.blame import Conclusion
from rankwise.diagnostics.check.hangs import HangMonitor, RankStatus
from rankwise.diagnostics.check.session import Session
from rankwise.diagnostics.check.settings import CheckSettings
from rankwise.distributed import launch
from rankwise.errors import InputError, RankwiseError

_QUIET_SECONDS = 5


class _Unfinished(RankwiseError):
    """Makes our launcher kill the ranks, frozen ones too. The report is already printed."""


def start(settings: CheckSettings, ranks: int, json: Path | None) -> int:
    """Return the exit status."""
    if settings.communicator == "mpi":
        launching.rerun_under_mpirun(ranks)
    on_rank = partial(_on_rank, settings, json, joined=launch.find_job() is not None)
    try:
        return launch.run(
            on_rank, ranks=ranks, backend=settings.backend, device=settings.device, timeout=settings.backend_timeout
        )
    except _Unfinished:
        return 1


def _on_rank(settings: CheckSettings, json: Path | None, joined: bool) -> int:
    verdict = run(settings, partial(_deliver, json))
    if verdict["finished"]:
        return int(verdict["verdict"] != "CLEAN")
    if joined:
        os._exit(1)  # Teardown would wait for the stuck collective.
    raise _Unfinished


def _deliver(json: Path | None, verdict: dict[str, Any]) -> None:
    """From within a rank: after a crash no other process knows the verdict."""
    print(report.as_text(verdict), flush=True)
    launching.write_json(json, verdict)


def run(settings: CheckSettings, deliver: Callable[[dict[str, Any]], None]) -> dict[str, Any]:
    """Return the report. The lowest surviving rank first hands it to `deliver`.

    If the run did not finish, a thread may be stuck in a collective for good, and the process can only exit.
    """
    session, started = Session(settings), time.monotonic()
    monitor, progress = HangMonitor(session), _Progress(session)
    with monitor.deferring_sigterm():
        statuses = monitor.watch(progress.show)
        progress.clear()
        stop = None if statuses is None else _explain(session, statuses, monitor.store_is_lost)
        verdict = report.build(session, time.monotonic() - started, statuses or {}, stop)
        reporter = min(statuses or [0])
        if dist.get_rank() == reporter:
            deliver(verdict)
        if stop:
            monitor.wait_for_report(reporter)
    return verdict


def _explain(session: Session, statuses: dict[int, RankStatus], store_is_lost: bool) -> Conclusion:
    world = dist.get_world_size()
    if refusers := [rank for rank, status in statuses.items() if status.refusal]:
        where = "" if len(refusers) == len(statuses) else f"On rank {refusers[0]}: "
        raise InputError(f"{where}{statuses[refusers[0]].error}")
    if len(statuses) == world and not any(status.error or status.timed_out for status in statuses.values()):
        raise RankwiseError("The check was ended by SIGTERM before it had a verdict.")
    if store_is_lost:
        text = "The store beside rank 0 no longer answers: that rank has died, or the network to its host has."
        return Conclusion(text, (0,))
    if session.checker:
        session.checker.record_findings({rank: status.findings for rank, status in statuses.items()})
    for rank, status in statuses.items():
        session.history.collectives[rank] += status.made
    return hangs.conclude(statuses, world)


class _Progress:
    """Rank 0's line on stderr: rewritten in place on a terminal, and every few seconds in a log."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._shown = dist.get_rank() == 0
        self._on_terminal = sys.stderr.isatty()
        self._started = self._due = time.monotonic()

    def show(self) -> None:
        session, now = self._session, time.monotonic()
        call = session.latest
        if not self._shown or now < self._due or (call is None and now < self._started + _QUIET_SECONDS):
            return
        line = "setting up"
        if call:
            steps = f" of {session.steps}" if session.steps and call.step < session.steps else ""
            counts = f"{session.history.collectives[0]} collectives, {session.history.failed_calls.total()} wrong"
            line = f"{call.node}: step {call.step + 1}{steps}, {counts}, {now - self._started:.0f} s"
        print(f"\r{line}\x1b[K" if self._on_terminal else f"{line}\n", end="", file=sys.stderr, flush=True)
        self._due = now + (0 if self._on_terminal else _QUIET_SECONDS)

    def clear(self) -> None:
        if self._shown and self._on_terminal:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
