"""The optimizer of `rankwise train`: its parameter groups, and the learning rate at each step."""

import math
from dataclasses import dataclass
from typing import Any

from torch import nn, optim

from rankwise.errors import InputError
from rankwise.train.run.options import Options

_KINDS = {"adamw": optim.AdamW, "sgd": optim.SGD, "muon": optim.AdamW}
STATES_A_PARAMETER = {"adamw": 2, "sgd": 0, "muon": 2}
_MAX_WARMUP_STEPS = 2000
_FINAL_LR_RATIO = 0.1
_WSD_DECAY_SHARE = 0.2


def build_optimizer(
    options: Options, model: nn.Module, parameters: list[nn.Parameter]
) -> optim.Optimizer | list[optim.Optimizer]:
    """Weight decay applies to every group but the second."""
    if options.decay_all:
        return _KINDS[options.optimizer](parameters, fused=True)
    exempt = _norms_and_biases(model)
    decayed, others = ([each for each in parameters if (each in exempt) == side] for side in (False, True))
    hidden = _hidden_matrices(model) if options.optimizer == "muon" else set()
    matrices, decayed = ([each for each in decayed if (each in hidden) == side] for side in (True, False))
    elementwise = _KINDS[options.optimizer]([{"params": decayed}, {"params": others}], fused=True)
    if options.optimizer != "muon":
        return elementwise
    # This scaling lets one rate serve both, and is the same for Conv1D's transposed weights.
    return [elementwise, optim.Muon([{"params": matrices}], adjust_lr_fn="match_rms_adamw")]


def set_rates(optimizer: optim.Optimizer, lr: float, options: Options) -> None:
    """Before every step, so that the flags win over what a checkpoint restored."""
    for number, group in enumerate(optimizer.param_groups):
        group.update(lr=lr, weight_decay=options.weight_decay if number != 1 else 0.0)
        if "betas" in group:
            group.update(betas=options.betas, eps=options.eps)


def _hidden_matrices(model: Any) -> set[nn.Parameter]:
    """All but the embeddings and the head. Stacked experts are left out too: torch's Muon takes only matrices."""
    tables = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    outer = {each for module in filter(None, [*tables, model.get_output_embeddings()]) for each in module.parameters()}
    return {each for each in model.parameters() if each.ndim == 2} - outer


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
    final: float | None = None
    decay_steps: int | None = None

    @classmethod
    def of(cls, options: Options, steps: int) -> "LearningRate":
        warmup = min(steps // 10, _MAX_WARMUP_STEPS) if options.warmup is None else options.warmup
        if warmup > steps and "warmup" in options.given:
            raise InputError(f"--warmup {warmup} is longer than the run's {steps} steps. Use fewer, or more --steps.")
        assert options.lr is not None
        if (options.final_lr or 0) > options.lr:
            raise InputError(f"--final-lr {options.final_lr:g} is above the peak, --lr {options.lr:g}. Lower it.")
        warmup = min(warmup, steps)
        if "decay_steps" in options.given and warmup + (options.decay_steps or 0) > steps:
            raise InputError(
                f"--decay-steps {options.decay_steps} and {warmup} of warm-up are more than the run's {steps} steps. "
                "Use fewer, or more --steps."
            )
        usual = math.ceil(_WSD_DECAY_SHARE * steps) if options.decay == "wsd" else None
        return cls(options.lr, warmup, options.decay, steps, options.final_lr, options.decay_steps or usual)

    def at(self, step: int) -> float:
        """Steps count from 1."""
        peak_step = max(self.warmup, 1)
        if step <= peak_step:
            return self.peak * step / peak_step
        last_at_peak = max(peak_step, self.steps - (self.decay_steps or self.steps))
        done = max(step - last_at_peak, 0) / (self.steps - last_at_peak)
        fallen = {"cosine": (1 - math.cos(math.pi * done)) / 2, "linear": done, "wsd": done, "none": 0}[self.decay]
        ratio = self.final / self.peak if self.final is not None and self.peak else _FINAL_LR_RATIO
        return self.peak * (1 - (1 - ratio) * fallen)
