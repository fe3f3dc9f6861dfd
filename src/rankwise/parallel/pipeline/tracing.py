"""Observes each operator that torch runs."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from rankwise._compat import TorchDispatchMode, tensors_in

Observer = Callable[[Any, list[Tensor], list[Tensor]], None]


def storages(tensors: Iterable[Tensor]) -> list[UntypedStorage]:
    """A weak reference to a storage lasts as long as any view of it does."""
    return [tensor.untyped_storage() for tensor in tensors if tensor.layout == torch.strided]


class _TraceMode(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, observe: Observer) -> None:
        super().__init__()
        self._observe = observe

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        self._observe(operator, tensors_in((args, kwargs)), tensors_in(result))
        return result


@contextmanager
def tracing(observe: Observer) -> Iterator[None]:
    """Call `observe(operator, inputs, outputs)` after each operator. Compiled code runs uncompiled meanwhile."""
    with torch.compiler.set_stance("force_eager"), _TraceMode(observe):
        yield
