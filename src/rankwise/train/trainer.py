"""`Trainer`: the path of a batch through a parallel model, then evaluation and checkpoints.

`Objective` cuts the batch into weighted microbatches, `Pipeline` runs their forward and backward passes, and
`ZeroEngine` reduces the gradients as they become ready. Then come the tied gradients, the norm, and the update.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from rankwise import _compat
from rankwise.backend.process_group import check_cuda_calls
from rankwise.checkpoint import protocol
from rankwise.checkpoint.background import PendingSave
from rankwise.checkpoint.finite import require_finite_weights
from rankwise.checkpoint.folder import SAVES_KEPT
from rankwise.checkpoint.sharded_state import ShardedState
from rankwise.checkpoint.snapshots import Snapshots
from rankwise.checkpoint.staging import StagingBuffer
from rankwise.distributed.agreement import on_all_ranks
from rankwise.distributed.mesh import Mesh
from rankwise.distributed.rng import RNGTracker
from rankwise.hf.adapters import Adapter
from rankwise.hf.attention import set_own_dropout
from rankwise.hf.description import describe_model
from rankwise.hf.export import write_folder
from rankwise.hf.model_files import TrainedWeights
from rankwise.module_state import evaluating, preserved, read_extra_state, snapshot
from rankwise.parallel.context import ContextParallel
from rankwise.parallel.data import SkipCounter, ZeroEngine, sum_of_squares
from rankwise.parallel.data.buffers import BufferBroadcast
from rankwise.parallel.data.prediction import Misprediction, PredictedLockstep
from rankwise.parallel.pipeline import Pipeline
from rankwise.train import audit, same_batch
from rankwise.train.metrics import Metrics, MetricSums
from rankwise.train.model_call import Batch
from rankwise.train.objective import ComputeLoss, Microbatch, Objective
from rankwise.train.replicas import ReplicatedGradients, TiedGradients
from rankwise.train.same_batch import DirectCallGuard
from rankwise.train.settings import Settings
from rankwise.train.verify.verifier import Verifier


@dataclass(frozen=True)
class StepResult:
    """The same on every rank, but for `wait_seconds`."""

    loss: float
    """The mean over all valid tokens of the global batch."""
    grad_norm: float
    """Before clipping; 0 for an evaluation."""
    tokens: int
    """The valid tokens of the global batch, or its samples under a `Plan.loss`, or its `Plan.count`."""
    skipped: bool = False
    """Whether a non-finite gradient left the weights, the buffers and the optimizer as they were."""
    wait_seconds: float = 0.0
    """How long this rank waited for communication."""
    metrics: dict[str, Any] = field(default_factory=dict, hash=False)
    """What `evaluate`'s `metrics` returned, summed over the global batch."""


@dataclass(eq=False, repr=False)
class Trainer:
    """What `parallelize` returns. Every method is collective: all ranks call it, in the same order."""

    model: nn.Module
    mesh: Mesh
    settings: Settings
    pipeline: Pipeline
    optimizer: Optimizer
    _objective: Objective
    _engine: ZeroEngine
    _sharded_state: ShardedState
    _adapter: Adapter | None
    _verifier: Verifier
    _replicas: ReplicatedGradients
    context: ContextParallel | None = None
    scheduler: LRScheduler | None = None
    steps: int = 0

    def __post_init__(self) -> None:
        model, mesh = self.model, self.mesh
        self._roles = roles = mesh.roles
        self.data_rank = roles.data.rank
        """Which share of each global batch this rank takes. Ranks with the same number must pass the same rows."""
        self.data_size = roles.data.size
        """Into how many shares each global batch is divided."""
        self._ties = TiedGradients(self.pipeline.ties, self._sharded_state.parameters, mesh)
        self._rng = RNGTracker((roles.data.rank, roles.pipeline.rank), mesh.device, single_process=mesh.size() == 1)
        self._broadcast_buffers = BufferBroadcast(model, roles.gradient)
        self._direct_calls = DirectCallGuard(model, mesh)
        self._skips = SkipCounter()
        self._prediction = lockstep if isinstance(lockstep := self._engine.lockstep, PredictedLockstep) else None
        self._staging = StagingBuffer()
        self._pending_save: PendingSave | None = None
        self._has_own_dropout = self._has_new_buffer_shapes = False
        self.status: Callable[[], list[float]] = list
        """Gives numbers for the all-reduce of the loss to sum as well, into `status_sums`."""
        self.status_sums: list[float] = []
        self._stateful = [
            module for module in model.modules() if _compat.own_buffers(module) or read_extra_state(module)
        ]

    # The step.

    def step(self, batch: Batch) -> StepResult:
        """Train on one global batch, of which `batch` is the share numbered `data_rank` of `data_size`."""
        if self._verifier.unsplit:
            self._check_plan(batch)
        waited = self._roles.wait_seconds
        result = self._with_prediction(batch, self._prediction) if self._prediction else self._compute_gradients(batch)
        self._broadcast_buffers(self._has_new_buffer_shapes or result.skipped)
        self.steps += 1
        if not result.skipped:
            self._update(result.grad_norm)
        self._engine.zero_grad()
        self._skips.record(self.steps, result.skipped, stacklevel=2)
        if self.settings.audit_every and self.steps % self.settings.audit_every == 0:
            self.audit()
        return replace(result, wait_seconds=self._roles.wait_seconds - waited + self.pipeline.wait_seconds)

    def _with_prediction(self, batch: Batch, prediction: PredictedLockstep) -> StepResult:
        restore_buffers, rng_state = snapshot(self._stateful), self._rng.state_dict()
        with suppress(Misprediction), prediction.step():
            return self._compute_gradients(batch)
        if self._engine.gatherer:
            self._engine.gatherer.abandon()
        restore_buffers()
        self._rng.load_state_dict(rng_state)
        with prediction.step():
            return self._compute_gradients(batch)

    def _compute_gradients(self, batch: Batch) -> StepResult:
        """Run all microbatches, and leave the global batch's gradient on this rank's shards."""
        restore_buffers, forward = snapshot(self._stateful), partial(self._forward, seeded=True)
        with self._rng.active(), self._running():
            loss, count = self._objective.run(batch, self._forward_backward, forward, restore_buffers)
        with self._roles.pipeline.waiting():
            self._ties.sum_gradients()
        result = self._reduce_totals(batch, loss, count, self._sharded_state.owned_gradients())
        if math.isfinite(result.grad_norm):
            return result
        restore_buffers()  # running statistics would otherwise stay NaN
        return replace(result, skipped=True)

    @contextmanager
    def _running(self) -> Iterator[None]:
        """Surrounds the trainer's own calls of the model."""
        with self._direct_calls.suspended(), self.context.splitting() if self.context else nullcontext():
            yield

    def _forward_backward(self, microbatches: Sequence[Microbatch], compute_loss: ComputeLoss) -> Tensor:
        self._engine.zero_grad()
        loss = self.pipeline.run(microbatches, compute_loss, self._engine.reducing_gradients)
        self._engine.finish()
        return loss

    def _forward(self, microbatches: Sequence[Microbatch], compute_loss: ComputeLoss, seeded: bool = False) -> Tensor:
        loss = self.pipeline.evaluate(microbatches, compute_loss, seeded)
        self._engine.reshard()
        return loss

    def _reduce_totals(self, batch: Batch, loss: Tensor, count: Tensor, gradients: Iterable[Tensor]) -> StepResult:
        """One all-reduce carries the loss, the squared norm, the hosts' flags and the batch fingerprints."""
        squares = sum_of_squares(gradients, self.mesh.device)
        has_changed, status = bool(self._prediction and self._prediction.has_changed), self.status()
        flags = [has_changed, self._broadcast_buffers.has_new_shapes, *status]
        parts = [
            torch.stack([loss.detach().double() * (self._roles.tensor.rank == 0), squares]),
            torch.tensor(flags, dtype=torch.float64, device="cpu").to(squares.device, non_blocking=True),
            *([same_batch.fingerprints(batch, self.mesh)] if self._roles.same_batch.size > 1 else []),
        ]
        totals = self._roles.world.all_reduce(torch.cat(parts))
        tokens, mean, square, changes, new_shapes, *rest = torch.cat([count.view(1), totals]).tolist()
        self._has_new_buffer_shapes, self.status_sums = new_shapes > 0, rest[: len(status)]
        if fingerprints := rest[len(status) :]:
            same_batch.require_same_batch(fingerprints, self.mesh)
        if self._prediction:
            self._prediction.confirm_step(changes > 0)
        return StepResult(mean, math.sqrt(square), int(tokens))

    def _update(self, norm: float) -> None:
        self._replicas.equalize()  # only now, so that `verify` sees what each rank computed
        self._staging.copy_deferred()
        self._engine.clip_and_step(self.optimizer, norm, self.settings.clip or math.inf)
        if self.scheduler is not None:
            self.scheduler.step()

    # Passes and checks that update nothing.

    def evaluate(self, batch: Batch, metrics: Metrics | None = None) -> StepResult:
        """The loss of a global batch in evaluation mode. It changes nothing.

        `metrics(output, microbatch)` returns a dict of sums, such as a count of right answers, as numbers or tensors.
        """
        self._broadcast_buffers()
        sums = MetricSums(metrics) if metrics else None
        with evaluating(self.model), self._running():
            loss, count = self._objective.run(batch, self._forward, self._forward, snapshot(self._stateful), sums)
        result = self._reduce_totals(batch, loss, count, [])
        has_output = self._roles.is_first_of_output and self.pipeline.stages[-1].rank == self._roles.pipeline.rank
        return replace(result, metrics=sums.totals(has_output)) if sums else result

    def probe(self, batch: Batch) -> StepResult:
        """As `evaluate`, but with a backward pass for the gradient's norm. It changes nothing."""
        with self._without_update(), evaluating(self.model):
            return replace(self._compute_gradients(batch), skipped=False)

    def verify(self, batch: Batch, reference: Callable[[], nn.Module] | None = None) -> float:
        """Compare one batch's gradients, without dropout, with the plain model's in one process. It changes nothing.

        Raises `TrainingError`, saying what differs; otherwise returns the largest relative error.
        `reference` builds another model to compare with, on rank 0 alone.
        """

        def step() -> float:
            with preserved(self.model):
                return self._compute_gradients(batch).loss

        with self._without_update():
            self._engine.absorb_edits()
            return self._verifier.verify(batch, step, reference)

    def _check_plan(self, batch: Batch) -> None:
        """Before the first step, compare a tp plan that is not known to be right with the unsplit model."""

        def backward() -> None:
            with self._rng.fork():
                self._compute_gradients(batch)

        with self._without_update(), evaluating(self.model):
            self._verifier.check_plan(partial(self.evaluate, batch), backward)

    @contextmanager
    def _without_update(self) -> Iterator[None]:
        """Discard the block's gradients and random draws."""
        try:
            with self._rng.fork():
                yield
        finally:
            self._engine.zero_grad()

    def audit(self) -> None:
        """Raise `TrainingError`, naming the parameter and the rank, unless all copies of each weight are bit-equal."""
        self._engine.reshard()
        audit.audit_model(self.model, self._sharded_state.parameters, self._engine)

    # Checkpoints and export.

    def full_state_dict(self) -> dict[str, Any]:
        """Whole tensors under the model's own names, on rank 0's CPU. Other ranks get an empty dict."""
        return self._current_state().state_dict()

    def save(self, path: str | Path, extra: Any = None, keep: int = SAVES_KEPT) -> None:
        """Add a save to the checkpoint folder `path`, with rank 0's `extra`, such as the position in the data.

        The `keep` newest saves stay.
        """
        progress = self._prepare_save(extra)
        protocol.save(Path(path), self._training_state(), progress, keep)

    def save_in_background(
        self, path: str | Path, extra: Any = None, keep: int = SAVES_KEPT, *, hold: bool = False
    ) -> PendingSave:
        """As `save`, but it returns once the state is copied in memory, or written where there is no room for that.

        A failed write is raised by the result's `wait`, which the next save or load calls too. With `hold`, the save
        is not committed before that, or before the result's `allow`.
        """
        progress = self._prepare_save(extra)
        state = self._training_state()
        self._pending_save = protocol.save_in_background(Path(path), state, progress, keep, self._staging, hold)
        return self._pending_save

    def snapshot(self, snapshots: Snapshots, extra: Any = None) -> bool:
        """Save to the launcher's memory, as `rankwise train` does for its restarts. False if there is no room."""
        self.audit()
        return protocol.snapshot(snapshots, self._training_state(), self._progress(extra))

    def _prepare_save(self, extra: Any) -> dict[str, Any]:
        self._wait_for_save()
        self.audit()
        return self._progress(extra)

    def _progress(self, extra: Any) -> dict[str, Any]:
        model = describe_model(self.model)
        progress = {"steps": self.steps, "schedule": self.pipeline.choice(), "own_dropout": self._has_own_dropout}
        return progress | {"model": model, "extra": extra}

    def _wait_for_save(self) -> None:
        pending, self._pending_save = self._pending_save, None
        if pending:
            pending.wait()

    def load(self, path: str | Path | Snapshots) -> Any:
        """Resume from the newest save in `path`, written at any layout, and return its `extra`."""
        self._wait_for_save()
        progress = protocol.load(path if isinstance(path, Snapshots) else Path(path), self._training_state())
        self.steps, self._skips = progress["steps"], SkipCounter()
        self.pipeline.restore(progress["schedule"])
        self._has_own_dropout = progress.get("own_dropout", True)  # a run that 0.1.0 began keeps its masks
        set_own_dropout(self.model, self._has_own_dropout)
        return progress["extra"]

    def export(
        self, path: str | Path, *, dtype: torch.dtype | str | None = None, tokenizer: Any = None, merge: bool = False
    ) -> None:
        """Write the folder that `save_pretrained` would; for a model that has no such method, only its weights.

        Args:
            dtype: of the floating-point weights, such as `torch.bfloat16` or "bf16". By default they are not cast.
            tokenizer: a tokenizer or processor, which is published together with the weights.
            merge: write a PEFT model as a plain one, with its adapter merged into the weights.
        """
        state = self._current_state()
        on_all_ranks(partial(require_finite_weights, state))
        model, weights = _compat.uncompiled(self.model), TrainedWeights(state.weights(), self.mesh.size())
        write_folder(model, self._adapter, weights, state.parameters, Path(path), dtype, tokenizer, merge)

    def _current_state(self) -> ShardedState:
        """With whatever the user has written to the model since the last step."""
        if self.mesh.device.type == "cuda":
            on_all_ranks(check_cuda_calls)
        self._engine.absorb_edits()
        return self._sharded_state

    def _training_state(self) -> protocol.TrainingState:
        layout, base = self.mesh.layout.spec(), self._adapter.base if self._adapter else None
        return protocol.TrainingState(
            self._current_state(), self.optimizer, self.scheduler, self._rng, layout, self._engine.editing, base
        )
