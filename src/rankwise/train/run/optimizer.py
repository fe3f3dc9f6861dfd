"""The optimizer of `rankwise train`: its parameter groups, and the learning rate at each step."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn, optim

from rankwise.errors import InputError
from rankwise.hf.experts import is_experts
from rankwise.ops.bf16_mode import widening_bf16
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
    hidden = hidden_matrices(model) if options.optimizer == "muon" else set()
    matrices, decayed = ([each for each in decayed if (each in hidden) == side] for side in (True, False))
    elementwise = _KINDS[options.optimizer]([{"params": decayed}, {"params": others}], fused=True)
    return [elementwise, StackedMuon(matrices)] if options.optimizer == "muon" else elementwise


class StackedMuon(optim.Optimizer):
    """torch's Muon, which takes only matrices, on each matrix of a tensor. So each expert is orthogonalised alone."""

    def __init__(self, tensors: list[nn.Parameter]) -> None:
        super().__init__([{"params": tensors}], {"lr": 1e-3, "weight_decay": 0.0})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for tensor in (each for each in group["params"] if each.grad is not None):
                if not (state := self.state[tensor]):
                    state["momentum_buffer"] = torch.zeros_like(tensor)
                stacks = tensor.detach(), tensor.grad, state["momentum_buffer"]
                matrices, grads, momenta = (each.view(-1, *tensor.shape[-2:]).unbind() for each in stacks)
                # This scaling lets AdamW's rate serve, and is the same for transposed weights.
                muon = optim.Muon(matrices, group["lr"], group["weight_decay"], adjust_lr_fn="match_rms_adamw")
                for matrix, grad, momentum in zip(matrices, grads, momenta, strict=True):
                    matrix.grad, muon.state[matrix]["momentum_buffer"] = grad, momentum
                with widening_bf16(tensor.device):
                    muon.step()


def set_rates(optimizer: optim.Optimizer, lr: float, options: Options) -> None:
    """Before every step, so that the flags win over what a checkpoint restored."""
    for number, group in enumerate(optimizer.param_groups):
        group.update(lr=lr, weight_decay=options.weight_decay if number != 1 else 0.0)
        if "betas" in group:
            group.update(betas=options.betas, eps=options.eps)


def hidden_matrices(model: Any) -> set[nn.Parameter]:
    """What Muon updates: matrices and stacked experts, but not embeddings, the head, norms or biases."""
    tables = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    outer = {each for module in filter(None, [*tables, model.get_output_embeddings()]) for each in module.parameters()}
    experts = {each for module in model.modules() if is_experts(module) for each in module.parameters()}
    matrices = {each for each in model.parameters() if each.ndim == 2 or (each.ndim == 3 and each in experts)}
    return matrices - outer - _norms_and_biases(model)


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
