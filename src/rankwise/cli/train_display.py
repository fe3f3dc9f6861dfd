"""What `rankwise train` shows: the settings in effect, the progress and a summary, or the dry run's estimate."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from rich.console import Console
from rich.filesize import decimal
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TextColumn, TimeRemainingColumn

from rankwise.backend.process_group import transport
from rankwise.cli.train_data import data_settings
from rankwise.distributed.launch import Job, choose_device, is_first_rank
from rankwise.errors import InputError
from rankwise.layout.text import ranks_text
from rankwise.parallel.pipeline.profiling import Report
from rankwise.tables import counted, format_table
from rankwise.train.run.data import sequence_length
from rankwise.train.run.fitting import estimate_run, fit_locally, flags_text, with_choice
from rankwise.train.run.loop import Run, StepRecord
from rankwise.train.run.model import build_trained_model, resolve_defaults
from rankwise.train.run.options import Options
from rankwise.train.run.outputs import CHECKPOINTS
from rankwise.train.run.resuming import SavedRun
from rankwise.train.run.sizes import Sizes, read_schedule

# Where there is no terminal for a bar, about this many steps get a line.
_LINES_A_RUN = 100
_SECONDS_BETWEEN_LINES = 60
_PARTS = ("weights", "gradients", "optimizer", "activations", "overhead", "total")


def plain_console(shown: bool = True) -> Console:
    """Paths and model names are the user's text, never markup."""
    return Console(markup=False, highlight=False, emoji=False, soft_wrap=True, quiet=not shown)


def layers_text(blocks: Iterable[range]) -> str:
    spans = [f"{span[0]}-{span[-1]}" if len(span) > 1 else str(span[0]) for span in blocks if span]
    return ", ".join(spans) or "none"


@contextmanager
def tokenizing(shown: bool) -> Iterator[Callable[[int], None]]:
    console = plain_console()
    columns = SpinnerColumn(), TextColumn("Tokenising: {task.completed:,.0f} tokens")
    progress = Progress(*columns, console=console, transient=True, auto_refresh=False)
    task = progress.add_task("", total=None)

    def advance(tokens: int) -> None:
        if shown and console.is_terminal:
            progress.start()
            progress.update(task, advance=tokens, refresh=True)

    try:
        yield advance
    finally:
        if progress.live.is_started:
            progress.stop()


class Display:
    def __init__(self, run: Run) -> None:
        self._run, self._setup, self._options = run, run.setup, run.setup.options
        self._console = plain_console(shown=run.mesh.rank() == 0)
        self._has_bar = self._console.is_terminal and not self._console.quiet
        columns = MofNCompleteColumn(), BarColumn(16), TextColumn("{task.description}"), TimeRemainingColumn(True)
        self._bar = Progress(*columns, console=self._console, auto_refresh=False, transient=True)
        self._task = self._bar.add_task("", total=self._setup.steps, completed=run.trainer.steps)
        self._first: StepRecord | None = None
        self._last: StepRecord | None = None
        self._tokens = self._seconds = self._waited = self._printed_at = self._drawn_at = 0.0
        self._skipped = 0
        self._straggler: int | None = None

    def settings(self) -> None:
        self._console.print(f"{self._run.mesh}\n")
        self._console.print(*format_table(list(self._settings()), ("<10", "<"), gap=1), "", sep="\n")

    def _settings(self) -> Iterator[tuple[str, str]]:
        run, setup, options, sizes = self._run, self._setup, self._options, self._setup.sizes
        transports = (f"{name}: {transport(run.mesh.group(name))}" for name in sizes.layout.names)
        yield "transport", "; ".join(transports) if run.mesh.size() > 1 else "none: there is one rank"
        threads = f", {counted(torch.get_num_threads(), 'thread')} a rank" if setup.device == "cpu" else ""
        yield "device", f"{setup.device}{threads}, {options.precision}"
        yield "model", options.model + (", with random weights" if options.random_weights else "")
        if options.lora:
            layers = " ".join(options.lora_targets)
            merged = "; merged at the end" if options.merge else ""
            settings = f"rank {options.lora}, alpha {options.lora_alpha:g}, dropout {options.lora_dropout:g}"
            yield "lora", f"{settings}{f', on {layers}' if layers else ''}{merged}"
        yield from data_settings(options, setup.data)
        yield (
            "steps",
            f"{setup.steps:,} of {counted(sizes.batch, 'sequence')} of {setup.seq} tokens, {setup.epochs:.3g} epochs",
        )
        yield "optimizer", self._optimizer()
        if options.router_aux_loss_coef:
            yield "balancing", f"the routers' loss, with weight {options.router_aux_loss_coef:g}"
        recompute = ", recompute" if options.recompute else ""
        yield "memory", f"zero {sizes.zero}, {counted(sizes.microbatches, 'microbatch')}{recompute}"
        if setup.fitted:
            yield "fitted", f"chose {flags_text(setup.fitted)}, to fit in memory"
        if options.pp > 1:
            stages = run.trainer.pipeline.stages
            held = (layers_text(stage.blocks for stage in stages if stage.rank == rank) for rank in range(options.pp))
            yield "pipeline", f"schedule {options.schedule}; layers by pp rank: {' | '.join(held)}"
        every = counted(options.save_every, "step") if options.save_every else "15 minutes"
        saves = f", with a checkpoint every {every}"
        yield "output", f"{options.out}{saves}" if options.out else "none: without --out, the trained model is not kept"
        if setup.saved:
            yield "resumed", "; ".join([f"after step {run.trainer.steps}", *run.changes])
        elif options.new_phase:
            yield "phase", f"new, from the weights and optimizer state in {options.new_phase}"
        elif options.resume is not None:
            yield "resumed", "no: there is no checkpoint yet, so the run starts"

    def _optimizer(self) -> str:
        options, rate = self._options, self._setup.learning_rate
        decay = "no" if options.decay == "none" else options.decay
        everywhere = " on all parameters" if options.decay_all and options.weight_decay else ""
        return (
            f"{options.optimizer}, lr {options.lr:g}, {counted(rate.warmup, 'warm-up step')}, {decay} decay, "
            f"weight decay {options.weight_decay:g}{everywhere}, clip {options.clip or 'none'}"
        )

    def verified(self, error: float) -> None:
        self._console.print(f"Verified: the gradients match one process's, to a relative error of {error:.1e}.")

    def progress(self) -> AbstractContextManager[object]:
        return self._bar if self._has_bar else nullcontext()

    def step(self, record: StepRecord) -> None:
        self._first, self._last = self._first or record, record
        self._seconds += record.seconds
        self._tokens += record.tokens_per_second * record.seconds
        self._waited += record.wait_seconds
        self._skipped += record.skipped
        text = f"loss {record.loss:.4f}  {record.tokens_per_second:,.0f} tokens/s  "
        text += f"waiting {record.wait_seconds / record.seconds:.0%}"
        text += f"  busiest expert {record.expert_load:.2f}x" if record.expert_load else ""
        now = time.monotonic()
        if self._has_bar:
            redraw = now - self._drawn_at > 0.1
            self._drawn_at = now if redraw else self._drawn_at
            self._bar.update(self._task, completed=record.step, description=text, refresh=redraw)
        elif self._deserves_a_line(record, now):
            self._printed_at = now
            self._console.print(f"step {record.step}/{self._setup.steps}  {text}")
        if record.skipped:
            self._console.print(f"step {record.step} was skipped on all ranks: its gradient is not finite")
        if (slow := self._run.stragglers.straggler) and slow.rank != self._straggler:
            self._console.print(
                f"Straggler: rank {slow.rank} on host {slow.host} makes the others wait for {slow.share:.0%} of each "
                "step. Look for other load on that host, or a slow core or GPU."
            )
        self._straggler = record.straggler
        while self._run.saves.failures:
            self._console.print(f"An automatic save failed, and the run goes on. {self._run.saves.failures.pop()}")
        self.held_out(record.step, record.eval_loss)

    def held_out(self, step: int, loss: float | None) -> None:
        if loss is not None:
            self._console.print(f"held-out loss {f'after step {step}' if step else 'before training'}: {loss:.4f}")

    def _deserves_a_line(self, record: StepRecord, now: float) -> bool:
        regular = record.step % -(-self._setup.steps // _LINES_A_RUN) == 0
        return regular or record is self._first or now - self._printed_at > _SECONDS_BETWEEN_LINES

    def summary(self, report: Report) -> None:
        assert self._first and self._last
        steps = self._last.step - self._first.step + 1
        rate = self._tokens / self._seconds
        skipped = f", {self._skipped} of them skipped" if self._skipped else ""
        self._console.print(
            f"Trained {counted(steps, 'step')} in {self._seconds:.1f} s{skipped}: "
            f"loss {self._first.loss:.4f} to {self._last.loss:.4f}, {rate:,.0f} tokens/s, "
            f"{self._waited / self._seconds:.0%} of the time waiting for communication."
        )
        if self._options.pp > 1:
            self._console.print(
                f"Pipeline bubble in the last step ({report.schedule.name}): "
                f"{report.measured_bubble:.1%} measured, {report.predicted_bubble:.1%} predicted."
            )

    def traced(self) -> None:
        self._console.print(f"The last step's timeline is in {self._options.trace}, for https://ui.perfetto.dev.")

    def outcome(self) -> None:
        out = self._options.out
        if self._run.stopped:
            kept = f"Saved in {out / CHECKPOINTS}: add --resume to continue." if out else None
            stop = f"Stopped by SIGTERM after step {self._run.trainer.steps}."
            self._console.print(stop, kept or "Without --out, nothing is saved.")
        elif out:
            kind = "adapter" if self._options.lora and not self._options.merge else "model"
            self._console.print(f"The {kind} and its tokenizer are in {out}.")


def show_dry_run(options: Options, job: Job | None, saved: SavedRun | None) -> None:
    device = options.device or choose_device()  # GPUs may be planned for where there are none.
    options = resolve_defaults(options, device)
    sizes, model = Sizes.of(options, job, device), build_trained_model(options)
    parameters, seq = sum(weight.numel() for weight in model.parameters()), sequence_length(options, model)
    sizes = sizes.for_length(options, seq, device)
    note = None
    if job is None and (
        sizes.shares_host or (device == "cuda" and sizes.layout.world_size <= torch.cuda.device_count())
    ):
        try:
            choice = fit_locally(options, sizes, saved, device, model)
        except InputError as error:  # It may be a plan for another machine.
            note = f"It would not start on this machine. {error}"
        else:
            options, sizes = with_choice(options, sizes, choice)
            note = f"Chose {flags_text(choice)}, to fit in this machine's memory." if choice else None
    memories = estimate_run(options, sizes, read_schedule(options))
    rows = [["ranks", "layers", *_PARTS]]
    width = options.tp * options.cp * sizes.dp
    for position, memory in enumerate(memories):
        ranks = ranks_text(range(position * width, (position + 1) * width))
        rows.append([ranks, layers_text(memory.blocks), *(decimal(getattr(memory, part)) for part in _PARTS)])
    console = plain_console(shown=is_first_rank())
    console.print(f"{sizes.layout}\n")
    console.print(f"{options.model}: {parameters:,} parameters, {options.precision}, zero {sizes.zero}")
    microbatches = counted(sizes.microbatches, "microbatch")
    console.print(f"{counted(sizes.batch, 'sequence')} of {seq} tokens a step, in {microbatches}\n")
    shared = ", which share one copy of the weights" if sizes.shares_host and sizes.zero == 3 else ""
    console.print(f"Memory of each of the ranks{shared}, beside what Python and torch take:")
    heading, *lines = format_table(rows, "<<" + ">" * len(_PARTS))
    console.print(heading, style="bold")
    console.print("─" * len(heading), *lines, sep="\n")
    if note:
        console.print(f"\n{note}")
