"""The loss of an unmodified language model, with its head's matmul deferred so that the two can be fused."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rankwise import _compat
from rankwise.distributed.group import Group
from rankwise.errors import InputError, UnsupportedError
from rankwise.module_names import ancestors, matches
from rankwise.ops import patch
from rankwise.ops.cross_entropy import IGNORED, Logits, cross_entropy
from rankwise.ops.layers import LayerKinds, SplitLinear
from rankwise.ops.linear import is_plain
from rankwise.ops.patch import Forward, Level
from rankwise.parallel.tensor.layers import Vocabulary
from rankwise.parallel.tensor.mappings import copy_to_tp_region, gather_from_tp_region
from rankwise.parallel.tensor.pending import HeadCall, PendingLogits
from rankwise.plan import Plan


class _Head:
    """The linear layer that makes the logits. Build this before the layer is cut."""

    def __init__(self, module: nn.Module, vocabulary: Vocabulary, weight_stays: bool) -> None:
        self._module: Any = module
        self._weight_stays = weight_stays
        self.vocabulary = vocabulary
        self._was_called = False

    @contextmanager
    def deferred(self, loss: Callable[..., Tensor]) -> Iterator[None]:
        module = self._module
        # A forward that was replaced since must run. Backward hooks need the real output, as it leaves the module.
        if patch.is_overridden(module) or _compat.has_backward_hooks(module):
            yield
            return
        is_linear = type(module) in (nn.Linear, SplitLinear) and patch.is_stock(module)
        fusable = self._weight_stays and is_linear and Level.TP_PARAMETERS not in patch.levels(module)
        local = patch.forward_below(module, Level.TP_COLLECTIVES)
        self._was_called = False
        with patch.wrapped(module, Level.FUSED_LOSS, partial(self._pending_forward, local, fusable, loss)):
            yield
        if self.vocabulary.group.size > 1 and not self._was_called:
            raise UnsupportedError(
                "The plan splits the head, but the model made its logits without calling it. "
                "Call the head, or leave it and any embedding tied to it out of Plan.tp."
            )

    def _pending_forward(
        self, local: Forward, fusable: bool, loss: Callable[..., Tensor], _inner: Forward, input: Tensor
    ) -> Tensor:
        self._was_called, group = True, self.vocabulary.group
        hidden = copy_to_tp_region(input, group) if group.size > 1 else input
        # A placeholder can be neither traced nor recomputed, and a checkpoint would do the second.
        if torch.compiler.is_compiling() or _is_checkpointed():
            return self._gathered(local(hidden))
        device = hidden.device.type
        autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        if fusable and is_plain(hidden, self._module.weight):
            trained = tuple(weight for weight in self._module.parameters() if weight.requires_grad)
            hidden = hidden.clone()  # the model may change it in place before the matmul runs
            call = HeadCall(hidden, trained, torch.is_grad_enabled(), autocast, loss)
            weight, bias = self._module.weight, self._module.bias
            dtype = autocast if autocast and weight.dtype != torch.float64 else weight.dtype
            description = Logits(hidden.to(dtype), self.vocabulary, weight, None if bias is None else bias.to(dtype))

            def finish(source: Tensor) -> Tensor:
                return self._gathered(local(source))
        else:
            call = HeadCall(local(hidden), (), torch.is_grad_enabled(), autocast, loss)
            description = Logits(call.source, self.vocabulary)
            # A copy, because the model may change its logits in place after taking their loss.
            finish = self._gathered if group.size > 1 else torch.clone  # type: ignore[assignment]
        return PendingLogits.of(description, description.source, call, finish, lambda: finish(call.source))

    def _gathered(self, local: Tensor) -> Tensor:
        group = self.vocabulary.group
        return gather_from_tp_region(local, group, self.vocabulary.size) if group.size > 1 else local


def _is_checkpointed() -> bool:
    hooks = _compat.top_saved_tensors_hooks(True)
    return hooks is not None and hooks[0].__module__ == "torch.utils.checkpoint"


def _find_head(model: nn.Module, plan: Plan, group: Group, kinds: LayerKinds) -> _Head | None:
    if plan.head is None:
        return None
    if matches(model, plan.head) != [plan.head]:
        raise InputError(f"The plan's head, {plan.head!r}, is not a module of {type(model).__name__}. Give its name.")
    module = model.get_submodule(plan.head)
    if not kinds.is_linear(module):
        return None
    vocabulary = Vocabulary(kinds.output_width(module), group)
    # ZeRO-3 frees a block's weights as soon as the block returns, which is before the loss runs.
    return _Head(module, vocabulary, weight_stays=plan.blocks not in set(ancestors(plan.head)))


class TokenLoss:
    def __init__(self, model: nn.Module, plan: Plan, vocabulary_group: Group, kinds: LayerKinds) -> None:
        self._head = _find_head(model, plan, vocabulary_group, kinds)
        self._auxiliary_loss = plan.auxiliary_loss
        self.cross_entropy: Callable[..., Tensor] = cross_entropy
        """Context parallelism replaces it with one that divides the tokens among ranks."""

    def deferring_head(self) -> AbstractContextManager[None]:
        """Meanwhile the head returns `PendingLogits`, so that a cross-entropy of them is fused with it."""
        return self._head.deferred(self.cross_entropy) if self._head else nullcontext()

    def of(self, output: Any, targets: Tensor, scale: Tensor | float) -> Tensor:
        """`scale` times the cross-entropy of a model's `output`, summed over the shifted `targets` that are not -100.

        If the result needs a gradient, read it only after backward: with many tokens, backward fills it in.
        """
        logits = logits_of(output)
        if logits.shape[:-1].numel() != targets.numel():
            raise InputError(
                f"The model gave logits of shape {tuple(logits.shape)} for labels of shape {tuple(targets.shape)}. "
                "The default loss needs one row of logits for each label; for any other, pass Plan(loss=...)."
            )
        description, mean = self._describe(logits), self._auxiliary(output)
        extra = torch.zeros((), device=targets.device) if mean is None else mean.float() * (targets != IGNORED).sum()
        return self.cross_entropy(description, targets, extra, scale)

    def _describe(self, logits: Tensor) -> Logits:
        if isinstance(logits, PendingLogits):
            if not logits.is_computed:
                return logits.description
            logits = logits.whole()
        return Logits(logits, Vocabulary(logits.shape[-1], Group()))

    def _auxiliary(self, output: Any) -> Tensor | None:
        if self._auxiliary_loss is not None:
            return self._auxiliary_loss(output)
        if has_aux_loss(output):
            raise UnsupportedError(
                "The model returns an aux_loss, and the plan does not say how much it counts. "
                "Pass Plan(auxiliary_loss=lambda output: weight * output.aux_loss)."
            )
        return None


def output_field(output: Any, name: str) -> Any:
    return output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)


def has_aux_loss(output: Any) -> bool:
    return isinstance(output_field(output, "aux_loss"), Tensor)


def logits_of(output: Any) -> Tensor:
    logits = output if isinstance(output, Tensor) else output_field(output, "logits")
    if logits is None and isinstance(output, tuple | list) and output:
        logits = output[0]
    if not isinstance(logits, Tensor):
        raise InputError(
            f"The model returned a {type(output).__name__} with no logits. The default loss needs a tensor, "
            "a `logits` field or a tuple that starts with them; for any other loss, pass Plan(loss=...)."
        )
    return logits
