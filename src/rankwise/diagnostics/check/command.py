"""Starts the ranks of `rankwise check`, and gives out their report."""

import os
from functools import partial
from pathlib import Path
from typing import Any

from rankwise.diagnostics import mpirun, starting
from rankwise.diagnostics.check import report
from rankwise.diagnostics.check.run import run
from rankwise.diagnostics.check.settings import Settings
from rankwise.distributed import launch
from rankwise.distributed.launch.resources import keep_freed_memory
from rankwise.errors import RankwiseError


class _Unfinished(RankwiseError):
    """Has our launcher end the ranks, frozen ones too. The report is already out."""


def start(settings: Settings, ranks: int, json: Path | None) -> int:
    """Return the exit status."""
    starting.require_writable("--json", json)
    if settings.communicator == "mpi":
        mpirun.rerun_under_mpirun(ranks)
    play = partial(_play, settings, json, joined=launch.find_job() is not None)
    try:
        return launch.run(
            play, ranks=ranks, backend=settings.backend, device=settings.device, timeout=settings.backend_timeout
        )
    except _Unfinished:
        return 1


def _play(settings: Settings, json: Path | None, joined: bool) -> int:
    keep_freed_memory()
    verdict = run(settings, partial(_deliver, json))
    if verdict["finished"]:
        return int(verdict["verdict"] != "CLEAN")
    if joined:
        os._exit(1)  # Teardown would wait for the stuck collective.
    raise _Unfinished


def _deliver(json: Path | None, verdict: dict[str, Any]) -> None:
    """From within a rank: after a crash no other process knows the verdict."""
    print(report.as_text(verdict), flush=True)
    starting.write_json(json, verdict)
