"""Observes each operator that torch runs, and by that means measures activation memory."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.utils.weak import WeakIdKeyDictionary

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


class ActivationMeter:
    """Tracks the storages that operators allocate, without keeping them alive. Pass `observe` to `tracing`.

    Each allocation has a key that outlives it, so two results of `live` show what was freed in between.
    """

    def __init__(self) -> None:
        self._keys = WeakIdKeyDictionary()

    def observe(self, operator: Any, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        aliased = set(map(id, storages(inputs)))
        self._keys.update({storage: object() for storage in storages(outputs) if id(storage) not in aliased})

    def live(self, tensors: Iterable[Tensor] | None = None) -> dict[object, int]:
        """The bytes of each allocation that is still alive, or of those behind `tensors`."""
        found = list(self._keys) if tensors is None else storages(tensors)
        return {self._keys[storage]: storage.nbytes() for storage in found if storage in self._keys}

    def freed_bytes(self, earlier: dict[object, int]) -> int:
        """How much of an earlier result of `live` has been freed. What outlives a graph, as a cache does, has not."""
        live = self.live()
        return sum(size for key, size in earlier.items() if key not in live)
