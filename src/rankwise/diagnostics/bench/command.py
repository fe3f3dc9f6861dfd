"""Starts the ranks of `rankwise bench`, and gives out their results."""

from pathlib import Path

import torch.distributed as dist

from rankwise.diagnostics import mpirun, starting
from rankwise.diagnostics.bench import tables
from rankwise.diagnostics.bench.run import Bench, Results
from rankwise.diagnostics.bench.settings import Settings
from rankwise.diagnostics.bench.timing import TIMEOUT_SECONDS
from rankwise.diagnostics.communicators import ADAPTERS, names_a_communicator
from rankwise.distributed import launch
from rankwise.distributed.launch.resources import keep_freed_memory
from rankwise.distributed.launch.world import GroupSettings
from rankwise.errors import InputError


def start(settings: Settings, ranks: int, json: Path | None, plot: Path | None) -> int:
    """Return the exit status."""
    starting.require_writable("--json", json)
    starting.require_writable("--plot", plot)
    if plot:
        from rankwise.diagnostics.bench import plot as picture

        picture.require_format(plot)
    _require_backends(settings)
    if "mpi" in (settings.communicator, *settings.against):
        mpirun.rerun_under_mpirun(ranks)
    results = launch.run(
        measure, settings, ranks=ranks, backend=settings.backend, device=settings.device, timeout=TIMEOUT_SECONDS
    )
    if results is None:
        return 0  # Rank 0 speaks for all.
    print("\n".join(tables.closing_lines(results, settings)))
    starting.write_json(json, tables.as_json(results, settings))
    if plot:
        picture.draw(results, plot, settings.pairs)
    return int(tables.count_wrong(results) > 0)


def measure(settings: Settings) -> Results | None:
    """One rank's part. Rank 0 prints the rows as they come, and returns them."""
    keep_freed_memory()  # or MPI's and Gloo's scratch buffers would be faulted in again by every call
    bench, table, cases = Bench(settings), tables.Table(settings), []
    for rows in bench.measure():
        cases.append(rows)
        if dist.get_rank() == 0:
            table.show(rows)
    return Results(bench.control.hosts, cases) if dist.get_rank() == 0 else None


def _require_backends(settings: Settings) -> None:
    for name in settings.against:
        try:
            if not names_a_communicator(name):
                GroupSettings.checked(name, settings.device, TIMEOUT_SECONDS)
        except InputError as error:
            raise InputError(
                f"--against {name}: {error} It also takes {', '.join(ADAPTERS)} and module:factory."
            ) from None
