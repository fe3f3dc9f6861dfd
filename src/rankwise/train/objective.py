"""From one rank's share of a batch to microbatch losses that sum to the loss of the global batch."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rankwise._compat import tensors_in
from rankwise.distributed import rng
from rankwise.distributed.mesh import Mesh
from rankwise.errors import InputError, UnsupportedError
from rankwise.hf import balancing
from rankwise.hf.attention_masks import RowMetadata, describing, mark_consecutive
from rankwise.hf.long_rope import reading_documents
from rankwise.hf.models import for_next_tokens, is_causal_language_model, is_transformers_model
from rankwise.hf.prefix_sharing import Needs, computing_only, has_stock_loss
from rankwise.module_state import evaluating
from rankwise.ops.cross_entropy import IGNORED, shifted_labels
from rankwise.parallel.pipeline import Pipeline
from rankwise.parallel.tensor import TokenLoss
from rankwise.plan import Plan
from rankwise.train import model_call, weighting
from rankwise.train.loss_terms import LossTracer, Term, TermKind, weighted_sum
from rankwise.train.metrics import MetricSums
from rankwise.train.model_call import Batch, ModelCall, own_loss
from rankwise.train.packing import Packing, has_several_documents
from rankwise.train.settings import Settings
from rankwise.train.weighting import CountPredictor, Divisor, LossScales, Observed


class Microbatch(NamedTuple):
    batch: dict[str, Any]
    global_index: int
    """Among the microbatches of all dp ranks."""
    inputs: dict[str, Any] | None = None
    """The model's, where they are not `batch`."""
    documents: RowMetadata | None = None
    """What our attention must be told of packed rows."""
    is_filler: bool = False
    """Whether it only keeps this rank in step with ranks that have more rows."""
    is_empty: bool = False
    """Whether its `Plan.count` is 0."""


ComputeLoss = Callable[[Microbatch], Tensor]
Execute = Callable[[Sequence[Microbatch], ComputeLoss], Tensor]
"""Runs the microbatches through a loss function, and returns the sum of their losses."""


@dataclass
class _Pass:
    """One run over the microbatches."""

    scales: LossScales
    whole_loads: list[Tensor] | None = None
    """The global batch's expert load, for each balancing loss."""
    is_eager: bool = False
    metrics: MetricSums | None = None
    loads: dict[int, list[Tensor]] = field(default_factory=dict)


class Objective:
    def __init__(self, model: nn.Module, plan: Plan, token_loss: TokenLoss, mesh: Mesh, settings: Settings) -> None:
        self._model, self.plan, self._token_loss = model, plan, token_loss
        self._roles, self._device, self._dtype = mesh.roles, mesh.device, settings.compute_dtype
        self._microbatches = settings.microbatches
        self._global_microbatches = settings.microbatches * mesh.roles.data.size
        self._call = ModelCall(model, plan.blocks, keeps_labels=plan.loss is None)
        self._is_causal = is_causal_language_model(model) if is_transformers_model(model) else plan.loss is None
        self._balancing = balancing.find_balancing(model) if self._global_microbatches > 1 else []
        self._default = Divisor.TARGETS if plan.loss is None else Divisor.LABELLED_ROWS
        self._predictor = CountPredictor(self._default)
        self.packing: Packing | None = None
        self._prover = self  # documents are proved to stay apart on the model's own loss
        if is_causal_language_model(model) and plan.loss is None:
            has_whole_rows = mesh.roles.pipeline.size == mesh.roles.context.size == 1
            self.packing = Packing(model, mesh.device, self._dtype is not None, has_whole_rows)
        elif is_causal_language_model(model):
            self._prover = Objective(model, replace(plan, loss=None, count=None), token_loss, mesh, settings)
            self.packing = self._prover.packing

    def run(
        self,
        batch: Batch,
        execute: Execute,
        forward_only: Execute,
        restore_buffers: Callable[[], None],
        metrics: MetricSums | None = None,
    ) -> tuple[Tensor, Tensor]:
        """This rank's part of the global batch's loss, and how many things that batch holds. Collective.

        `execute` runs a second time if the scales were predicted wrongly. Where they cannot be predicted,
        `forward_only` runs first, with the same random numbers. `restore_buffers` undoes a pass that is discarded.
        """
        microbatches, sizes, given = self._prepare(batch, forward_only)
        size = Divisor.TARGETS if self.plan.loss is None else Divisor.ROWS
        total = (sizes[:, size] if self.plan.count is None else given).sum()

        def run_pass(execute_all: Execute, state: _Pass, eager: bool = False) -> Tensor:
            state.is_eager, state.metrics = eager, metrics
            with torch.compiler.set_stance("force_eager") if eager else nullcontext():
                return execute_all(microbatches, partial(self._loss, state))

        def run_fixed(counts: Tensor) -> tuple[Tensor, Tensor]:
            return run_pass(execute, self._new_pass(sizes, counts, fixed=True)), total

        is_given, is_compiled = self.plan.count is not None, self._call.hides_loss()
        if self._global_microbatches == 1 or (is_given and not self._balancing):
            return run_fixed(given if is_given else sizes[:, Divisor.ONE, None])
        if is_compiled and not is_given and (certain := self._predictor.certain(sizes)) is not None:
            return run_fixed(certain)

        state = self._new_pass(sizes, given if is_given else self._predictor.predict(sizes), is_given)
        restore_rng = rng.snapshot(self._device)

        def roll_back() -> None:
            restore_buffers()
            restore_rng()

        if is_compiled or self._predictor.needs_forward:
            run_pass(forward_only, state, is_compiled)
            roll_back()
            state, _, common = self._check_counts(state)
            if is_compiled and common is not None:
                return run_fixed(common)
        loss = run_pass(execute, state, is_compiled)
        state, was_right, _ = self._check_counts(state)
        if not was_right:
            roll_back()
            loss = run_pass(execute, state, is_compiled)
        return loss, total

    def check(self, pipeline: Pipeline) -> None:
        """Refuse a causal language model that `pipeline` cannot cut, before the first batch is known."""
        ids = torch.ones((1, 8), dtype=torch.long, device=self._device)
        sizes = torch.ones((1, len(Divisor)), dtype=torch.float64, device=self._device)
        state = replace(self._new_pass(sizes, sizes, True), is_eager=True)
        batch = for_next_tokens(self._model, {"input_ids": ids, "labels": ids})
        pipeline.check(Microbatch(batch, 0), partial(self._loss, state))

    def _new_pass(self, sizes: Tensor, counts: Tensor, fixed: bool) -> _Pass:
        return _Pass(LossScales(sizes, counts, fixed, self.plan.loss is not None))

    def _prepare(self, batch: Batch, forward_only: Execute) -> tuple[list[Microbatch], Tensor, Tensor]:
        """This rank's microbatches; and for those of all dp ranks, their sizes and their `Plan.count`."""
        rows = model_call.count_rows(batch)
        # Finding documents reads values, which on a GPU would make the host wait once for each microbatch.
        moves_later = self._device.type != "cpu" and "position_ids" in batch
        moves_later = moves_later and all(tensor.is_cpu for tensor in tensors_in(dict(batch)))
        batch = model_call.to_device(batch, torch.device("cpu") if moves_later else self._device, self._dtype)
        if self.plan.loss is None and self._is_causal:
            batch = self._with_token_labels(batch)
        table = torch.zeros((self._global_microbatches, len(Divisor) + 2), dtype=torch.float64, device=self._device)
        sizes, unproved, counts = table[:, :-2], table[:, -2], table[:, -1:]
        microbatches = []
        first = self._roles.data.rank * self._microbatches
        for index, (part, real_rows) in enumerate(model_call.cut(batch, rows, self._microbatches), first):
            microbatch, needs_proof = self._with_documents_apart(Microbatch(part, index, is_filler=not real_rows))
            microbatch = _to_device(microbatch, self._device) if moves_later else microbatch
            unproved[index].fill_(needs_proof)  # an assignment would copy from the host, and wait for a GPU
            sizes[index] = weighting.sizes_of(microbatch.batch, real_rows, self._is_causal, self._device)
            if self.plan.count is not None and real_rows:
                counts[index, 0] = self._given_count(self.plan.count(microbatch.batch))
            microbatches.append(microbatch)
        self._roles.data.all_reduce(table)
        may_need_proof = self.packing is not None and not (self.packing.is_proved and self.plan.loss is None)
        need_proof, given = table[:, -2:].T.tolist() if may_need_proof or self.plan.count is not None else ([], [])
        if self.packing is not None and any(need_proof):
            if self.packing.is_proved:
                raise UnsupportedError(
                    f"{type(self._model).__name__} lets the documents of this packed row see each other, and "
                    "Plan.loss needs the row as it is. Give it one document a row, or leave out position_ids."
                )
            self.packing.prove(partial(self._prover.global_loss, forward_only))
            return self._prepare(batch, forward_only)
        if self.plan.count is not None:
            if not all(count >= 0 for count in given):
                raise InputError("Plan.count must return one number, 0 or more, for each microbatch.")
            microbatches = [each._replace(is_empty=given[each.global_index] == 0) for each in microbatches]
        return microbatches, sizes, counts

    def _with_documents_apart(self, microbatch: Microbatch) -> tuple[Microbatch, bool]:
        """Also whether it cannot run before the model is proved to keep packed documents apart."""
        packing, batch = self.packing, microbatch.batch
        if packing is None or (self.plan.loss is not None and not has_several_documents(batch)):
            return microbatch, False
        if self.plan.loss is not None:
            found = packing.in_place(batch) if packing.is_proved else None
            return (microbatch._replace(inputs=found[0], documents=found[1]), False) if found else (microbatch, True)
        if packing.needs_proof(batch):
            return microbatch, True
        batch, documents = packing.prepare(batch)
        return microbatch._replace(batch=batch, documents=documents), False

    def global_loss(self, forward_only: Execute, batch: Batch) -> float:
        restore_rng = rng.snapshot(self._device)
        with evaluating(self._model), torch.compiler.set_stance("force_eager"):
            loss, _ = self.run(batch, forward_only, forward_only, lambda: None)
        restore_rng()
        return self._roles.world.all_reduce(loss.detach().double().view(1)).item()

    def _given_count(self, count: Any) -> Tensor:
        """NaN for what is no count, so that every rank refuses it."""
        is_number = count.numel() == 1 if isinstance(count, Tensor) else hasattr(count, "__float__")
        return weighting.number(count if is_number else torch.nan, self._device)

    def _with_token_labels(self, batch: dict[str, Any]) -> dict[str, Any]:
        labels = {key: batch[key] for key in ("labels", "shift_labels") if isinstance(batch.get(key), Tensor)}
        if self._call.takes_labels and not is_transformers_model(self._model):
            return batch
        shapes = {key: tuple(value.shape) for key, value in batch.items() if isinstance(value, Tensor)}
        fits = [len(shapes[key]) > 1 and shapes[key] == shapes.get("input_ids", shapes[key]) for key in labels]
        if not (fits and all(fits)):
            raise InputError(
                f"The default loss needs unshifted labels shaped like input_ids, [sequences, length]. Got {shapes}. "
                "Add them, or give another loss with plan=Plan(loss=...)."
            )
        return batch | {key: value.long() for key, value in labels.items()}

    def _loss(self, state: _Pass, microbatch: Microbatch) -> Tensor:
        batch, index, plan = microbatch.batch, microbatch.global_index, self.plan
        rows = model_call.count_rows(batch) if plan.loss else None
        tracer = LossTracer(rows, batch.get("num_items_in_batch"))
        state.loads[index] = []
        with ExitStack() as stack:
            stack.enter_context(describing(microbatch.documents))
            if plan.loss is None:
                stack.enter_context(reading_documents(batch))
            # Only packed rows, which are always proved first. So a resumed run repeats the same arithmetic.
            may_share = self.packing and self.packing.shares_prefixes and microbatch.documents
            if may_share and not (plan.loss or plan.auxiliary_loss or state.metrics) and has_stock_loss(self._model):
                stack.enter_context(computing_only(Needs.of(batch)))
            for module in self._balancing:
                stack.enter_context(balancing.listening(module, partial(self._balance, state, index, tracer)))
            with self._token_loss.deferring_head() if plan.loss is None else nullcontext():
                inputs = microbatch.inputs or batch
                output = self._call(inputs, tracer, stack, self._call.hides_loss() and not state.is_eager)
            loss = own_loss(output) if plan.loss is None else plan.loss(output, batch)
        if state.metrics and not microbatch.is_filler:
            state.metrics.observe(index, output, batch)
        if plan.loss is not None and microbatch.is_empty:
            _stop_gradients(output)
        cp = self._roles.context.size
        if plan.loss is None and (loss is None or not self._call.takes_labels):
            return self._next_token_loss(output, batch, state.scales.of_targets(index) / cp)
        if not isinstance(loss, Tensor) or loss.shape.numel() != 1:
            found = f"a tensor of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
            raise InputError(f"The loss must be a tensor with one element, not {found}. Return its mean.")
        terms = tracer.of(loss)
        scales = state.scales.of(index, terms)
        if plan.loss is None and plan.auxiliary_loss and (auxiliary := plan.auxiliary_loss(output)) is not None:
            terms, scales = [*terms, Term(TermKind.UNKNOWN, auxiliary)], [*scales, state.scales.of_targets(index)]
        return weighted_sum(terms, scales if cp == 1 else [scale / cp for scale in scales])

    def _next_token_loss(self, output: Any, batch: Batch, scale: Tensor) -> Tensor:
        """For a model that returns only logits."""
        if not self._is_causal or not ("labels" in batch or "shift_labels" in batch):
            raise InputError(
                f"{type(self._model).__name__} returned no loss for a batch with the keys {list(batch)}. "
                "Add the labels that it takes, or give a loss with plan=Plan(loss=...)."
            )
        targets = batch.get("shift_labels")
        if targets is None:
            targets = shifted_labels(batch["labels"])
        return self._token_loss.of(output, targets, scale / (targets != IGNORED).sum().clamp(min=1))

    def _balance(
        self, state: _Pass, index: int, tracer: LossTracer, loss: Tensor, probabilities: Tensor, load: Tensor
    ) -> None:
        loads = state.loads[index]
        loads.append(load * state.scales.sizes[index, Divisor.ONE])
        if self._microbatches == 1:
            whole = self._roles.data.all_reduce(loads[-1])
        elif state.whole_loads is not None:
            whole = state.whole_loads[len(loads) - 1]
        else:
            whole, state.scales.observed[index, Observed.STALE] = load, 1
        tracer.declare(loss, Term(TermKind.SHARE, balancing.share_of_loss(probabilities, whole)))

    def _check_counts(self, state: _Pass) -> tuple[_Pass, bool, Tensor | None]:
        """The pass with the right scales; whether `state` had them; and counts that fit the whole loss, if any do."""
        scales = state.scales
        # All ranks judge rank 0's sizes, so that they decide alike even if peers were given different batches.
        is_first = self._roles.world.rank == 0
        tables = [
            scales.observed * self._roles.is_first_of_output,
            scales.sizes * is_first,
            scales.counts * is_first,
        ]
        joined = self._roles.world.all_reduce(torch.cat(tables, 1))
        observed, sizes, used = joined.cpu().split([table.shape[1] for table in tables], 1)
        counts = used if scales.fixed else weighting.observed_counts(observed, sizes, self.plan.loss is not None)
        self._predictor.learn(observed, counts[:, :0] if scales.fixed else counts, sizes)

        right = torch.cat([counts, used[:, counts.shape[1] :]], 1).to(self._device, non_blocking=True)
        corrected = self._new_pass(scales.sizes, right, scales.fixed)
        corrected.whole_loads, is_stale = state.whole_loads, bool(observed[:, Observed.STALE].any())
        if is_stale:
            each_loss = zip(*state.loads.values(), strict=True)
            corrected.whole_loads = [self._roles.data.all_reduce(torch.stack(loads).sum(0)) for loads in each_loss]
        was_right = not is_stale and weighting.agree(counts, used[:, : counts.shape[1]])
        common = weighting.common_counts(observed, counts, sizes, self._default)
        return corrected, was_right, None if common is None else common.to(self._device, non_blocking=True)


def _to_device(microbatch: Microbatch, device: torch.device) -> Microbatch:
    move = partial(model_call.to_device, device=device, dtype=None)
    batch, inputs, documents = move(microbatch.batch), microbatch.inputs, microbatch.documents
    if documents is not None:
        documents = replace(documents, **move(vars(documents)))
    elif isinstance(positions := microbatch.batch.get("position_ids"), Tensor) and positions.diff().eq(1).all():
        mark_consecutive(batch["position_ids"])
    return microbatch._replace(batch=batch, inputs=inputs and move(inputs), documents=documents)


def _stop_gradients(output: Any) -> None:
    """A loss over nothing may have a NaN gradient, which a scale of 0 would not remove."""
    for tensor in tensors_in(output):
        if tensor.grad_fn is not None:
            tensor.register_hook(torch.zeros_like)
