"""Observes each operator that torch runs."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from rankwise._compat import CPU_ATTENTION_BACKWARD, TorchDispatchMode, tensors_in, tree_map_only
from rankwise.ops.matmul import has_fast_bf16, matmul

_aten = torch.ops.aten
_MATMULS = {_aten.mm.default, _aten.mm.out, _aten.addmm.default, _aten.bmm.default, CPU_ATTENTION_BACKWARD}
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
        result = _run(operator, args, kwargs or {})
        self._observe(operator, tensors_in((args, kwargs)), tensors_in(result))
        return result


def _run(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Tracing turns our kernels off, and without bf16 instructions torch's own matmuls are many times slower."""
    if operator not in _MATMULS or not args[0].is_cpu or args[0].dtype != torch.bfloat16 or has_fast_bf16():
        return operator(*args, **kwargs)
    if operator.overloadpacket is _aten.mm:  # with no fp32 copy of what may be the head
        return kwargs["out"].copy_(matmul(*args)) if kwargs else matmul(*args)
    args, kwargs = tree_map_only(Tensor, Tensor.float, (args, kwargs))
    return tree_map_only(Tensor, Tensor.bfloat16, operator(*args, **kwargs))


@contextmanager
def tracing(observe: Observer) -> Iterator[None]:
    """Call `observe(operator, inputs, outputs)` after each operator. Compiled code runs uncompiled meanwhile."""
    with torch.compiler.set_stance("force_eager"), _TraceMode(observe):
        yield
