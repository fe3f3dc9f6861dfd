"""How a run is divided, where the flags leave it open: ranks, ZeRO stage, batch, microbatches and schedule."""

import math
from dataclasses import dataclass, replace

import torch

from rankwise.distributed.launch import Job
from rankwise.distributed.launch.resources import usable_cores
from rankwise.errors import InputError
from rankwise.layout import Layout
from rankwise.schedules import KINDS, Schedule
from rankwise.train.run.data import RunData
from rankwise.train.run.options import Options
from rankwise.train.settings import Settings

_DEFAULT_BATCH = 8
# Little data gets smaller steps, so that an epoch has this many, down to these sizes.
_MIN_STEPS, _MIN_BATCH, _MIN_SEQ = 16, 4, 256
_MAX_RANKS_ASSUMED_LOCAL = 16
MAX_DEFAULT_MICROBATCHES = 1024
_MICROBATCH_TOKENS = {"cpu": 4096, "cuda": 16384}


@dataclass(frozen=True)
class Sizes:
    layout: Layout
    dp: int
    """The ranks that take different rows: those of the dp and ep axes."""
    zero: int
    batch: int
    microbatches: int
    is_one_host: bool
    """Whether all ranks are on this host's CPUs. Under a launcher, that is known only once they have met."""
    shares_host: bool
    """Whether the ranks are ones that we start on this host's CPUs, where zero=3 keeps one copy of the weights."""

    @classmethod
    def of(cls, options: Options, job: Job | None, device: str, default_batch: int = _DEFAULT_BATCH) -> "Sizes":
        layout = _layout(options, job, device, default_batch)
        dp = layout.world_size // (options.tp * options.cp * options.pp)
        wanted = options.microbatches or (2 * options.pp if options.pp > 1 else 1)
        batch = options.batch or _next_multiple(default_batch, dp * wanted)
        # A resumed run's saved number of microbatches gives way to a layout that it does not fit.
        required = options.microbatches if "microbatches" in options.given else None
        unit = dp * (required or 1)
        if batch % unit:
            divisor = f"dp={dp // options.ep} times --ep {options.ep}" if options.ep > 1 else f"dp={dp}"
            divisor += f" times --microbatches {required}" if required else ""
            raise InputError(
                f"--batch {batch} does not divide by {divisor}. It counts sequences over all ranks: "
                f"use a multiple of {unit}, such as {_next_multiple(batch, unit)}."
            )
        microbatches = _largest_divisor(batch // dp, at_most=wanted)
        # Only a dry run has more ranks than cores by far, and then it is the plan for a cluster.
        is_local = job is None and layout.world_size <= max(usable_cores(), _MAX_RANKS_ASSUMED_LOCAL)
        is_one_host = is_local and device == "cpu"
        shares_host = is_one_host and options.backend == "rankwise"
        # Stage 1 adds no traffic. Stage 3 copies nothing where weights are shared, but reduces every microbatch.
        quickest = 0 if dp * options.cp == 1 else 3 if shares_host and options.pp == 1 else 1
        zero = quickest if options.zero is None else options.zero
        return cls(layout, dp, zero, batch, microbatches, is_one_host, shares_host)

    def for_length(self, options: Options, seq: int, device: str) -> "Sizes":
        """With as many more microbatches as long packed sequences need, unless --microbatches is given."""
        if options.microbatches or options.packing != "fit":
            return self
        rows = self.batch // self.dp
        most = max(min(_MICROBATCH_TOKENS[device.partition(":")[0]] // seq, rows // self.microbatches), 1)
        count = rows // _largest_divisor(rows, at_most=most)
        return replace(self, microbatches=count) if count <= MAX_DEFAULT_MICROBATCHES else self


def smaller_step(options: Options, job: Job | None, device: str, data: RunData) -> dict[str, int]:
    """The flags that give a new run on little data enough optimizer steps. No more is cut by the shorter `seq`."""
    training = data.training
    if options.batch or options.steps or not training.is_packed or training.count >= _MIN_STEPS * _DEFAULT_BATCH:
        return {}
    tokens = 1 << int(math.log2(max(training.count * training.length // _MIN_STEPS, 1)))
    needed = max(1 << (data.longest_example - 1).bit_length(), tokens // _DEFAULT_BATCH, _MIN_SEQ)
    seq = options.seq or min(needed, training.length)
    batch = 1 << int(math.log2(max(tokens // seq, _MIN_BATCH)))
    # A pipeline takes fewer microbatches rather than a larger batch, so that the layout does not change the run.
    unit = Sizes.of(options, job, device, batch).dp * (options.microbatches or 1)
    return {"seq": seq, "batch": _next_multiple(batch, unit)}


def read_schedule(options: Options) -> str | Schedule:
    if options.schedule in ("auto", *KINDS):
        return options.schedule
    if options.schedule.lower().endswith(".json"):
        return Schedule.load(options.schedule)
    raise InputError(f"--schedule {options.schedule} is unknown. Use auto, {', '.join(KINDS)}, or a .json file.")


def settings_of(options: Options, sizes: Sizes) -> Settings:
    clip = options.clip or None
    return Settings(sizes.zero, sizes.microbatches, clip, options.precision, options.recompute, options.audit_every)


def _layout(options: Options, job: Job | None, device: str, default_batch: int) -> Layout:
    """Tensor-parallel ranks talk most and pipeline ranks least, so they are closest and furthest."""
    dp = options.dp
    if dp is None:
        is_split = options.tp * options.cp * options.ep * options.pp > 1
        dp = -1 if job else 1 if is_split else _ranks_that_fill_host(options, device, default_batch)
    layout = _without_ones({"tp": options.tp, "cp": options.cp, "ep": options.ep, "dp": dp, "pp": options.pp})
    if job is None and not layout.resolved:
        raise InputError("--dp -1 takes the number of ranks from a launcher, and there is none. Give --dp a number.")
    return _without_ones(layout.resolve(job.world_size).to_dict()) if job else layout


def _without_ones(sizes: dict[str, int]) -> Layout:
    return Layout(**{name: size for name, size in sizes.items() if size != 1} or {"dp": 1})


def _ranks_that_fill_host(options: Options, device: str, default_batch: int) -> int:
    """A rank for each GPU, or as many as leave no core idle: ranks use cores better than threads do."""
    rows = -(-(options.batch or default_batch) // (options.microbatches or 1))
    if device == "cpu":
        return math.gcd(rows, usable_cores())
    gpus = max(torch.cuda.device_count(), 1)
    return _largest_divisor(rows, at_most=gpus) if options.batch else gpus


def _largest_divisor(number: int, at_most: int) -> int:
    return next(divisor for divisor in range(at_most, 0, -1) if number % divisor == 0)


def _next_multiple(number: int, unit: int) -> int:
    return -(-number // unit) * unit
