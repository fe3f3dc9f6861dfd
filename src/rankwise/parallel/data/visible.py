"""What a user sees in `.grad` between passes, and how what they do to it gets back to the buckets."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rankwise import _compat
from rankwise.errors import UnsupportedError
from rankwise.parallel.data.gradients import Gradient


class GradientPlaceholder(Tensor):
    """The value of `.grad` where the gradient is sliced or fp32, so that code which would use it wrongly fails."""

    gradient: "weakref.ref[Gradient]"
    __torch_function__ = _compat.disabled_torch_function_impl

    @classmethod
    def like(cls, tensor: Tensor, gradient: "weakref.ref[Gradient]") -> Tensor:
        placeholder = _compat.make_wrapper_subclass(cls, tensor.shape, dtype=tensor.dtype, device=tensor.device)
        placeholder.gradient = gradient
        return placeholder

    @classmethod
    def __torch_dispatch__(cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if operation is torch.ops.aten.detach.default:
            return cls.like(args[0], args[0].gradient)
        if operation is torch.ops.aten.zero_.default:
            if (gradient := args[0].gradient()) is not None:
                gradient.zero()
            return args[0]
        raise UnsupportedError(
            "A parameter's .grad cannot be used at zero=1 and above, or with fp32 masters: each rank's optimizer "
            "holds the gradient. Build the optimizer with model.optimizer(partial(torch.optim.AdamW, lr=...)), not on "
            "model.parameters(), and clip with model.clip_grad_norm(max_norm)."
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return "<gradient held by model.optimizer(...)>"


class VisibleGradients:
    """`show` sets each `.grad` after a pass, and `absorb_edits` picks up what a user did to it before the next."""

    def __init__(self, gradients: Sequence[Gradient], is_sliced: bool) -> None:
        self._gradients, self._is_sliced = gradients, is_sliced
        self._placeholders: dict[Gradient, Tensor] = {}
        self._showing = True
        self.rounded = False  # whether 16-bit parameters at zero=0 get a copy that a plain optimizer can use

    def show(self) -> None:
        with _compat.disable_torch_function():  # skips the cost of zero=3's edit guards
            for gradient in self._gradients:
                if gradient.used:
                    self._show(gradient)
                elif gradient.is_reduced or gradient.exposed_grad is not None:
                    gradient.clear()
        self._showing = True

    def _show(self, gradient: Gradient) -> None:
        parameter, tensor = gradient.info.parameter, gradient.info.slice.tensor
        tensor.grad = gradient.sliced
        parameter.grad = gradient.exposed_grad = (
            gradient.sliced if tensor is parameter else self._visible_value(gradient)
        )
        if gradient.flat.bucket.kind.has_master:
            parameter.main_grad = gradient.sliced  # type: ignore[attr-defined]

    def _visible_value(self, gradient: Gradient) -> Tensor:
        parameter = gradient.info.parameter
        if self.rounded and not self._is_sliced:
            return gradient.sliced.to(parameter.dtype)
        if gradient not in self._placeholders:
            self._placeholders[gradient] = GradientPlaceholder.like(parameter, weakref.ref(gradient))
        return self._placeholders[gradient]

    def refresh(self) -> None:
        self.absorb_edits()
        self.show()

    def absorb_edits(self) -> None:
        """Notice gradients that have been set to None or replaced since `show`."""
        if not self._showing:
            return
        self._showing = False
        with _compat.disable_torch_function():
            for gradient in self._gradients:
                self._absorb_edit(gradient)

    def _absorb_edit(self, gradient: Gradient) -> None:
        on_parameter, on_slice = gradient.info.parameter.grad, gradient.info.slice.tensor.grad
        if gradient.exposed_grad is not None and (on_parameter is None or on_slice is None):
            gradient.clear()
        elif on_slice is not None and on_slice is not gradient.sliced:
            gradient.replace(on_slice)
        elif (
            on_parameter is not None
            and on_parameter is not gradient.sliced
            and type(on_parameter) is not GradientPlaceholder
        ):
            if self._is_sliced:
                gradient.info.parameter.grad, self._showing = gradient.exposed_grad, True
                raise UnsupportedError(
                    f"The .grad of {gradient.info.slice.name} was assigned, but at zero=1 and above each rank's "
                    "optimizer holds the gradient. Use backward(), change it in a register_hook(), or use zero=0."
                )
            gradient.replace(on_parameter)
