"""One rank's part in a run: steps, with evaluations and saves between them, and the export."""

import math
import signal
import socket
import time
import warnings
from collections.abc import Generator
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from rankwise._compat import parameters_of
from rankwise.checkpoint.folder import writing
from rankwise.data.batches import Sequences
from rankwise.distributed.agreement import gather_from_all, on_first_rank, require_same
from rankwise.distributed.group import Group
from rankwise.distributed.launch.resources import prefer_huge_pages, share_cores, usable_cores
from rankwise.distributed.mesh import init
from rankwise.errors import CheckpointError, InputError, TrainingError
from rankwise.hf.balancing import BalancingWeight, balancing_coefficients
from rankwise.hf.expert_load import ExpertLoad
from rankwise.hf.models import for_next_tokens, widest_row
from rankwise.scoped import handling
from rankwise.train.parallelize import parallelize
from rankwise.train.run.data import describe
from rankwise.train.run.optimizer import build_optimizer, set_rates
from rankwise.train.run.options import flag
from rankwise.train.run.outputs import RUN_FILE, check_outputs, run_file_content
from rankwise.train.run.restarts import Attempt
from rankwise.train.run.resuming import description_to_save, save_to_resume
from rankwise.train.run.saving import Saves, mark_replaced_saves
from rankwise.train.run.setup import Setup
from rankwise.train.run.sizes import settings_of
from rankwise.train.run.stragglers import Load, StragglerDetector
from rankwise.train.trainer import StepResult

_PROBE_TOKENS = 64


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
    expert_load: float | None
    """The tokens of a mixture's busiest expert, over the mean of its layer."""
    straggler: int | None
    straggler_host: str | None


class Run:
    """Every method is collective. The caller holds the lock on --out."""

    def __init__(self, setup: Setup, attempt: Attempt) -> None:
        self.setup, self._options, self.attempt = setup, setup.options, attempt
        if attempt.is_restart:
            prefer_huge_pages()
        self.mesh = init(setup.sizes.layout, device=setup.device)
        neighbours = self.mesh.hosts.ranks[self.mesh.hosts.of_rank[self.mesh.rank()]]
        share_cores(len(neighbours))
        self._require_same_recipe()
        self.changes = setup.saved.changes(setup.recipe) if setup.saved else []
        """The flags that differ from those of the run that was resumed."""
        resumed = setup.resumed
        if not attempt.is_restart:
            on_first_rank(self._claim_outputs)
        self._description = description_to_save(self._options, setup.job, setup.recipe, setup.identity)
        torch.manual_seed(self._options.seed)
        self._balancing = BalancingWeight(setup.model, self._options.router_aux_loss_coef)
        is_balanced = bool(balancing_coefficients(setup.model))
        self._expert_load = ExpertLoad(setup.model, self.mesh.device)
        self.trainer = parallelize(
            setup.model,
            self.mesh,
            partial(build_optimizer, self._options, setup.model),
            schedule=setup.schedule,
            weights=setup.weights,
            **asdict(settings_of(self._options, setup.sizes)),
        )
        share = self.trainer.data_rank, self.trainer.data_size, setup.sizes.microbatches, widest_row(setup.model)
        self._training = Sequences(setup.data.training, *share, masks_padding=is_balanced)
        self._held_out = Sequences(setup.data.held_out, *share) if setup.data.held_out else None
        source = attempt.snapshots if attempt.from_snapshot else resumed
        extra = self.trainer.load(source) if source else {"sequences": 0}
        self._sequences_done = extra["sequences"]
        if self._options.new_phase and not source:
            self.trainer.load(self._options.new_phase)
            self.trainer.steps = 0
        self._last_update_position = max(self._sequences_done - setup.sizes.batch, 0)
        self._last_step: StepRecord | None = None
        self._signalled = False
        self.stopped = False
        """Whether SIGTERM, on any rank, ended the run before its last step."""
        unsaved = extra["unsaved_seconds"] if attempt.from_snapshot else 0.0
        self.saves = Saves(self._options, self.trainer, resumed, attempt.failures, attempt.snapshots, unsaved)
        self._is_save_overdue = self._is_save_written = self._is_snapshot_due = False
        self.stragglers = StragglerDetector(gather_from_all(self._idle_load(len(neighbours))))
        self._times = self._times_to_sum(0, 0, 0)
        if self.mesh.device.type != "cpu":  # summed with the loss, so the times in it are the previous step's
            self.trainer.status = self._status
        self.trainer.pipeline.choice_to_repeat = attempt.progress.schedule if attempt.progress else None
        self._note_progress()

    def _idle_load(self, neighbours: int) -> Load:
        elements = sum(weight.numel() for weight in parameters_of(self.trainer.optimizer))
        has_own_core = self.setup.device == "cpu" and neighbours <= usable_cores()
        return Load(self.mesh.roles.pipeline.rank, elements, socket.gethostname(), has_own_core)

    def _note_progress(self) -> None:
        progress, pipeline = self.attempt.progress, self.trainer.pipeline
        if progress and self.mesh.rank() == 0:
            progress.steps = self.trainer.steps
            if pipeline.choice_to_repeat is None and (choice := pipeline.choice()):
                progress.schedule = pipeline.choice_to_repeat = choice

    def _require_same_recipe(self) -> None:
        pauses = ("save_every", "eval_every", "eval_batches", "verify", "export_dtype", "merge")
        values = self.setup.recipe | {name: getattr(self._options, name) for name in pauses}
        values["new_phase"] = self._options.new_phase and self._options.new_phase.name
        values["out"] = self._options.out is not None
        values["resume"] = self.setup.saved and f"from step {self.setup.saved.step}"
        values["eval_data"] = self.setup.data.held_out and describe(self.setup.data.held_out)
        require_same({flag(name): value for name, value in values.items()}, "Give every rank the same flags and files.")

    def _claim_outputs(self) -> None:
        options, resumed = self._options, self.setup.resumed
        if save_to_resume(options) != resumed:
            raise InputError("Another run saved a newer checkpoint while this one started. Repeat the command.")
        check_outputs(options, resumed, self._summary())
        mark_replaced_saves(options, resumed)

    def _summary(self) -> dict[str, Any]:
        return self.setup.recipe | {"model": self.setup.identity.weights}

    def verify(self) -> float:
        """The largest relative error of the next step's gradients, beside those of one process."""
        return self.trainer.verify(self._batch_at(self._sequences_done))

    def steps(self) -> Generator[StepRecord]:
        """Train, up to `finish`. A step is yielded before it is saved, so that a log is never behind a checkpoint."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r"Step \d+ was skipped")  # The record says so, once for all ranks.
            # A step's snapshot comes before its save, so the kill may have come between them.
            if self.attempt.from_snapshot and self.trainer.steps != (self.setup.saved and self.setup.saved.step):
                self._save_if_due()
            while not self._is_over():
                self._last_step = self._step()
                yield self._last_step
                self._note_progress()
                if self._is_save_written and not self._is_over():
                    self.saves.wait()
                if not (self._is_over() or self._last_step.skipped):
                    if self._is_snapshot_due:
                        self.saves.snapshot(self._extra())
                    self._save_if_due()

    def _save_if_due(self) -> None:
        if self._options.out and (self._is_due(self._options.save_every) or self._is_save_overdue):
            self.saves.begin(self._extra())

    def _is_over(self) -> bool:
        return self.stopped or self.trainer.steps >= self.setup.steps

    def finish(self) -> None:
        """Write the last checkpoint and, unless the run was stopped, the model."""
        out = self._options.out
        failure = None
        try:
            self.saves.wait()
        except CheckpointError as error:
            failure = error
        self._require_not_diverged(self.trainer.steps)
        is_skipped = self._last_step is not None and self._last_step.skipped
        if out and (self.stopped or is_skipped):
            self.saves.save(self._extra())
        if self.stopped:
            return
        if is_skipped:
            raise TrainingError(
                f"The run ended on a skipped step, {self.trainer.steps}, whose gradient is not finite. "
                "Lower --lr, or check the data."
                + (f" The weights are saved in {self.saves.last}: add --resume to export them anyway." if out else "")
            )
        if out is None:
            return
        try:
            if self._options.save_every and self._last_step:
                self.saves.save(self._extra())
            if failure:
                raise failure
        except CheckpointError as error:
            self._export(out)  # It is a third of a checkpoint's size, and may still fit.
            raise CheckpointError(f"{error} The trained model was written to {out}.") from None
        self._export(out)

    def _require_not_diverged(self, step: int) -> None:
        """Finite weights can be so large that nothing computed from them is. A part of a known good batch tells."""
        batch = self._training.shuffled(self._last_update_position, self.setup.sizes.batch, self._options.seed)
        part = {key: value[: self.setup.sizes.microbatches, :_PROBE_TOKENS] for key, value in batch.items()}
        # So few tokens of a chat may hold none that is trained.
        result = self.trainer.probe(for_next_tokens(self.trainer.model, part | {"labels": part["input_ids"]}))
        if not (math.isfinite(result.loss) and math.isfinite(result.grad_norm)):
            kept = f" The last checkpoint is {self.saves.last}." if self.saves.last else ""
            raise TrainingError(
                f"The run has diverged: after step {step} the loss or its gradient is not finite, "
                f"so these weights were not written.{kept} Lower --lr, or check the model and the data."
            )

    def _release_save(self, step: int, result: StepResult) -> None:
        """The step after a save shows whether its weights are sound. If it was skipped, they are here to probe."""
        try:
            if result.skipped or not math.isfinite(result.loss):
                self._require_not_diverged(step)
        except TrainingError:
            self.saves.release(commit=False)
            raise
        self.saves.release(commit=True)

    def _extra(self) -> dict[str, Any]:
        return self._description | {"sequences": self._sequences_done}

    def _export(self, out: Path) -> None:
        def write_run_file() -> None:
            with writing(out):
                (out / RUN_FILE).write_bytes(run_file_content(self._summary()))

        on_first_rank(write_run_file)
        with self._balancing.undone():
            self.trainer.export(
                out, dtype=self._options.export_dtype, tokenizer=self.setup.processor, merge=self._options.merge
            )
        self.saves.remove_replaced()

    def _step(self) -> StepRecord:
        start, cpu_start = time.perf_counter(), time.thread_time()
        lr = self.setup.learning_rate.at(self.trainer.steps + 1)
        set_rates(self.trainer.optimizer, lr, self._options)
        with self._expert_load.counting():
            result = self.trainer.step(self._batch_at(self._sequences_done))
        own_seconds, cpu_seconds = time.perf_counter() - start, time.thread_time() - cpu_start
        sums, self._times = self.trainer.status_sums, self._times_to_sum(own_seconds, result.wait_seconds, cpu_seconds)
        if self.saves.held_step is not None:
            self._release_save(self.saves.held_step, result)
        if not result.skipped:
            self._last_update_position = self._sequences_done
        tokens = self._training.tokens(self._sequences_done, self.setup.sizes.batch, self._options.seed)
        self._sequences_done = self.setup.data.training.position_after(self._sequences_done, self.setup.sizes.batch)
        sums = sums or Group.world().all_reduce(torch.tensor(self._status(), dtype=torch.float64)).tolist()
        signalled, writing_ranks, overdue, snapshot_due, all_seconds, waited, *times = sums
        self._is_save_overdue, self._is_save_written = overdue > 0, writing_ranks == 0
        self._is_snapshot_due = snapshot_due == self.mesh.size()
        self.stragglers.record(all_seconds / self.mesh.size(), times)
        straggler = self.stragglers.straggler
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
            tokens_per_second=tokens / seconds,
            wait_seconds=waited / self.mesh.size(),
            skipped=result.skipped,
            expert_load=self._expert_load.busiest(self.mesh.roles.world),
            eval_loss=self.held_out_loss() if evaluates else None,
            straggler=straggler.rank if straggler else None,
            straggler_host=straggler.host if straggler else None,
        )

    def _status(self) -> list[float]:
        """What the ranks sum once a step, to agree on when to stop and save, and on who is slow."""
        return [self._signalled, self.saves.is_writing, self.saves.is_overdue, self.saves.is_snapshot_due, *self._times]

    def _times_to_sum(self, seconds: float, waited: float, cpu: float) -> list[float]:
        before, after = self.mesh.rank(), self.mesh.size() - self.mesh.rank() - 1
        return [seconds, waited, *[0.0, 0.0] * before, seconds - waited, cpu, *[0.0, 0.0] * after]

    def _batch_at(self, position: int) -> dict[str, torch.Tensor]:
        batch = self._training.shuffled(position, self.setup.sizes.batch, self._options.seed)
        return for_next_tokens(self.trainer.model, batch)

    def _is_due(self, every: int | None) -> bool:
        return every is not None and (self.trainer.steps % every == 0 or self.trainer.steps == self.setup.steps)

    def held_out_loss(self) -> float | None:
        if self._held_out is None:
            return None
        batches = self._held_out.in_order(self.setup.sizes.batch, self._options.eval_batches)
        with self._balancing.zeroed():
            results = [self.trainer.evaluate(for_next_tokens(self.trainer.model, batch)) for batch in batches]
        return sum(result.loss * result.tokens for result in results) / sum(result.tokens for result in results)

    def deferring_sigterm(self) -> AbstractContextManager[None]:
        """SIGTERM ends `steps` after the one under way, with a save, and lets an export finish."""
        return handling(lambda *_: setattr(self, "_signalled", True), signal.SIGTERM)
