"""Chooses the microbatches, ZeRO stage and recomputation that the flags leave open, so that the run fits in memory."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from typing import Any

import psutil
import torch
from torch import nn

from rankwise.distributed.launch import Job, choose_device
from rankwise.distributed.roles import AXES
from rankwise.errors import InputError
from rankwise.hf.models import block_count
from rankwise.limits import available_memory
from rankwise.schedules import Schedule
from rankwise.train.memory import RankMemory, estimate, lower_bound, upper_bound
from rankwise.train.run.data import sequence_length
from rankwise.train.run.model import build_trained_model
from rankwise.train.run.optimizer import STATES_A_PARAMETER, hidden_matrices
from rankwise.train.run.options import Options, flag
from rankwise.train.run.resuming import SavedRun
from rankwise.train.run.sizes import MAX_DEFAULT_MICROBATCHES, Sizes, read_schedule, settings_of

Choice = dict[str, Any]
"""Values for those of `_CHOSEN` that change."""

_CHOSEN = ("microbatches", "zero", "recompute")
_USABLE_SHARE_OF_GPU = 0.9  # a margin, since no GPU has confirmed the estimate
_SPARE_BYTES_A_RANK = 128 << 20  # the estimate leaves out what Python and torch take
_RANK_COUNTS = [2**power for power in range(1, 11)]
_COUNTS_TRIED_AN_AXIS = 3


@dataclass(frozen=True, order=True)
class Budget:
    nbytes: int
    for_all_ranks: bool
    """Whether all ranks draw on it together, as on one host's CPUs. Otherwise each has that much."""
    swap: int = 0

    @classmethod
    def of_this_host(cls, device: str, ranks: int, has_all_ranks: bool) -> "Budget":
        """For the `ranks` on it."""
        if device == "cpu":
            parts = 1 if has_all_ranks else ranks
            return cls(available_memory() // parts, has_all_ranks, psutil.swap_memory().free // parts)
        gpus = range(min(torch.cuda.device_count(), ranks))
        smallest = min(torch.cuda.get_device_properties(gpu).total_memory for gpu in gpus)
        return cls(int(_USABLE_SHARE_OF_GPU * smallest / math.ceil(ranks / len(gpus))), for_all_ranks=False)


def estimate_run(options: Options, sizes: Sizes, schedule: str | Schedule) -> list[RankMemory]:
    """For each pipeline position."""
    model = build_trained_model(options)
    return estimate(
        model,
        sizes.layout,
        settings_of(options, sizes),
        sequences=sizes.batch,
        length=sequence_length(options, model),
        schedule=schedule,
        optimizer_states=STATES_A_PARAMETER[options.optimizer],
        muon_weights=hidden_matrices(model) if options.optimizer == "muon" else set(),
        is_one_host=sizes.is_one_host,
        shares_host=sizes.shares_host,
        device=options.device or choose_device(),
    )


def fit(options: Options, sizes: Sizes, schedule: str | Schedule, device: str, budget: Budget, model: Any) -> Choice:
    """The quickest choice that fits, which is often none. Raises `InputError` if nothing does."""
    ranks = sizes.layout.world_size if budget.for_all_ranks else 1
    comfortable = budget.nbytes - ranks * _SPARE_BYTES_A_RANK
    # The estimate takes a moment, so most runs do without it.
    if ranks * upper_bound(model, sizes.batch // sizes.dp, sequence_length(options, model)) <= comfortable:
        return {}
    search = _Search(options, sizes, schedule, budget.for_all_ranks)
    try:
        search.needed({})
    except InputError:
        raise
    except Exception:  # The estimate runs a block on stand-ins for its weights, which not every model allows.
        return {}
    if (choice := search.quickest(comfortable)) is not None:
        return choice
    leanest = search.leanest()
    if search.needed(leanest) <= budget.nbytes + budget.swap:
        return leanest
    each = "" if budget.for_all_ranks else " on a rank"
    layouts = "".join(f"\n  {line}" for line in _layouts_that_fit(options, sizes, device, budget, model))
    raise InputError(
        f"This run needs at least {search.needed(leanest) / 1e9:,.2f} GB of memory{each}, and "
        f"{budget.nbytes / 1e9:,.2f} GB are available. Try --lora, a shorter --seq or a smaller model: --dry-run shows "
        "what each needs." + (f" These would fit:{layouts}" if layouts else "")
    )


def fit_locally(options: Options, sizes: Sizes, saved: SavedRun | None, device: str, model: nn.Module) -> Choice:
    """For ranks that we start. `model` is only measured."""
    choice = {}
    if may_refit(saved, sizes):
        budget = Budget.of_this_host(device, sizes.layout.world_size, has_all_ranks=True)
        if options.random_weights and device == "cpu":  # This process will hold them too.
            budget = replace(budget, nbytes=max(budget.nbytes - sum(each.nbytes for each in model.parameters()), 0))
        choice = fit(options, sizes, read_schedule(options), device, budget, model)
    if device == "cpu":
        _require_memory(model, *with_choice(options, sizes, choice))
    return choice


def may_refit(saved: SavedRun | None, sizes: Sizes) -> bool:
    """A run that goes on as it was saved keeps its choice, and so its bits, whatever is free now."""
    return saved is None or (saved.layout, saved.recipe["batch"]) != (sizes.layout.spec(), sizes.batch)


def _require_memory(model: nn.Module, options: Options, sizes: Sizes) -> None:
    """Refuse what cannot fit here. For runs that `fit` leaves alone, which Linux would start and then kill."""
    seq = sequence_length(options, model)
    tokens = sizes.batch // sizes.microbatches * seq
    needed = lower_bound(model, settings_of(options, sizes), tokens, STATES_A_PARAMETER[options.optimizer])
    memory = available_memory() + sum(weight.nbytes for weight in model.parameters() if not weight.is_meta)
    if needed > memory and needed > memory + psutil.swap_memory().free:
        raise InputError(
            f"This run needs at least {needed / 1e9:,.1f} GB of memory, and {memory / 1e9:,.1f} GB are available. "
            "Try more --microbatches, --recompute, a shorter --seq or a smaller model. --dry-run shows what each needs."
        )


def with_choice(options: Options, sizes: Sizes, choice: Choice) -> tuple[Options, Sizes]:
    return options.with_values(choice), replace(sizes, **{name: choice[name] for name in choice.keys() - {"recompute"}})


def flags_text(values: dict[str, Any]) -> str:
    return " ".join(flag(name) + ("" if value is True else f" {value}") for name, value in values.items())


class _Search:
    def __init__(self, options: Options, sizes: Sizes, schedule: str | Schedule, for_all_ranks: bool) -> None:
        self._options, self._sizes, self._schedule, self._for_all_ranks = options, sizes, schedule, for_all_ranks
        self._needed: dict[str, int] = {}
        # A schedule from a file is for one number of microbatches.
        self._open = set(_CHOSEN) - options.given - ({"microbatches"} if isinstance(schedule, Schedule) else set())

    def needed(self, choice: Choice) -> float:
        if (key := flags_text(choice)) not in self._needed:
            try:
                memories = estimate_run(*with_choice(self._options, self._sizes, choice), self._schedule)
            except InputError:
                if not choice:
                    raise
                return math.inf  # The schedule, say, does not take so many microbatches.
            totals = [memory.total for memory in memories]
            together = sum(totals) * self._sizes.layout.world_size // len(totals)
            self._needed[key] = together if self._for_all_ranks else max(totals)
        return self._needed[key]

    def quickest(self, limit: int) -> Choice | None:
        """Smaller microbatches cost least time, then a higher ZeRO stage, and recomputation most."""
        if self.needed({}) <= limit:
            return {}
        for base in self._bases():
            choices = [microbatches | base for microbatches in self._microbatches()]
            if self.needed(choices[-1]) <= limit:
                return next(choice for choice in choices if self.needed(choice) <= limit)
        return None

    def leanest(self) -> Choice:
        return min([{}, *(self._microbatches()[-1] | base for base in self._bases())], key=self.needed)

    def _bases(self) -> list[Choice]:
        has_replicas = self._sizes.dp * self._options.cp > 1
        stages = range(self._sizes.zero + 1, 4) if "zero" in self._open and has_replicas else ()
        recomputing = [{"recompute": True}] if "recompute" in self._open and not self._options.recompute else []
        return [zero | recompute for recompute in ({}, *recomputing) for zero in ({}, *({"zero": n} for n in stages))]

    def _microbatches(self) -> list[Choice]:
        rows = self._sizes.batch // self._sizes.dp
        most = min(rows, MAX_DEFAULT_MICROBATCHES) if "microbatches" in self._open else 0
        counts = range(self._sizes.microbatches + 1, most + 1)
        return [{}, *({"microbatches": count} for count in counts if rows % count == 0)]


def _layouts_that_fit(options: Options, sizes: Sizes, device: str, budget: Budget, model: Any) -> Iterator[str]:
    """One process here, and along each axis the fewest ranks that fit if each has this much memory."""
    states = 8 + 4 * STATES_A_PARAMETER[options.optimizer]
    least = sum(weight.numel() * (states if weight.requires_grad else 2) for weight in model.parameters())
    counts = [count for count in _RANK_COUNTS if least / count <= budget.nbytes][:_COUNTS_TRIED_AN_AXIS]
    families = [
        [{"dp": 1}] if least <= budget.nbytes else [],
        [{"dp": count} | ({"batch": math.lcm(sizes.batch, count)} if sizes.batch % count else {}) for count in counts],
        [{"pp": count, "schedule": "1f1b"} for count in counts if count <= block_count(model)],
        [{"tp": count} for count in counts],
    ]
    kept = {field.name: getattr(options, field.name) for field in fields(options) if field.name not in _CHOSEN}
    kept |= {axis: 1 for axis in AXES if axis in kept} | {"batch": sizes.batch, "schedule": "auto"}
    for family in families:
        for flags in family:
            other, count = Options(**kept | flags), next(iter(flags.values()))
            job = Job("a launcher", 0, count, None, None, None) if count > 1 else None
            try:
                choice = _Search(other, Sizes.of(other, job, device), other.schedule, False).quickest(budget.nbytes)
            except InputError:  # The model does not divide that way.
                break
            if choice is not None:
                where = f"on {count} such {'GPUs' if device == 'cuda' else 'hosts'}, a rank on each" if job else "here"
                yield f"{flags_text(flags | choice)}   ({where})"
                break
