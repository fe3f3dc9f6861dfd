"""Starts the ranks of `rankwise bench`, and prints their results."""

from pathlib import Path

import torch.distributed as dist

from rankwise.diagnostics import launching
from rankwise.diagnostics.bench import tables
from rankwise.diagnostics.bench.run import Bench, Results
from rankwise.diagnostics.bench.settings import BenchSettings
from rankwise.diagnostics.bench.timing import TIMEOUT_SECONDS
from rankwise.diagnostics.communicators import ADAPTERS, names_a_communicator
from rankwise.distributed import launch
from rankwise.distributed.launch.world import GroupSettings
from rankwise.errors import InputError
from rankwise.out_of_memory import explaining_out_of_memory


def start(settings: BenchSettings, ranks: int, json: Path | None, plot: Path | None) -> int:
    """Return the exit status."""
    _require_backends(settings)
    if "mpi" in (settings.communicator, *settings.against):
        launching.rerun_under_mpirun(ranks)
    results = launch.run(
        measure, settings, ranks=ranks, backend=settings.backend, device=settings.device, timeout=TIMEOUT_SECONDS
    )
    if results is None:
        return 0  # Only rank 0 reports.
    print("\n".join(tables.closing_lines(results, settings)))
    launching.write_json(json, tables.as_json(results, settings))
    if plot:
        from rankwise.diagnostics.bench.plot import draw

        draw(results, plot, settings.pairs)
    return int(tables.count_wrong(results) > 0)


@explaining_out_of_memory()
def measure(settings: BenchSettings) -> Results | None:
    """One rank's part. Rank 0 prints the rows as they come, and returns them."""
    bench, printer, cases = Bench(settings), tables.RowPrinter(settings), []
    for rows in bench.measure():
        cases.append(rows)
        if dist.get_rank() == 0:
            printer.show(rows)
    return Results(bench.control.hosts, cases) if dist.get_rank() == 0 else None


def _require_backends(settings: BenchSettings) -> None:
    for name in settings.against:
        try:
            if not names_a_communicator(name):
                GroupSettings.checked(name, settings.device, TIMEOUT_SECONDS)
        except InputError as error:
            raise InputError(
                f"--against {name}: {error} It also takes {', '.join(ADAPTERS)} and module:factory."
            ) from None
