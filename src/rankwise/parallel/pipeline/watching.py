"""Shows each operator that torch runs to an observer."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

Observer = Callable[[Any, list[Tensor], list[Tensor]], None]


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def storages(tensors: Iterable[Tensor]) -> list[UntypedStorage]:
    """The memory behind these tensors. A weak reference to it lasts as long as any view does."""
    return [tensor.untyped_storage() for tensor in tensors if tensor.layout == torch.strided]


class _Watch(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, observe: Observer) -> None:
        super().__init__()
        self._observe = observe

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        self._observe(operator, tensors_in((args, kwargs)), tensors_in(result))
        return result


@contextmanager
def watching(observe: Observer) -> Iterator[None]:
    """Call `observe(operator, inputs, outputs)` after each operator. Compiled code runs uncompiled meanwhile."""
    with torch.compiler.set_stance("force_eager"), _Watch(observe):
        yield
