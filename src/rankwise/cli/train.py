"""`rankwise train`"""

import signal
import sys
from contextlib import ExitStack, closing, nullcontext
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from rankwise.distributed import launch
from rankwise.errors import RankwiseError
from rankwise.out_of_memory import explaining_out_of_memory
from rankwise.train.run.options import Options
from rankwise.train.run.outputs import check_data, check_outputs, locked, require_writable
from rankwise.train.run.reporting import noting_failure, reporting

if TYPE_CHECKING:
    from rankwise.cli.train_display import Display
    from rankwise.train.run.loop import Run
    from rankwise.train.run.restarts import Attempt
    from rankwise.train.run.resuming import SavedRun
    from rankwise.train.run.setup import Setup

_NO_FLAGS = Options()
_LESS_MEMORY = (
    "Try more --microbatches, --recompute, --precision bf16, or a higher --zero, --tp or --pp. "
    "--dry-run shows what each would need."
)


def train(*, options: Annotated[Options, Parameter(name="*")] = _NO_FLAGS) -> int:
    """Train a transformers causal language model on any mix of parallelisms.

    For example: rankwise train --model HuggingFaceTB/SmolLM2-135M-Instruct --data chats.jsonl --lora 16 --out tuned

    A line of chats.jsonl is {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hey"}]}

    The command starts its own ranks. For several hosts, start it with torchrun, srun or mpirun.
    """
    job = launch.find_job()
    saved = _saved_run(options)
    if saved:
        options = saved.complete(options, job).with_values({"new_phase": None})
    elif options.new_phase:
        options = _saved_phase(options.new_phase).begin_phase(options, job)
    options.check()
    if options.dry_run:
        with launch.importing():
            from rankwise.cli.train_display import show_dry_run

            show_dry_run(options, job, saved)
        return 0
    check_data(options)
    if options.preview:
        with launch.importing():
            from rankwise.cli.train_data import show_preview
            from rankwise.cli.train_display import plain_console

            show_preview(options, plain_console(shown=launch.is_first_rank()))
        return 0
    with ExitStack() as stack, explaining_out_of_memory(_LESS_MEMORY):
        if job is None:  # Under a launcher the outputs are on rank 0's host, and are checked once the ranks have met.
            _lock(options.out, stack)
            check_outputs(options, saved.path if saved else None)
        with launch.importing():
            from rankwise.cli.train_display import tokenizing
            from rankwise.train.run.setup import prepare

            with tokenizing(shown=launch.is_first_rank()) as tokenized:
                setup = prepare(options, job, saved, tokenized)
        return _run_to_the_end(setup)


def _run_to_the_end(setup: "Setup") -> int:
    from rankwise.train.run.restarts import Attempt, run_with_restarts
    from rankwise.train.run.saving import remove_automatic_saves

    options, job = setup.options, setup.job

    def start(setup: "Setup", attempt: Attempt) -> int:
        return launch.run(
            partial(_on_rank, setup),
            attempt,
            ranks=setup.sizes.layout.world_size,
            backend=options.backend,
            device=setup.device,
            timeout=options.timeout,
            restartable=True,
        )

    status = start(setup, Attempt()) if job else run_with_restarts(setup, start, partial(print, file=sys.stderr))
    # Here and not on a rank, whose death now would mean starting from the beginning.
    if status == 0 and options.out and launch.is_first_rank():
        remove_automatic_saves(options.out)
    return status


def _saved_run(options: Options) -> "SavedRun | None":
    if options.resume is None or (options.resume and options.new_phase):
        return None
    with launch.importing():
        from rankwise.train.run.resuming import SavedRun, save_to_resume

    save = save_to_resume(options)
    return SavedRun.read(save) if save else None


def _saved_phase(folder: Path) -> "SavedRun":
    with launch.importing():
        from rankwise.train.run.resuming import SavedRun, newest_save

    return SavedRun.read(newest_save(folder))


def _lock(out: Path | None, stack: ExitStack) -> None:
    if out:
        require_writable("out", out)
        stack.enter_context(locked(out))


def _on_rank(setup: "Setup", attempt: "Attempt") -> int:
    from rankwise.cli.train_display import Display
    from rankwise.distributed.agreement import on_first_rank
    from rankwise.train.run.loop import Run
    from rankwise.train.run.setup import fit_under_launcher

    with ExitStack() as stack, explaining_out_of_memory(_LESS_MEMORY):
        if setup.job:
            on_first_rank(lambda: _lock(setup.options.out, stack))
            setup = fit_under_launcher(setup)
        run = Run(setup, attempt)
        return _run_and_report(run, Display(run))


def _run_and_report(run: "Run", display: "Display") -> int:
    options = run.setup.options
    if not run.attempt.is_restart:
        display.settings()
    # Verifying is the step that schedule auto measures, so a restart from the beginning repeats it.
    if options.verify and not (run.attempt.is_restart and run.trainer.steps):
        display.verified(run.verify())
    if run.trainer.steps == 0:
        display.held_out(0, run.held_out_loss())
    unwritten: list[str] = []
    with run.deferring_sigterm():
        report = None
        if run.trainer.steps < run.setup.steps:
            _train(run, display, unwritten)
            report = run.trainer.pipeline.report()
        run.finish()
        if report:
            display.summary(report)
        if report and options.trace and run.mesh.rank() == 0:
            with noting_failure(f"--trace {options.trace}", unwritten):
                options.trace.parent.mkdir(parents=True, exist_ok=True)
                report.write_trace(options.trace)
                display.traced()
        display.outcome()
    if unwritten:
        raise RankwiseError(" ".join(unwritten))
    return 128 + signal.SIGTERM if run.stopped else 0


def _train(run: "Run", display: "Display", unwritten: list[str]) -> None:
    records = reporting(run.setup.options, run.setup.recipe, run.trainer.steps, run.attempt.furthest, unwritten)
    with (
        records if run.mesh.rank() == 0 else nullcontext(lambda _: None) as report,
        display.progress(),
        closing(run.steps()) as steps,
        run.saves.finishing_on_error(),
        explaining_out_of_memory(_LESS_MEMORY),
    ):
        for record in steps:
            display.step(record)
            report(asdict(record))
