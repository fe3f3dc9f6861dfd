"""Placeholders for the head's output and its cross-entropy, so that the model's code decides whether they are fused.

Reshaping, row selection, scaling, capping and casting of the logits are recorded. `F.cross_entropy` of the result is
the fused loss. Any other use computes the real tensor, as the model would have without the placeholder.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from rankwise import _compat
from rankwise._compat import tree_map_only
from rankwise.ops.cross_entropy import IGNORED, Logits
from rankwise.parallel.tensor.mappings import Transform

_ELEMENTWISE = frozenset({"mul", "rmul", "div", "truediv", "tanh", "float", "to", "contiguous"})
_RESHAPES = frozenset({"view", "reshape", "flatten"})
_METADATA = frozenset({"shape", "size", "dim", "ndim", "dtype", "device", "requires_grad"})


@dataclass(frozen=True)
class HeadCall:
    """A call of the head that has not run yet, with the grad mode and autocast dtype in which it was made."""

    source: Tensor
    """The head's input; or this rank's logits, where only their gathering is left to do."""
    parameters: tuple[Tensor, ...]
    grad_enabled: bool
    autocast: torch.dtype | None
    cross_entropy: Callable[..., Tensor]

    @contextmanager
    def modes(self) -> Iterator[None]:
        autocast = torch.autocast(self.source.device.type, self.autocast, enabled=self.autocast is not None)
        with torch.set_grad_enabled(self.grad_enabled), autocast:
            yield


class _Recompute(torch.autograd.Function):
    """A placeholder's gradient. Only a custom autograd Function, which bypasses `__torch_function__`, reaches it."""

    @staticmethod
    def forward(ctx: Any, nans: Tensor, call: HeadCall, from_source: Transform, *inputs: Tensor) -> Tensor:
        ctx.call, ctx.from_source = call, from_source
        return nans.detach()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        source = ctx.call.source.detach().requires_grad_()
        with ctx.call.modes():
            output = ctx.from_source(source)
        return None, None, None, *torch.autograd.grad(output, (source, *ctx.call.parameters), gradient)


class _Pending(Tensor):
    call: HeadCall
    from_source: Transform
    compute: Callable[[], Tensor]
    is_computed: bool
    derived: list["weakref.ref[_Pending]"]

    @classmethod
    def create(cls, like: Tensor, shape: Any, call: HeadCall, from_source: Transform, compute: Any) -> Self:
        nans = like.new_full((), torch.nan).expand(shape)
        pending = _Recompute.apply(nans, call, from_source, call.source, *call.parameters).as_subclass(cls)
        pending.call, pending.from_source, pending.compute = call, from_source, cache(call.modes()(compute))
        pending.is_computed, pending.derived = False, []
        return pending

    def whole(self) -> Tensor:
        value = self.compute()
        if not self.is_computed:
            self.is_computed = True
            for reference in self.derived:  # now, because the caller may change `value` in place
                if (derived := reference()) is not None:
                    derived.whole()
        return value

    def record(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        """The placeholder for `func(self, *args, **kwargs)`, if there is one."""
        return None

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        if name in _METADATA:
            with _compat.disable_torch_function():
                return func(*args, **kwargs)
        first = args[0] if args else None
        if isinstance(first, _Pending) and not first.is_computed and first.call.grad_enabled == torch.is_grad_enabled():
            recorded = first.record(name.removeprefix("__").removesuffix("__"), func, args[1:], kwargs)
            if recorded is not None:
                return recorded
        args, kwargs = tree_map_only(_Pending, _Pending.whole, (args, kwargs))
        return func(*args, **kwargs)


class PendingLoss(_Pending):
    """`F.cross_entropy` of pending logits."""

    scaled: Callable[[Tensor], Tensor]
    """A multiple of the loss, for a caller that reads it only after backward. That saves one matmul with the head."""
    value: Callable[[], Tensor]
    """The loss, without any change that the model has made to it in place."""


class PendingLogits(_Pending):
    description: Logits

    @classmethod
    def of(cls, description: Logits, like: Tensor, call: HeadCall, from_source: Transform, compute: Any) -> Self:
        shape = (*description.source.shape[:-1], description.vocabulary.size)
        pending = cls.create(like, shape, call, from_source, compute)
        pending.description = description
        return pending

    def record(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        def step(logits: Tensor) -> Tensor:
            return func(logits, *args, **kwargs)

        source = self.description.source
        if func is F.cross_entropy:
            return self._cross_entropy(step, *args, **kwargs)
        if name == "getitem" and _selects_rows(args[0], self.dim()):
            return self._derive(step, replace(self.description, source=step(source)), self)
        if any(isinstance(value, Tensor) for value in (*args, *kwargs.values())):
            return None
        if name in _RESHAPES:
            shaped = step(torch.empty(self.shape, dtype=self.dtype, device="meta"))
            if shaped.shape[-1:] == self.shape[-1:] and shaped.dtype == self.dtype:
                source = source.reshape(*shaped.shape[:-1], source.shape[-1])
                return self._derive(step, replace(self.description, source=source), self)
        if name in _ELEMENTWISE:
            sample = torch.zeros(1, dtype=self.dtype, device=self.device)
            if (result := step(sample)) is sample:
                return self
            if result.device == self.device and result.is_floating_point():
                is_widening = name in ("float", "to") and result.dtype == torch.float32
                steps = (*self.description.steps, Tensor.float if is_widening else step)  # the loss's kernel knows it
                return self._derive(step, replace(self.description, steps=steps), result)
        return None

    def _derive(self, step: Transform, description: Logits, like: Tensor) -> Tensor:
        before, like = self.from_source, torch.empty((), dtype=like.dtype, device=like.device)
        derived = self.of(description, like, self.call, lambda source: step(before(source)), lambda: step(self.whole()))
        self.derived.append(weakref.ref(derived))
        return derived

    def _cross_entropy(
        self, step: Transform, target: Tensor, *, reduction: str, ignore_index: int, **options: Any
    ) -> Tensor | None:
        has_options = options.pop("label_smoothing", 0) or any(value is not None for value in options.values())
        if has_options or ignore_index != IGNORED or reduction == "none":
            return None
        if self.dim() != 2 or target.shape != self.shape[:1] or target.is_floating_point():
            return None
        description, before, call, target = self.description, self.from_source, self.call, target.clone()
        zero = torch.zeros((), dtype=torch.promote_types(self.dtype, torch.float32), device=self.device)
        count = (target != IGNORED).sum() if reduction == "mean" else zero + 1

        def scaled(scale: Tensor) -> Tensor:
            return call.cross_entropy(description, target, zero, scale / count.clamp(min=1))

        @cache
        @call.modes()
        def value() -> Tensor:
            total = call.cross_entropy(description, target, zero, 1.0, may_defer=False)
            return (total / count.clamp(min=1)).where(count > 0, torch.nan)

        loss = PendingLoss.create(zero, (), call, lambda source: step(before(source)), lambda: value().clone())
        loss.scaled, loss.value = scaled, value
        return loss


def _selects_rows(index: Any, dims: int) -> bool:
    """Whether `tensor[index]` keeps the last of its `dims` dimensions whole and last."""
    entries = index if isinstance(index, tuple) else (index,)
    if not all(entry is ... or type(entry) in (slice, int, Tensor) for entry in entries):
        return False
    used = sum(each.dim() if isinstance(each, Tensor) and each.dtype == torch.bool else 1 for each in entries)
    if used < dims and not any(entry is ... for entry in entries):
        return True
    return bool(entries) and isinstance(entries[-1], slice) and entries[-1] == slice(None)
