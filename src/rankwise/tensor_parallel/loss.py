"""The loss of an unmodified language model, with its head held back so that the two can be fused."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from rankwise.errors import InputError, UnsupportedError
from rankwise.plan import Plan
from rankwise.split_backward import SplitLinear, is_plain
from rankwise.tensor_parallel.cross_entropy import IGNORED, Logits, cross_entropy
from rankwise.tensor_parallel.layers import Vocabulary
from rankwise.tensor_parallel.peers import Peers
from rankwise.tensor_parallel.pending import PendingLogits
from rankwise.tensor_parallel.reading import ancestors, base_layer, matches, output_dim, output_width


class _Head:
    """The linear layer that makes the logits. Build this before the layer is cut or wrapped."""

    def __init__(self, module: nn.Module, peers: Peers, weight_stays: bool) -> None:
        self._module: Any = module
        self._local_forward = module.forward
        self._fusable = weight_stays and type(module) in (nn.Linear, SplitLinear)
        self.vocabulary = Vocabulary(output_width(module), peers)
        self._was_called = False

    @contextmanager
    def held_back(self) -> Iterator[None]:
        forward, self._module.forward = self._module.forward, self._pending_forward
        self._was_called = False
        try:
            yield
        finally:
            self._module.forward = forward
        if self.vocabulary.peers.size > 1 and not self._was_called:
            raise UnsupportedError(
                "The plan splits the head, but the model made its logits without calling it. "
                "Call the head, or leave it and any embedding tied to it out of Plan.tp."
            )

    def _pending_forward(self, hidden: Tensor) -> Tensor:
        self._was_called, peers = True, self.vocabulary.peers
        if peers.size > 1:
            hidden = peers.sum_gradient(hidden)
        if torch.compiler.is_compiling():  # a stand-in cannot be traced
            return self._gathered(self._local_forward(hidden))
        if self._fusable and is_plain(hidden, self._module.weight):
            description = self._describe_product(hidden)
        else:
            description = Logits(self._local_forward(hidden), self.vocabulary)

        def compute() -> Tensor:
            return self._gathered(description.source if description.weight is None else self._local_forward(hidden))

        return PendingLogits.of(description, compute, like=description.source)

    def _gathered(self, local: Tensor) -> Tensor:
        peers = self.vocabulary.peers
        return peers.gather(local, self.vocabulary.size) if peers.size > 1 else local

    def _describe_product(self, hidden: Tensor) -> Logits:
        weight, bias, device = self._module.weight, self._module.bias, hidden.device.type
        casts = torch.is_autocast_enabled(device) and weight.dtype != torch.float64
        dtype = torch.get_autocast_dtype(device) if casts else weight.dtype
        return Logits(hidden.to(dtype), self.vocabulary, weight, None if bias is None else bias.to(dtype))


def _find_head(model: nn.Module, plan: Plan, peers: Peers) -> _Head | None:
    if plan.head is None:
        return None
    if matches(model, plan.head) != [plan.head]:
        raise InputError(f"The plan's head, {plan.head!r}, is not a module of {type(model).__name__}. Give its name.")
    module = model.get_submodule(plan.head)
    if output_dim(base_layer(module)) is None:
        return None
    # ZeRO-3 frees a block's weights as soon as the block returns, which is before the loss runs.
    return _Head(module, peers, weight_stays=plan.blocks not in set(ancestors(plan.head)))


class TokenLoss:
    def __init__(self, model: nn.Module, plan: Plan, vocabulary_peers: Peers) -> None:
        self._head = _find_head(model, plan, vocabulary_peers)
        self._auxiliary_loss = plan.auxiliary_loss

    def __call__(self, run_model: Callable[[], Any], targets: Tensor, scale: Tensor | float) -> Tensor:
        with self._head.held_back() if self._head else nullcontext():
            output = run_model()
        logits = logits_of(output)
        if logits.shape[:-1].numel() != targets.numel():
            raise InputError(
                f"The model gave logits of shape {tuple(logits.shape)} for labels of shape {tuple(targets.shape)}. "
                "The default loss needs one row of logits for each label; for any other, pass Plan(loss=...)."
            )
        description, mean = self._describe(logits), self._auxiliary(output)
        extra = torch.zeros((), device=targets.device) if mean is None else mean.float() * (targets != IGNORED).sum()
        return cross_entropy(description, targets, extra, scale)

    def _describe(self, logits: Tensor) -> Logits:
        if isinstance(logits, PendingLogits):
            if not logits.is_computed:
                return logits.description
            logits = logits.whole()
        return Logits(logits, Vocabulary(logits.shape[-1], Peers()))

    def _auxiliary(self, output: Any) -> Tensor | None:
        if self._auxiliary_loss is not None:
            return self._auxiliary_loss(output)
        if isinstance(_field(output, "aux_loss"), Tensor):
            raise UnsupportedError(
                "The model returns an aux_loss, and the plan does not say how much it counts. "
                "Pass Plan(auxiliary_loss=lambda output: weight * output.aux_loss)."
            )
        return None


def _field(output: Any, name: str) -> Any:
    return output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)


def logits_of(output: Any) -> Tensor:
    logits = output if isinstance(output, Tensor) else _field(output, "logits")
    if logits is None and isinstance(output, tuple | list) and output:
        logits = output[0]
    if not isinstance(logits, Tensor):
        raise InputError(
            f"The model returned a {type(output).__name__} with no logits. The default loss needs a tensor, "
            "a `logits` field or a tuple that starts with them; for any other loss, pass Plan(loss=...)."
        )
    return logits
