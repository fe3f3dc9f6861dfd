"""Compares a parallel step's gradients with those of the plain, unsplit model in one process."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from rankwise.errors import InputError, TrainingError
from rankwise.tensor_parallel.loss import logits_of
from rankwise.training.agreement import gather_from_all, on_first_rank
from rankwise.training.axes import Axes
from rankwise.training.hf.loading import is_transformers_model
from rankwise.training.holdings import Holdings
from rankwise.training.objective import Batch, Objective

# Errors are relative to a parameter's gradient, or to this share of the whole gradient where that is larger:
# some gradients, such as a key bias's, are zero in theory and only rounding in practice.
_FLOOR = 1e-3
_TOLERANCE = 1e-3
_HALF_PRECISION_TOLERANCE = 0.25


def builder_for(model: Any) -> Callable[[], nn.Module]:
    if not is_transformers_model(model) or hasattr(model, "peft_config"):
        raise InputError(f"verify cannot rebuild {type(model).__name__}. Pass reference=, a function that builds it.")
    config = copy.deepcopy(model.config)
    return lambda: type(model)(config)


@dataclass(frozen=True)
class OneProcess:
    build: Callable[[], nn.Module]
    parallel: Objective
    microbatches: int
    device: torch.device

    def run(self, weights: dict[str, Tensor], shares: Sequence[Batch]) -> tuple[float, dict[str, Tensor]]:
        """The loss and gradients of the global batch, in fp32 or wider."""
        with torch.random.fork_rng(devices=[]):
            model = self.build().eval()
        wide = {name: tensor.float() if _is_half(tensor.dtype) else tensor for name, tensor in weights.items()}
        model.to(next((t.dtype for t in wide.values() if t.dtype == torch.float64), torch.float32))
        model.load_state_dict(wide)
        objective = Objective(model.to(self.device), self.parallel.plan, self._token_loss, self.device, None)
        parts = [part for share in shares for part in objective.microbatches(share, self.microbatches, None)[0]]
        scale = 1 / max(sum(int(part["units"]) for part in parts), 1)
        total = 0.0
        for part in parts:
            loss = objective.loss(part | {"scale": scale})
            loss.backward()
            total += loss.item()
        return total, {name: weight.grad.cpu() for name, weight in model.named_parameters() if weight.grad is not None}

    def _token_loss(self, run_model: Callable[[], Any], targets: Tensor, scale: Tensor) -> Tensor:
        output, auxiliary = run_model(), self.parallel.plan.auxiliary_loss
        losses = nn.functional.cross_entropy(logits_of(output).flatten(0, -2), targets.flatten(), reduction="sum")
        mean = auxiliary(output) if auxiliary else None  # None too where the model's config switches it off
        return scale * (losses if mean is None else losses + mean * (targets >= 0).sum())


def verify(one_process: OneProcess, holdings: Holdings, axes: Axes, batch: Batch, loss: float) -> float:
    share = {key: value.cpu() if isinstance(value, Tensor) else value for key, value in batch.items()}
    shares = [each for each in gather_from_all(share if axes.tp.rank == axes.pp.rank == 0 else None) if each]
    frozen = gather_from_all([piece.name for piece in holdings.parameters if not piece.tensor.requires_grad])
    scattered = holdings.gradients()
    gradients = scattered.gather(scattered.dtypes)
    weights = holdings.weights().gather(holdings.catalog.shapes)

    def compare() -> float:
        state = {key: weights[name] for key, name in holdings.catalog.names.items()}
        wanted_loss, wanted = one_process.run(state, shares)
        for name in set().union(*frozen):
            wanted.pop(name, None)
        is_half = one_process.parallel.dtype is not None or any(_is_half(t.dtype) for t in weights.values())
        tolerance = _HALF_PRECISION_TOLERANCE if is_half else _TOLERANCE
        errors = _relative_errors(list(holdings.catalog.shapes), gradients, wanted)
        errors["the loss"] = abs(loss - wanted_loss) / max(abs(wanted_loss), 1e-6)
        wrong = [name for name, error in errors.items() if not error <= tolerance]
        if wrong:
            raise TrainingError(
                f"This layout does not match one process. The first of {len(wrong)} that differ is {wrong[0]}, by "
                f"{errors[wrong[0]]:.2g} of its size where {tolerance:g} is allowed. Use another layout or plan."
            )
        return max(errors.values())

    return on_first_rank(compare)


def _relative_errors(names: list[str], got: dict[str, Tensor], wanted: dict[str, Tensor]) -> dict[str, float]:
    zero = torch.zeros(())
    floor = _FLOOR * float(torch.nn.utils.get_total_norm(list(wanted.values()))) or 1.0
    return {
        name: float((got.get(name, zero) - wanted.get(name, zero)).norm())
        / max(float(wanted.get(name, zero).norm()), floor)
        for name in names
    }


def _is_half(dtype: torch.dtype) -> bool:
    return dtype in (torch.bfloat16, torch.float16)
