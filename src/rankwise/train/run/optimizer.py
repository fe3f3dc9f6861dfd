"""The optimizer of `rankwise train`: its parameter groups, and the learning rate at each step."""

import math
from dataclasses import dataclass

from torch import nn, optim

from rankwise.errors import InputError
from rankwise.train.run.options import Options

_KINDS = {"adamw": optim.AdamW, "sgd": optim.SGD}
STATES_A_PARAMETER = {"adamw": 2, "sgd": 0}
_MAX_WARMUP_STEPS = 2000
_MIN_LR_RATIO = 0.1


def build_optimizer(options: Options, model: nn.Module, parameters: list[nn.Parameter]) -> optim.Optimizer:
    """Weight decay applies to the first group."""
    if options.decay_all:
        return _KINDS[options.optimizer](parameters, fused=True)
    exempt = _norms_and_biases(model)
    decayed, others = ([each for each in parameters if (each in exempt) == side] for side in (False, True))
    return _KINDS[options.optimizer]([{"params": decayed}, {"params": others}], fused=True)


def set_rates(optimizer: optim.Optimizer, lr: float, weight_decay: float) -> None:
    for number, group in enumerate(optimizer.param_groups):
        group.update(lr=lr, weight_decay=weight_decay if number == 0 else 0.0)


def _norms_and_biases(model: nn.Module) -> set[nn.Parameter]:
    """Most are vectors, but a norm for each head or a bias for each expert is a matrix."""
    return {
        parameter
        for module in model.modules()
        for name, parameter in module.named_parameters(recurse=False)
        if parameter.ndim < 2 or "bias" in name.split("_") or type(module).__name__.endswith("Norm")
    }


@dataclass(frozen=True)
class LearningRate:
    """A function of the step alone, so that a resumed run has no state to restore and may be made longer."""

    peak: float
    warmup: int
    decay: str
    steps: int

    @classmethod
    def of(cls, options: Options, steps: int) -> "LearningRate":
        warmup = min(steps // 10, _MAX_WARMUP_STEPS) if options.warmup is None else options.warmup
        if warmup > steps and "warmup" in options.given:
            raise InputError(f"--warmup {warmup} is longer than the run's {steps} steps. Use fewer, or more --steps.")
        return cls(options.lr, min(warmup, steps), options.decay, steps)

    def at(self, step: int) -> float:
        """Steps count from 1."""
        peak_step = max(self.warmup, 1)
        if step <= peak_step:
            return self.peak * step / peak_step
        done = (step - peak_step) / (self.steps - peak_step)
        fallen = {"cosine": (1 - math.cos(math.pi * done)) / 2, "linear": done, "none": 0}[self.decay]
        return self.peak * (1 - (1 - _MIN_LR_RATIO) * fallen)
