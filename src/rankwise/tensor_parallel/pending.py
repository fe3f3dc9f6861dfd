"""A stand-in for the head's output, which learns what a model's own code does to its logits without computing them."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from rankwise.tensor_parallel.cross_entropy import Logits

_ELEMENTWISE = frozenset({"mul", "rmul", "div", "truediv", "tanh", "float", "to", "contiguous"})
_METADATA = frozenset({"shape", "size", "dim", "ndim", "dtype", "device"})


class PendingLogits(Tensor):
    """Scaling, capping and casting are recorded for the loss to apply. Any other use computes the real logits."""

    description: Logits
    compute: Callable[[], Tensor]
    is_computed: bool

    @classmethod
    def of(cls, description: Logits, compute: Callable[[], Tensor], like: Tensor) -> "PendingLogits":
        shape = (*description.source.shape[:-1], description.vocabulary.size)
        pending = like.new_zeros(()).expand(shape).as_subclass(cls)
        pending.description, pending.compute, pending.is_computed = description, cache(compute), False
        return pending

    def whole(self) -> Tensor:
        self.is_computed = True
        return self.compute()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        if name in _METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if name.removeprefix("__").removesuffix("__") in _ELEMENTWISE and args and isinstance(args[0], cls):
            constants = args[1:]
            if not (args[0].is_computed or any(isinstance(value, Tensor) for value in (*constants, *kwargs.values()))):
                return args[0]._then(lambda logits: func(logits, *constants, **kwargs))
        args, kwargs = tree_map_only(cls, cls.whole, (args, kwargs))
        return func(*args, **kwargs)

    def _then(self, step: Callable[[Tensor], Tensor]) -> "PendingLogits":
        sample = torch.zeros(1, dtype=self.dtype, device=self.device)
        if (result := step(sample)) is sample:
            return self
        compute = self.compute
        return self.of(
            replace(self.description, steps=(*self.description.steps, step)), lambda: step(compute()), result
        )
