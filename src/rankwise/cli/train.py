"""`rankwise train`"""

import signal
from contextlib import ExitStack, closing
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from rankwise import launch
from rankwise.errors import TrainingError
from rankwise.training.run.log import StepLog
from rankwise.training.run.options import Options
from rankwise.training.run.paths import check_data, check_outputs, resume_folder

if TYPE_CHECKING:
    from rankwise.cli.train_display import Display
    from rankwise.training.run.loop import Run
    from rankwise.training.run.setup import Setup


def train(*, options: Annotated[Options, Parameter(name="*")]) -> int:
    """Train a transformers causal language model on any mix of tp, dp and pp."""
    options.check()
    job = launch.find_job()
    if options.dry_run:
        with launch.importing():
            from rankwise.cli.train_dry_run import show_dry_run

            show_dry_run(options, job)
        return 0
    check_data(options)
    if job is None:  # Under a launcher the outputs are on rank 0's host, and are checked once the ranks have met.
        check_outputs(options)

    with launch.importing():
        from rankwise.cli.train_display import tokenizing
        from rankwise.training.checkpoint.folder import latest_save
        from rankwise.training.run.setup import prepare

        if job is None and (source := resume_folder(options)):
            latest_save(source)
        with tokenizing(shown=job is None or job.rank == 0) as tokenized:
            setup = prepare(options, job, tokenized)
    ranks = setup.sizes.layout.world_size
    return launch.run(
        _on_rank, setup, ranks=ranks, backend=options.backend, device=setup.device, timeout=options.timeout
    )


def _on_rank(setup: "Setup") -> int:
    from torch import OutOfMemoryError

    from rankwise.cli.train_display import Display
    from rankwise.training.run.loop import Run

    try:
        run = Run(setup)
        return _carry_out(run, Display(run))
    except OutOfMemoryError as error:
        raise TrainingError(
            f"{error}\nTry more --microbatches, --recompute, --precision bf16, or a higher --zero, --tp or --pp. "
            "--dry-run shows what each would need."
        ) from None


def _carry_out(run: "Run", display: "Display") -> int:
    options = run.setup.options
    display.settings()
    if options.verify:
        display.verified(run.verify())
    if run.trainer.steps == 0:
        display.held_out(0, run.held_out_loss())
    with run.deferring_sigterm():
        if run.trainer.steps < run.setup.steps:
            _train(run, display)
        if run.stopped:
            display.stopped()
            return 128 + signal.SIGTERM
        if options.out:
            run.export(options.out)
            display.exported()
    return 0


def _train(run: "Run", display: "Display") -> None:
    options, writes = run.setup.options, run.mesh.rank() == 0
    with ExitStack() as stack:
        log = stack.enter_context(closing(StepLog(options.log, run.trainer.steps))) if options.log and writes else None
        stack.enter_context(display.progress())
        for record in stack.enter_context(closing(run.steps())):
            display.step(record)
            if log:
                log.write(asdict(record))
    report = run.trainer.pipeline.report()
    if options.trace and writes:
        options.trace.parent.mkdir(parents=True, exist_ok=True)
        report.write_trace(options.trace)
    display.summary(report)
