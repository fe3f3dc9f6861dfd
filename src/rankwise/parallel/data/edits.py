"""Between passes a ZeRO-3 parameter is a flat slice. This refuses the edits that would not act as on the whole.

An edit is safe if each element's new value depends only on constants and on that same element of slices that cover the
same range. So tensors computed from a slice carry a record of whether that still holds for them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from rankwise import _compat
from rankwise._compat import tensors_in, tree_leaves
from rankwise.errors import UnsupportedError
from rankwise.parallel.data.aliases import refuse_alias

Span = tuple[torch.Size, int, int]  # the whole shape, and the range of its flattened elements

# Elementwise, though torch does not tag them so, or not under these names.
_ELEMENTWISE = frozenset(
    {"data", "detach", "contiguous", "view", "flatten", "copy", "fill", "zero", "constant", "zeros", "ones"}
    | {"zeros_like", "ones_like", "full_like", "empty_like"}
    | {"to", "type", "type_as", "float", "double", "half", "bfloat16", "bool", "int", "long", "cpu", "cuda"}
    | {"multiply", "divide", "subtract", "rdiv", "rpow", "and", "or", "xor", "iand", "ior", "ixor", "invert"}
)
_READS_VALUES = frozenset({"item", "__float__", "__int__", "__bool__", "tolist"})
_WRITES = frozenset({"__setitem__", "__iand__", "__ior__", "__ixor__"})
_VIEW_ATTRIBUTES = frozenset({"data", "T", "mT", "H", "mH", "real", "imag"})
# These neither change the slice's values nor return any.
_UNWATCHED = frozenset({"size", "dim", "numel", "data_ptr", "requires_grad_", "share_memory_", "detach_"})


@dataclass(eq=False)
class _SliceState:
    name: str
    span: Span
    was_summarized: bool = False  # a statistic of it has become a Python number, which cannot be tracked
    edited_in_backward: bool = False


@dataclass(eq=False)
class _Origin:
    """How a tensor and its views derive from a slice."""

    state: _SliceState
    is_weight: bool
    is_elementwise: bool = True
    is_statistic: bool = False  # such as a norm, or a comparison with one


class EditGuard:
    """Watches one parameter while switched on, by giving it a subclass of its own class."""

    def __init__(self, parameter: nn.Parameter, name: str, span: Span) -> None:
        self._parameter, self._class = parameter, type(parameter)
        self._origin = _Origin(_SliceState(name, span), is_weight=True)

    def switch(self, is_on: bool) -> None:
        self._origin.state.was_summarized = False
        self._parameter.__class__ = _watched_class(self._class) if is_on else self._class
        if is_on:
            vars(self._parameter)["_slice_record"] = self._origin, True
        else:
            vars(self._parameter).pop("_slice_record", None)

    def take_backward_edit(self) -> bool:
        state = self._origin.state
        edited, state.edited_in_backward = state.edited_in_backward, False
        return edited


def _record(value: object) -> tuple[_Origin, bool] | None:
    """The tensor's origin, and whether it covers all of its storage, in order."""
    return vars(value).get("_slice_record") if isinstance(value, Tensor) else None


def _torch_function(_: type, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
    name, kwargs = getattr(func, "__name__", ""), kwargs or {}
    with _compat.disable_torch_function():
        if name in ("__get__", "__set__"):
            attribute = getattr(func.__self__, "__name__", "")  # type: ignore[attr-defined]
            if attribute not in _VIEW_ATTRIBUTES:
                return func(*args)
            if name == "__set__" and attribute == "data":
                return _assign(*args)
            name = attribute
        if name in _UNWATCHED or name.startswith("new_"):
            return func(*args, **kwargs)
        if name.startswith(_compat.FOREACH_PREFIX):
            return _call_foreach(name.removeprefix(_compat.FOREACH_PREFIX), func, args, kwargs)
        call = _TorchCall(name, args, kwargs)
        return call.finish(func(*args, **kwargs))


def _call_foreach(name: str, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    calls = [
        _TorchCall(name, [arg[index] if isinstance(arg, list | tuple) else arg for arg in args], kwargs)
        for index in range(len(args[0]))
    ]
    results = func(*args, **kwargs)
    for call, result in zip(calls, results or (), strict=False):
        call.finish(result)
    return results


def _assign(target: Tensor, value: Tensor) -> None:
    """`target.data = value`, as a copy, since the weight must stay in its bucket."""
    if (record := _record(target)) is None or not record[0].is_weight:
        target.data = value
        return
    source, state = _record(value), record[0].state
    if source and source[0].is_weight and source[0] is not record[0]:
        refuse_alias(state.name, source[0].state.name)
    _TorchCall("copy_", (target, value), {})
    if (value.shape, value.dtype, value.device) != (target.shape, target.dtype, target.device):
        refuse_conversion(state.name, value)
    target.data.copy_(value.detach())


class _TorchCall:
    """One torch call on tensors that come from slices. Constructing it raises if it would write wrongly to a weight."""

    def __init__(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self._name = name
        self._tensors = tensors = tensors_in((args, kwargs))
        # In `x.to(weight)` the second gives only a dtype and a device.
        operands = tensors[:1] if name in ("to", "type_as") else tensors
        self._records = [record for tensor in operands if (record := _record(tensor))]
        is_masked_fill = name == "__setitem__" and _selects_elementwise(args[1])
        self._is_elementwise = (is_masked_fill or _is_elementwise(name)) and _are_aligned(operands)
        writes = name in _WRITES or (name.endswith("_") and not name.endswith("__")) or kwargs.get("inplace")
        for target in tree_leaves(kwargs.get("out", tensors[:1] if writes else ())):
            if record := _record(target):
                self._check_write(record[0])

    def _check_write(self, origin: _Origin) -> None:
        if not origin.is_weight:
            origin.is_elementwise &= self._is_elementwise
        elif not self._is_elementwise or origin.state.was_summarized:
            raise UnsupportedError(
                f"{self._name} cannot change {origin.state.name} at zero=3: between passes a rank holds only a flat "
                "slice of it, and this change depends on its shape, its other elements or random numbers. On every "
                "rank, edit the tensor in state_dict() and pass that to load_state_dict(); or use zero=2."
            )
        elif _compat.current_autograd_node() is not None:
            # Other ranks may still be reading the weight. The gatherer raises on all of them when the pass ends.
            origin.state.edited_in_backward = True

    def finish(self, result: Any) -> Any:
        for origin, _ in self._records if self._name in _READS_VALUES else ():
            origin.state.was_summarized |= origin.is_statistic
        if self._name == "numpy" and any(origin.is_weight for origin, _ in self._records):
            result.flags.writeable = False
        for output in result if isinstance(result, list | tuple) else (result,):
            if self._records and type(output) is Tensor and all(output is not each for each in self._tensors):
                self._track(output)
        return result

    def _track(self, output: Tensor) -> None:
        is_statistic = output.is_floating_point() and not self._is_elementwise
        is_statistic |= any(origin.is_statistic for origin, _ in self._records)
        record = _Origin(self._records[0][0].state, False, self._is_elementwise, is_statistic), True
        for tensor in self._tensors:
            if (source := _record(tensor)) and _compat.is_alias_of(output, tensor):
                record = source[0], self._is_elementwise
        output.__class__ = FromSlice
        vars(output)["_slice_record"] = record


def _selects_elementwise(index: object) -> bool:
    return index.dtype == torch.bool if isinstance(index, Tensor) else index is ... or index == slice(None)


@cache
def _is_elementwise(name: str) -> bool:
    name = name.strip("_")
    if name in _ELEMENTWISE:
        return True
    operator = getattr(torch.ops.aten, name, None) if name not in ("min", "max") else None  # these also reduce
    overloads = operator.overloads() if isinstance(operator, _compat.OpOverloadPacket) else ()
    return any(torch.Tag.pointwise in getattr(operator, overload).tags for overload in overloads)


def _are_aligned(tensors: Sequence[Tensor]) -> bool:
    """Whether all are constants, or elementwise functions of slices of one range."""
    ranges = set()
    for tensor in tensors:
        if record := _record(tensor):
            origin, is_all = record
            if not (is_all and origin.is_elementwise):
                return False
            ranges.add((origin.state.span, tensor.shape))
        elif tensor.dim():
            return False
    return len(ranges) == 1


class FromSlice(Tensor):
    """A tensor computed from a slice. It prints and pickles as a plain one."""

    __torch_function__: Any = classmethod(_torch_function)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(_plain(self))

    def __format__(self, spec: str) -> str:
        return format(_plain(self), spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _plain(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.detach().clone()


def _plain(tensor: Tensor) -> Tensor:
    with _compat.disable_torch_function():
        return tensor.detach().requires_grad_(tensor.requires_grad)


@cache
def _watched_class(kind: type[nn.Parameter]) -> type[nn.Parameter]:
    def unwatched(parameter: nn.Parameter) -> nn.Parameter:
        return nn.Parameter(_plain(parameter), parameter.requires_grad)

    methods = {
        "__torch_function__": classmethod(_torch_function),
        "__repr__": lambda self: repr(unwatched(self)),
        "__reduce_ex__": lambda self, protocol: unwatched(self).__reduce_ex__(protocol),
        "__deepcopy__": lambda self, memo: nn.Parameter(self.detach().clone(), self.requires_grad),
    }
    return type(kind.__name__, (kind,), methods)


def refuse_conversion(name: str, value: Tensor) -> NoReturn:
    raise UnsupportedError(
        f"{name} became {value.dtype} {list(value.shape)} on {value.device} after wrapping. "
        "Move, cast and resize the model first, and wrap it last."
    )
