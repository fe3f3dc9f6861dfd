"""The numbers of a run that the flags leave to be worked out: ranks, batch, microbatches and learning rate."""

import math
from dataclasses import dataclass

from rankwise.errors import InputError
from rankwise.launch import Job
from rankwise.layout import Layout
from rankwise.training.run.options import Options

_USUAL_BATCH = 8
_MOST_WARMUP_STEPS = 2000
_FINAL_SHARE = 0.1


@dataclass(frozen=True)
class Sizes:
    layout: Layout
    dp: int
    batch: int
    microbatches: int

    @classmethod
    def of(cls, options: Options, job: Job | None) -> "Sizes":
        layout = _layout(options, job)
        dp = layout.world_size // (options.tp * options.pp)
        wanted = options.microbatches or (2 * options.pp if options.pp > 1 else 1)
        batch = options.batch or _next_multiple(_USUAL_BATCH, dp * wanted)
        unit = dp * (options.microbatches or 1)
        if batch % unit:
            divisor = f"dp={dp}" + (f" times --microbatches {options.microbatches}" if options.microbatches else "")
            raise InputError(
                f"--batch {batch} does not divide by {divisor}. It counts sequences over all ranks: "
                f"use a multiple of {unit}, such as {_next_multiple(batch, unit)}."
            )
        return cls(layout, dp, batch, next(count for count in range(wanted, 0, -1) if batch // dp % count == 0))


def _layout(options: Options, job: Job | None) -> Layout:
    """Tensor-parallel ranks talk most and pipeline ranks least, so they are closest and furthest."""
    dp = options.dp if options.dp is not None else -1 if job else 1
    sizes = {name: size for name, size in dict(tp=options.tp, dp=dp, pp=options.pp).items() if size != 1}
    layout = Layout(**sizes or {"dp": 1})
    if job is None and not layout.resolved:
        raise InputError("--dp -1 takes the number of ranks from a launcher, and there is none. Give --dp a number.")
    return layout.resolve(job.world_size) if job else layout


def _next_multiple(number: int, unit: int) -> int:
    return -(-number // unit) * unit


@dataclass(frozen=True)
class LearningRate:
    """A function of the step alone, so that a resumed run has no state to restore and may be made longer."""

    peak: float
    warmup: int
    decay: str
    steps: int

    @classmethod
    def of(cls, options: Options, steps: int) -> "LearningRate":
        warmup = min(steps // 10, _MOST_WARMUP_STEPS) if options.warmup is None else options.warmup
        if warmup > steps:
            raise InputError(f"--warmup {warmup} is longer than the run's {steps} steps. Use fewer, or more --steps.")
        return cls(options.lr, warmup, options.decay, steps)

    def at(self, step: int) -> float:
        """Steps count from 1."""
        peak_step = max(self.warmup, 1)
        if step <= peak_step:
            return self.peak * step / peak_step
        done = (step - peak_step) / (self.steps - peak_step)
        fallen = {"cosine": (1 - math.cos(math.pi * done)) / 2, "linear": done, "none": 0}[self.decay]
        return self.peak * (1 - (1 - _FINAL_SHARE) * fallen)
