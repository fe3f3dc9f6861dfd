"""The balancing loss of a mixture of experts, as the whole batch's.

That loss is experts * sum(f * p), where f is the share of tokens sent to each expert and p the mean router probability.
f has no gradient, so once the whole batch's is known, each microbatch adds its own tokens' part of p.
"""

import inspect
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from rankwise.errors import UnsupportedError
from rankwise.hf.experts import is_experts
from rankwise.scoped import assigned

_NAME = "load_balancing_loss_func"
_WEIGHT, _SWITCH = "aux_loss_coef", "output_router_logits"
_USUAL_WEIGHT = 0.01  # the Switch Transformer's
_ARGUMENTS = ["gate_logits", "num_experts", "top_k", "attention_mask"]

Listener = Callable[[Tensor, Tensor, Tensor], None]
"""Takes the microbatch's own loss, and the results of `_statistics`."""


def balancing_coefficients(model: nn.Module) -> list[tuple[dict[str, Any], str]]:
    """Where the model and its configs keep a non-zero weight for that loss: each attribute table, with the key."""
    return [(table, key) for table, key in _attributes(model, _WEIGHT) if table[key]]


def _attributes(model: nn.Module, suffix: str) -> list[tuple[dict[str, Any], str]]:
    holders = [holder for module in model.modules() for holder in (module, vars(module).get("config"))]
    tables = {id(holder): getattr(holder, "__dict__", {}) for holder in holders}.values()
    return [(table, key) for table in tables for key in table if key.endswith(suffix)]


def default_balancing_weight(model: nn.Module) -> float | None:
    """The config's weight, or else the usual one. None for a model that has no such loss, or no experts."""
    has_experts = any(map(is_experts, model.modules()))
    if not (has_experts and find_balancing(model) and _attributes(model, _WEIGHT) and _attributes(model, _SWITCH)):
        return None
    return next((float(table[key]) for table, key in balancing_coefficients(model)), _USUAL_WEIGHT)


class BalancingWeight:
    """Sets the weight of that loss in a model and its configs. 0 turns the loss off, and None changes nothing."""

    def __init__(self, model: nn.Module, weight: float | None) -> None:
        self._weights, switches = ([] if weight is None else _attributes(model, name) for name in (_WEIGHT, _SWITCH))
        self._originals = [(table, key, table[key]) for table, key in (*self._weights, *switches)]
        for table, key in self._weights:
            table[key] = weight
        for table, key in switches:
            table[key] = bool(weight)

    def zeroed(self) -> AbstractContextManager[None]:
        """The routers' logits are still returned, since a pipeline has traced that path."""
        return assigned([(table, key, 0.0) for table, key in self._weights])

    def undone(self) -> AbstractContextManager[None]:
        return assigned(self._originals)


def refuse_routing_across_rows(model: nn.Module, parts: int) -> None:
    """For a batch that is cut into `parts`. Doge's router reshapes its logits so that tokens get other rows' scores."""
    if parts > 1 and any(type(module).__name__ == "DogeCDMoE" for module in model.modules()):
        raise UnsupportedError(
            f"DogeCDMoE routes each token by other rows of its batch, so {parts} parts of a batch would not train what "
            "the whole does. Use dp=1 and microbatches=1."
        )


def find_balancing(model: nn.Module) -> list[ModuleType]:
    """The modules of transformers in which the model's classes find the usual balancing loss."""
    names = {kind.__module__ for each in set(map(type, model.modules())) for kind in each.__mro__}
    modules = [sys.modules[name] for name in sorted(names) if name.startswith("transformers.models.")]
    functions = {module: getattr(module, _NAME) for module in modules if hasattr(module, _NAME)}
    return [module for module, found in functions.items() if list(inspect.signature(found).parameters) == _ARGUMENTS]


def listening(module: ModuleType, listener: Listener) -> AbstractContextManager[None]:
    """Tell `listener` of each balancing loss that `module` computes."""
    original = getattr(module, _NAME)

    def reporting(*args: Any, **kwargs: Any) -> Any:
        loss = original(*args, **kwargs)
        if isinstance(loss, Tensor) and not torch.compiler.is_compiling():
            listener(loss, *_statistics(*args, **kwargs))
        return loss

    return assigned([(vars(module), _NAME, reporting)])


def _statistics(
    gate_logits: Sequence[Tensor], num_experts: int, top_k: int = 2, attention_mask: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Over all layers: each expert's summed probability; and each expert's tokens, followed by the number of tokens."""
    device = gate_logits[0].device
    probabilities = torch.zeros(num_experts, device=device)
    load = torch.zeros(num_experts + 1, dtype=torch.float64, device=device)
    for logits in gate_logits:
        scores = logits.softmax(-1)
        mask = load.new_ones(len(scores)) if attention_mask is None else attention_mask.flatten().to(load)
        probabilities = probabilities + (scores.float() * mask.float()[:, None]).sum(0)
        load.index_add_(0, scores.topk(top_k).indices.flatten(), mask.repeat_interleave(top_k))
        load[-1] += mask.sum()
    return probabilities, load


def share_of_loss(probabilities: Tensor, whole_load: Tensor) -> Tensor:
    """A microbatch's share of the whole batch's loss."""
    weights = len(probabilities) * whole_load[:-1] / whole_load[-1].clamp(min=1).square()
    return (probabilities * weights.float()).sum()
