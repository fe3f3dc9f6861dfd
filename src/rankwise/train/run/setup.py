"""All that can be opened and checked once, before there are ranks."""

import socket
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import nn

from rankwise import _compat
from rankwise.checkpoint.tensor_files import TensorFiles
from rankwise.data.chat import ChatTemplate
from rankwise.distributed.agreement import gather_from_all, on_first_rank
from rankwise.distributed.launch import Job, choose_device
from rankwise.distributed.launch.supervisor import require_startable
from rankwise.errors import UnsupportedError
from rankwise.hf.blocks import find_blocks
from rankwise.hf.description import ModelIdentity
from rankwise.hf.expert_plan import expert_layers
from rankwise.hf.generation import also_stop_at
from rankwise.hf.loading import register_unpickled
from rankwise.hf.models import HF_LAYERS
from rankwise.hf.tokenizer import open_processor
from rankwise.parallel.pipeline import preview
from rankwise.parallel.tensor.partition import SplitError
from rankwise.parallel.tensor.resolve import resolve_plan
from rankwise.schedules import Schedule
from rankwise.schedules.actions import check_size
from rankwise.train.run.data import DataOpener, RunData, describe, sequence_length, tokenizer_of
from rankwise.train.run.fitting import Budget, Choice, fit, fit_locally, may_refit, with_choice
from rankwise.train.run.model import build_trained_model, open_trained_model, resolve_balancing, resolve_defaults
from rankwise.train.run.optimizer import LearningRate
from rankwise.train.run.options import Options
from rankwise.train.run.reporting import require_installed
from rankwise.train.run.resuming import SavedRun
from rankwise.train.run.sizes import Sizes, read_schedule, smaller_step
from rankwise.train.settings import complete_plan


@dataclass(frozen=True)
class Setup:
    options: Options
    job: Job | None
    saved: SavedRun | None
    sizes: Sizes
    seq: int
    learning_rate: LearningRate
    schedule: str | Schedule
    device: str
    model: nn.Module
    weights: TensorFiles | None
    identity: ModelIdentity
    processor: Any
    data: RunData
    fitted: Choice
    """The flags that were chosen so that the run fits in memory."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        """In a spawned rank."""
        vars(self).update(state)
        register_unpickled(self.model)

    @property
    def resumed(self) -> Path | None:
        return self.saved.path if self.saved else None

    @property
    def steps(self) -> int:
        return self.learning_rate.steps

    @property
    def epochs(self) -> float:
        """Passes over the data at the last step."""
        step, sequences = (self.saved.step, self.saved.sequences) if self.saved else (0, 0)
        data = self.data.training
        return data.position_after(sequences, self.sizes.batch, self.steps - step) / data.count

    @property
    def recipe(self) -> dict[str, Any]:
        """What decides the trained weights, whatever the layout."""
        flags = ("seed", "optimizer", "lr", "decay", "weight_decay", "clip", "router_aux_loss_coef", "precision")
        more = ("betas", "eps", "final_lr", "decay_steps", "lora", "lora_alpha", "lora_dropout", "lora_targets")
        return {
            "packing": self.options.packing,
            "seq": self.seq,
            "mix": self.options.mix,
            "eval_fraction": self.options.eval_fraction,
            "data": describe(self.data.training),
            "batch": self.sizes.batch,
            "steps": self.steps,
            "warmup": self.learning_rate.warmup,
        } | {name: getattr(self.options, name) for name in flags + more}


def prepare(options: Options, job: Job | None, saved: SavedRun | None, tokenized: Callable[[int], None]) -> Setup:
    """`tokenized` is told of each part of the data as it is done, in tokens."""
    device, schedule = choose_device(options.device), read_schedule(options)
    options = resolve_defaults(options, device)
    require_installed(options)
    sizes = Sizes.of(options, job, device)
    check_size(options.pp, sizes.microbatches)
    is_local = job is None
    if is_local:
        require_startable(sizes.layout.world_size)
    asked, fitted = options, None

    def fit_once(model: nn.Module) -> None:
        nonlocal options, sizes, fitted
        if fitted is None:
            sizes = sizes.for_length(options, sequence_length(options, model), device)
            fitted = fit_locally(options, sizes, saved, device, model) if is_local else {}
            options, sizes = with_choice(options, sizes, fitted)

    # The config alone is enough to refuse these, before weights are fetched or drawn.
    if max(options.tp, options.cp, options.ep, options.pp) > 1 or options.random_weights:
        meta_model = build_trained_model(options)
        _require_splittable(meta_model, options, sizes, schedule)
        fit_once(meta_model)
    model, weights, identity = open_trained_model(options)
    options = resolve_balancing(options, model, is_new=not (saved or options.new_phase))
    fit_once(model)
    if saved:
        saved.require_same_model(options, identity)
    elif options.new_phase:
        SavedRun.read(options.new_phase).require_same_state(options, identity)
    tokenizer = tokenizer_of(options)
    data = DataOpener(options, model, tokenizer, tokenized).open(sizes.batch, saved.recipe["data"] if saved else None)
    if smaller := smaller_step(options, job, device, data):
        options = options.with_values({name: getattr(asked, name) for name in fitted or ()} | smaller)
        sizes, fitted = Sizes.of(options, job, device), None
        fit_once(model)
        data = DataOpener(options, model, tokenizer, lambda _: None).open(sizes.batch)
    if saved:
        steps = saved.last_step(options, sizes.batch, data.training)
    else:
        steps = options.steps or max(data.training.steps_until(0, sizes.batch, options.epochs or 1), 1)
    processor = open_processor(options.model, tokenizer)
    if options.chat_template:
        also_stop_at(model, tokenizer, ChatTemplate(tokenizer).stop_token)
        processor.files.pop("chat_template.json", None)  # A processor would prefer it to the tokenizer's.
    return Setup(
        options=options,
        job=job,
        saved=saved,
        sizes=sizes,
        seq=data.training.length,
        learning_rate=LearningRate.of(options, steps),
        schedule=schedule,
        device=device,
        model=model,
        weights=weights,
        identity=identity,
        processor=processor,
        data=data,
        fitted=fitted or {},
    )


def fit_under_launcher(setup: Setup) -> Setup:
    """Collective, since hosts may differ, and all must make one choice."""

    def choose() -> Choice:
        if not may_refit(setup.saved, setup.sizes):
            return {}
        is_one_host = setup.device == "cpu" and neighbours == setup.sizes.layout.world_size
        sizes = replace(setup.sizes, is_one_host=is_one_host)
        return fit(setup.options, sizes, setup.schedule, setup.device, budget, setup.model)

    neighbours = gather_from_all(socket.gethostname()).count(socket.gethostname())
    budget = min(gather_from_all(Budget.of_this_host(setup.device, neighbours, has_all_ranks=False)))
    choice = on_first_rank(choose)
    options, sizes = with_choice(setup.options, setup.sizes, choice)
    return replace(setup, options=options, sizes=sizes, fitted=choice)


def _require_splittable(meta_model: nn.Module, options: Options, sizes: Sizes, schedule: str | Schedule) -> None:
    expert_layers(meta_model, options.ep)
    if options.tp > 1:
        try:
            plan = complete_plan(meta_model, None, options.tp, options.pp, options.recompute)
            resolve_plan(meta_model, plan, 0, options.tp, HF_LAYERS)
        except SplitError as error:
            raise UnsupportedError(f"{error.fault} {error.flag_remedy}") from None
    blocks = find_blocks(meta_model)
    # With a block for each rank there is no doubt, and no need to search for a schedule twice.
    if blocks is not None and options.pp > len(_compat.own_modules(meta_model.get_submodule(blocks))):
        plan = complete_plan(meta_model, None, 1, options.pp, options.recompute)
        preview(meta_model, plan, options.pp, schedule, sizes.microbatches, kinds=HF_LAYERS)
