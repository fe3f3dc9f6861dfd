"""Notices Python code that decides something by a row's length, as `if length > 4096` does. No operator shows that."""

import inspect
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


class LengthWatcher(TorchFunctionMode):
    """Shapes give the length as an int that calls `report` when code outside rankwise tests it.

    As under any function mode, our kernels meanwhile leave their work to torch's operators.
    """

    def __init__(self, length: int, report: Callable[[], None]) -> None:
        super().__init__()
        self._length, self._report = length, report

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Size):
            return torch.Size(map(self._watched, result))
        return self._watched(result) if type(result) is int else result

    def _watched(self, size: int) -> int:
        return _Length(size, self._report) if size and size % self._length == 0 else size


def _carried(function: Callable[[int, int], int]) -> Any:
    def method(self: "_Length", other: Any) -> Any:
        return _Length(function(int(self), int(other)), self.report) if isinstance(other, int) else NotImplemented

    return method


def _tested(function: Callable[[int, Any], Any], is_harmless: Callable[[int, Any], bool]) -> Any:
    def method(self: "_Length", other: Any) -> Any:
        frame: Any = inspect.currentframe()
        is_ours = frame.f_back.f_globals.get("__name__", "").startswith("rankwise.")
        del frame  # a cycle would keep the caller's tensors alive
        if not (is_ours or isinstance(other, _Length) or is_harmless(int(self), other)):
            self.report()
        return function(int(self), other)

    return method


class _Length(int):
    """A rank that shares a row has at least 2 tokens, so a comparison with 1 or less decides nothing."""

    report: Callable[[], None]

    def __new__(cls, value: int, report: Callable[[], None]) -> "_Length":
        length = super().__new__(cls, value)
        length.report = report
        return length

    __add__ = __radd__ = _carried(operator.add)
    __mul__ = __rmul__ = _carried(operator.mul)
    __sub__, __rsub__ = _carried(operator.sub), _carried(lambda length, other: other - length)
    __lt__, __le__, __gt__, __ge__ = (
        _tested(each, lambda _, other: other <= 1) for each in (operator.lt, operator.le, operator.gt, operator.ge)
    )
    __floordiv__, __mod__ = (
        _tested(each, lambda length, other: length % other == 0) for each in (operator.floordiv, operator.mod)
    )
