"""Steps whose gradient is not finite are skipped, but not silently, and not for ever."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from rankwise.errors import TrainingError
from rankwise.parallel.data.optimizers import wrap_closure

MOST_SKIPS_IN_A_ROW = 5


class Skips:
    def __init__(self) -> None:
        self.in_a_row = 0

    def add(self, step: int, stacklevel: int) -> None:
        """`stacklevel` is what the caller would pass to `warnings.warn`."""
        self.in_a_row += 1
        if self.in_a_row >= MOST_SKIPS_IN_A_ROW:
            raise TrainingError(
                f"The gradient was not finite for {self.in_a_row} steps in a row, up to step {step}. "
                "The weights are those from before them. Lower the learning rate, or check the data."
            )
        warnings.warn(f"Step {step} was skipped: its gradient is not finite.", RuntimeWarning, stacklevel + 1)


class FiniteGuard:
    """Hides such a gradient from an optimizer for the length of its step, which then changes nothing."""

    def __init__(self, optimizer: Optimizer, squared_norm: Callable[[list[Tensor]], Tensor]) -> None:
        self._squared_norm, self._skips, self._steps = squared_norm, Skips(), 0
        self._hidden: dict[Tensor, Tensor] = {}
        self._unread: tuple[Tensor, torch.Event, int] | None = None
        self._has_set_flag = False
        self._is_fused = getattr(optimizer, "_step_supports_amp_scaling", False)
        optimizer.register_step_pre_hook(self._before_step)
        optimizer.register_step_post_hook(self._restore)

    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._restore(optimizer)  # in case the last step raised
        self._steps += 1
        if hasattr(optimizer, "found_inf"):  # set by a GradScaler, which does its own skipping
            return None
        if (arguments := wrap_closure(args, kwargs, partial(self._hide_after, optimizer))) is None:
            self._hide(optimizer)
        return arguments

    def _hide_after(self, optimizer: Optimizer, closure: Callable[[], Any]) -> Any:
        self._restore(optimizer)  # an optimizer may call its closure several times
        loss = closure()
        self._hide(optimizer)
        return loss

    def _hide(self, optimizer: Optimizer) -> None:
        tensors = (tensor for group in optimizer.param_groups for tensor in group["params"])
        gradients = {tensor: tensor.grad for tensor in tensors if tensor.grad is not None}
        is_bad = ~self._squared_norm(list(gradients.values())).isfinite()
        if not is_bad.is_cpu and self._is_fused:
            self._skip_on_device(optimizer, is_bad)
        elif self._count(is_bad, self._steps):
            self._hidden = gradients
            for tensor in gradients:
                tensor.grad = None

    def _skip_on_device(self, optimizer: Any, is_bad: Tensor) -> None:
        """A fused optimizer can do that itself. The host learns of it a step later, and so never waits."""
        if self._unread is not None:
            (was_bad, copied, step), self._unread = self._unread, None
            copied.synchronize()
            self._count(was_bad, step)
        optimizer.found_inf, self._has_set_flag = is_bad.float(), True
        self._unread = is_bad.to("cpu", non_blocking=True), torch.Event(is_bad.device), self._steps
        self._unread[1].record()

    def _count(self, is_bad: Tensor, step: int) -> bool:
        if not is_bad:
            self._skips.in_a_row = 0
            return False
        self._skips.add(step, stacklevel=5)
        return True

    def _restore(self, optimizer: Any, *_: Any) -> None:
        if self._has_set_flag:
            self._has_set_flag = False
            del optimizer.found_inf
        while self._hidden:
            tensor, gradient = self._hidden.popitem()
            tensor.grad = gradient
