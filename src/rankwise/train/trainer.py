"""The path of a batch through a parallel model, and what else a training loop needs."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from rankwise.checkpoint import protocol
from rankwise.checkpoint.sharded_state import ShardedState
from rankwise.distributed.group import Group
from rankwise.distributed.mesh import Mesh
from rankwise.distributed.rng import RNGTracker
from rankwise.errors import InputError
from rankwise.hf.adapters import Adapter
from rankwise.hf.export import export
from rankwise.hf.loading import is_causal_language_model
from rankwise.module_state import preserved, read_extra_state, snapshot
from rankwise.parallel.data import SkipCounter, ZeroEngine, clip_gradients, sum_of_squares
from rankwise.parallel.data.buffers import BufferBroadcast
from rankwise.parallel.pipeline import Pipeline
from rankwise.parallel.tensor import SplitModel
from rankwise.train import audit, same_batch
from rankwise.train.direct_calls import DirectCalls
from rankwise.train.microbatches import Batch
from rankwise.train.objective import ComputeLoss, Microbatch, Objective
from rankwise.train.settings import Settings
from rankwise.train.ties import Ties
from rankwise.train.verify import Verifier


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


class Trainer:
    """What `parallelize` returns. Every method is collective: all ranks call it, in the same order."""

    def __init__(
        self,
        model: nn.Module,
        mesh: Mesh,
        settings: Settings,
        objective: Objective,
        split: SplitModel,
        pipeline: Pipeline,
        replica: ZeroEngine,
        sharded_state: ShardedState,
        optimizer: Optimizer,
        scheduler: LRScheduler | None,
        adapter: Adapter | None,
        verifier: Verifier,
    ) -> None:
        if isinstance(scheduler, ReduceLROnPlateau):
            raise InputError(
                "scheduler= is stepped with no metric, and ReduceLROnPlateau needs one. "
                "Build it on trainer.optimizer, and step it yourself."
            )
        self.model, self.mesh, self.settings, self.pipeline = model, mesh, settings, pipeline
        self.optimizer, self.scheduler = optimizer, scheduler
        self.steps = 0
        self._objective, self._split, self._engine, self._sharded_state = objective, split, replica, sharded_state
        self._adapter = adapter
        self._roles = roles = mesh.roles
        self._ties = Ties(pipeline.ties, sharded_state.parameters, mesh)
        self._rng = RNGTracker((roles.tokens.rank, roles.pipeline.rank), mesh.device, single_process=mesh.size() == 1)
        self._verifier = verifier
        self._broadcast_buffers = BufferBroadcast(model, roles.gradient)
        self._direct_calls = DirectCalls(model, split, mesh, roles.tensor if roles.pipeline.size == 1 else Group())
        self._skips = SkipCounter()
        self._stateful = [module for module in model.modules() if module._buffers or read_extra_state(module)]
        if roles.pipeline.size > 1 and objective.plan.loss is None and is_causal_language_model(model):
            with self._direct_calls.suspended():
                objective.check(pipeline)
            replica.rest()

    @property
    def data_rank(self) -> int:
        """Which share of each global batch this rank takes. Ranks with the same number must pass the same rows."""
        return self._roles.data.rank

    @property
    def data_size(self) -> int:
        """Into how many shares each global batch is divided."""
        return self._roles.data.size

    def step(self, batch: Batch) -> StepResult:
        """Train on one global batch, of which `batch` is the share numbered `data_rank` of `data_size`."""
        if self._verifier.unsplit:
            self._check_plan(batch)
        waited = self._roles.wait_seconds
        restore_buffers = snapshot(self._stateful)
        result = self._compute_gradients(batch, restore_buffers)
        result = replace(result, skipped=not math.isfinite(result.grad_norm))
        if result.skipped:
            restore_buffers()  # running statistics would otherwise stay NaN
        self._broadcast_buffers()
        self.steps += 1
        if result.skipped:
            self._engine.zero_grad()
        else:
            self._update(result.grad_norm)
        self._skips.record(self.steps, result.skipped, stacklevel=2)
        if self.settings.audit_every and self.steps % self.settings.audit_every == 0:
            self.audit()
        return replace(result, wait_seconds=self._roles.wait_seconds - waited + self.pipeline.wait_seconds)

    def _compute_gradients(self, batch: Batch, restore_buffers: Callable[[], None] | None = None) -> StepResult:
        restore_buffers = restore_buffers or snapshot(self._stateful)
        with self._rng.active(), self._direct_calls.suspended():
            loss, tokens = self._objective.run(
                batch, self._forward_backward, partial(self._forward, seeded=True), restore_buffers
            )
        with self._roles.pipeline.waiting():
            self._ties.sum_gradients()
        return self._totals(
            batch, loss, sum_of_squares(self._sharded_state.owned_gradients(), self.mesh.device), tokens
        )

    def _forward_backward(self, microbatches: Sequence[Microbatch], compute_loss: ComputeLoss) -> Tensor:
        self._engine.zero_grad()
        loss = self.pipeline.run(microbatches, compute_loss, self._engine.weight_pass)
        self._engine.finish()
        return loss

    def _forward(self, microbatches: Sequence[Microbatch], compute_loss: ComputeLoss, seeded: bool = False) -> Tensor:
        loss = self.pipeline.evaluate(microbatches, compute_loss, seeded)
        self._engine.rest()
        return loss

    def _totals(self, batch: Batch, loss: Tensor, squares: Tensor, tokens: Tensor) -> StepResult:
        totals = torch.stack([loss.detach().double() * (self._roles.tensor.rank == 0), squares])
        has_peers = self._roles.same_batch.size > 1
        if has_peers:
            totals = torch.cat([totals, same_batch.fingerprints(batch, self.mesh)])
        self._roles.world.all_reduce(totals)
        count, mean, square, *fingerprints = torch.cat([tokens.view(1), totals]).tolist()  # the one wait for a GPU
        if has_peers:
            same_batch.require_same_batch(fingerprints, self.mesh)
        return StepResult(mean, math.sqrt(square), int(count))

    def _update(self, norm: float) -> None:
        gradients = [piece.tensor.grad for piece in self._sharded_state.parameters if piece.tensor.grad is not None]
        clip_gradients(gradients, norm, self.settings.clip or math.inf)
        self.optimizer.step()
        self._engine.zero_grad()
        if self.scheduler is not None:
            self.scheduler.step()

    def evaluate(self, batch: Batch) -> StepResult:
        """The loss of a global batch in evaluation mode. It changes nothing."""
        self._broadcast_buffers()
        with self._evaluation_mode(), self._direct_calls.suspended():
            loss, tokens = self._objective.run(batch, self._forward, self._forward, snapshot(self._stateful))
        return self._totals(batch, loss, sum_of_squares([], self.mesh.device), tokens)

    def probe(self, batch: Batch) -> StepResult:
        """As `evaluate`, but with a backward pass for the gradient's norm. It changes nothing."""
        with self._trial(), self._evaluation_mode():
            return self._compute_gradients(batch)

    def verify(self, batch: Batch, reference: Callable[[], nn.Module] | None = None) -> float:
        """Compare one batch's gradients, without dropout, with the plain model's in one process. It changes nothing.

        Raises `TrainingError`, saying what differs; otherwise returns the largest relative error.
        `reference` builds another model to compare with, on rank 0 alone.
        """

        def step() -> float:
            with preserved(self.model):
                return self._compute_gradients(batch).loss

        with self._trial():
            return self._verifier.verify(self._edited_holdings(), batch, step, reference)

    def _check_plan(self, batch: Batch) -> None:
        def backward() -> None:
            with self._rng.fork():
                self._compute_gradients(batch)

        with self._trial(), self._evaluation_mode():
            self._verifier.check_plan(self._sharded_state, partial(self.evaluate, batch), backward)

    @contextmanager
    def _trial(self) -> Iterator[None]:
        """Around passes that must leave no trace."""
        try:
            with self._rng.fork():
                yield
        finally:
            self._engine.zero_grad()

    def audit(self) -> None:
        """Raise `TrainingError`, naming the parameter and the rank, unless all copies of each weight are bit-equal."""
        self._engine.rest()
        audit.audit_model(self.model, self._sharded_state.parameters, self._engine)

    def full_state_dict(self) -> dict[str, Any]:
        """Whole tensors under the model's own names, on rank 0's CPU. Other ranks get an empty dict."""
        return self._edited_holdings().state_dict()

    def save(self, path: str | Path, extra: Any = None) -> None:
        """Add a save to the checkpoint folder `path`, with rank 0's `extra`, such as the position in the data."""
        self.audit()
        progress = {"steps": self.steps, "schedule": self.pipeline.choice(), "extra": extra}
        protocol.save(Path(path), self._state(), progress)

    def load(self, path: str | Path) -> Any:
        """Resume from the newest save in `path`, written at any layout, and return its `extra`."""
        progress = protocol.load(Path(path), self._state())
        self.steps, self._skips = progress["steps"], SkipCounter()
        self.pipeline.restore(progress["schedule"])
        return progress["extra"]

    def export(self, path: str | Path, *, dtype: torch.dtype | str | None = None, tokenizer: Any = None) -> None:
        """Write the folder that `save_pretrained` would; for a model that has no such method, only its weights.

        Args:
            dtype: of the floating-point weights, such as `torch.bfloat16` or "bf16". By default they are not cast.
            tokenizer: a tokenizer or processor, which is published together with the weights.
        """
        export(self.model, self._adapter, self._edited_holdings(), Path(path), dtype, tokenizer)

    def _edited_holdings(self) -> ShardedState:
        """With whatever the user has written to the model since the last step."""
        self._engine.absorb_edits(frozen_too=True)
        return self._sharded_state

    def _state(self) -> protocol.TrainingState:
        layout = self.mesh.layout.spec()
        return protocol.TrainingState(
            self._edited_holdings(), self.optimizer, self.scheduler, self._rng, layout, self._engine.editing
        )

    @contextmanager
    def _evaluation_mode(self) -> Iterator[None]:
        modes = {module: module.training for module in self.model.modules()}
        self.model.eval()
        try:
            yield
        finally:
            for module, training in modes.items():
                module.training = training
