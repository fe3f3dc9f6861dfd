"""One rank's part in a run: steps, with evaluations and saves between them, and the export."""

import os
import shutil
import signal
import time
import warnings
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from rankwise.errors import InputError
from rankwise.launch.resources import threads_per_rank
from rankwise.mesh import init
from rankwise.training.agreement import gather_from_all, on_first_rank
from rankwise.training.axes import Axes
from rankwise.training.checkpoint.folder import saves_in, writing
from rankwise.training.data.batches import Sequences
from rankwise.training.parallelize import parallelize
from rankwise.training.run.options import flag
from rankwise.training.run.paths import CHECKPOINTS, check_outputs, continues_in_place, resume_folder
from rankwise.training.run.setup import Setup, settings_of

_OPTIMIZERS = {"adamw": torch.optim.AdamW, "sgd": torch.optim.SGD}
# With any of these changed, a checkpoint's place in the data or its optimizer state would mean something else.
_KEPT_ON_RESUME = ("data", "seq", "seed", "optimizer")


@dataclass(frozen=True)
class StepRecord:
    """A line of --log."""

    step: int
    loss: float
    grad_norm: float
    lr: float
    tokens: int
    epoch: float
    seconds: float
    tokens_per_second: float
    wait_seconds: float
    skipped: bool
    eval_loss: float | None


class Run:
    """Every method is collective."""

    def __init__(self, setup: Setup) -> None:
        self.setup, self._options = setup, setup.options
        self.mesh = init(setup.sizes.layout, device=setup.device)
        # mpirun, unlike torchrun, leaves each rank a thread for every core.
        neighbours = self.mesh.hosts.ranks[self.mesh.hosts.of_rank[self.mesh.rank()]]
        torch.set_num_threads(threads_per_rank(len(neighbours), os.cpu_count() or 1))
        self._require_same_recipe()
        on_first_rank(partial(check_outputs, self._options))
        dp = Axes.of(self.mesh).dp
        self._training = Sequences(setup.corpus, setup.seq, dp.rank, dp.size)
        self._held_out = Sequences(setup.held_out, setup.seq, dp.rank, dp.size) if setup.held_out else None
        torch.manual_seed(self._options.seed)
        self.trainer = parallelize(
            setup.model,
            self.mesh,
            partial(_OPTIMIZERS[self._options.optimizer], fused=True),
            schedule=setup.schedule,
            weights=setup.weights,
            **asdict(settings_of(self._options, setup.sizes)),
        )
        self._sequences_done = 0
        self._signalled = False
        self.stopped = False
        """Whether SIGTERM, on any rank, ended the run before its last step."""
        self.changes: list[str] = []
        """The flags that differ from those of the run that was resumed."""
        if source := resume_folder(self._options):
            self._resume(source)

    def _recipe(self) -> dict[str, Any]:
        """What decides the trained weights, whatever the layout."""
        setup, flags = self.setup, ("seed", "optimizer", "lr", "decay", "weight_decay", "clip", "precision")
        return {
            "data": f"({setup.corpus.tokens:,} tokens, checksum {setup.corpus.digest[:12]})",
            "seq": setup.seq,
            "batch": setup.sizes.batch,
            "steps": setup.steps,
            "warmup": setup.learning_rate.warmup,
        } | {name: getattr(self._options, name) for name in flags}

    def _require_same_recipe(self) -> None:
        pauses = ("save_every", "eval_every", "eval_batches", "verify")
        own = self._recipe() | {name: getattr(self._options, name) for name in pauses}
        own |= {name: getattr(self._options, name) is not None for name in ("out", "resume")}
        own["eval_data"] = self.setup.held_out and self.setup.held_out.digest[:12]
        first, *others = gather_from_all(own)
        for rank, theirs in enumerate(others, start=1):
            for name in (name for name in first if first[name] != theirs[name]):
                raise InputError(
                    f"{flag(name)} is {first[name]} on rank 0 and {theirs[name]} on rank {rank}. "
                    "Give every rank the same flags and files."
                )

    def _resume(self, source: Path) -> None:
        saved = self.trainer.load(source)
        if not (isinstance(saved, dict) and {"sequences", "recipe"} <= saved.keys()):
            raise InputError(f"{source} was not saved by `rankwise train`. Export it, and give that as --model.")
        for name, now in self._recipe().items():
            if (before := saved["recipe"][name]) == now:
                continue
            if name in _KEPT_ON_RESUME:
                raise InputError(
                    f"{source} was saved with {flag(name)} {before}, and this run has {now}. "
                    "Resume with the same, or start a new run with an exported model as --model."
                )
            self.changes.append(f"{flag(name)} was {before}")
        if self.trainer.steps > self.setup.steps:
            raise InputError(f"{source} is at step {self.trainer.steps}, past --steps {self.setup.steps}. Raise it.")
        self._sequences_done = saved["sequences"]

    def verify(self) -> float:
        """The largest relative error of the next step's gradients, beside those of one process."""
        return self.trainer.verify(self._next_batch())

    def steps(self) -> Generator[StepRecord]:
        """Train. A step is yielded before it is saved, so that a log is never behind a checkpoint."""
        on_first_rank(self._remove_another_runs_saves)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r"Step \d+ was skipped")  # The record says so, once for all ranks.
            while self.trainer.steps < self.setup.steps and not self.stopped:
                yield self._step()
                if self._options.out and (self.stopped or self._is_due(self._options.save_every)):
                    progress = {"sequences": self._sequences_done, "recipe": self._recipe()}
                    self.trainer.save(self._options.out / CHECKPOINTS, progress)

    def _remove_another_runs_saves(self) -> None:
        """Only --overwrite gets here with any. Left in place, they are what a later --resume would continue."""
        if self._options.out and not continues_in_place(self._options):
            for save in saves_in(self._options.out / CHECKPOINTS):
                with writing(save):
                    shutil.rmtree(save)

    def _step(self) -> StepRecord:
        start = time.perf_counter()
        lr = self.setup.learning_rate.at(self.trainer.steps + 1)
        for group in self.trainer.optimizer.param_groups:
            group.update(lr=lr, weight_decay=self._options.weight_decay)
        result = self.trainer.step(self._next_batch())
        self._sequences_done += self.setup.sizes.batch
        totals = torch.tensor([result.wait_seconds, self._signalled], dtype=torch.float64)
        dist.all_reduce(totals)
        waited, signalled = totals.tolist()
        self.stopped = signalled > 0 and self.trainer.steps < self.setup.steps
        seconds = time.perf_counter() - start
        evaluates = not self.stopped and self._is_due(self._options.eval_every or self.setup.steps)
        return StepRecord(
            step=self.trainer.steps,
            loss=result.loss,
            grad_norm=result.grad_norm,
            lr=lr,
            tokens=result.tokens,
            epoch=self._sequences_done / self._training.count,
            seconds=seconds,
            tokens_per_second=self.setup.sizes.batch * self.setup.seq / seconds,
            wait_seconds=waited / self.mesh.size(),
            skipped=result.skipped,
            eval_loss=self.held_out_loss() if evaluates else None,
        )

    def _next_batch(self) -> dict[str, torch.Tensor]:
        return self._training.shuffled(self._sequences_done, self.setup.sizes.batch, self._options.seed)

    def _is_due(self, every: int | None) -> bool:
        return every is not None and (self.trainer.steps % every == 0 or self.trainer.steps == self.setup.steps)

    def held_out_loss(self) -> float | None:
        if self._held_out is None:
            return None
        batches = self._held_out.in_order(self.setup.sizes.batch, self._options.eval_batches)
        results = [self.trainer.evaluate(batch) for batch in batches]
        return sum(result.loss * result.tokens for result in results) / sum(result.tokens for result in results)

    def export(self, out: Path) -> None:
        def write_tokenizer() -> None:
            with writing(out):
                self.setup.tokenizer.save_pretrained(out)

        self.trainer.export(out)
        on_first_rank(write_tokenizer)

    @contextmanager
    def deferring_sigterm(self) -> Iterator[None]:
        """SIGTERM ends `steps` after the one under way, with a save, and lets an export finish."""

        def note(*_: object) -> None:
            self._signalled = True

        before = signal.signal(signal.SIGTERM, note)
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, before)
