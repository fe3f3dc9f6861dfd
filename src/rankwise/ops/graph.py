"""Captures one run of a function on the CPU and replays it without its Python, as a CUDA graph does on a GPU.

Every tensor keeps its address, so a view costs nothing at replay. Calls whose shapes or side effects change, such as
collectives and the KV cache's update, stay eager. A capture changes the run that it watches only by rounding: whatever
it cannot prove repeatable makes it invalid.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rankwise import _compat
from rankwise.ops.matmul import has_matvec, try_matvec

# Functions that return no tensor, and yet hand no tensor's values to Python.
_WITHOUT_RESULT = {"__get__", "__len__", "__setitem__", "size", "dim", "numel", "stride", "is_contiguous"}
_ALLOCATIONS = {"empty", "new_empty", "empty_like"}
_COPIES = {"clone", "contiguous", "to", "_to_copy", "type_as"}
_WITH_OUT = {"add", "sub", "mul", "div", "neg", "pow", "rsqrt", "tanh", "sigmoid", "mean", "cat"}
# Beside the pointwise ones, operators whose result has a shape that no tensor's values affect.
_STATIC = {
    *_COPIES,
    *_WITH_OUT,
    *("linear", "matmul", "addmm", "layer_norm", "rms_norm", "sum", "softmax", "reshape", "flatten", "stack", "pad"),
    *("gelu", "silu", "zeros_like", "new_zeros", "copy_"),
}


@dataclass(eq=False)
class Dynamic:
    """A value that may be another object, of another shape, at each replay. Only eager calls can take it."""

    value: Any


class Graph:
    """`static` are the tensors that the function may read: its weights, and the buffers that hold its inputs."""

    def __init__(self, static: Iterable[Tensor]) -> None:
        self.is_valid, self.is_recording = True, False
        self._steps: list[Callable[[], object]] = []
        self._readable = {_storage(tensor): tensor for tensor in static}
        self._writable: set[int] = set()  # what each replay computes anew
        self._dynamic: dict[int, Dynamic] = {}

    def replay(self) -> None:
        for step in self._steps:
            step()

    @contextmanager
    def capturing(self) -> Iterator[None]:
        self.is_recording = True
        try:
            with _Functions(self), _Operators(self):
                yield
        finally:
            self.is_recording = False

    def dynamic(self, value: Any) -> Dynamic:
        return self._dynamic.setdefault(id(value), Dynamic(value))

    def require_static(self, values: Any) -> None:
        for leaf in _leaves(values):
            if id(leaf) in self._dynamic or (isinstance(leaf, Tensor) and _storage(leaf) not in self._readable):
                self.is_valid = False

    def eager(self, function: Callable[..., Any], is_dynamic: bool, /, *args: Any, **kwargs: Any) -> Any:
        """Call `function` now and at each replay. It returns None or a tuple, whose tensors may be `is_dynamic`."""
        with self._paused():
            result = function(*args, **kwargs)
            args = tuple(self._dynamic.get(id(each), each) for each in args)
            kwargs = {key: self._dynamic.get(id(each), each) for key, each in kwargs.items()}
            self.require_static((args, kwargs))
            if is_dynamic:
                outputs: list[Any] = [self.dynamic(each) for each in result]
            else:  # cloned, since one may be a view of an argument
                outputs = [each if each is None else self._produced(each.clone()) for each in result or ()]
                result = result and tuple(outputs)
        self._steps.append(partial(_call_eager, function, args, kwargs, outputs))
        return result

    @contextmanager
    def _paused(self) -> Iterator[None]:
        earlier, self.is_recording = self.is_recording, False
        try:
            yield
        finally:
            self.is_recording = earlier

    def _produced(self, tensor: Tensor) -> Tensor:
        self._readable[_storage(tensor)] = tensor
        self._writable.add(_storage(tensor))
        return tensor

    def _launch(self, kernel: Callable[[], None]) -> None:
        self._steps.append(kernel)
        kernel()

    def run_function(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """What only the Python level shows: collectives, our matvec, and reads of a tensor's values or shape."""
        if getattr(function, "__module__", None) == "torch.distributed.distributed_c10d":
            return self.eager(function, False, *args, **kwargs)
        self.require_static((args, kwargs))
        is_linear = function is torch.nn.functional.linear and len(args) == 3 and args[1].dim() == 2
        if is_linear and has_matvec(args[0].device):
            product = try_matvec(args[0], args[1], args[2], self._launch)
            if product is not None:
                return product
        result = function(*args, **kwargs)
        self.is_valid &= bool(_tensors(result)) or getattr(function, "__name__", None) in _WITHOUT_RESULT
        return result

    def run_operator(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result, name = operator(*args, **kwargs), operator.overloadpacket.__name__
        inputs, outputs = _tensors((args, kwargs)), _tensors(result)
        is_static = name in _STATIC or torch.Tag.pointwise in operator.tags
        is_static &= isinstance(result, Tensor) and torch.Tag.nondeterministic_seeded not in operator.tags
        if name in _ALLOCATIONS:
            self._produced(result)
        elif _compat.is_mutating(operator):
            self.is_valid &= is_static and _storage(result) in self._writable
            self._steps.append(partial(operator, *args, **kwargs))
        elif outputs and inputs and all(_storage(each) == _storage(inputs[0]) for each in outputs):
            # With another tensor, values might choose the view. `torch.tensor` reads values where no mode sees it.
            self.is_valid &= (len(inputs) == 1 or name in _COPIES) and name != "lift_fresh"
        elif is_static:
            self._steps.append(_step(operator, name, args, kwargs, self._produced(result)))
        else:
            self.is_valid = False
        return result


def _leaves(value: Any) -> list[Any]:
    """With torch's pytree a capture takes twice as long."""
    if isinstance(value, (tuple, list, dict)):
        return [leaf for each in (value.values() if isinstance(value, dict) else value) for leaf in _leaves(each)]
    return [value]


def _tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in _leaves(value) if isinstance(leaf, Tensor)]


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _step(operator: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], out: Tensor) -> Callable[[], object]:
    if name in _COPIES:
        return partial(out.copy_, args[0])
    if name in _WITH_OUT:
        return partial(getattr(torch, name), *args, **kwargs, out=out)
    return lambda: out.copy_(operator(*args, **kwargs))


def _call_eager(function: Callable[..., Any], args: Any, kwargs: dict[str, Any], outputs: list[Any]) -> None:
    result = function(
        *[each.value if type(each) is Dynamic else each for each in args],
        **{key: each.value if type(each) is Dynamic else each for key, each in kwargs.items()},
    )
    for output, value in zip(outputs, result or (), strict=True):
        if type(output) is Dynamic:
            output.value = value
        elif output is not None:
            output.copy_(value)


class _Functions(TorchFunctionMode):
    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._graph.is_recording and self._graph.is_valid:
            return self._graph.run_function(function, args, kwargs or {})
        return function(*args, **kwargs or {})


class _Operators(_compat.TorchDispatchMode):
    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self._graph = graph

    def __torch_dispatch__(self, operator: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._graph.is_recording and self._graph.is_valid:
            return self._graph.run_operator(operator, args, kwargs or {})
        return operator(*args, **kwargs or {})
