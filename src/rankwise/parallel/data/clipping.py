"""The gradient norm, clipping, and skipping of non-finite steps, for both `DataParallel` and `Trainer`."""

import warnings
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from rankwise import _compat
from rankwise.errors import TrainingError
from rankwise.parallel.data.buckets import ALIGNMENT
from rankwise.parallel.data.optimizers import wrap_closure

MAX_CONSECUTIVE_SKIPS = 5


@torch.no_grad()
def sum_of_squares(tensors: Iterable[Tensor], device: torch.device | str = "cpu") -> Tensor:
    """The sum of the squares of all elements as a 0-dim fp64 tensor, in one pass and with no host synchronisation."""
    tensors = [torch.view_as_real(tensor) if tensor.is_complex() else tensor for tensor in tensors if tensor.numel()]
    if not tensors:
        return torch.zeros((), dtype=torch.float64, device=device)
    if tensors[0].is_cpu:
        return torch.cat([norms for tensor in tensors for norms in _row_norms(tensor)]).double().square_().sum()
    return torch.stack([norm.double() for norm in _compat.foreach_norm(tensors)]).square_().sum()


def _row_norms(tensor: Tensor) -> list[Tensor]:
    """Short rows keep fp32 accurate, and are the same rows however buckets slice the tensor."""
    if tail := tensor.numel() % ALIGNMENT:
        flat = tensor.reshape(-1)
        parts = [flat[:-tail].view(-1, ALIGNMENT), flat[None, -tail:]]
    else:
        parts = [tensor.reshape(-1, ALIGNMENT)]
    dtype = torch.float64 if tensor.dtype == torch.float64 else torch.float32
    return [torch.linalg.vector_norm(rows, dim=1, dtype=dtype) for rows in parts]


def clip_scale(norm: Any, max_norm: float) -> Any:
    """What brings `norm`, a number or a tensor, to `max_norm`."""
    return max_norm / (norm + 1e-6)


def clip_gradients(gradients: list[Tensor], norm: Tensor | float, max_norm: float) -> bool:
    """Scale `gradients` in place so that their global `norm` is at most `max_norm`. False if they were not written."""
    scale = clip_scale(norm, max_norm)
    if isinstance(scale, Tensor) and not scale.is_cpu:  # reading it would cost more than a needless multiplication
        scale = scale.clamp(max=1.0)
    elif scale >= 1:
        return False
    if gradients:
        _compat.foreach_multiply_(gradients, scale)
    return bool(gradients)


class SkipCounter:
    """Warns of each step that is skipped for a non-finite gradient, and raises after several in a row."""

    def __init__(self) -> None:
        self._consecutive = 0

    def record(self, step: int, skipped: bool, stacklevel: int) -> None:
        """`stacklevel` is what the caller would pass to `warnings.warn`."""
        self._consecutive = self._consecutive + 1 if skipped else 0
        if self._consecutive >= MAX_CONSECUTIVE_SKIPS:
            raise TrainingError(
                f"The gradient was not finite for {self._consecutive} steps in a row, up to step {step}. "
                "The weights are those from before them. Lower the learning rate, or check the data."
            )
        if skipped:
            warnings.warn(f"Step {step} was skipped: its gradient is not finite.", RuntimeWarning, stacklevel + 1)


class FiniteGuard:
    """For a user's own loop: sets non-finite gradients to None during `optimizer.step()`, which then does nothing."""

    def __init__(self, optimizer: Optimizer, squared_norm: Callable[[list[Tensor]], Tensor]) -> None:
        self._squared_norm, self._skips, self._steps = squared_norm, SkipCounter(), 0
        self._hidden: dict[Tensor, Tensor] = {}
        self._unread: tuple[Tensor, torch.Event, int] | None = None
        self._has_set_flag = False
        self._is_fused = getattr(optimizer, _compat.SUPPORTS_AMP_SCALING, False)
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
        gradients = {tensor: tensor.grad for tensor in _compat.parameters_of(optimizer) if tensor.grad is not None}
        is_bad = ~self._squared_norm(list(gradients.values())).isfinite()
        if not is_bad.is_cpu and self._is_fused:
            self._skip_on_device(optimizer, is_bad)
            return
        self._skips.record(self._steps, bool(is_bad), stacklevel=4)
        if is_bad:
            self._hidden = gradients
            for tensor in gradients:
                tensor.grad = None

    def _skip_on_device(self, optimizer: Any, is_bad: Tensor) -> None:
        """A fused optimizer skips by `found_inf`. The host reads the flag a step later, and so never waits."""
        if self._unread is not None:
            (was_bad, copied, step), self._unread = self._unread, None
            copied.synchronize()
            self._skips.record(step, bool(was_bad), stacklevel=4)
        optimizer.found_inf, self._has_set_flag = is_bad.float(), True
        self._unread = is_bad.to("cpu", non_blocking=True), torch.Event(is_bad.device), self._steps
        self._unread[1].record()

    def _restore(self, optimizer: Any, *_: Any) -> None:
        if self._has_set_flag:
            self._has_set_flag = False
            del optimizer.found_inf
        while self._hidden:
            tensor, gradient = self._hidden.popitem()
            tensor.grad = gradient
