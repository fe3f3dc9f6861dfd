"""Brings a step's weights, batch and gradients to rank 0, and compares them with one process's."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from rankwise._compat import BatchNorm, tree_map_only
from rankwise.checkpoint.sharded_state import ShardedState, ShardedTensors
from rankwise.distributed.agreement import gather_from_all, on_first_rank
from rankwise.distributed.mesh import Mesh
from rankwise.errors import InputError, RankwiseError, TrainingError
from rankwise.hf.dtypes import widened
from rankwise.module_state import evaluating
from rankwise.parallel.tensor.loss import has_aux_loss
from rankwise.parallel.tensor.unsplit import Unsplit
from rankwise.plan import Plan
from rankwise.train.settings import Settings
from rankwise.train.verify.perturbations import amplified_balancing, random_modules, rounding_noise
from rankwise.train.verify.plain_model import PlainModel
from rankwise.train.verify.plan_check import check_plan
from rankwise.train.verify.reference import Batch, Reference, microbatches
from rankwise.train.verify.tolerances import (
    TOLERANCE,
    Gradients,
    differences,
    follows_microbatches,
    mismatches,
    relative_errors,
)

_HALF_PRECISION_LOSS_TOLERANCE = 0.05
_ROUNDING_TRIALS = 8
_ONE_CALL = "use dp=1 and microbatches=1"

_Perturbation = Callable[[nn.Module], AbstractContextManager[Any]]


@dataclass
class Verifier:
    model: nn.Module
    plain: PlainModel
    plan: Plan
    """As the user gave it."""
    settings: Settings
    mesh: Mesh
    sharded_state: ShardedState
    unsplit: Unsplit | None
    """Until the tp plan has been checked."""

    def check_plan(self, forward: Callable[[], object], backward: Callable[[], object]) -> None:
        """Collective. transformers' own plans for its own code are checked by the architecture sweep instead."""
        assert self.unsplit
        is_needed = any(gather_from_all(bool(self.plan.tp) or self.unsplit.runs_foreign_code()))
        if not is_needed or check_plan(self.unsplit, self.sharded_state, forward, backward, self._computes_in_half()):
            self.unsplit = None

    def verify(self, batch: Batch, step: Callable[[], float], build: Callable[[], nn.Module] | None) -> float:
        """Collective. `step` leaves this batch's gradients in `sharded_state`, and returns its loss."""
        sharded_state, device = self.sharded_state, self.mesh.device
        share = tree_map_only(Tensor, Tensor.cpu, dict(batch) if isinstance(batch, Mapping) else batch)
        is_first = self.mesh.roles.same_batch.rank == 0
        shares = [each for each in gather_from_all(share if is_first else None) if each]
        trained = gather_from_all({local.name: local.tensor.requires_grad for local in sharded_state.parameters})
        trains = {name: flag for of_rank in trained for name, flag in of_rank.items()}
        is_half = self._computes_in_half()
        if build:
            opened = partial(self._built, cache(build), sharded_state.state_dict(), trains)
        else:
            weights = ShardedTensors(sharded_state.metadata, sharded_state.local_shards)
            state = weights.gather(weights.shapes)
            for name, tensor in state.items():
                tensor = widened(tensor).to(device)
                state[name] = nn.Parameter(tensor, trains[name]) if name in trains else tensor
            opened = partial(self.plain.unsharded, state, device)
        one_process = _OneProcess(opened, self.plan, shares, self.settings.microbatches, device)

        random, balances = on_first_rank(partial(one_process.inspect, self.model))

        def run_step() -> tuple[float, Gradients]:
            with evaluating(self.model, random):
                loss = step()
            sharded = sharded_state.gradients()
            return loss, sharded.gather(sharded.dtypes)

        if balances:
            with amplified_balancing(self.model):
                on_first_rank(partial(one_process.compare_balancing, run_step()[1], random))
        return on_first_rank(partial(one_process.compare, *run_step(), random, is_half))

    @contextmanager
    def _built(
        self, build: Callable[[], nn.Module], state: Mapping[str, Any], trains: Mapping[str, bool]
    ) -> Iterator[nn.Module]:
        model = build()
        dtypes = {tensor.dtype for tensor in state.values() if isinstance(tensor, Tensor)}
        model.to(self.mesh.device, torch.float64 if torch.float64 in dtypes else torch.float32).load_state_dict(state)
        modes = {path: module.training for path, module in self.model.named_modules()}
        for path, module in model.named_modules():
            module.training = modes.get(path, self.model.training)
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(trains.get(name, parameter.requires_grad))
        yield model

    def _computes_in_half(self) -> bool:
        """Collective."""
        is_cast = self.settings.compute_dtype is not None or torch.is_autocast_enabled(self.mesh.device.type)
        dtypes = {parameter.dtype for parameter in self.model.parameters()}
        return any(gather_from_all(is_cast or bool(dtypes & {torch.bfloat16, torch.float16})))


@dataclass(frozen=True)
class _OneProcess:
    """Rank 0's part."""

    opened: Callable[[], AbstractContextManager[nn.Module]]
    plan: Plan
    shares: Sequence[Batch]
    microbatches: int
    device: torch.device

    def inspect(self, model: nn.Module) -> tuple[set[str], bool]:
        """The modules that must be in evaluation mode for the loss to repeat, and whether there is a balancing loss."""
        random: set[str] = set()
        losses: list[float] = []
        balances = False

        def run() -> None:
            nonlocal balances
            losses.append(0)
            for _, batch in reference.weighted(reference.whole(shares)):
                loss, output = reference.run(batch)
                losses[-1] += loss.item()
                balances |= has_aux_loss(output)

        with suppress(RankwiseError):  # the step names a bad batch better, and `compare` meets any other error again
            while len(losses) < 2:
                with self._reference(random) as (reference, shares), torch.no_grad():
                    if more := random_modules(reference.model, run, self.device) - random:
                        random |= more
                        losses.clear()
            if losses[0] == losses[1]:
                return random, balances
        return {path for path, _ in model.named_modules()}, balances

    def compare_balancing(self, gradients: Gradients, random: set[str]) -> None:
        whole, cut = (self._gradients(random, cut, amplified_balancing)[1] for cut in (False, True))
        if follows_microbatches(gradients, whole, cut):
            raise TrainingError(
                "This layout does not match one process: the step takes the router's balancing loss (aux_loss) over "
                f"each microbatch, and not over the whole batch. Leave that loss out, or {_ONE_CALL}."
            )

    def compare(self, loss: float, gradients: Gradients, random: set[str], is_half: bool) -> float:
        with self._reference(set()) as (reference, shares):
            calls = len(microbatches(shares, self.microbatches))
            if calls > 1:
                self._refuse_batch_norm(reference.model, calls)
        wanted_loss, wanted = self._gradients(random, cut=False)
        if not (math.isfinite(wanted_loss) and wanted):
            raise InputError(
                f"The plain model's loss on this batch is {wanted_loss}, with {len(wanted)} gradients, so there is "
                "nothing to compare. Verify a batch that has labels."
            )

        found = mismatches(gradients, wanted, is_half)
        if found and is_half and self._rounding_explains(gradients, random):
            found = []
        loss_error = abs(loss - wanted_loss) / max(abs(wanted_loss), 1e-6)
        if not loss_error <= (_HALF_PRECISION_LOSS_TOLERANCE if is_half else TOLERANCE):
            found.append(f"the loss is {loss:.5g}, not {wanted_loss:.5g}")
        if not found:
            return max(loss_error, *relative_errors(differences(gradients, wanted)).values())
        others = f", and {len(found) - 1} more checks fail" if len(found) > 1 else ""
        cause = calls > 1 and self._blame_microbatches(wanted_loss, wanted, random, calls)
        raise TrainingError(
            f"This layout does not match one process: {found[0]}{others}. {cause or 'Use another layout or plan.'}"
        )

    def _rounding_explains(self, gradients: Gradients, random: set[str]) -> bool:
        """Rounding can flip a ReLU or a router's choice, which moves a small model's gradient past any fixed limit."""
        noises = (partial(rounding_noise, seed=seed) for seed in range(_ROUNDING_TRIALS))
        return any(
            not mismatches(gradients, self._gradients(random, False, noise)[1], is_half=True) for noise in noises
        )

    def _refuse_batch_norm(self, model: nn.Module, calls: int) -> None:
        for path, module in model.named_modules():
            spans_ranks = isinstance(module, nn.SyncBatchNorm) and self.microbatches == 1
            if isinstance(module, BatchNorm) and (module.training or module.running_mean is None) and not spans_ranks:
                raise TrainingError(
                    f"This layout does not match one process: {path} is a batch norm ({type(module).__name__}), and "
                    f"takes its statistics from each of {calls} microbatches instead of the whole batch. Put it in "
                    f"eval(), use LayerNorm or GroupNorm, or {_ONE_CALL}."
                )

    def _blame_microbatches(self, wanted_loss: float, wanted: Gradients, random: set[str], calls: int) -> str | None:
        cut_loss, cut = self._gradients(random, cut=True)
        if not mismatches(cut, wanted, is_half=False):
            return None
        return (
            f"Cutting the batch changes the plain model's result too: its loss is {wanted_loss:.5g} on the whole batch "
            f"and {cut_loss:.5g} over {calls} microbatches. If the loss pairs rows, as DPO and contrastive losses do, "
            f"put each pair in one row, or {_ONE_CALL}. If it is a mean over something else than rows, pass "
            "Plan(count=...)."
        )

    def _gradients(self, random: set[str], cut: bool, perturb: _Perturbation = nullcontext) -> tuple[float, Gradients]:
        """The plain model's loss and gradients: on the whole batch, or `cut` into the step's microbatches."""
        with (
            self._reference(random) as (reference, shares),
            perturb(reference.model),
            torch.enable_grad(),
        ):
            batches = microbatches(shares, self.microbatches) if cut else reference.whole(shares)
            total = 0.0
            for weight, batch in reference.weighted(batches):
                loss = weight * reference.run(batch)[0]
                if loss.requires_grad:
                    loss.backward()
                total += loss.item()
            parameters = dict(reference.model.named_parameters())
            gradients = {name: held.grad.cpu() for name, held in parameters.items() if held.grad is not None}
            reference.model.zero_grad()
            return total, gradients

    @contextmanager
    def _reference(self, random: set[str]) -> Iterator[tuple[Reference, Sequence[Batch]]]:
        shares = tree_map_only(Tensor, lambda tensor: widened(tensor).to(self.device, copy=True), self.shares)
        try:
            with (
                torch.compiler.set_stance("force_eager"),
                torch.autocast(self.device.type, enabled=False),
                self.opened() as model,
                evaluating(model, random),
            ):
                yield Reference(model, self.plan), shares
        except RankwiseError:
            raise
        except Exception as error:  # the user's code, on this rank alone: the others must not be left waiting
            raise TrainingError(
                f"verify could not run the plain model in one process: {type(error).__name__}: {error}"
            ) from error
